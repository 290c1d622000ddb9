use std::{collections::BTreeMap, fmt};

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

use super::binary;
use crate::{Error, Result, Timestamp, format_serde_message, limits::MAX_HEADER_DEPTH};

/// A message's headers, by name.
pub type Headers = BTreeMap<String, Header>;

/// The value of a header.
///
/// In JSON, scalars and lists are plain values. Other types are objects with one key: `{"bytes": "<base64>"}`,
/// `{"decimal": "1.50"}`, `{"timestamp": "<RFC 3339>"}` and `{"table": {…}}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "snake_case")]
pub enum Header {
    /// No value.
    Null,
    /// A boolean.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A finite floating-point number.
    Float(f64),
    /// A UTF-8 string.
    Text(String),
    /// A list of values.
    List(Vec<Header>),
    /// Binary data.
    Bytes(#[serde(with = "binary")] Bytes),
    /// An exact decimal number, as written.
    Decimal(String),
    /// A point in time.
    Timestamp(Timestamp),
    /// A nested table.
    Table(Headers),
}

impl Header {
    /// The text, if this is [`Header::Text`].
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The number, if this is [`Header::Int`].
    pub fn as_int(&self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(*number),
            _ => None,
        }
    }

    pub(super) fn get_table_size(table: &Headers) -> usize {
        table.iter().map(|(name, value)| name.len() + value.get_size()).sum()
    }

    fn get_size(&self) -> usize {
        8 + match self {
            Self::Text(text) | Self::Decimal(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::List(items) => items.iter().map(Self::get_size).sum(),
            Self::Table(table) => Self::get_table_size(table),
            _ => 0,
        }
    }

    /// Rejects values that could be serialized but not deserialized. `name` is the top-level header's name.
    pub(super) fn validate_header(&self, name: &str, depth: usize) -> Result<()> {
        if depth > MAX_HEADER_DEPTH {
            return Err(Error::invalid(format_args!("header {name:?} is nested more than {MAX_HEADER_DEPTH} deep")));
        }
        match self {
            Self::Float(number) if !number.is_finite() => {
                Err(Error::invalid(format_args!("a number in header {name:?} must be finite, got {number}")))
            }
            Self::List(items) => items.iter().try_for_each(|item| item.validate_header(name, depth + 1)),
            Self::Table(table) => table.values().try_for_each(|item| item.validate_header(name, depth + 1)),
            _ => Ok(()),
        }
    }

    fn from_json(value: Value) -> Result<Self, serde_json::Error> {
        Ok(match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(flag),
            Value::Number(number) => match (number.as_i64(), number.as_f64()) {
                (Some(integer), _) => Self::Int(integer),
                (None, Some(float)) if number.is_f64() => Self::Float(float),
                _ => Self::Decimal(number.to_string()),
            },
            Value::String(text) => Self::Text(text),
            Value::Array(items) => Self::List(items.into_iter().map(Self::from_json).collect::<Result<_, _>>()?),
            tagged @ Value::Object(_) => Self::deserialize(tagged).map_err(|error| {
                let error = format_serde_message(&error);
                de::Error::custom(format_args!(
                    "an object in a header has one key, `bytes`, `decimal`, `timestamp` or `table`: {error}"
                ))
            })?,
        })
    }
}

impl Serialize for Header {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (serializer.is_human_readable(), self) {
            (true, Self::Null) => serializer.serialize_unit(),
            (true, Self::Bool(flag)) => flag.serialize(serializer),
            (true, Self::Int(number)) => number.serialize(serializer),
            (true, Self::Float(number)) => number.serialize(serializer),
            (true, Self::Text(text)) => text.serialize(serializer),
            (true, Self::List(items)) => items.serialize(serializer),
            _ => Self::serialize(self, serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            Self::from_json(Value::deserialize(deserializer)?).map_err(de::Error::custom)
        } else {
            Self::deserialize(deserializer)
        }
    }
}

/// Strings, decimals and timestamps are formatted without quotes, and other values as JSON.
impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) | Self::Decimal(text) => f.write_str(text),
            Self::Timestamp(time) => time.fmt(f),
            other => f.write_str(&serde_json::to_string(other).map_err(|_| fmt::Error)?),
        }
    }
}

macro_rules! header_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Header {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

header_from!(bool => Bool, i32 => Int, u32 => Int, i64 => Int, f64 => Float, &str => Text, String => Text);
header_from!(Bytes => Bytes, Vec<u8> => Bytes, Timestamp => Timestamp, Vec<Header> => List, Headers => Table);
