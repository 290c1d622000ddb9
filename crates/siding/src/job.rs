//! The request and response types of a handler, which middleware and workers share.

use std::{
    ops::Deref,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::StoredMessage;

/// One delivery, as middleware and handlers see it. It dereferences to its [`StoredMessage`].
#[derive(Clone, Debug)]
pub struct Job {
    pub(crate) message: StoredMessage,
    pub(crate) context: Arc<JobContext>,
}

/// The state that all jobs of a worker share.
#[derive(Debug)]
pub(crate) struct JobContext {
    pub queue: String,
    pub stop: CancellationToken,
    /// A blocking handler cannot be cancelled, so it keeps its permit after a timeout.
    pub thread_permits: Arc<Semaphore>,
    /// Weak, because a job that a handler keeps must not keep the worker's source open.
    #[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
    pub retry_delays: Option<Weak<dyn RetryDelays>>,
}

/// A worker's backoff function, or else its queue's backoff.
#[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
pub(crate) trait RetryDelays: Send + Sync {
    /// Returns the delay that follows a failure of `attempt`, if it is known.
    fn get_retry_delay(&self, attempt: u32) -> BoxFuture<'static, Option<Duration>>;
}

impl Job {
    /// Creates a job that belongs to no worker, for the test kit.
    pub(crate) fn new_detached(queue: &str, message: StoredMessage) -> Self {
        let context = JobContext {
            queue: queue.to_owned(),
            stop: CancellationToken::new(),
            thread_permits: Arc::new(Semaphore::new(1)),
            retry_delays: None,
        };
        Self { message, context: Arc::new(context) }
    }

    /// Returns the name of the job's queue.
    pub fn get_queue_name(&self) -> &str {
        &self.context.queue
    }

    /// Returns the attempt number: the failure count plus 1. A deferral does not increase it.
    #[inline]
    pub fn get_attempt(&self) -> u32 {
        self.delivery_state.failures.saturating_add(1)
    }

    /// Returns the worker's shutdown signal.
    pub fn get_shutdown_signal(&self) -> Shutdown {
        Shutdown(self.context.stop.clone())
    }
}

#[cfg(feature = "webhooks")]
impl Job {
    /// Returns the delay before the retry if this attempt fails, if it is known.
    pub(crate) async fn get_retry_delay(&self) -> Option<Duration> {
        let delay = self.context.retry_delays.as_ref()?.upgrade()?.get_retry_delay(self.get_attempt());
        delay.await
    }

    /// Makes the worker reserve no more messages, and stop when its running jobs have finished.
    pub(crate) fn stop_worker(&self) {
        self.context.stop.cancel();
    }
}

impl Deref for Job {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.message
    }
}

/// A handler's argument: the attempt number, which is the failure count plus 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt(pub u32);

/// A handler's argument: signals to a long-running handler that its worker is shutting down.
#[derive(Clone, Debug)]
pub struct Shutdown(CancellationToken);

impl Shutdown {
    /// Whether the worker is shutting down.
    pub fn is_requested(&self) -> bool {
        self.0.is_cancelled()
    }

    /// Waits until the worker starts shutting down.
    pub async fn wait_until_requested(&self) {
        self.0.cancelled().await;
    }
}

/// The settlement that a successful handler requests.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Deletes the message.
    Done,
    /// Releases the message after this delay, without counting a failure.
    Defer(Duration),
    /// Dead-letters the message with this error.
    Reject(String),
}

impl Outcome {
    /// Dead-letters the message with `error`.
    pub fn reject(error: impl std::fmt::Display) -> Self {
        Self::Reject(error.to_string())
    }
}
