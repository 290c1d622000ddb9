//! The last day of each queue's metrics, as sampled by this node. The history is in memory and is lost on restart.
//!
//! A sample is stored only if it differs from the previous one, so the history of an idle queue does not grow, and an
//! unused queue has none. Times are in seconds since the Unix epoch.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use siding::{Counts, QueueId};
use siding_core::engine::{Activity, Engine};

use crate::util::shutdown::ShutdownHandle;

pub const MINUTE_SECONDS: f64 = 60.0;
pub const RECENT_SECONDS: f64 = 10.0 * MINUTE_SECONDS;
pub const HOUR_SECONDS: f64 = 60.0 * MINUTE_SECONDS;
pub const DAY_SECONDS: f64 = 24.0 * HOUR_SECONDS;
const MIN_SAMPLE_INTERVAL_SECONDS: u64 = 5;
/// The sample interval grows with the queue count, so that the cost of sampling stays below this rate.
const MAX_SAMPLES_PER_SECOND: u64 = 400;

/// Among the samples younger than `max_age_seconds`, one is retained per `bucket_seconds`.
struct RetentionTier {
    max_age_seconds: f64,
    bucket_seconds: f64,
}

const RETENTION_TIERS: [RetentionTier; 3] = [
    RetentionTier { max_age_seconds: RECENT_SECONDS, bucket_seconds: 10.0 },
    RetentionTier { max_age_seconds: HOUR_SECONDS, bucket_seconds: MINUTE_SECONDS },
    RetentionTier { max_age_seconds: DAY_SECONDS, bucket_seconds: 30.0 * MINUTE_SECONDS },
];

pub fn get_time_seconds(engine: &Engine) -> f64 {
    engine.now().as_micros() as f64 / 1e6
}

/// A queue's gauges (`f32`) and cumulative counters (`f64`) at one time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QueueSample {
    pub ready: f32,
    pub in_flight: f32,
    pub delayed: f32,
    pub dead: f32,
    pub oldest_seconds: f32,
    pub pushed: f64,
    pub processed: f64,
    pub errors: f64,
    pub first_deliveries: f64,
    pub waited_seconds: f64,
}

pub type SampleMetric = fn(&QueueSample) -> f64;

impl QueueSample {
    pub fn new(counts: &Counts, activity: &Activity) -> Self {
        Self {
            ready: counts.ready as f32,
            in_flight: counts.in_flight as f32,
            delayed: counts.delayed as f32,
            dead: counts.dead as f32,
            oldest_seconds: counts.oldest_ready.unwrap_or_default().as_secs_f32(),
            pushed: activity.pushed as f64,
            processed: activity.processed as f64,
            errors: activity.errors as f64,
            first_deliveries: activity.first_deliveries as f64,
            waited_seconds: activity.waited_micros as f64 / 1e6,
        }
    }

    /// Returns the sample that is expected after the queue has been idle for `seconds`.
    fn extrapolate_idle(self, seconds: f64) -> Self {
        Self { oldest_seconds: if self.ready > 0.0 { self.oldest_seconds + seconds as f32 } else { 0.0 }, ..self }
    }
}

/// The queue was unchanged until `start_time`, and had reached `sample` at `end_time`.
#[derive(Clone, Copy, Debug, Default)]
struct SampleChange {
    start_time: f64,
    end_time: f64,
    sample: QueueSample,
}

#[derive(Clone, Copy)]
struct SampleTimes {
    first: f64,
    latest: f64,
}

#[derive(Default)]
pub struct MetricsHistory(Mutex<HistoryState>);

#[derive(Default)]
struct HistoryState {
    /// `None` until the first sample is recorded.
    sample_times: Option<SampleTimes>,
    /// Each list is in time order. It is copy-on-write, so that a [`QueueTrend`] can read it without the lock.
    changes_by_queue: HashMap<QueueId, Arc<Vec<SampleChange>>>,
}

impl MetricsHistory {
    /// Returns a history that samples every queue of `engine` until `shutdown`.
    pub fn start_sampling(engine: Engine, shutdown: &ShutdownHandle) -> Arc<Self> {
        let history = Arc::new(Self::default());
        let sampled_history = history.clone();
        shutdown.spawn_until_shutdown(async move {
            loop {
                let interval = sampled_history.sample_queues(&engine).await;
                tokio::time::sleep(interval).await;
            }
        });
        history
    }

    /// Records a sample of every queue, and returns the interval until the next call.
    async fn sample_queues(&self, engine: &Engine) -> Duration {
        let queues = engine.list_queues(None);
        let count_result = if queues.is_empty() { Ok(Vec::new()) } else { engine.count_messages(&queues).await };
        match count_result {
            Ok(queue_counts) => {
                let samples = queues
                    .iter()
                    .zip(&queue_counts)
                    .map(|(queue, counts)| (queue.get_id(), QueueSample::new(counts, &queue.get_activity())));
                self.record_samples(get_time_seconds(engine), samples);
            }
            // Trends interpolate over the gap.
            Err(error) => tracing::debug!(%error, "counting messages failed; skipping this metrics sample"),
        }
        Duration::from_secs((queues.len() as u64 / MAX_SAMPLES_PER_SECOND).max(MIN_SAMPLE_INTERVAL_SECONDS))
    }

    /// Records `samples` at time `now`, and drops the history of every queue that is not in `samples`.
    fn record_samples(&self, now: f64, samples: impl Iterator<Item = (QueueId, QueueSample)>) {
        let mut state = self.0.lock();
        let previous_times = state.sample_times.unwrap_or(SampleTimes { first: now, latest: now });
        state.sample_times = Some(SampleTimes { latest: now, ..previous_times });
        let mut previous_changes = std::mem::take(&mut state.changes_by_queue);
        for (queue_id, sample) in samples {
            let mut changes = previous_changes.remove(&queue_id);
            let last_sample = changes.as_ref().and_then(|changes| changes.last()).copied().unwrap_or_default().sample;
            // `oldest_seconds` increases while a queue is idle, so it is excluded from the comparison.
            if sample != (QueueSample { oldest_seconds: sample.oldest_seconds, ..last_sample }) {
                let changes = Arc::make_mut(changes.get_or_insert_default());
                // Amortized growth would up to double the memory per queue.
                changes.reserve_exact(1);
                changes.push(SampleChange { start_time: previous_times.latest, end_time: now, sample });
                downsample_changes(changes, now);
            }
            if let Some(changes) = changes {
                state.changes_by_queue.insert(queue_id, changes);
            }
        }
    }

    /// Returns the history of `queue_id`, ending with `current_sample` at time `now`.
    pub fn get_trend(&self, queue_id: QueueId, current_sample: QueueSample, now: f64) -> QueueTrend {
        let state = self.0.lock();
        let times = state.sample_times.unwrap_or(SampleTimes { first: now, latest: now });
        let latest = SampleChange { start_time: times.latest, end_time: now.max(times.latest), sample: current_sample };
        QueueTrend { start_time: times.first, changes: state.changes_by_queue.get(&queue_id).cloned(), latest }
    }
}

/// Merges adjacent `changes` in the same bucket of [`RETENTION_TIERS`]. Changes older than every tier merge into one.
fn downsample_changes(changes: &mut Vec<SampleChange>, now: f64) {
    let get_bucket_index = |time: f64| {
        let tier = RETENTION_TIERS.iter().find(|tier| now - time < tier.max_age_seconds)?;
        Some((time / tier.bucket_seconds).floor())
    };
    changes.dedup_by(|later, earlier| {
        let is_same_bucket = get_bucket_index(later.end_time) == get_bucket_index(earlier.end_time);
        if is_same_bucket {
            *earlier = SampleChange { start_time: earlier.start_time, ..*later };
        }
        is_same_bucket
    });
}

/// A snapshot of one queue's history.
pub struct QueueTrend {
    start_time: f64,
    changes: Option<Arc<Vec<SampleChange>>>,
    latest: SampleChange,
}

impl QueueTrend {
    /// Returns the time since sampling started.
    pub fn get_span_seconds(&self) -> f64 {
        self.latest.end_time - self.start_time
    }

    /// Returns the value of `metric` `age_seconds` ago, or at the start of sampling if that is later.
    ///
    /// The queue is idle between changes. During a change, the value is interpolated linearly.
    pub fn get_value(&self, metric: SampleMetric, age_seconds: f64) -> f64 {
        let time = (self.latest.end_time - age_seconds).max(self.start_time);
        let changes = self.changes.as_deref().map_or(&[][..], Vec::as_slice);
        let next_index = changes.partition_point(|change| change.end_time <= time);
        let next = changes.get(next_index).unwrap_or(&self.latest);
        let end_value = metric(&next.sample);
        if time >= next.end_time {
            return end_value;
        }
        let previous = changes[..next_index].last().copied().unwrap_or_default();
        let idle_seconds = time.min(next.start_time) - previous.end_time;
        let start_value = metric(&previous.sample.extrapolate_idle(idle_seconds));
        let fraction = ((time - next.start_time) / (next.end_time - next.start_time)).max(0.0);
        start_value + (end_value - start_value) * fraction
    }

    /// Returns the increase of `metric` over the `window_seconds` that ended `age_seconds` ago.
    pub fn get_increase(&self, metric: SampleMetric, age_seconds: f64, window_seconds: f64) -> f64 {
        self.get_value(metric, age_seconds) - self.get_value(metric, age_seconds + window_seconds)
    }

    /// Returns [`get_increase`](Self::get_increase) per second, over the sampled part of the window.
    pub fn get_rate(&self, metric: SampleMetric, age_seconds: f64, window_seconds: f64) -> f64 {
        let sampled_seconds = window_seconds.min(self.get_span_seconds() - age_seconds).max(1.0);
        self.get_increase(metric, age_seconds, window_seconds) / sampled_seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUEUE_ID: QueueId = QueueId(1);
    const END_TIME: f64 = 2.0 * DAY_SECONDS;

    /// Records `get_sample(time)` every five seconds until `END_TIME`.
    fn record_trend(get_sample: impl Fn(f64) -> QueueSample) -> QueueTrend {
        let history = MetricsHistory::default();
        for time in (0..=END_TIME as u32).step_by(5).map(f64::from) {
            history.record_samples(time, [(QUEUE_ID, get_sample(time))].into_iter());
        }
        history.get_trend(QUEUE_ID, get_sample(END_TIME), END_TIME)
    }

    fn count_changes(trend: &QueueTrend) -> usize {
        trend.changes.as_ref().map_or(0, |changes| changes.len())
    }

    #[test]
    fn downsampling_bounds_the_change_count_and_preserves_the_rate() {
        let trend = record_trend(|time| QueueSample { pushed: 7.0 * time, ..QueueSample::default() });
        let change_count = count_changes(&trend);
        assert!(change_count < 165, "expected fewer than 165 changes, got {change_count}");
        for age_seconds in [0.0, 30.0 * MINUTE_SECONDS, 23.0 * HOUR_SECONDS] {
            assert_eq!(trend.get_rate(|sample| sample.pushed, age_seconds, MINUTE_SECONDS).round(), 7.0);
        }
    }

    #[test]
    fn idle_queue_stores_one_change_and_extrapolates_the_oldest_message_age() {
        let push_time = END_TIME - 3.0 * HOUR_SECONDS;
        let trend = record_trend(|time| {
            if time < push_time {
                return QueueSample::default();
            }
            QueueSample { ready: 3.0, oldest_seconds: (time - push_time) as f32, ..QueueSample::default() }
        });
        assert_eq!(count_changes(&trend), 1);
        assert_eq!(trend.get_value(|sample| sample.oldest_seconds.into(), HOUR_SECONDS), 2.0 * HOUR_SECONDS);
        assert_eq!(trend.get_value(|sample| sample.ready.into(), 3.0 * HOUR_SECONDS + MINUTE_SECONDS), 0.0);
    }

    #[test]
    fn unused_queue_stores_no_changes() {
        assert_eq!(count_changes(&record_trend(|_| QueueSample::default())), 0);
    }
}
