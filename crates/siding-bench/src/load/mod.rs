//! Load generators. They share the machine with the system under test, so they minimize their own CPU usage.

pub mod amqp;
mod amqp_wire;
pub mod feature;
pub mod fixed_rate;
pub mod http;
pub mod http_protocol;
pub mod library;
pub mod requests;
pub mod sigv4;

use std::time::Duration;

use anyhow::Result;

pub const DEFAULT_BODY_BYTES: usize = 100;
/// The resolution of Tokio's timer.
const TIMER_RESOLUTION: Duration = Duration::from_millis(1);
const MAX_BACKLOG_BYTES: u64 = 256 << 20;
const MAX_BACKLOG_MESSAGES: u64 = 200_000;

#[derive(Clone, Copy)]
pub struct LoadSize {
    pub body_bytes: usize,
    /// The number of pushing tasks, of HTTP connections, or of unconfirmed publishes per AMQP publisher.
    pub client_count: usize,
    pub queue_count: usize,
}

impl LoadSize {
    /// One queue, with bodies of the default size.
    pub const fn from_client_count(client_count: usize) -> Self {
        Self { body_bytes: DEFAULT_BODY_BYTES, client_count, queue_count: 1 }
    }

    /// Returns the number of unconsumed messages above which producers pause.
    fn get_max_backlog(self) -> u64 {
        (MAX_BACKLOG_BYTES / self.body_bytes as u64).min(MAX_BACKLOG_MESSAGES)
    }
}

/// Returns `byte_count` seeded random alphanumeric characters, which no protocol needs to escape.
pub fn generate_text(byte_count: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(0);
    std::iter::repeat_with(|| rng.alphanumeric()).take(byte_count).collect()
}

/// Runs all connections of `load` on a single-threaded runtime, to avoid cross-thread wakeups.
pub async fn run_single_threaded<T: Send + 'static>(
    load: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let task = tokio::task::spawn_blocking(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(tokio::task::unconstrained(load()))
    });
    task.await?
}
