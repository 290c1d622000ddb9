//! The engine and stores behind the `siding` crate.
//!
//! **This API is internal and can change in any release.** Applications depend on `siding`, which pins this crate to
//! an exact version and re-exports the types that they need.

pub mod engine;
mod error;
pub mod limits;
mod model;
mod random;
pub mod retry;
pub mod routing;
pub mod schedule;
mod serde_error;
pub mod store;
mod time;
#[cfg(feature = "tls")]
pub mod tls;

pub use error::{Error, Limit, Result, format_error_chain};
pub use model::{
    Backoff, Base64, Content, Counts, DeadLetterTarget, Death, DeathReason, DeliveryState, Envelope, Header, Headers,
    Key, LeaseKind, Message, MessageId, MessageState, Meta, NewMessage, Overflow, Pushed, QueueId, QueueSettings,
    Quota, Rate, Receipt, Route, Seconds, StoredMessage, json_fields,
};
pub use random::generate_random_u64;
pub use serde_error::{format_serde_error, format_serde_message};
pub use time::{Clock, Timestamp, When};
