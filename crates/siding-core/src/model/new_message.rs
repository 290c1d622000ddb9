use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Base64, Content, Headers, Message, Meta, Seconds,
    json_fields::{is_default, join_body, join_key, join_when, split_body, split_key, split_when},
};
use crate::{Error, Result, Timestamp};

/// A message to push, in its JSON form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewMessage {
    /// The body as text.
    #[serde(default, skip_serializing_if = "is_default")]
    pub body: Option<String>,
    /// The body as binary data.
    #[serde(default, skip_serializing_if = "is_default")]
    pub body_base64: Option<Base64>,
    /// Typed values by name.
    #[cfg_attr(feature = "openapi", schema(value_type = Object))]
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: Headers,
    /// Messages with a higher priority are delivered first.
    #[cfg_attr(feature = "openapi", schema(maximum = 255))]
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: u8,
    /// Delays the first delivery by this duration.
    #[serde(default, skip_serializing_if = "is_default")]
    pub delay_seconds: Option<Seconds>,
    /// Delays the first delivery until this time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deliver_at: Option<Timestamp>,
    /// Expires the message this long after the push.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expire_after_seconds: Option<Seconds>,
    /// Expires the message at this time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expire_at: Option<Timestamp>,
    /// The message group.
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<String>,
    /// Makes pushes with this key duplicates for the queue's dedupe window.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dedupe_key: Option<String>,
    /// Makes pushes with this key duplicates while this message is waiting or in flight.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unique_key: Option<String>,
    /// Allows a restart to lose the message.
    #[serde(default, skip_serializing_if = "is_default")]
    pub transient: bool,
}

impl TryFrom<NewMessage> for Message {
    type Error = Error;

    fn try_from(input: NewMessage) -> Result<Self> {
        let key = join_key(input.dedupe_key, input.unique_key)?;
        let meta = Meta { headers: input.headers, group: input.group.map(Arc::from), key, ..Meta::default() };
        Ok(Self {
            content: Content::new(join_body(input.body, input.body_base64)?, meta),
            priority: input.priority,
            deliver: join_when("`delay_seconds` and `deliver_at`", input.delay_seconds, input.deliver_at)?,
            expire: join_when("`expire_after_seconds` and `expire_at`", input.expire_after_seconds, input.expire_at)?,
            transient: input.transient,
            delivery_state: None,
        })
    }
}

impl From<&Message> for NewMessage {
    fn from(message: &Message) -> Self {
        let meta = message.content.get_meta();
        let (body, body_base64) = split_body(&message.content.body);
        let (dedupe_key, unique_key) = split_key(meta.key.as_ref());
        let (delay_seconds, deliver_at) = split_when(message.deliver);
        let (expire_after_seconds, expire_at) = split_when(message.expire);
        Self {
            body,
            body_base64,
            headers: meta.headers.clone(),
            priority: message.priority,
            delay_seconds,
            deliver_at,
            expire_after_seconds,
            expire_at,
            group: meta.group.as_deref().map(str::to_owned),
            dedupe_key,
            unique_key,
            transient: message.transient,
        }
    }
}
