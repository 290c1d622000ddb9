use std::{fmt, ops::Deref, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Content, DeathReason, MessageId, Receipt};
use crate::{Timestamp, time::seconds};

/// A message in a queue. It dereferences to its [`Content`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StoredMessage {
    /// The message's id.
    pub id: MessageId,
    /// The body and its metadata.
    pub content: Arc<Content>,
    /// Messages with a higher priority are delivered first.
    pub priority: u8,
    /// Whether the store may lose it in a restart.
    pub transient: bool,
    /// The current state.
    pub state: MessageState,
    /// The time of the push to this queue.
    pub enqueued_at: Timestamp,
    /// The time at which its delay or its timed lease ends.
    pub due_at: Option<Timestamp>,
    /// The message's own expiry. The queue's retention period can expire it earlier.
    pub expires_at: Option<Timestamp>,
    /// The time of the first delivery.
    pub first_delivered_at: Option<Timestamp>,
    /// The delivery count, failure count and last error.
    pub delivery_state: DeliveryState,
    /// The lease token of the last delivery. It is 0 when read through a server.
    pub(crate) token: u64,
}

impl StoredMessage {
    /// Returns the last error in this queue, or else the error or reason with which it was dead-lettered.
    pub fn get_last_error(&self) -> Option<&str> {
        let get_death_error = || self.death().map(|death| death.error.as_deref().unwrap_or(death.reason.as_str()));
        self.delivery_state.last_error.as_deref().or_else(get_death_error)
    }

    pub(crate) fn build_receipt(&self, token: u64, issued_at: Timestamp) -> Receipt {
        let DeliveryState { deliveries, failures, .. } = self.delivery_state;
        Receipt { id: self.id, token, deliveries, failures, issued_at }
    }
}

impl Deref for StoredMessage {
    type Target = Content;

    fn deref(&self) -> &Content {
        &self.content
    }
}

/// A message's delivery count, failure count and last error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeliveryState {
    /// The number of deliveries.
    pub deliveries: u32,
    /// The number of deliveries that failed.
    pub failures: u32,
    /// The last recorded error. In a change, `None` keeps the stored one.
    pub last_error: Option<Arc<str>>,
    /// Set while the message waits for a missing dead-letter queue.
    #[serde(rename = "doomed")]
    pub(crate) pending_dead_letter_reason: Option<DeathReason>,
}

impl DeliveryState {
    /// Creates a state with these counts and no error.
    pub fn new(deliveries: u32, failures: u32) -> Self {
        Self { deliveries, failures, last_error: None, pending_dead_letter_reason: None }
    }
}

/// The state of a message in its queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum MessageState {
    /// Waiting for a consumer, or for earlier messages of its ordered group.
    #[default]
    Ready,
    /// Waiting for its delay or backoff to end.
    Delayed,
    /// Under a lease.
    InFlight,
}

impl MessageState {
    /// Returns the name of the state in a user interface.
    #[doc(hidden)]
    pub fn get_label(self) -> &'static str {
        match self {
            Self::Ready => "Ready",
            Self::InFlight => "In progress",
            Self::Delayed => "Delayed",
        }
    }
}

impl fmt::Display for MessageState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The event that ends a lease that is never settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LeaseKind {
    /// Its deadline, which survives a restart. Lease expiry counts as a failure.
    Timed,
    /// The exit of this process, which runs the handler. That counts as a failure.
    Worker,
    /// The exit of this process, which only forwards the message to a client. That does not count as a failure.
    Relay,
}

/// A queue's message counts by state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Counts {
    /// Waiting for a consumer.
    pub ready: u64,
    /// Waiting for their delay or backoff to end.
    pub delayed: u64,
    /// Under a lease.
    pub in_flight: u64,
    /// In the queue's dead-letter queue.
    pub dead: u64,
    /// The size of the ready, delayed and in-flight messages.
    pub bytes: u64,
    /// The time since the oldest ready message first became ready.
    #[serde(rename = "oldest_ready_seconds", with = "seconds::optional")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<f64>, minimum = 0))]
    pub oldest_ready: Option<Duration>,
}

impl Counts {
    /// Returns the sum of `ready`, `delayed` and `in_flight`.
    pub fn get_total(&self) -> u64 {
        self.ready + self.delayed + self.in_flight
    }
}
