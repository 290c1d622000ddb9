//! Conversions between message fields and their JSON forms, where one value can be either of two fields.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Key, binary};
use crate::{Error, Result, Timestamp, When, time::seconds};

/// Binary data, encoded as base64.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = String, format = Byte))]
pub struct Base64(#[serde(with = "binary")] pub Bytes);

/// A duration, encoded as a number of seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = f64))]
pub struct Seconds(#[serde(with = "seconds")] pub Duration);

/// Whether a field can be omitted from the output.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn require_at_most_one<T>(field_names: &str, first: Option<T>, second: Option<T>) -> Result<Option<T>> {
    if first.is_some() && second.is_some() {
        return Err(Error::invalid(format_args!("give only one of {field_names}")));
    }
    Ok(first.or(second))
}

/// Returns the fields `body` and `body_base64`.
pub fn split_body(body: &Bytes) -> (Option<String>, Option<Base64>) {
    match std::str::from_utf8(body) {
        Ok(text) => (Some(text.to_owned()), None),
        Err(_) => (None, Some(Base64(body.clone()))),
    }
}

/// The inverse of [`split_body`].
pub fn join_body(text: Option<String>, encoded: Option<Base64>) -> Result<Bytes> {
    let body =
        require_at_most_one("`body` and `body_base64`", text.map(Bytes::from), encoded.map(|encoded| encoded.0))?;
    body.ok_or_else(|| Error::invalid("a message needs `body` or `body_base64`"))
}

/// Returns the fields `dedupe_key` and `unique_key`.
pub fn split_key(key: Option<&Key>) -> (Option<String>, Option<String>) {
    match key {
        Some(Key::Dedupe(key)) => (Some(str::to_owned(key)), None),
        Some(Key::Unique(key)) => (None, Some(str::to_owned(key))),
        None => (None, None),
    }
}

/// The inverse of [`split_key`].
pub fn join_key(dedupe_key: Option<String>, unique_key: Option<String>) -> Result<Option<Key>> {
    let dedupe_key = dedupe_key.map(|key| Key::Dedupe(key.into()));
    let unique_key = unique_key.map(|key| Key::Unique(key.into()));
    require_at_most_one("`dedupe_key` and `unique_key`", dedupe_key, unique_key)
}

pub(super) fn split_when(when: Option<When>) -> (Option<Seconds>, Option<Timestamp>) {
    match when {
        Some(When::After(duration)) => (Some(Seconds(duration)), None),
        Some(When::At(time)) => (None, Some(time)),
        None => (None, None),
    }
}

pub(super) fn join_when(field_names: &str, after: Option<Seconds>, at: Option<Timestamp>) -> Result<Option<When>> {
    require_at_most_one(field_names, after.map(|after| When::After(after.0)), at.map(When::At))
}
