//! Shortens timed leases after the store's clock is set back, which would otherwise lengthen each by the whole step.
//!
//! A deadline does not show whether its lease was granted or extended after the step. So no lease is shortened below
//! the longest one that this process has granted on the queue. A shared store is not monitored, because a node does not
//! know the leases that the others have granted.

use std::time::{Duration, Instant};

use super::WeakEngine;
use crate::{
    MessageState, Result, StoredMessage, Timestamp,
    engine::{Engine, QueueHandle, Search, validated_commit::ValidatedCommit},
    limits::MAX_BATCH_MESSAGES,
    store::{Action, Change, Precondition},
};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A smaller step is ignored, because it lengthens leases only by that much.
const MIN_STEP: Duration = Duration::from_secs(60);
/// Covers the time until a step is detected, so that no lease expires early.
const DETECTION_MARGIN: Duration = Duration::from_secs(3);

/// The store's time and the monotonic time at the same moment.
#[derive(Clone, Copy)]
pub struct ClockReading {
    store_time: Timestamp,
    monotonic_time: Instant,
}

pub fn read_clock(engine: &Engine) -> ClockReading {
    ClockReading { store_time: engine.now(), monotonic_time: Instant::now() }
}

pub async fn run_clock_monitor(weak_engine: WeakEngine, mut previous_reading: ClockReading) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let Some(engine) = weak_engine.upgrade() else { return };
        match correct_clock_step(&engine, previous_reading).await {
            Ok(reading) => previous_reading = reading,
            // The previous reading is kept, so the next check detects the step again.
            Err(error) => tracing::debug!(%error, "failed to shorten leases after a clock step; retrying"),
        }
    }
}

/// Corrects any backward step since `previous`, and returns the reading for the next comparison.
async fn correct_clock_step(engine: &Engine, previous: ClockReading) -> Result<ClockReading> {
    let current = read_clock(engine);
    // The elapsed monotonic time is left out of this condition, because a manual clock does not advance with it.
    if previous.store_time.duration_since(current.store_time) < MIN_STEP {
        return Ok(current);
    }
    let expected_time = previous.store_time + (current.monotonic_time - previous.monotonic_time);
    let step = expected_time.duration_since(current.store_time);
    tracing::warn!(?step, "the clock was set back; shortening timed leases");
    for queue in engine.list_queues(None) {
        if let Err(error) = shorten_leases(&queue, step).await
            && !queue.is_deleted()
        {
            return Err(error);
        }
    }
    Ok(current)
}

async fn shorten_leases(queue: &QueueHandle, step: Duration) -> Result<()> {
    let mut search = Search { state: Some(MessageState::InFlight), limit: MAX_BATCH_MESSAGES, ..Search::default() };
    loop {
        let page = queue.browse_messages(search.clone()).await?;
        let now = queue.engine.now();
        let longest_lease = queue.core.get_longest_lease();
        let mut corrections = Vec::new();
        for message in &page.messages {
            if let Some(duration) = compute_corrected_duration(message, now, step, longest_lease) {
                corrections.push((message, duration));
            }
        }
        set_leases(queue, corrections.iter().copied(), true).await?;

        // A longer extension may have been committed just before the corrections, which then overwrote it.
        let new_longest_lease = queue.core.get_longest_lease();
        if new_longest_lease > longest_lease {
            set_leases(queue, corrections.iter().map(|(message, _)| (*message, new_longest_lease)), false).await?;
        }
        match page.next {
            Some(next) => search.after = Some(next),
            None => return Ok(()),
        }
    }
}

async fn set_leases(
    queue: &QueueHandle,
    durations: impl Iterator<Item = (&StoredMessage, Duration)>,
    can_shorten: bool,
) -> Result<()> {
    let changes = durations.map(|(message, duration)| {
        let action = Action::SetLease { duration, can_shorten, delivery_state: None };
        Ok(Change::Settle { id: message.id, precondition: Precondition::LeaseActive(message.token), action })
    });
    let commit = ValidatedCommit::start_commit(&queue.engine, changes);
    // A change fails only if its lease has ended since the read, and then needs no correction.
    commit.into_results().await.map(drop)
}

/// Returns the time that the lease of `message` should have left, or `None` if it must not be shortened.
fn compute_corrected_duration(
    message: &StoredMessage,
    now: Timestamp,
    step: Duration,
    longest_lease: Duration,
) -> Option<Duration> {
    let remaining = message.due_at?.duration_since(now) + DETECTION_MARGIN;
    let duration = remaining.checked_sub(step)?.max(longest_lease + DETECTION_MARGIN);
    // A corrected lease must not look uncorrected, or a retry after a store error would subtract the step again.
    (duration + DETECTION_MARGIN < step).then_some(duration)
}
