//! A durable message queue inside your process.
//!
//! ```
//! use siding::{Message, Siding};
//! use std::time::Duration;
//!
//! # #[tokio::main] async fn main() -> siding::Result<()> {
//! let siding = Siding::open("memory").await?; // or "sqlite:queue.db", or "postgres://…"
//! let orders = siding.queue("orders").await?; // created on first use
//! orders.push("hello").await?;
//! orders.push(Message::new("urgent").priority(9).dedupe("order-17")).await?;
//!
//! let worker = orders.worker(async |order: String| println!("{order}")).concurrency(64).start();
//! orders.drain().await?;
//! worker.shutdown(Duration::from_secs(10)).await;
//! # siding.close().await }
//! ```
//!
//! Start at [`Siding`] and [`Queue`]. Handlers are described in [`worker`], and their layers in [`middleware`].
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `sqlite` (default) | The `sqlite:PATH` store |
//! | `cron` (default) | Cron schedules, and the time zone database that they need |
//! | `metrics` (default) | Prometheus metrics |
//! | `postgres` | The `postgres://` store, and pushes inside a tokio-postgres transaction |
//! | `sqlx` | Pushes inside a sqlx transaction |
//! | `remote` | `http://` and `https://`: the same API over a Siding server |
//! | `webhooks` | A handler that delivers messages to a URL |
//! | `opentelemetry` | Trace context propagation from the push to the handler |

mod api;
#[doc(hidden)]
pub mod internal;
mod job;
pub mod middleware;
#[cfg(feature = "remote")]
mod remote;
pub mod testing;
#[cfg(any(feature = "remote", feature = "webhooks"))]
mod tls;
mod trace;
#[cfg(feature = "webhooks")]
pub mod webhook;
mod wire;
pub mod worker;

/// Schedules, which push a message at a fixed interval or by a cron expression.
pub mod schedule {
    pub use siding_core::{
        Base64, NewMessage, Seconds,
        schedule::{Plan, Schedule, Timing},
    };
}

pub use api::{
    App, BrowseRequest, DeadLetters, Delivery, Queue, QueueRequest, ReserveMany, ReserveOne, Siding, SidingBuilder,
};
pub use bytes::Bytes;
pub use job::{Attempt, Job, Outcome, Shutdown};
pub use siding_core::{
    Backoff, Clock, Content, Counts, DeadLetterTarget, Death, DeathReason, DeliveryState, Envelope, Error, Header,
    Headers, Key, Limit, Message, MessageId, MessageState, Meta, Overflow, Pushed, QueueId, QueueSettings, Quota, Rate,
    Result, Route, StoredMessage, Timestamp, When,
    engine::{Filter, Page, Selection, Verdict},
    limits,
    schedule::Timing,
};
pub use tower::BoxError;
pub use worker::{Json, RetryAfter, State, Worker, blocking};
