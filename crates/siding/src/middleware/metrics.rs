use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Instant,
};

use prometheus_client::metrics::histogram::Histogram;
use siding_core::engine::create_duration_histogram;
use tower::{BoxError, Layer, Service};

use crate::{Job, Outcome};

/// Records the duration of each job in a Prometheus histogram.
///
/// Every worker already records in its queue's histogram, which [`Siding::metrics`](crate::Siding::metrics) reports.
/// Add this layer to measure one worker separately, in your own registry.
#[derive(Clone, Debug)]
pub struct Metrics(Histogram);

impl Metrics {
    /// Creates a layer with a new histogram, whose buckets range from 1 millisecond to 17 minutes.
    pub fn new() -> Self {
        Self(create_duration_histogram())
    }

    /// Returns the histogram of durations in seconds. Clones share it.
    pub fn get_durations(&self) -> Histogram {
        self.0.clone()
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

impl From<Histogram> for Metrics {
    fn from(durations: Histogram) -> Self {
        Self(durations)
    }
}

/// The service that [`Metrics`] creates.
#[derive(Clone, Debug)]
pub struct MetricsService<S> {
    inner: S,
    durations: Histogram,
}

impl<S> Layer<S> for Metrics {
    type Service = MetricsService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        MetricsService { inner, durations: self.get_durations() }
    }
}

impl<S: Service<Job, Response = Outcome, Error: Into<BoxError>>> Service<Job> for MetricsService<S> {
    super::delegate_poll_ready!();
    type Future = TimedFuture<S::Future>;

    fn call(&mut self, job: Job) -> Self::Future {
        TimedFuture { started_at: Instant::now(), future: self.inner.call(job), durations: self.durations.clone() }
    }
}

pin_project_lite::pin_project! {
    /// The future of [`MetricsService`].
    pub struct TimedFuture<F> {
        started_at: Instant,
        #[pin]
        future: F,
        durations: Histogram,
    }
}

impl<F: Future<Output = Result<Outcome, E>>, E: Into<BoxError>> Future for TimedFuture<F> {
    type Output = Result<Outcome, BoxError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = ready!(this.future.poll(context));
        this.durations.observe(this.started_at.elapsed().as_secs_f64());
        Poll::Ready(result.map_err(Into::into))
    }
}
