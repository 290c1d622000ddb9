use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use uuid::Uuid;

use crate::Error;

/// Identifies a queue. It is random, so a queue that is deleted and recreated has a new id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct QueueId(pub u64);

/// Identifies a message in one queue, and is never reused. It is formatted as a UUID.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId {
    /// The queue that holds the message.
    pub queue: QueueId,
    /// Increases with each push to that queue, possibly with gaps.
    pub sequence: u64,
}

impl MessageId {
    /// Formats the id into `buffer`, without allocating.
    pub fn encode_into(self, buffer: &mut [u8; 36]) -> &str {
        Uuid::from_u64_pair(self.queue.0, self.sequence).hyphenated().encode_lower(buffer)
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.encode_into(&mut [0; 36]))
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for MessageId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let uuid = Uuid::try_parse(text)
            .map_err(|_| Error::invalid(format_args!("a message id must be a UUID, got {text:?}")))?;
        let (queue, sequence) = uuid.as_u64_pair();
        Ok(Self { queue: QueueId(queue), sequence })
    }
}

impl Serialize for MessageId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(self.encode_into(&mut [0; 36]))
        } else {
            (self.queue, self.sequence).serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for MessageId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
        } else {
            Deserialize::deserialize(deserializer).map(|(queue, sequence)| Self { queue, sequence })
        }
    }
}

#[cfg(feature = "openapi")]
impl utoipa::PartialSchema for MessageId {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        use utoipa::openapi::{ObjectBuilder, SchemaFormat, Type};
        ObjectBuilder::new().schema_type(Type::String).format(Some(SchemaFormat::Custom("uuid".into()))).into()
    }
}

#[cfg(feature = "openapi")]
impl utoipa::ToSchema for MessageId {}
