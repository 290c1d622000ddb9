use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use tower::{BoxError, Layer, Service};

use crate::{Job, Outcome};

/// Fails a handler that exceeds a timeout. An async handler is dropped. A blocking one keeps running, and counts
/// towards the worker's concurrency until it returns.
#[derive(Clone, Copy, Debug)]
pub struct Timeout(Duration);

impl Timeout {
    /// Creates a layer that allows each job to run for `limit`.
    pub fn new(limit: Duration) -> Self {
        Self(limit)
    }
}

/// The error of a handler that exceeded its timeout.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the handler ran for more than {0:?}")]
pub struct TimedOut(pub Duration);

/// The service that [`Timeout`] creates.
#[derive(Clone, Debug)]
pub struct TimeoutService<S> {
    inner: S,
    limit: Duration,
}

impl<S> Layer<S> for Timeout {
    type Service = TimeoutService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        TimeoutService { inner, limit: self.0 }
    }
}

impl<S> Service<Job> for TimeoutService<S>
where
    S: Service<Job, Response = Outcome, Error: Into<BoxError>, Future: Send + 'static>,
{
    super::delegate_poll_ready!();
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn call(&mut self, job: Job) -> Self::Future {
        let limit = self.limit;
        let future = self.inner.call(job);
        async move { tokio::time::timeout(limit, future).await.map_err(|_| TimedOut(limit))?.map_err(Into::into) }
            .boxed()
    }
}
