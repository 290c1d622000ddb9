use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Header, Headers, MessageId, binary};
use crate::{
    Error, Result, Timestamp, format_serde_message,
    limits::{FREE_METADATA_BYTES, MAX_KEY_BYTES, MAX_MESSAGE_BYTES},
};

/// The immutable part of a message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Content {
    /// The payload.
    pub body: Bytes,
    /// The metadata, or `None` if it is empty. Messages with equal metadata can share it.
    pub meta: Option<Arc<Meta>>,
}

static EMPTY_META: Meta =
    Meta { headers: Headers::new(), group: None, key: None, route: None, envelope: None, deaths: Vec::new() };

impl Content {
    /// Creates the content of a message. Empty `meta` needs no allocation.
    pub fn new(body: Bytes, meta: Meta) -> Self {
        Self { body, meta: (meta != EMPTY_META).then(|| Arc::new(meta)) }
    }

    /// The payload.
    #[inline]
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// The payload as UTF-8 text.
    pub fn text(&self) -> Result<&str> {
        std::str::from_utf8(&self.body).map_err(|error| Error::invalid(format_args!("the body is not text: {error}")))
    }

    /// The payload, decoded from JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body)
            .map_err(|error| Error::invalid(format_args!("the body does not decode: {}", format_serde_message(&error))))
    }

    /// Returns the metadata.
    #[inline]
    pub fn get_meta(&self) -> &Meta {
        self.meta.as_deref().unwrap_or(&EMPTY_META)
    }

    /// Returns the metadata for modification, copying it if it is shared.
    pub fn get_meta_mut(&mut self) -> &mut Meta {
        Arc::make_mut(self.meta.get_or_insert_default())
    }

    /// All headers.
    #[inline]
    pub fn get_headers(&self) -> &Headers {
        &self.get_meta().headers
    }

    /// Returns the header `name`.
    #[inline]
    pub fn get_header(&self, name: &str) -> Option<&Header> {
        self.get_headers().get(name)
    }

    /// The group that the message was pushed in.
    pub fn get_group(&self) -> Option<&str> {
        self.get_meta().group.as_deref()
    }

    /// Returns the record of the message's most recent dead-lettering.
    pub fn death(&self) -> Option<&Death> {
        self.get_meta().deaths.first()
    }

    /// The bytes that count towards limits: the body, and metadata beyond [`FREE_METADATA_BYTES`].
    #[inline]
    pub fn get_size(&self) -> u64 {
        let meta_bytes = self.meta.as_ref().map_or(0, |meta| meta.get_size().saturating_sub(FREE_METADATA_BYTES));
        (self.body.len() + meta_bytes) as u64
    }

    /// Checks only what every store needs to persist it, and none of the limits that admit a new message to a queue.
    #[doc(hidden)]
    pub fn validate_structure(&self) -> Result<()> {
        let size = self.get_size();
        if size > MAX_MESSAGE_BYTES {
            return Err(Error::TooLarge { size, limit: MAX_MESSAGE_BYTES });
        }
        self.get_meta().validate_meta()
    }
}

/// A message's metadata.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Meta {
    /// Typed values by name.
    pub headers: Headers,
    /// The message group. An ordered queue delivers each group in order; other queues serve groups round-robin.
    pub group: Option<Arc<str>>,
    /// The deduplication key.
    pub key: Option<Key>,
    /// The exchange and routing keys that the message was published with.
    pub route: Option<Route>,
    /// Protocol-specific properties.
    pub envelope: Option<Envelope>,
    /// One record for each source queue and reason of dead-lettering, most recent first.
    pub deaths: Vec<Death>,
}

impl Meta {
    fn get_size(&self) -> usize {
        // An envelope repeats the headers in its protocol's own types, so only the larger counts.
        Header::get_table_size(&self.headers).max(self.envelope.as_ref().map_or(0, |envelope| envelope.data.len()))
            + self.group.as_ref().map_or(0, |group| group.len())
            + self.key.as_ref().map_or(0, |key| key.as_str().len())
    }

    /// Returns the size of the headers, as [`MAX_HEADER_BYTES`](crate::limits::MAX_HEADER_BYTES) counts it.
    pub fn get_header_bytes(&self) -> usize {
        Header::get_table_size(&self.headers)
    }

    pub(crate) fn validate_meta(&self) -> Result<()> {
        for (parameter, value) in [("group", self.group.as_deref()), ("key", self.key.as_ref().map(Key::as_str))] {
            let Some(value) = value else { continue };
            if value.is_empty() || value.len() > MAX_KEY_BYTES {
                return Err(Error::invalid(format_args!(
                    "{parameter} must be 1 to {MAX_KEY_BYTES} bytes, got {} bytes",
                    value.len()
                )));
            }
            if value.contains('\0') {
                return Err(Error::invalid(format_args!("{parameter} must not contain NUL, got {value:?}")));
            }
        }
        self.headers.iter().try_for_each(|(name, header)| header.validate_header(name, 1))
    }
}

/// A key that makes a later push with the same key a duplicate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Key {
    /// Applies for the queue's dedupe window, even after the first message is deleted.
    Dedupe(Arc<str>),
    /// Applies while the first message is waiting or in flight.
    Unique(Arc<str>),
}

impl Key {
    /// The key itself.
    pub fn as_str(&self) -> &str {
        let (Self::Dedupe(key) | Self::Unique(key)) = self;
        key
    }

    /// Returns the name of the key's variant in a user interface.
    #[doc(hidden)]
    pub fn get_label(&self) -> &'static str {
        match self {
            Self::Dedupe(_) => "Dedupe key",
            Self::Unique(_) => "Unique key",
        }
    }

    /// Whether the key of a message that is still in its queue makes a push at `now` a duplicate.
    #[doc(hidden)]
    pub fn is_active(&self, enqueued_at: Timestamp, dedupe_window: Duration, now: Timestamp) -> bool {
        match self {
            Self::Dedupe(_) => enqueued_at + dedupe_window > now,
            Self::Unique(_) => true,
        }
    }
}

/// The exchange and routing keys of a published message.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Route {
    /// The exchange; the empty name routes by queue name.
    pub exchange: String,
    /// The routing key, followed by any CC keys.
    pub keys: Vec<String>,
}

/// Protocol-specific properties, which are opaque to the engine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Envelope {
    /// The protocol whose adapter can decode `data`.
    pub protocol: String,
    /// The properties, in that protocol's encoding.
    #[serde(with = "binary")]
    #[cfg_attr(feature = "openapi", schema(value_type = String, format = Byte))]
    pub data: Bytes,
}

/// The record of a message's dead-lettering.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Death {
    /// The name of the source queue.
    pub queue: String,
    /// The message's id in the source queue.
    pub id: MessageId,
    /// The reason for dead-lettering.
    pub reason: DeathReason,
    /// The last error recorded in the source queue.
    pub error: Option<String>,
    /// The delivery count in the source queue.
    pub deliveries: u32,
    /// The number of times that it was dead-lettered from this queue for this reason.
    pub count: u32,
    /// The time of the push to the source queue.
    pub enqueued_at: Timestamp,
    /// The time of the first delivery from the source queue.
    pub first_delivered_at: Option<Timestamp>,
    /// The time of dead-lettering.
    pub died_at: Timestamp,
    /// The route by which it reached the source queue.
    pub route: Option<Route>,
}

/// The reason why a message was dead-lettered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum DeathReason {
    /// It exceeded `max_redeliveries`.
    DeliveryLimit,
    /// A consumer rejected it.
    Rejected,
    /// It reached its expiry, or the queue's retention period.
    Expired,
    /// It was the oldest in a queue that was over its limit.
    Overflow,
}

impl DeathReason {
    /// Returns the name that is used in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::DeliveryLimit => "delivery_limit",
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::Overflow => "overflow",
        }
    }
}
