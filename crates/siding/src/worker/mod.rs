//! Workers, which run a handler on each message of a queue.

mod builder;
mod driver;
mod handler;
mod runner;
mod shutdown;

use std::time::Duration;

use futures_util::future::BoxFuture;

pub use builder::WorkerBuilder;
pub use handler::{Blocking, FromJob, Handler, HandlerService, IntoOutcome, Json, RetryAfter, State, blocking};
#[cfg(feature = "webhooks")]
pub(crate) use runner::NotProcessed;
pub(crate) use runner::convert_to_verdict;
pub(crate) use shutdown::Supervisor;
pub use shutdown::Worker;

pub use crate::job::{Attempt, Job, Outcome, Shutdown};
#[cfg(feature = "metrics")]
use crate::middleware::Metrics;
use crate::{Backoff, Result, StoredMessage, Verdict};

/// The source of a worker's messages, which reserves and settles them in batches.
pub trait Source: Send + Sync + 'static {
    /// Identifies one delivery.
    type Lease: Clone + Send + 'static;

    /// Returns the queue's name, for logs.
    fn get_queue_name(&self) -> &str;

    /// Waits for messages and reserves up to `max`. The future must be cancellation-safe. An error
    /// that is not [retryable](crate::Error::is_retryable) stops the worker.
    fn reserve_messages(&self, max: usize) -> impl Future<Output = Result<Vec<(Self::Lease, StoredMessage)>>> + Send;

    /// Settles messages, and returns the verdicts that failed with a retryable error.
    fn settle_messages(
        &self,
        verdicts: Verdicts<Self::Lease>,
    ) -> impl Future<Output = Verdicts<Self::Lease>> + Send + use<Self>;

    /// Returns the lease duration if leases are timed. The worker then extends them while the handler runs.
    fn get_lease_duration(&self) -> Option<Duration> {
        None
    }

    /// Returns the backoff that the source applies to a failed message, if it is known.
    fn get_backoff(&self) -> BoxFuture<'static, Option<Backoff>> {
        Box::pin(std::future::ready(None))
    }

    /// Returns the layer whose histogram records the handlers' durations.
    #[cfg(feature = "metrics")]
    fn get_metrics(&self) -> Metrics {
        Metrics::new()
    }
}

/// Deliveries with their verdicts.
pub type Verdicts<L> = Vec<(L, Verdict)>;
