//! Serializes [`Bytes`] as base64 in text formats, and unchanged in binary formats.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serializer, de};

pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
    if serializer.is_human_readable() {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    } else {
        serializer.serialize_bytes(bytes)
    }
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
    if deserializer.is_human_readable() {
        let decoded = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
        decoded.map(Bytes::from).map_err(|error| de::Error::custom(format_args!("not base64: {error}")))
    } else {
        Bytes::deserialize(deserializer)
    }
}
