//! Decides whether a requeue counts a failure.
//!
//! A handler requeues a message that it has failed to process, and a client library requeues the prefetched messages of
//! a consumer that is stopping. The frames are the same, so the cases are distinguished by their context:
//!
//! - A basic.nack from a running consumer is a failure. No known library sends one before the cancel.
//! - A basic.reject from a running consumer stays pending until the next frame, because pika rejects its prefetched
//!   messages immediately before basic.cancel. Any frame but that cancel, or a timeout, makes it a failure.
//! - A basic.reject immediately before the cancel is ambiguous, and so is any requeue after the cancel, which is when
//!   py-amqp and Spring AMQP send theirs. [`classify_ambiguous_requeue`] decides these.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use siding::{MessageId, Verdict};

use super::{UnackedDelivery, consumer::Consumer};

/// The maximum time from the latest basic.reject to its cancel. pika sends these frames without a pause.
const IDLE_TIMEOUT: Duration = Duration::from_millis(50);
/// Bounds the delay of a requeue when a consumer requeues continuously.
const MAX_PENDING_TIME: Duration = Duration::from_secs(1);
/// How often a connection with pending requeues checks them for a timeout.
pub const REQUEUE_POLL_INTERVAL: Duration = Duration::from_micros(12_500);
/// The number of times that a message can be released without a failure before an ambiguous requeue counts one.
const MAX_UNCOUNTED_RELEASES: u32 = 100;
/// Bounds the size of a [`RequeueHistory`].
const MAX_HISTORY_SIZE: usize = 4096;

/// Makes a message ready again, and counts no failure.
pub const RELEASE: Verdict = Verdict::Defer(Duration::ZERO);

/// Makes a message ready again, and counts a failure.
pub fn build_failure_verdict(error: &str) -> Verdict {
    Verdict::Fail { error: error.into(), delay: Some(Duration::ZERO) }
}

pub fn build_requeue_verdict() -> Verdict {
    build_failure_verdict("its AMQP consumer requeued it")
}

/// Returns the verdict for a requeue that either a handler or a stopping client library may have sent.
///
/// It is a release, unless the message has had [`MAX_UNCOUNTED_RELEASES`] of those. That bounds the restarts of a worker
/// that requeues a poison message and exits. Only the first such message of a consumer counts a failure, because the
/// messages that were prefetched behind a poison message have been released equally often.
pub(super) fn classify_ambiguous_requeue(delivery: &UnackedDelivery) -> Verdict {
    let earlier_delivery_count = delivery.receipt.deliveries.saturating_sub(1);
    let release_count = earlier_delivery_count.saturating_sub(delivery.receipt.failures);
    if release_count >= MAX_UNCOUNTED_RELEASES && !delivery.consumer.has_failed_at_cancel.swap(true, Relaxed) {
        build_requeue_verdict()
    } else {
        RELEASE
    }
}

/// The messages that a channel has requeued after the cancel of their consumer.
#[derive(Default)]
pub struct RequeueHistory(HashSet<MessageId>);

impl RequeueHistory {
    /// A client stops only once, so a repeat for the same message is a loop of consume, cancel and requeue, and counts.
    pub(super) fn classify_requeue_after_cancel(&mut self, delivery: &UnackedDelivery) -> Verdict {
        if self.0.len() >= MAX_HISTORY_SIZE {
            self.0.clear();
        }
        let is_first_requeue = self.0.insert(delivery.receipt.id);
        if is_first_requeue { classify_ambiguous_requeue(delivery) } else { build_requeue_verdict() }
    }
}

/// A connection's requeues that are not yet classified. Their messages stay leased, and keep their prefetch credit.
#[derive(Default)]
pub struct PendingRequeues {
    deliveries: Vec<UnackedDelivery>,
    first_added_at: Option<Instant>,
    last_added_at: Option<Instant>,
}

impl PendingRequeues {
    pub fn is_empty(&self) -> bool {
        self.deliveries.is_empty()
    }

    pub(super) fn add_requeue(&mut self, delivery: UnackedDelivery, now: Instant) {
        if self.is_empty() {
            self.first_added_at = Some(now);
        }
        self.last_added_at = Some(now);
        self.deliveries.push(delivery);
    }

    pub fn has_timed_out(&self, now: Instant) -> bool {
        self.last_added_at.is_some_and(|added_at| added_at + IDLE_TIMEOUT <= now)
            || self.first_added_at.is_some_and(|added_at| added_at + MAX_PENDING_TIME <= now)
    }

    /// Removes and returns the requeues of the consumers that match `predicate`, in the order of their arrival.
    pub(super) fn take_matching(&mut self, predicate: impl Fn(&Consumer) -> bool) -> Vec<UnackedDelivery> {
        self.deliveries.extract_if(.., |delivery| predicate(&delivery.consumer)).collect()
    }
}
