//! The state machine of one queue.
//!
//! A durable message is *uncommitted* from its push until the store calls [`QueueState::mark_committed`]. It is then
//! in the table but in no index, so it cannot be delivered before it is on disk.

mod overdue;
mod purge;
mod push;
mod select;
mod settle;

use std::sync::Arc;

use foldhash::HashMap;

pub use self::{
    purge::{PurgedData, free_purged_data},
    select::SelectedMessages,
};
use super::{
    dedupe::{DedupeEntry, DedupeWindow},
    index::QueueIndex,
    rate_limiter::{RateLimiter, RateWindowEntry},
    slot::Slot,
    table::MessageTable,
    usage::{MemoryLimits, Usage, UsageCounter},
};
use crate::{MessageId, QueueId, QueueSettings, Timestamp, store::QueueRecord};

pub struct QueueState {
    pub id: QueueId,
    record: Arc<QueueRecord>,
    /// Whether the queue's messages are persisted.
    pub is_durable: bool,
    /// The number of purges. Persisted rows of an earlier generation are garbage.
    pub generation: u32,

    pub table: MessageTable,
    index: QueueIndex,
    dedupe_window: DedupeWindow,
    sequences_by_unique_key: HashMap<Arc<str>, u64>,
    pub rate_limiter: RateLimiter,

    pub next_sequence: u64,
    first_uncommitted_sequence: u64,
    uncommitted_bytes: u64,
    uncommitted_delayed_count: u64,
    last_enqueued_at: Timestamp,

    /// The dedupe entries added since the last write.
    pub pending_dedupe_entries: Vec<DedupeEntry>,
    /// The rate-limited deliveries since the last write, merged into one entry.
    pub pending_rate_entry: Option<RateWindowEntry>,
    /// Whether the queue is in `PendingWrites::dirty_queue_ids`.
    pub is_listed_as_dirty: bool,

    limits: MemoryLimits,
    queue_usage: UsageCounter,
    store_usage: Arc<UsageCounter>,
    quota_usage: Option<Arc<UsageCounter>>,

    /// A lower bound on the queue's earliest timer.
    pub(super) next_due_at: Timestamp,
    /// The queue's key in the store's timer queue.
    pub(super) scheduled_at: Timestamp,
    /// Whether the watcher must be notified when a message becomes claimable.
    pub(super) has_waiter: bool,
}

impl QueueState {
    pub fn new(
        record: Arc<QueueRecord>,
        is_durable: bool,
        first_sequence: u64,
        limits: MemoryLimits,
        store_usage: Arc<UsageCounter>,
    ) -> Self {
        Self {
            id: record.id,
            index: QueueIndex::new(record.settings.ordered),
            record,
            is_durable,
            generation: 0,
            table: MessageTable::default(),
            dedupe_window: DedupeWindow::default(),
            sequences_by_unique_key: HashMap::default(),
            rate_limiter: RateLimiter::default(),
            next_sequence: first_sequence,
            first_uncommitted_sequence: first_sequence,
            uncommitted_bytes: 0,
            uncommitted_delayed_count: 0,
            last_enqueued_at: Timestamp::EPOCH,
            pending_dedupe_entries: Vec::new(),
            pending_rate_entry: None,
            is_listed_as_dirty: false,
            limits,
            queue_usage: UsageCounter::default(),
            store_usage,
            quota_usage: None,
            next_due_at: Timestamp::NEVER,
            scheduled_at: Timestamp::NEVER,
            has_waiter: true,
        }
    }

    pub fn get_settings(&self) -> &QueueSettings {
        &self.record.settings
    }

    pub fn count_uncommitted(&self) -> u64 {
        self.next_sequence - self.first_uncommitted_sequence
    }

    pub fn has_pending_writes(&self) -> bool {
        !self.table.dirty_page_numbers.is_empty()
            || !self.pending_dedupe_entries.is_empty()
            || self.pending_rate_entry.is_some()
    }

    fn is_committed(&self, sequence: u64) -> bool {
        sequence < self.first_uncommitted_sequence
    }

    fn get_message_id(&self, sequence: u64) -> MessageId {
        MessageId { queue: self.id, sequence }
    }

    fn get_indexed_slot(&self, sequence: u64) -> &Slot {
        self.table.get(sequence).expect("every indexed message is in the table")
    }

    pub fn apply_settings(&mut self, record: Arc<QueueRecord>, quota_usage: Option<Arc<UsageCounter>>) {
        if record.settings.ordered != self.get_settings().ordered {
            let mut index = QueueIndex::new(record.settings.ordered);
            for (sequence, slot) in self.table.iter().take_while(|(sequence, _)| self.is_committed(*sequence)) {
                index.add_message(sequence, slot);
            }
            self.index = index;
        }
        // `max_in_flight_per_group` may have been raised.
        self.index.ready_index.unthrottle_all_groups();
        if let Some(old_quota_usage) = &self.quota_usage {
            old_quota_usage.replace_usage(self.queue_usage.get_usage(), Usage::default());
        }
        if let Some(new_quota_usage) = &quota_usage {
            new_quota_usage.replace_usage(Usage::default(), self.queue_usage.get_usage());
        }
        self.quota_usage = quota_usage;
        self.record = record;
        // Any timer may have moved, so the next operation recomputes them.
        self.next_due_at = Timestamp::EPOCH;
    }

    /// Updates the usage of the queue, its quota and the store.
    fn replace_usage(&self, old_usage: Usage, new_usage: Usage) {
        self.queue_usage.replace_usage(old_usage, new_usage);
        self.store_usage.replace_usage(old_usage, new_usage);
        if let Some(quota_usage) = &self.quota_usage {
            quota_usage.replace_usage(old_usage, new_usage);
        }
    }

    /// Records the memory and the unique key of a message that is being added to the table.
    fn register_slot(&mut self, sequence: u64, slot: &Slot) {
        self.replace_usage(Usage::default(), Usage::from_slot(slot));
        if let Some(unique_key) = &slot.get_extension().unique_key {
            self.sequences_by_unique_key.insert(unique_key.clone(), sequence);
        }
    }

    /// Indexes a message that is already committed. The caller restores messages in sequence order, and adds them to
    /// the table.
    pub fn restore_message(&mut self, sequence: u64, slot: &mut Slot, now: Timestamp) {
        debug_assert!(self.is_committed(sequence));
        self.register_slot(sequence, slot);
        self.last_enqueued_at = self.last_enqueued_at.max(slot.enqueued_at);
        slot.state = slot.compute_state(now);
        self.index.add_message(sequence, slot);
        self.next_due_at = Timestamp::EPOCH;
    }

    pub fn add_dedupe_entry(&mut self, entry: DedupeEntry) {
        self.next_due_at = self.next_due_at.min(entry.expires_at);
        self.update_dedupe_window(|window| window.add_entry(entry));
    }

    /// Runs `update` and accounts for the change in the window's memory.
    fn update_dedupe_window(&mut self, update: impl FnOnce(&mut DedupeWindow)) {
        let old_usage = Usage { index_bytes: self.dedupe_window.memory_bytes, ..Usage::default() };
        update(&mut self.dedupe_window);
        let new_usage = Usage { index_bytes: self.dedupe_window.memory_bytes, ..Usage::default() };
        self.replace_usage(old_usage, new_usage);
    }
}
