//! A high-level client for Amazon SQS and Siding servers, built on the official SQS SDK.
//!
//! ```no_run
//! # #[tokio::main] async fn main() -> siding_sqs::Result<()> {
//! let sqs = siding_sqs::Client::from_env().await?;
//! sqs.push("orders", "hello").await?; // by name; the queue is created on first use
//!
//! let orders = sqs.queue("orders");
//! if let Some(message) = orders.reserve().await? {
//!     println!("{}", message.body());
//!     message.delete().await?; // or message.defer()
//! }
//! let ready_count: u64 = orders.approximate_number_of_messages().await?;
//!
//! let worker = orders.worker(async |order: String| println!("{order}")).concurrency(64).start();
//! # Ok(()) }
//! ```
//!
//! The entry points are [`Client`] and [`Queue`]. Messages, errors, handlers and middleware come from [`siding`], so
//! the same code runs on an embedded queue and on SQS.
//!
//! | In a [`Message`] | On SQS |
//! | --- | --- |
//! | Body | Must be non-empty UTF-8 text |
//! | Text and bytes headers | `String` and `Binary` attributes |
//! | Number headers | `Number` attributes. A non-integer is received as [`Header::Decimal`]. |
//! | Any other header | JSON in a `String.json` attribute |
//! | Delay | Rounded up to whole seconds; the maximum is 15 minutes |
//! | Group | The message group. On a FIFO queue, messages without one share the group `default`. |
//! | Dedupe key | The deduplication id. Without one, a FIFO queue deduplicates only if it is content-based. |
//! | Priority, expiry, unique key | Unsupported: the push fails with [`Error::Invalid`] |

mod attributes;
mod client;
mod delivery;
mod error;
mod header;
mod push_all;
mod queue;
mod reserve;
mod send_entry;
mod settle;
mod source;

pub use attributes::{Attributes, RedrivePolicy};
pub use aws_sdk_sqs as sdk;
pub use client::{Client, ClientBuilder};
pub use delivery::Delivery;
pub use queue::Queue;
pub use reserve::{ReserveMany, ReserveOne};
pub use send_entry::Pushed;
pub use siding::{
    self, Attempt, Error, Header, Job, Json, Message, Outcome, Result, RetryAfter, Shutdown, State, Timestamp, Worker,
    blocking, middleware,
};
pub use source::QueueSource;

use std::time::Duration;

/// The SQS limit on the number of messages in one request or response.
const MAX_BATCH_MESSAGES: usize = 10;
/// The limit on concurrent requests for one `push_all`, or for one reserve of a worker.
const MAX_CONCURRENT_REQUESTS: usize = 32;

/// SQS durations are whole seconds. Rounding up ensures that no message becomes visible early.
fn round_up_to_seconds(duration: Duration) -> i32 {
    duration.as_secs_f64().ceil() as i32
}
