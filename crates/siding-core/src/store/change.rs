//! The items of a commit, and their results.

use std::time::Duration;

use smallvec::SmallVec;

use crate::{DeliveryState, Message, MessageId, Pushed, QueueId};

/// The items of one call. A single item needs no allocation.
pub type Batch<T> = SmallVec<[T; 1]>;

/// One item of a commit.
#[derive(Clone, Debug)]
pub enum Change {
    /// Stores a message, unless it is a duplicate or would exceed a limit.
    Push(Push),
    /// Applies an action to a message, if the precondition holds.
    Settle {
        /// The message.
        id: MessageId,
        /// The condition that the stored message must meet.
        precondition: Precondition,
        /// The action.
        action: Action,
    },
    /// Deletes a queue's waiting messages and clears its dedupe keys.
    Purge {
        /// The queue.
        queue: QueueId,
        /// Whether leased messages are deleted too.
        in_flight: bool,
    },
}

/// A message and its target queue.
#[derive(Clone, Debug)]
pub struct Push {
    /// The queue.
    pub queue: QueueId,
    /// The message.
    pub message: Message,
    /// Whether limits and keys apply.
    pub mode: PushMode,
}

/// How a push treats limits and the message's dedupe or unique key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PushMode {
    /// Stores nothing if the key is in use or a limit would be exceeded.
    Checked,
    /// Always stores the message, because it has already been accepted once. Its key is ignored.
    Forced,
    /// As `Forced`, and acquires the key if it is free. Otherwise the result is [`Applied::PushedWithoutKey`].
    ForcedWithKey,
}

/// The condition that a stored message must meet for a change to apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precondition {
    /// Its last delivery had this lease token; 0 means that it has had none. Fails with `LeaseLost`.
    Receipt(u64),
    /// As `Receipt`, and that lease is active. Fails with `LeaseEnded`.
    LeaseActive(u64),
    /// As `Receipt`, and that lease has expired but is not yet released. Fails with `LeaseEnded` or `InFlight`.
    LeaseExpired(u64),
    /// It is not leased. Fails with `InFlight`.
    Waiting,
    /// No condition.
    Any,
}

/// A change to a stored message.
#[derive(Clone, Debug)]
pub enum Action {
    /// Removes it.
    Delete,
    /// Ends its lease, and returns it to its original position in the delivery order.
    Release {
        /// The delay before it becomes ready.
        delay: Duration,
        /// Its new delivery state.
        delivery_state: DeliveryState,
    },
    /// Sets a timed lease, and keeps the lease token.
    SetLease {
        /// The time from now until lease expiry.
        duration: Duration,
        /// Whether an existing later expiry is replaced.
        can_shorten: bool,
        /// Its new delivery state, if that changes.
        delivery_state: Option<DeliveryState>,
    },
    /// Deletes it and applies these pushes as [`PushMode::Forced`]. If a target queue is missing, nothing changes.
    Move(Vec<Push>),
}

/// The result of a successful change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    /// The result of a push.
    Pushed(Pushed),
    /// A [`PushMode::ForcedWithKey`] push stored its message, but another message has its key.
    PushedWithoutKey(Pushed),
    /// A message was settled.
    Settled,
    /// This many messages were purged.
    Purged(u64),
}
