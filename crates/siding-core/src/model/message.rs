use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Content, DeliveryState, Header, Key, MessageId};
use crate::{Error, Result, Timestamp, When};

/// A message to push. Text and bytes convert into one, so `queue.push("hello")` works too.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use = "a message does nothing until it is pushed"]
#[non_exhaustive]
pub struct Message {
    /// The body and its metadata.
    pub content: Content,
    /// Messages with a higher priority are delivered first.
    pub priority: u8,
    /// The time at which it becomes ready. With `None`, the queue's `delay` applies.
    pub deliver: Option<When>,
    /// The time at which it expires.
    pub expire: Option<When>,
    /// Whether it may be lost in a restart.
    pub transient: bool,
    /// The initial delivery state of an imported or dead-lettered message.
    pub delivery_state: Option<Box<DeliveryState>>,
}

impl Message {
    /// Creates a message with `body`.
    #[inline]
    pub fn new(body: impl Into<Bytes>) -> Self {
        Content { body: body.into(), meta: None }.into()
    }

    /// Creates a message whose body is `value` as JSON.
    pub fn json(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        let body = serde_json::to_vec(value);
        body.map(Self::new).map_err(|error| Error::invalid(format_args!("the body does not encode: {error}")))
    }

    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Header>) -> Self {
        self.content.get_meta_mut().headers.insert(name.into(), value.into());
        self
    }

    /// Sets the priority, which is 0 by default. Higher priorities are delivered first.
    pub fn priority(mut self, priority: u8) -> Self {
        self.priority = priority;
        self
    }

    /// Delays the first delivery by `delay`.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.deliver = Some(When::After(delay));
        self
    }

    /// Delays the first delivery until `time`.
    pub fn deliver_at(mut self, time: impl Into<Timestamp>) -> Self {
        self.deliver = Some(When::At(time.into()));
        self
    }

    /// Expires the message `lifetime` after the push.
    pub fn expire_after(mut self, lifetime: Duration) -> Self {
        self.expire = Some(When::After(lifetime));
        self
    }

    /// Expires the message at `time`.
    pub fn expire_at(mut self, time: impl Into<Timestamp>) -> Self {
        self.expire = Some(When::At(time.into()));
        self
    }

    /// Sets the message group. An ordered queue delivers each group in order; other queues serve groups round-robin.
    pub fn group(mut self, group: impl Into<Arc<str>>) -> Self {
        self.content.get_meta_mut().group = Some(group.into());
        self
    }

    /// Makes any push with the same key, within the queue's dedupe window, a duplicate. Replaces a unique key.
    pub fn dedupe(mut self, key: impl Into<Arc<str>>) -> Self {
        self.content.get_meta_mut().key = Some(Key::Dedupe(key.into()));
        self
    }

    /// Makes any push with the same key, while this message is waiting or in flight, a duplicate. Replaces a
    /// dedupe key.
    pub fn unique(mut self, key: impl Into<Arc<str>>) -> Self {
        self.content.get_meta_mut().key = Some(Key::Unique(key.into()));
        self
    }

    /// Allows the store not to persist the message, so a restart can lose it.
    pub fn transient(mut self) -> Self {
        self.transient = true;
        self
    }
}

impl From<Content> for Message {
    #[inline]
    fn from(content: Content) -> Self {
        Self { content, priority: 0, deliver: None, expire: None, transient: false, delivery_state: None }
    }
}

impl From<Bytes> for Message {
    fn from(body: Bytes) -> Self {
        Self::new(body)
    }
}

impl From<Vec<u8>> for Message {
    fn from(body: Vec<u8>) -> Self {
        Self::new(body)
    }
}

impl From<String> for Message {
    fn from(body: String) -> Self {
        Self::new(body)
    }
}

impl From<&[u8]> for Message {
    fn from(body: &[u8]) -> Self {
        Self::new(Bytes::copy_from_slice(body))
    }
}

impl<const N: usize> From<&[u8; N]> for Message {
    fn from(body: &[u8; N]) -> Self {
        body.as_slice().into()
    }
}

impl From<&str> for Message {
    fn from(body: &str) -> Self {
        body.as_bytes().into()
    }
}

impl From<&String> for Message {
    fn from(body: &String) -> Self {
        body.as_bytes().into()
    }
}

/// The result of an accepted push.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pushed {
    /// The message's id; for a duplicate, the first message's.
    pub id: MessageId,
    /// The store's time at the push.
    pub at: Timestamp,
    /// Whether the key matched an earlier message, in which case nothing was stored.
    pub duplicate: bool,
}

impl Pushed {
    #[doc(hidden)]
    pub fn new(id: MessageId, at: Timestamp, duplicate: bool) -> Self {
        Self { id, at, duplicate }
    }
}
