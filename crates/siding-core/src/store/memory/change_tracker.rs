//! The side effects of a change to a queue: timers, notifications and pending writes.

use std::{collections::BTreeSet, sync::Arc};

use super::queue::QueueState;
use crate::{
    QueueId, Timestamp,
    store::{DocumentKey, Watcher},
};

#[derive(Default)]
pub struct ChangeTracker {
    pub watcher: Option<Arc<dyn Watcher>>,
    /// Each queue that has a timer, keyed by its `scheduled_at`.
    timer_queue: BTreeSet<(Timestamp, QueueId)>,
    pub pending_writes: PendingWrites,
}

/// The changes that have not been persisted yet. It is always empty in the memory store.
#[derive(Default)]
pub struct PendingWrites {
    pub dirty_queue_ids: Vec<QueueId>,
    pub document_keys: Vec<DocumentKey>,
    /// The queues that were purged or deleted.
    pub purged_queue_ids: Vec<QueueId>,
    /// Whether a response must wait for an fsync.
    pub needs_fsync: bool,
    /// Incremented by every operation whose response must wait for the next write.
    pub change_count: u64,
}

impl PendingWrites {
    pub fn require_fsync(&mut self) {
        self.needs_fsync = true;
        self.change_count += 1;
    }

    pub fn record_purge(&mut self, queue: &QueueState) {
        if queue.is_durable {
            self.purged_queue_ids.push(queue.id);
            self.change_count += 1;
        }
    }
}

impl ChangeTracker {
    /// Must be called after every operation on `queue`.
    pub fn track_changes(&mut self, queue: &mut QueueState, now: Timestamp) {
        if queue.has_overflow() {
            queue.next_due_at = queue.next_due_at.min(now);
        }
        if queue.next_due_at < queue.scheduled_at {
            let is_earliest_timer = self.get_next_timer().is_none_or(|next_timer| queue.next_due_at < next_timer);
            self.schedule_queue(queue, queue.next_due_at);
            if is_earliest_timer && let Some(watcher) = &self.watcher {
                watcher.notify_due();
            }
        }
        if queue.has_waiter && queue.may_deliver(now) {
            queue.has_waiter = false;
            if let Some(watcher) = &self.watcher {
                watcher.notify_ready(queue.id);
            }
        }
        if queue.has_pending_writes() {
            self.pending_writes.change_count += 1;
            if !queue.is_listed_as_dirty {
                queue.is_listed_as_dirty = true;
                self.pending_writes.dirty_queue_ids.push(queue.id);
            }
        }
    }

    /// Moves the timer of `queue` to `scheduled_at`. [`Timestamp::NEVER`] cancels it.
    pub fn schedule_queue(&mut self, queue: &mut QueueState, scheduled_at: Timestamp) {
        self.timer_queue.remove(&(queue.scheduled_at, queue.id));
        queue.scheduled_at = scheduled_at;
        if scheduled_at != Timestamp::NEVER {
            self.timer_queue.insert((scheduled_at, queue.id));
        }
    }

    pub fn get_next_timer(&self) -> Option<Timestamp> {
        self.timer_queue.first().map(|(scheduled_at, _)| *scheduled_at)
    }

    pub fn iter_due_queues(&self, now: Timestamp) -> impl Iterator<Item = QueueId> {
        self.timer_queue.range(..=(now, QueueId(u64::MAX))).map(|(_, queue_id)| *queue_id)
    }
}
