//! The limits that apply on every store.

use std::time::Duration;

/// The default of a queue's `max_message_bytes`.
pub const DEFAULT_MAX_MESSAGE_BYTES: u64 = 16 << 20;
/// The maximum of a queue's `max_message_bytes`.
pub const MAX_MESSAGE_BYTES: u64 = 128 << 20;
/// Headers and other metadata count towards a message's size beyond this many bytes.
pub const FREE_METADATA_BYTES: usize = 256;
/// The maximum size of a message's headers. AMQP sends them in one frame of 128 KiB, with the other properties.
pub const MAX_HEADER_BYTES: usize = 120 << 10;
/// The maximum length of a queue or app name, in bytes: AMQP's 255, plus space for a dead-letter suffix.
pub const MAX_NAME_BYTES: usize = 320;
/// The maximum length of a group, dedupe key or unique key, in bytes.
pub const MAX_KEY_BYTES: usize = 512;
/// The maximum nesting depth of lists and tables in a header.
pub const MAX_HEADER_DEPTH: usize = 32;
/// A recorded error is truncated to this many bytes.
pub const MAX_ERROR_BYTES: usize = 4096;
/// The maximum number of death records per message. Beyond it, the second-oldest record is removed.
pub const MAX_DEATHS: usize = 64;
/// The maximum number of messages that one reserve or browse returns.
pub const MAX_BATCH_MESSAGES: usize = 10_000;
/// A reserve or browse adds no further message once its result has this many bytes.
pub const MAX_BATCH_BYTES: u64 = 16 << 20;
/// The maximum delay, lease, window or retention: 100 years.
pub const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
