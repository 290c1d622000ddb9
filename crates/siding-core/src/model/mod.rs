//! The data types that protocol adapters, the engine and stores share.

mod binary;
mod content;
mod header;
mod id;
pub mod json_fields;
mod message;
mod new_message;
mod receipt;
mod settings;
mod stored;

pub use content::{Content, Death, DeathReason, Envelope, Key, Meta, Route};
pub use header::{Header, Headers};
pub use id::{MessageId, QueueId};
pub use json_fields::{Base64, Seconds};
pub use message::{Message, Pushed};
pub use new_message::NewMessage;
pub use receipt::Receipt;
pub(crate) use receipt::ReceiptKey;
pub use settings::{Backoff, DeadLetterTarget, Overflow, QueueSettings, Quota, Rate};
pub use stored::{Counts, DeliveryState, LeaseKind, MessageState, StoredMessage};
