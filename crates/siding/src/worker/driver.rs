//! The task that reserves a worker's messages, starts its jobs and settles them.
//!
//! Each job gets its own task, so that handlers run in parallel. While handlers are faster than spawning a task, the
//! driver polls each once inline, and spawns only those that are pending.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{self, Poll, Waker},
    time::Duration,
};

use foldhash::HashMap;
use futures_util::{
    FutureExt, StreamExt,
    future::{Fuse, FusedFuture},
    stream::FuturesUnordered,
};
use siding_core::retry::RetryBackoff;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::ServiceExt;
use tracing::Instrument;

use super::{
    Job, Source, Verdicts,
    runner::{LayeredHandler, RunningJob, WorkerShared},
};
use crate::{Error, Result, StoredMessage, Verdict, job::JobContext, trace};

/// The number of jobs that the driver starts before it yields to other tasks.
const JOBS_PER_YIELD: u64 = 1024;
/// The time allowed for settling messages after the shutdown timeout has aborted their handlers.
const FINAL_SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Tracks whether the first poll of recent handlers was short enough to run on the driver's task.
#[derive(Default)]
struct InlinePollBudget {
    balance_nanos: i64,
}

impl InlinePollBudget {
    /// A first poll below this duration adds to the balance, and one above it subtracts.
    const TARGET_NANOS: i64 = 10_000;
    /// The minimum is far below zero, so that one long computation disables inline polling for thousands of jobs.
    const MIN_BALANCE_NANOS: i64 = -5000 * Self::TARGET_NANOS;
    const MAX_BALANCE_NANOS: i64 = 100 * Self::TARGET_NANOS;
    const INLINE_THRESHOLD_NANOS: i64 = 20 * Self::TARGET_NANOS;

    fn record_first_poll(&mut self, duration: Duration) {
        let saved_nanos = Self::TARGET_NANOS - i64::try_from(duration.as_nanos()).unwrap_or(i64::MAX);
        self.balance_nanos =
            self.balance_nanos.saturating_add(saved_nanos).clamp(Self::MIN_BALANCE_NANOS, Self::MAX_BALANCE_NANOS);
    }

    fn allows_inline_poll(&self) -> bool {
        self.balance_nanos > Self::INLINE_THRESHOLD_NANOS
    }
}

/// The timed lease of a running job.
struct TimedLease<L> {
    lease: L,
    renewed_at: Instant,
}

pub struct Driver<Q: Source, S: LayeredHandler> {
    shared: Arc<WorkerShared<Q>>,
    service: S,
    context: Arc<JobContext>,
    concurrency: usize,
    /// The number of jobs on their own tasks.
    running_count: usize,
    /// The number of jobs started so far, which is also the id of the latest one.
    started_count: u64,
    poll_budget: InlinePollBudget,
    /// The allocation in which jobs are polled inline. It is reused until a job is pending, and then moves to that
    /// job's task, because a polled future must stay pinned.
    inline_future: Pin<Box<Option<S::Future>>>,
    /// The verdicts that have not been passed to the source yet.
    verdicts: Verdicts<Q::Lease>,
    /// By job id. Empty if the source's leases have no expiry.
    timed_leases: HashMap<u64, TimedLease<Q::Lease>>,
    /// Set while reserves are failing.
    reserve_backoff: Option<RetryBackoff>,
}

impl<Q: Source, S: LayeredHandler> Driver<Q, S> {
    pub fn new(shared: Arc<WorkerShared<Q>>, service: S, context: Arc<JobContext>, concurrency: usize) -> Self {
        Self {
            shared,
            service,
            context,
            concurrency,
            running_count: 0,
            started_count: 0,
            poll_budget: InlinePollBudget::default(),
            inline_future: Box::pin(None),
            verdicts: Vec::new(),
            timed_leases: HashMap::default(),
            reserve_backoff: None,
        }
    }

    /// Runs one reserve and any number of settles concurrently, so that a slow commit does not leave handlers idle.
    /// After a stop it waits for the running jobs; after an abort it only settles them.
    pub async fn run_until_stopped(mut self) {
        let shared = self.shared.clone();
        let stop = self.context.stop.clone();
        let source = &shared.source;
        let start_reserve = |max_messages, retry_delay: Option<Duration>| async move {
            if let Some(delay) = retry_delay {
                sleep(delay).await;
            }
            source.reserve_messages(max_messages).await
        };
        let start_settle = |verdicts: Verdicts<Q::Lease>| {
            let verdict_count = verdicts.len();
            // Called outside the async block, so that settlements start in order.
            let first_attempt = source.settle_messages(verdicts);
            async move {
                let mut backoff = RetryBackoff::default();
                let mut remaining = first_attempt.await;
                while !remaining.is_empty() {
                    backoff.wait_before_retry().await;
                    remaining = source.settle_messages(remaining).await;
                }
                verdict_count
            }
        };
        let mut pending_reserve = pin!(Fuse::terminated());
        let mut pending_settles = FuturesUnordered::new();
        let mut stop_signal = pin!(stop.cancelled());
        let mut abort_signal = pin!(shared.abort.cancelled());
        let mut renewal_timer = pin!(sleep_until(Instant::now()));
        let mut unsettled_count = 0;
        let mut is_stopping = false;
        let mut next_yield_count = JOBS_PER_YIELD;
        loop {
            let verdicts = self.take_verdicts();
            if !verdicts.is_empty() {
                unsettled_count += verdicts.len();
                pending_settles.push(start_settle(verdicts));
            }
            if self.started_count >= next_yield_count {
                next_yield_count = self.started_count + JOBS_PER_YIELD;
                tokio::task::yield_now().await;
            }
            if is_stopping && self.running_count == 0 && pending_settles.is_empty() {
                return;
            }
            // The limit on unsettled messages bounds the number that a crash would cause to be redelivered.
            let has_capacity = self.running_count < self.concurrency && unsettled_count <= 2 * self.concurrency;
            if has_capacity && !is_stopping && pending_reserve.is_terminated() {
                let retry_delay = self.reserve_backoff.as_mut().map(RetryBackoff::get_next_delay);
                pending_reserve.set(start_reserve(self.concurrency - self.running_count, retry_delay).fuse());
            }
            tokio::select! {
                biased;
                Some(verdict_count) = pending_settles.next() => unsettled_count -= verdict_count,
                () = &mut stop_signal, if !is_stopping => {
                    is_stopping = true;
                    pending_reserve.set(Fuse::terminated());
                }
                () = &mut abort_signal, if is_stopping => break,
                () = &mut renewal_timer, if !self.timed_leases.is_empty() => {
                    let next_check = self.renew_leases().await;
                    renewal_timer.as_mut().reset(next_check);
                }
                result = &mut pending_reserve, if !pending_reserve.is_terminated() => self.handle_reserve_result(result),
                () = shared.job_finished.notified() => {}
            }
        }
        let settle_aborted_jobs = async {
            while self.running_count > 0 {
                shared.job_finished.notified().await;
                pending_settles.push(start_settle(self.take_verdicts()));
            }
            while pending_settles.next().await.is_some() {}
        };
        if timeout(FINAL_SETTLE_TIMEOUT, settle_aborted_jobs).await.is_err() {
            tracing::warn!(queue = source.get_queue_name(), timeout = ?FINAL_SETTLE_TIMEOUT, "worker stopped with unsettled messages");
        }
    }

    /// Takes the verdicts of all jobs that have finished, inline or on their own tasks.
    fn take_verdicts(&mut self) -> Verdicts<Q::Lease> {
        for job in std::mem::take(&mut *self.shared.finished_jobs.lock()) {
            debug_assert!(self.running_count > 0, "a finished job was counted as running");
            self.running_count -= 1;
            self.timed_leases.remove(&job.job_id);
            if let Some(duration) = job.first_poll_duration {
                self.poll_budget.record_first_poll(duration);
            }
            self.verdicts.push((job.lease, job.verdict));
        }
        std::mem::take(&mut self.verdicts)
    }

    fn handle_reserve_result(&mut self, result: Result<Vec<(Q::Lease, StoredMessage)>>) {
        let error = match result {
            Ok(messages) => {
                self.reserve_backoff = None;
                return self.start_jobs(messages);
            }
            Err(error) => error,
        };
        let queue = self.shared.source.get_queue_name();
        if !error.is_retryable() {
            if error != Error::Closed {
                tracing::error!(queue, %error, "reserve failed; stopping the worker");
            }
            self.context.stop.cancel();
        } else if self.reserve_backoff.is_none() {
            // Only the first failure of an outage is logged.
            tracing::warn!(queue, %error, "reserve failed; retrying");
            self.reserve_backoff = Some(RetryBackoff::default());
        }
    }

    fn start_jobs(&mut self, messages: Vec<(Q::Lease, StoredMessage)>) {
        // A job that is pending after its inline poll is polled again on its own task, which registers a real waker.
        let mut noop_context = task::Context::from_waker(Waker::noop());
        // The end of one inline poll is the start of the next, so that each job reads the clock once.
        let mut now = std::time::Instant::now();
        let leased_at = now.into();
        if self.poll_budget.allows_inline_poll() {
            self.verdicts.reserve(messages.len());
        }
        for (lease, message) in messages {
            let job = Job { message, context: self.context.clone() };
            let attempt = job.get_attempt();
            let span = trace::create_job_span(job.get_queue_name(), &job);
            self.started_count += 1;
            let can_poll_inline = self.poll_budget.allows_inline_poll()
                && span.is_none()
                && matches!(self.service.poll_ready(&mut noop_context), Poll::Ready(Ok(())));
            if !can_poll_inline {
                // A service that was not ready may have joined a wait queue, so the job takes that instance.
                let replacement = self.service.clone();
                let future = std::mem::replace(&mut self.service, replacement).oneshot(job).instrument(span);
                self.register_job(lease, leased_at).spawn_task(attempt, None, future);
                continue;
            }
            self.inline_future.set(Some(self.service.call(job)));
            let future = self.inline_future.as_mut().as_pin_mut().expect("the future was just set");
            let poll_result = future.poll(&mut noop_context);
            let started_at = std::mem::replace(&mut now, std::time::Instant::now());
            let duration = now - started_at;
            self.poll_budget.record_first_poll(duration);
            match poll_result {
                Poll::Ready(result) => self.verdicts.push((lease, self.shared.finish_job(result, attempt, duration))),
                Poll::Pending => {
                    let mut pinned = std::mem::replace(&mut self.inline_future, Box::pin(None));
                    let future = async move { pinned.as_mut().as_pin_mut().expect("the future is pending").await };
                    self.register_job(lease, leased_at).spawn_task(attempt, Some(started_at), future);
                }
            }
        }
        self.inline_future.set(None);
    }

    /// Counts the latest job as running on its own task.
    fn register_job(&mut self, lease: Q::Lease, leased_at: Instant) -> RunningJob<Q> {
        self.running_count += 1;
        if self.shared.source.get_lease_duration().is_some() {
            self.timed_leases.insert(self.started_count, TimedLease { lease: lease.clone(), renewed_at: leased_at });
        }
        RunningJob::new(&self.shared, self.started_count, lease)
    }

    /// Extends the leases of which a third has elapsed, and returns the time of the next check. The driver awaits it,
    /// so that an extension cannot be reordered with the verdict on the same message.
    async fn renew_leases(&mut self) -> Instant {
        let lease_duration = self.shared.source.get_lease_duration().unwrap_or_default();
        let renewal_interval = lease_duration / 3;
        let started_at = Instant::now();
        let is_due = |timed_lease: &TimedLease<Q::Lease>| started_at - timed_lease.renewed_at >= renewal_interval;
        let extensions: Vec<_> = self
            .timed_leases
            .values()
            .filter(|timed_lease| is_due(timed_lease))
            .map(|timed_lease| (timed_lease.lease.clone(), Verdict::ExtendRunning(lease_duration)))
            .collect();
        if !extensions.is_empty() {
            let lease_count = extensions.len();
            let result = timeout(renewal_interval, self.shared.source.settle_messages(extensions)).await;
            let timed_out = result.is_err();
            if !result.is_ok_and(|failed| failed.is_empty()) {
                let queue = self.shared.source.get_queue_name();
                tracing::warn!(queue, lease_count, timed_out, "failed to extend leases; retrying");
                // The leases stay due, and an extension is idempotent, so the next check repeats all of them.
                return Instant::now() + lease_duration / 30;
            }
            for timed_lease in self.timed_leases.values_mut().filter(|timed_lease| is_due(timed_lease)) {
                timed_lease.renewed_at = started_at;
            }
        }
        Instant::now() + lease_duration / 10
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

    use tokio::sync::Notify;

    use super::*;
    use crate::worker::WorkerBuilder;

    const LEASE_DURATION: Duration = Duration::from_millis(1500);
    const FAILED_SETTLE_COUNT: usize = 3;

    /// Delivers one message, and fails the first `FAILED_SETTLE_COUNT` settlements.
    #[derive(Default)]
    struct FailingSource {
        has_delivered: AtomicBool,
        settle_count: AtomicUsize,
        settled: Arc<Notify>,
    }

    impl Source for FailingSource {
        type Lease = ();

        fn get_queue_name(&self) -> &str {
            "jobs"
        }

        async fn reserve_messages(&self, _: usize) -> Result<Vec<((), StoredMessage)>> {
            if self.has_delivered.swap(true, Relaxed) {
                std::future::pending::<()>().await;
            }
            Ok(vec![((), StoredMessage::default())])
        }

        fn settle_messages(&self, mut verdicts: Verdicts<()>) -> impl Future<Output = Verdicts<()>> + Send + use<> {
            if self.settle_count.fetch_add(1, Relaxed) >= FAILED_SETTLE_COUNT {
                verdicts.clear();
                self.settled.notify_one();
            }
            std::future::ready(verdicts)
        }

        fn get_lease_duration(&self) -> Option<Duration> {
            Some(LEASE_DURATION)
        }
    }

    #[tokio::test]
    async fn failed_lease_extension_is_retried_before_lease_expiry() {
        let source = FailingSource::default();
        let settled = source.settled.clone();
        // The handler never finishes, so every settlement is an extension.
        WorkerBuilder::new(source, |_: crate::Job| std::future::pending::<()>()).start();
        timeout(LEASE_DURATION, settled.notified()).await.expect("no extension succeeded before lease expiry");
    }
}
