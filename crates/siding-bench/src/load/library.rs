//! Library load: tasks that each call `push` in a loop, and one worker per queue.

use std::{
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use siding::{Attempt, Message, Queue, Siding, Verdict, Worker};
use tokio::{task::JoinSet, time::sleep};

use super::{DEFAULT_BODY_BYTES, LoadSize, TIMER_RESOLUTION, feature::QueueFeature, generate_text};
use crate::{runner::Runner, statistics::compute_rate, store::StoreKind};

/// A worker leases at most this many messages, which matches the batch size of the baselines.
pub const WORKER_CONCURRENCY: usize = 1000;
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);
/// The name of a load's first queue.
pub const QUEUE_NAME: &str = "work-0";
const BULK_BATCH_SIZE: usize = 5000;
/// An update of a shared counter costs as much as a push to the memory store, so a producer updates it only once per
/// this many bytes.
const COUNTER_UPDATE_INTERVAL_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
pub struct LibraryLoad {
    pub size: LoadSize,
    pub feature: QueueFeature,
    /// Whether push phases and consume phases alternate. The workers then always find ready messages, and an existing
    /// backlog keeps its size.
    pub alternates_phases: bool,
}

pub struct LoadResult {
    pub cycles_per_second: f64,
    pub cycle_count: u64,
}

/// Aligned to its own cache line, to prevent false sharing.
#[derive(Default)]
#[repr(align(128))]
struct PaddedCounter(AtomicU64);

impl PaddedCounter {
    fn get_value(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn increment_by(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }
}

/// The state that the producers and handlers of one load share.
struct LoadState {
    load: LibraryLoad,
    queues: Vec<Queue>,
    body: String,
    pushed_count: PaddedCounter,
    handled_count: PaddedCounter,
    should_stop: AtomicBool,
}

impl LibraryLoad {
    pub const DEFAULT: Self = Self::new(LoadSize::from_client_count(1000));
    pub const ALTERNATING: Self = Self { alternates_phases: true, ..Self::DEFAULT };

    pub const fn new(size: LoadSize) -> Self {
        Self { size, feature: QueueFeature::Plain, alternates_phases: false }
    }

    /// Returns cycles per second on a new store.
    pub async fn measure_on_store(self, runner: &Runner, store_kind: StoreKind) -> Result<f64> {
        let duration = runner.get_load_duration();
        store_kind.run_on_new_store(runner, async |siding| self.measure_rate(siding, duration).await).await
    }

    /// Returns cycles per second.
    pub async fn measure_rate(self, siding: &Siding, duration: Duration) -> Result<f64> {
        Ok(self.run_load(siding, duration).await?.cycles_per_second)
    }

    pub async fn run_load(self, siding: &Siding, duration: Duration) -> Result<LoadResult> {
        let open_queue = |index| self.feature.configure_queue(siding.queue(&format!("work-{index}"))).into_future();
        let queues: Vec<_> = stream::iter(0..self.size.queue_count).map(open_queue).buffered(64).try_collect().await?;
        let initial = count_messages(&queues).await?;
        let state = Arc::new(LoadState {
            load: self,
            queues,
            body: generate_text(self.size.body_bytes),
            pushed_count: PaddedCounter::default(),
            handled_count: PaddedCounter::default(),
            should_stop: AtomicBool::new(false),
        });
        let cycles_per_second = if self.alternates_phases {
            state.run_alternating_phases(duration).await?
        } else {
            state.run_concurrent_phases(duration).await?
        };

        let pushed = state.pushed_count.get_value();
        let handled = state.handled_count.get_value();
        let remaining = count_messages(&state.queues).await?;
        ensure!(handled > 0, "the workers handled none of {pushed} pushed messages");
        ensure!(
            initial + pushed == handled + remaining,
            "message counts do not match: initial={initial}, pushed={pushed}, handled={handled}, remaining={remaining}"
        );
        Ok(LoadResult { cycles_per_second, cycle_count: handled })
    }
}

async fn count_messages(queues: &[Queue]) -> Result<u64> {
    let counts = stream::iter(queues).map(Queue::counts).buffered(8);
    Ok(counts.try_fold(0, async |total, counts| Ok(total + counts.get_total())).await?)
}

impl LoadState {
    fn get_backlog(&self) -> u64 {
        self.pushed_count.get_value().saturating_sub(self.handled_count.get_value())
    }

    async fn run_concurrent_phases(self: &Arc<Self>, duration: Duration) -> Result<f64> {
        let workers = self.start_workers();
        let started_at = Instant::now();
        self.run_producers(duration).await?;
        self.drain_backlog(workers, duration).await;
        Ok(compute_rate(self.handled_count.get_value(), started_at))
    }

    /// The phases can process different numbers of messages, so the cost of a cycle is the sum of their mean costs.
    async fn run_alternating_phases(self: &Arc<Self>, duration: Duration) -> Result<f64> {
        let mut push_duration = Duration::ZERO;
        let mut consume_duration = Duration::ZERO;
        while push_duration + consume_duration < duration {
            let push_started_at = Instant::now();
            self.run_producers(duration / 2).await?;
            push_duration += push_started_at.elapsed();

            let consume_started_at = Instant::now();
            self.drain_backlog(self.start_workers(), duration / 2).await;
            consume_duration += consume_started_at.elapsed();
        }
        let seconds_per_push = push_duration.as_secs_f64() / self.pushed_count.get_value() as f64;
        let seconds_per_delivery = consume_duration.as_secs_f64() / self.handled_count.get_value() as f64;
        Ok((seconds_per_push + seconds_per_delivery).recip())
    }

    /// Runs the producers for `duration`, or until all of them have stopped at the backlog limit.
    async fn run_producers(self: &Arc<Self>, duration: Duration) -> Result<()> {
        self.should_stop.store(false, Relaxed);
        // Each producer increments its message number by `client_count`, so this exceeds every earlier number.
        let client_count = self.load.size.client_count;
        let first_number = self.pushed_count.get_value() * client_count as u64;
        let producers: JoinSet<_> =
            (first_number..).take(client_count).map(|number| self.clone().push_until_stopped(number)).collect();
        let mut completion = std::pin::pin!(producers.join_all());
        let early_results = tokio::time::timeout(duration, &mut completion).await;
        self.should_stop.store(true, Relaxed);
        let results = match early_results {
            Ok(results) => results,
            Err(_) => completion.await,
        };
        results.into_iter().collect()
    }

    async fn push_until_stopped(self: Arc<Self>, mut message_number: u64) -> Result<()> {
        let LibraryLoad { size, feature, alternates_phases } = self.load;
        let pushes_per_update = (COUNTER_UPDATE_INTERVAL_BYTES / size.body_bytes as u64).max(1);
        while !self.should_stop.load(Relaxed) {
            if self.get_backlog() > size.get_max_backlog() {
                if alternates_phases {
                    break;
                }
                sleep(TIMER_RESOLUTION).await;
                continue;
            }
            let mut pushed_count = 0;
            while pushed_count < pushes_per_update && !self.should_stop.load(Relaxed) {
                let queue = &self.queues[message_number as usize % self.queues.len()];
                queue.push(feature.decorate_message(self.body.as_str().into(), message_number)).await?;
                message_number += size.client_count as u64;
                pushed_count += 1;
            }
            self.pushed_count.increment_by(pushed_count);
        }
        Ok(())
    }

    fn start_workers(self: &Arc<Self>) -> Vec<Worker> {
        let start_worker = |queue: &Queue| {
            let state = self.clone();
            let handler = move |body: Bytes, attempt: Attempt| ready(state.handle_message(&body, attempt));
            queue.worker(handler).concurrency(WORKER_CONCURRENCY).start()
        };
        self.queues.iter().map(start_worker).collect()
    }

    fn handle_message(&self, body: &[u8], Attempt(attempt): Attempt) -> Result<(), &'static str> {
        if body.len() != self.body.len() {
            return Err("the body length differs from the pushed length");
        }
        if self.load.feature == QueueFeature::Failures && attempt == 1 && fastrand::u8(..10) == 0 {
            return Err("simulated handler failure");
        }
        self.handled_count.increment_by(1);
        Ok(())
    }

    /// Waits up to `timeout` for the backlog to reach zero, then shuts down `workers`, which completes their deletes.
    async fn drain_backlog(&self, workers: Vec<Worker>, timeout: Duration) {
        let started_at = Instant::now();
        while self.get_backlog() > 0 && started_at.elapsed() < timeout {
            sleep(TIMER_RESOLUTION).await;
        }
        join_all(workers.into_iter().map(|worker| worker.shutdown(SHUTDOWN_TIMEOUT))).await;
    }
}

/// Sets the options of a message, such as its delay.
pub type MessageDecorator = fn(Message) -> Message;

/// Pushes `message_count` messages to the empty `queue` in concurrent batches.
pub async fn fill_queue(queue: &Queue, message_count: u64, decorate: MessageDecorator) -> Result<()> {
    let body = generate_text(DEFAULT_BODY_BYTES);
    let push_batch = |start_index: u64| {
        let end_index = message_count.min(start_index + BULK_BATCH_SIZE as u64);
        queue.push_all((start_index..end_index).map(|_| decorate(body.as_str().into())))
    };
    let mut batches = stream::iter((0..message_count).step_by(BULK_BATCH_SIZE)).map(push_batch).buffered(3);
    while let Some(results) = batches.try_next().await? {
        for result in results {
            result?;
        }
    }
    check_message_count(queue, message_count).await
}

pub async fn check_message_count(queue: &Queue, expected: u64) -> Result<()> {
    let actual = queue.counts().await?.get_total();
    ensure!(actual == expected, "queue {:?} has {actual} messages, expected {expected}", queue.get_name());
    Ok(())
}

/// Moves all messages of `queue` to its dead-letter queue.
pub async fn reject_all_messages(queue: &Queue) -> Result<()> {
    loop {
        let deliveries = queue.reserve_many(BULK_BATCH_SIZE).await?;
        if deliveries.is_empty() {
            return check_message_count(queue, 0).await;
        }
        queue.settle_all(deliveries.into_iter().map(|delivery| (delivery, Verdict::Reject("rejected".into())))).await?;
    }
}
