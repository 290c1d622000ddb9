//! Requests that select messages, and their results.

use std::time::Duration;

use crate::{Counts, DeliveryState, LeaseKind, MessageId, MessageState, QueueId, StoredMessage, Timestamp};

/// A request to lease messages.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// The queue.
    pub queue: QueueId,
    /// The maximum number of messages.
    pub max_messages: usize,
    /// No further message is added once the result has this many bytes.
    pub max_bytes: u64,
    /// The kind of lease.
    pub lease_kind: LeaseKind,
    /// The duration of a timed lease.
    pub lease_duration: Duration,
    /// In an ordered queue, whether to also lease the ready messages that follow a group's first.
    pub batch_by_group: bool,
    /// Whether to claim even if a message is [overdue](super::Store::list_overdue).
    pub ignore_overdue: bool,
}

/// The result of a [`Claim`].
#[derive(Clone, Debug, Default)]
pub struct Claimed {
    /// The leased messages, in order of delivery.
    pub messages: Vec<StoredMessage>,
    /// The lease token. It is never 0, and no message gets the same one twice.
    pub token: u64,
    /// Whether another claim could return more messages. If not, the store notifies its watcher when one could.
    pub has_more: bool,
    /// Whether nothing was claimed because an overdue message could be first in the delivery order.
    pub has_overdue: bool,
    /// The store's time at the claim.
    pub claimed_at: Timestamp,
}

/// A request to read messages.
#[derive(Clone, Debug)]
pub struct Browse {
    /// The queue.
    pub queue: QueueId,
    /// The messages to read.
    pub scope: Scope,
    /// The maximum number of messages.
    pub max_messages: usize,
    /// No further message is added once the result has this many bytes.
    pub max_bytes: u64,
}

/// Which messages to read.
#[derive(Clone, Debug)]
pub enum Scope {
    /// The messages with these sequence numbers, which are in ascending order.
    Exactly(Vec<u64>),
    /// The messages after a sequence number.
    After {
        /// The exclusive lower bound, or 0.
        sequence: u64,
        /// Only messages in this state.
        state: Option<MessageState>,
    },
}

/// The message counts of one queue, as a store reports them.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueCounts {
    /// The counts. The engine fills in `dead`.
    pub counts: Counts,
    /// Whether a message is [overdue](super::Store::list_overdue), so that the counts are about to change.
    pub has_overdue: bool,
}

/// Messages that need a state transition.
#[derive(Clone, Debug, Default)]
pub struct Overdue {
    /// One batch of them. There can be more.
    pub messages: Vec<OverdueMessage>,
    /// The time at which the next message becomes due, unless the store notifies its watcher earlier.
    pub next_due_at: Option<Timestamp>,
}

/// A message that needs a state transition.
#[derive(Clone, Debug)]
pub struct OverdueMessage {
    /// The message.
    pub id: MessageId,
    /// The lease token of its last delivery.
    pub token: u64,
    /// Its delivery state.
    pub delivery_state: DeliveryState,
    /// The reason why it is overdue.
    pub reason: OverdueReason,
}

/// The reason why a message needs a state transition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverdueReason {
    /// Its lease expired, or the process that held it exited.
    LeaseExpired(LeaseKind),
    /// It reached its expiry or its queue's retention period.
    Expired,
    /// It is the oldest in a `drop_oldest` queue that exceeds its limit.
    Overflow,
}
