use std::time::Instant;

use futures_util::{FutureExt, future::BoxFuture};
use siding_core::format_error_chain;
use tower::{BoxError, Layer, Service};
use tracing::Instrument;

use crate::{Job, Outcome};

/// Runs each job in a `tracing` span with its queue, id and attempt, and logs its outcome. Bodies and
/// headers are not logged.
#[derive(Clone, Copy, Debug, Default)]
pub struct Logging;

/// The service that [`Logging`] creates.
#[derive(Clone, Debug)]
pub struct LoggingService<S> {
    inner: S,
}

impl<S> Layer<S> for Logging {
    type Service = LoggingService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LoggingService { inner }
    }
}

impl<S> Service<Job> for LoggingService<S>
where
    S: Service<Job, Response = Outcome, Error: Into<BoxError>, Future: Send + 'static>,
{
    super::delegate_poll_ready!();
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn call(&mut self, job: Job) -> Self::Future {
        let span = tracing::info_span!("job", queue = job.get_queue_name(), id = %job.id, attempt = job.get_attempt());
        let started_at = Instant::now();
        let future = span.in_scope(|| self.inner.call(job));
        let logged = async move {
            let result = future.await.map_err(Into::into);
            let duration = started_at.elapsed();
            match &result {
                Ok(Outcome::Done) => tracing::info!(?duration, "done"),
                Ok(Outcome::Defer(delay)) => tracing::info!(?duration, ?delay, "deferred"),
                Ok(Outcome::Reject(error)) => tracing::warn!(?duration, error, "rejected"),
                Err(error) => tracing::warn!(?duration, error = format_error_chain(&**error), "failed"),
            }
            result
        };
        logged.instrument(span).boxed()
    }
}
