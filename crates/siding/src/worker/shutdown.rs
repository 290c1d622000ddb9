//! Graceful shutdown of workers. `runner.rs` releases the message of a handler that is aborted here.

use std::time::Duration;

use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// Stops a set of workers together.
#[derive(Clone, Default)]
pub(crate) struct Supervisor {
    pub(super) stop: CancellationToken,
    pub(super) abort: CancellationToken,
    pub(super) drivers: TaskTracker,
}

impl Supervisor {
    pub(super) fn create_child(&self) -> Self {
        Self { stop: self.stop.child_token(), abort: self.abort.child_token(), drivers: TaskTracker::new() }
    }

    /// Stops the workers, and aborts the handlers that are still running after `timeout`.
    pub async fn shutdown(&self, timeout: Duration) {
        self.stop.cancel();
        self.drivers.close();
        if tokio::time::timeout(timeout, self.drivers.wait()).await.is_err() {
            self.abort.cancel();
            self.drivers.wait().await;
        }
    }
}

/// A running worker. Dropping this handle leaves it running.
pub struct Worker(pub(super) Supervisor);

impl Worker {
    /// Stops reserving messages, and waits up to `timeout` for running handlers. Those still running are then dropped,
    /// and their messages are released immediately without counting a failure.
    pub async fn shutdown(self, timeout: Duration) {
        self.0.shutdown(timeout).await;
    }

    /// Waits until the worker stops by itself: its queue was deleted, its source closed or denied access, or its
    /// webhook got a 410 response.
    pub async fn wait_until_stopped(&self) {
        self.0.drivers.wait().await;
    }
}
