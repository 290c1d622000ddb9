//! Tower layers for workers. Any other layer whose service takes a [`Job`](crate::Job) works too.
//!
//! Every worker already has [`CatchPanic`], and records its durations in the queue's metrics.

mod catch_panic;
mod logging;
#[cfg(feature = "metrics")]
mod metrics;
mod timeout;

pub use catch_panic::{CatchPanic, CatchPanicService, Panicked};
pub use logging::{Logging, LoggingService};
#[cfg(feature = "metrics")]
pub use metrics::{Metrics, MetricsService};
pub use timeout::{TimedOut, Timeout, TimeoutService};

/// Defines a service's response and error types, and a `poll_ready` that delegates to `self.inner`.
macro_rules! delegate_poll_ready {
    () => {
        type Response = $crate::Outcome;
        type Error = tower::BoxError;

        fn poll_ready(&mut self, context: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), Self::Error>> {
            self.inner.poll_ready(context).map_err(Into::into)
        }
    };
}
use delegate_poll_ready;
