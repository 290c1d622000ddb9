use std::fmt;

use serde::{Deserialize, Serialize};

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of a failed call. [`Error::is_retryable`] tells whether a retry can succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, setting or message is invalid. The text names the parameter.
    #[error("{0}")]
    Invalid(String),
    /// The message exceeds its queue's `max_message_bytes`.
    #[error("the message is {size} bytes, and the queue accepts at most {limit}")]
    TooLarge {
        /// The size of the message in bytes.
        size: u64,
        /// The queue's `max_message_bytes`.
        limit: u64,
    },
    /// The push was refused and nothing was stored. Consumers keep working.
    #[error("the push was refused: {0}")]
    Full(Limit),
    /// The queue was never created, or has been deleted. The text names it, if its name is known.
    #[error("{}", .0.as_deref().unwrap_or("the queue does not exist"))]
    NoSuchQueue(Option<String>),
    /// The message was deleted, moved or purged, or has expired. The text names it, if its name is known.
    #[error("{}", .0.as_deref().unwrap_or("the message does not exist"))]
    NoSuchMessage(Option<String>),
    /// The message was delivered again, so the receipt is stale.
    #[error("the receipt is stale: the message has been delivered again")]
    LeaseLost,
    /// The lease has expired or was released, and the operation requires an active lease.
    #[error("the lease has ended")]
    LeaseEnded,
    /// The message is leased, and the operation requires a waiting message.
    #[error("the message is in flight")]
    InFlight,
    /// The text is not a receipt that this store issued for this queue.
    #[error("the receipt was not issued for this queue")]
    InvalidReceipt,
    /// A catalog document was modified after it was read. The text names it, if its name is known.
    #[error("{}", .0.as_deref().unwrap_or("catalog version conflict: a document was modified concurrently; retry the operation"))]
    Conflict(Option<String>),
    /// A bulk operation failed after it had changed some messages. Those changes are not rolled back.
    #[error("the operation stopped after {count} messages: {cause}")]
    Partial {
        /// The number of messages that were replayed or discarded.
        count: u64,
        /// The error that stopped the operation.
        cause: Box<Error>,
    },
    /// A remote server did not accept the credentials.
    #[error("{0}")]
    Denied(String),
    /// The store could not be opened.
    #[error("{0}")]
    Open(String),
    /// The store is temporarily unreachable or unwritable. A change that fails this way may still have been committed.
    #[error("the store is unavailable, and a retry may work: {0}")]
    Unavailable(String),
    /// `Siding::close` has been called.
    #[error("Siding has been closed")]
    Closed,
}

impl Error {
    /// Whether the same call can succeed later with the same arguments.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Full(_) | Self::Unavailable(_) | Self::Conflict(_) => true,
            Self::Partial { cause, .. } => cause.is_retryable(),
            _ => false,
        }
    }

    /// Returns the error's code in the native API. A partial failure has the code of its cause.
    pub fn get_code(&self) -> &'static str {
        match self {
            Self::Invalid(_) => "invalid",
            Self::TooLarge { .. } => "too_large",
            Self::Full(_) => "full",
            Self::NoSuchQueue(_) => "no_such_queue",
            Self::NoSuchMessage(_) => "no_such_message",
            Self::LeaseLost => "lease_lost",
            Self::LeaseEnded => "lease_ended",
            Self::InFlight => "in_flight",
            Self::InvalidReceipt => "invalid_receipt",
            Self::Conflict(_) => "conflict",
            Self::Partial { cause, .. } => cause.get_code(),
            Self::Denied(_) => "denied",
            Self::Open(_) | Self::Unavailable(_) | Self::Closed => "unavailable",
        }
    }

    /// The inverse of [`get_code`](Self::get_code), for errors that have no numeric fields. An unknown `code` gives
    /// [`Error::Invalid`].
    #[doc(hidden)]
    pub fn from_code(code: &str, text: String) -> Self {
        match code {
            "no_such_queue" => Self::NoSuchQueue(Some(text)),
            "no_such_message" => Self::NoSuchMessage(Some(text)),
            "lease_lost" => Self::LeaseLost,
            "lease_ended" => Self::LeaseEnded,
            "in_flight" => Self::InFlight,
            "invalid_receipt" => Self::InvalidReceipt,
            "conflict" => Self::Conflict(Some(text)),
            "denied" => Self::Denied(text),
            "unavailable" => Self::Unavailable(text),
            _ => Self::Invalid(text),
        }
    }

    #[doc(hidden)]
    #[cold]
    pub fn from_missing_queue(app: &str, name: &str) -> Self {
        Self::NoSuchQueue(Some(format!("queue {name:?} does not exist in app {app:?}")))
    }

    #[doc(hidden)]
    #[cold]
    pub fn from_missing_message(id: impl fmt::Display, queue_name: &str) -> Self {
        Self::NoSuchMessage(Some(format!("message {id} does not exist in queue {queue_name:?}")))
    }

    #[doc(hidden)]
    #[cold]
    pub fn from_missing_dead_letter(id: impl fmt::Display, queue_name: &str) -> Self {
        Self::NoSuchMessage(Some(format!("queue {queue_name:?} has no dead letter {id}")))
    }

    #[cold]
    pub(crate) fn from_conflict(kind: &str, name: &str) -> Self {
        let text = format!("catalog version conflict: {kind} {name:?} was modified concurrently; retry the operation");
        Self::Conflict(Some(text))
    }

    /// Wraps the error in [`Error::Partial`] if `count` messages were changed before it occurred.
    #[doc(hidden)]
    pub fn with_partial_count(self, count: u64) -> Self {
        if count == 0 { self } else { Self::Partial { count, cause: Box::new(self) } }
    }

    #[doc(hidden)]
    pub fn invalid(text: impl fmt::Display) -> Self {
        Self::Invalid(text.to_string())
    }
}

/// Formats `error` and its sources, separated by colons.
pub fn format_error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// The limit that a refused push would have exceeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum Limit {
    /// The queue's `max_messages`.
    #[error("the queue has reached its limit of messages (max_messages)")]
    Messages,
    /// The queue's `max_bytes`.
    #[error("the queue has reached its limit of bytes (max_bytes)")]
    Bytes,
    /// The [`Quota`](crate::Quota) that the queue shares with others.
    #[error("the queue's storage quota is exhausted")]
    Quota,
    /// The store's `max_memory_bytes`.
    #[error("the store has reached its memory limit")]
    Memory,
    /// The store's `min_free_disk_bytes`.
    #[error("the disk is nearly full")]
    Disk,
}
