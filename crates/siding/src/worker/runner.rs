//! Runs one job on its own task, and reports its verdict to the driver.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use siding_core::format_error_chain;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tower::{BoxError, Service};

use super::{Job, Outcome, RetryAfter, Source};
use crate::{Verdict, job::RetryDelays};

pub type BackoffFn = Box<dyn Fn(u32) -> Duration + Send + Sync>;
pub type HandlerResult = Result<Outcome, BoxError>;

/// A handler's error that releases the message without counting a failure or a delivery.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
#[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
pub struct NotProcessed(pub String);

/// A handler wrapped in its layers.
pub trait LayeredHandler:
    Service<Job, Response = Outcome, Error = BoxError, Future: Send> + Clone + Send + 'static
{
}

impl<S: Service<Job, Response = Outcome, Error = BoxError, Future: Send> + Clone + Send + 'static> LayeredHandler
    for S
{
}

/// The state that the driver and the jobs' tasks share.
pub struct WorkerShared<Q: Source> {
    pub source: Q,
    pub finished_jobs: Mutex<Vec<FinishedJob<Q>>>,
    /// Notified when `finished_jobs` becomes non-empty.
    pub job_finished: Notify,
    pub abort: CancellationToken,
    #[cfg(feature = "metrics")]
    durations: prometheus_client::metrics::histogram::Histogram,
    backoff: Option<BackoffFn>,
}

/// A job that has finished on its own task.
pub struct FinishedJob<Q: Source> {
    pub job_id: u64,
    pub lease: Q::Lease,
    pub verdict: Verdict,
    /// `None` if the driver polled the job first, and so has recorded the duration already.
    pub first_poll_duration: Option<Duration>,
}

impl<Q: Source> WorkerShared<Q> {
    pub fn new(source: Q, backoff: Option<BackoffFn>, abort: CancellationToken) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            durations: source.get_metrics().get_durations(),
            source,
            finished_jobs: Mutex::default(),
            job_finished: Notify::new(),
            abort,
            backoff,
        }
    }

    /// Records the handler's `duration`, and converts its `result` to a verdict.
    #[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
    pub fn finish_job(&self, result: HandlerResult, attempt: u32, duration: Duration) -> Verdict {
        #[cfg(feature = "metrics")]
        self.durations.observe(duration.as_secs_f64());
        // The error's `Display` and the backoff function are user code, and this may be the driver's task, which
        // holds every other lease.
        let compute_delay = || self.backoff.as_ref().map(|backoff| backoff(attempt));
        catch_unwind(AssertUnwindSafe(|| convert_to_verdict(result, compute_delay))).unwrap_or_else(|_| Verdict::Fail {
            error: "the handler failed, and then its error or the worker's backoff function panicked".into(),
            delay: None,
        })
    }
}

impl<Q: Source> RetryDelays for WorkerShared<Q> {
    fn get_retry_delay(&self, attempt: u32) -> BoxFuture<'static, Option<Duration>> {
        if let Some(backoff) = &self.backoff {
            return Box::pin(std::future::ready(Some(backoff(attempt))));
        }
        let backoff = self.source.get_backoff();
        Box::pin(async move { Some(backoff.await?.compute_delay(attempt, fastrand::f64())) })
    }
}

/// Converts a handler's `result` to a verdict. `compute_delay` is called for a failure that sets no delay of its own.
pub(crate) fn convert_to_verdict(result: HandlerResult, compute_delay: impl FnOnce() -> Option<Duration>) -> Verdict {
    match result {
        Ok(Outcome::Done) => Verdict::Delete,
        Ok(Outcome::Defer(delay)) => Verdict::Defer(delay),
        Ok(Outcome::Reject(error)) => Verdict::Reject(error.into()),
        Err(error) if error.is::<NotProcessed>() => Verdict::HandBack,
        Err(error) => {
            let delay = error.downcast_ref::<RetryAfter>().map(|retry| retry.delay).or_else(compute_delay);
            Verdict::Fail { error: format_error_chain(&*error).into(), delay }
        }
    }
}

/// Settles the finished jobs if the runtime shuts down while the worker is running.
impl<Q: Source> Drop for WorkerShared<Q> {
    fn drop(&mut self) {
        let verdicts: Vec<_> = self.finished_jobs.get_mut().drain(..).map(|job| (job.lease, job.verdict)).collect();
        if !verdicts.is_empty() {
            // A local commit starts without the future being polled. Remote leases are timed, and expire instead.
            drop(self.source.settle_messages(verdicts));
        }
    }
}

/// A guard that reports a job to the driver when its task ends. An aborted job is released without counting a failure.
pub struct RunningJob<Q: Source> {
    shared: Arc<WorkerShared<Q>>,
    report: Option<FinishedJob<Q>>,
}

impl<Q: Source> RunningJob<Q> {
    pub fn new(shared: &Arc<WorkerShared<Q>>, job_id: u64, lease: Q::Lease) -> Self {
        let report = FinishedJob { job_id, lease, verdict: Verdict::Defer(Duration::ZERO), first_poll_duration: None };
        Self { shared: shared.clone(), report: Some(report) }
    }

    /// Runs `future` on a new task. `inline_started_at` is the time of the driver's inline poll, if there was one.
    pub fn spawn_task(
        mut self,
        attempt: u32,
        inline_started_at: Option<Instant>,
        future: impl Future<Output = HandlerResult> + Send + 'static,
    ) {
        tokio::spawn(async move {
            let task_started_at = Instant::now();
            let mut future = std::pin::pin!(future);
            // The first poll is separate, so that it can be timed and a fast job never registers with the abort token.
            let mut result = futures_util::future::poll_immediate(&mut future).await;
            let first_poll_duration = inline_started_at.is_none().then(|| task_started_at.elapsed());
            if result.is_none() {
                result = self.shared.abort.run_until_cancelled(future).await;
            }
            if let Some(result) = result
                && let Some(report) = &mut self.report
            {
                let duration = inline_started_at.unwrap_or(task_started_at).elapsed();
                report.verdict = self.shared.finish_job(result, attempt, duration);
                report.first_poll_duration = first_poll_duration;
            }
            drop(self);
        });
    }
}

impl<Q: Source> Drop for RunningJob<Q> {
    fn drop(&mut self) {
        let mut finished_jobs = self.shared.finished_jobs.lock();
        finished_jobs.extend(self.report.take());
        if finished_jobs.len() == 1 {
            self.shared.job_finished.notify_one();
        }
    }
}
