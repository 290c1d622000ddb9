//! Adding messages: duplicate detection, limits and the commit step.

use std::sync::Arc;

use super::{QueueState, overdue::compute_next_due_at};
use crate::{
    Error, Key, Limit, Message, MessageState, Meta, Overflow, Pushed, Result, Timestamp,
    store::{
        Applied,
        memory::{dedupe::DedupeEntry, slot::Slot, usage::Usage},
    },
};

/// What counts towards a queue's `max_messages` and `max_bytes`.
pub(super) struct QueueDepth {
    pub message_count: u64,
    pub size_bytes: u64,
}

/// A message's key in the form that the queue indexes. At most one field is set.
struct IndexKeys {
    dedupe_key: Option<Arc<str>>,
    unique_key: Option<Arc<str>>,
}

impl QueueState {
    /// Adds `message`, unless it is a duplicate or exceeds a limit.
    pub fn push_message(&mut self, message: Message, is_disk_low: bool, now: Timestamp) -> Result<Pushed> {
        let keys = self.build_index_keys(message.content.get_meta());
        if let Some(sequence) = self.find_original(&keys, now) {
            return Ok(Pushed { id: self.get_message_id(sequence), at: now, duplicate: true });
        }
        if is_disk_low && self.is_durable {
            return Err(Error::Full(Limit::Disk));
        }
        let size_bytes = message.content.get_size();
        if let Some(limit) = self.find_exceeded_limit(size_bytes) {
            return Err(Error::Full(limit));
        }
        Ok(self.append_with_keys(message, size_bytes, keys, now))
    }

    /// Adds `message`, ignoring limits, and acquires its key if that is free.
    pub fn force_push_with_key(&mut self, message: Message, now: Timestamp) -> Applied {
        let keys = self.build_index_keys(message.content.get_meta());
        if self.find_original(&keys, now).is_some() {
            return Applied::PushedWithoutKey(self.force_push_message(message, now));
        }
        let size_bytes = message.content.get_size();
        Applied::Pushed(self.append_with_keys(message, size_bytes, keys, now))
    }

    /// Adds a message that was already accepted once, such as a dead letter, ignoring limits and keys.
    pub fn force_push_message(&mut self, message: Message, now: Timestamp) -> Pushed {
        let size_bytes = message.content.get_size();
        let slot = self.build_slot(message, size_bytes, None, now);
        let sequence = self.append_slot(slot);
        Pushed { id: self.get_message_id(sequence), at: now, duplicate: false }
    }

    /// Returns the sequence number of the message that has one of `keys`.
    #[inline]
    fn find_original(&self, keys: &IndexKeys, now: Timestamp) -> Option<u64> {
        match (&keys.dedupe_key, &keys.unique_key) {
            (Some(key), _) => self.dedupe_window.find_original(key, now),
            (None, Some(key)) => self.sequences_by_unique_key.get(key).copied(),
            (None, None) => None,
        }
    }

    /// Adds `message` and acquires `keys`, which must be free.
    #[inline]
    fn append_with_keys(&mut self, message: Message, size_bytes: u64, keys: IndexKeys, now: Timestamp) -> Pushed {
        let slot = self.build_slot(message, size_bytes, keys.unique_key, now);
        let sequence = self.append_slot(slot);
        if let Some(key) = keys.dedupe_key {
            let entry = DedupeEntry { key, sequence, expires_at: now + self.get_settings().dedupe_window };
            if self.is_durable {
                self.pending_dedupe_entries.push(entry.clone());
            }
            self.add_dedupe_entry(entry);
        }
        Pushed { id: self.get_message_id(sequence), at: now, duplicate: false }
    }

    #[inline]
    fn build_index_keys(&self, meta: &Meta) -> IndexKeys {
        let unique_key = match &meta.key {
            Some(Key::Unique(key)) => Some(key.clone()),
            _ => None,
        };
        IndexKeys { dedupe_key: self.build_dedupe_key(meta), unique_key }
    }

    fn build_dedupe_key(&self, meta: &Meta) -> Option<Arc<str>> {
        let Some(Key::Dedupe(key)) = &meta.key else { return None };
        match &meta.group {
            // Neither part can contain NUL, so the combined key is unambiguous.
            Some(group) if self.get_settings().dedupe_per_group => Some(format!("{group}\0{key}").into()),
            _ => Some(key.clone()),
        }
    }

    /// Returns the depth of the committed messages.
    pub(super) fn get_depth(&self) -> QueueDepth {
        let index = &self.index;
        let mut message_count = index.count_messages(MessageState::Ready) + index.count_messages(MessageState::Delayed);
        let mut size_bytes = index.total_bytes - index.in_flight_bytes;
        if self.get_settings().limits_count_in_flight {
            message_count += index.count_messages(MessageState::InFlight);
            size_bytes += index.in_flight_bytes;
        }
        QueueDepth { message_count, size_bytes }
    }

    /// Returns the limit that one more message of `size_bytes` would exceed.
    fn find_exceeded_limit(&self, size_bytes: u64) -> Option<Limit> {
        let settings = self.get_settings();
        if settings.overflow == Overflow::Refuse {
            let depth = self.get_depth();
            let message_count = depth.message_count + self.count_uncommitted() + 1;
            let total_bytes = depth.size_bytes + self.uncommitted_bytes + size_bytes;
            if let Some(limit) = settings.find_exceeded_limit(message_count, total_bytes) {
                return Some(limit);
            }
        }
        if let (Some(quota), Some(quota_usage)) = (&settings.quota, &self.quota_usage) {
            let usage = quota_usage.get_usage();
            let exceeds_size = quota.max_bytes.is_some_and(|limit| usage.message_bytes + size_bytes > limit);
            // A durable queue evicts bodies to disk instead of refusing them.
            let exceeds_memory = !self.is_durable
                && quota.max_memory_bytes.is_some_and(|limit| usage.transient_body_bytes + size_bytes > limit);
            if exceeds_size || exceeds_memory {
                return Some(Limit::Quota);
            }
        }
        let memory_bytes = self.store_usage.get_usage().get_memory_bytes() + size_bytes;
        (memory_bytes > self.limits.max_memory_bytes).then_some(Limit::Memory)
    }

    /// Returns whether `get_bytes` exceeds the store's body cache or the quota's `max_memory_bytes`.
    fn is_over_cache_limit(&self, get_bytes: impl Fn(Usage) -> u64) -> bool {
        if self.limits.body_cache_bytes.is_some_and(|limit| get_bytes(self.store_usage.get_usage()) > limit) {
            return true;
        }
        let (Some(quota), Some(quota_usage)) = (&self.get_settings().quota, &self.quota_usage) else { return false };
        quota.max_memory_bytes.is_some_and(|limit| get_bytes(quota_usage.get_usage()) > limit)
    }

    fn build_slot(&self, message: Message, size_bytes: u64, unique_key: Option<Arc<str>>, now: Timestamp) -> Slot {
        let Message { content, priority, deliver, expire, transient, delivery_state: progress } = message;
        // A transient message is persisted if its body does not fit in the cache, so that the body can be evicted.
        let is_durable = self.is_durable
            && (!transient || self.is_over_cache_limit(|usage| usage.transient_body_bytes + size_bytes));
        let mut slot = Slot {
            // Retention requires `enqueued_at` to be monotonic in sequence order, even if the clock is set back.
            enqueued_at: self.last_enqueued_at.max(now),
            ready_at: deliver.map_or(now + self.get_settings().delay, |when| when.to_timestamp(now)).max(now),
            size_bytes: u32::try_from(size_bytes).unwrap_or(u32::MAX),
            priority,
            is_transient: transient,
            is_durable,
            ..Slot::default()
        };
        if let Some(expire) = expire {
            slot.get_extension_mut().expires_at = Some(expire.to_timestamp(now));
        }
        if let Some(delivery_state) = progress {
            slot.update_delivery_state(*delivery_state);
        }
        if let Some(group) = &content.get_meta().group {
            slot.get_extension_mut().group = Some(group.clone());
        }
        if unique_key.is_some() {
            slot.get_extension_mut().unique_key = unique_key;
        }
        slot.content = Some(Arc::new(content));
        slot.state = slot.compute_state(now);
        slot
    }

    /// Adds `slot` to the table and returns its sequence number.
    fn append_slot(&mut self, slot: Slot) -> u64 {
        // Durable and transient messages share one order, so a transient message waits behind uncommitted ones.
        let must_wait_for_commit = slot.is_durable || self.count_uncommitted() > 0;
        let sequence = self.next_sequence;
        self.next_sequence += 1;
        self.last_enqueued_at = slot.enqueued_at;
        self.register_slot(sequence, &slot);
        if must_wait_for_commit {
            self.uncommitted_bytes += u64::from(slot.size_bytes);
            self.uncommitted_delayed_count += u64::from(slot.state == MessageState::Delayed);
        } else {
            self.first_uncommitted_sequence = self.next_sequence;
            self.index.add_message(sequence, &slot);
            self.next_due_at = self.next_due_at.min(compute_next_due_at(&slot, &self.record.settings));
        }
        self.table.append_slot(sequence, slot);
        sequence
    }

    /// Indexes the durable messages below `end_sequence`, which are now on disk, and the transient messages that
    /// waited behind them. Bodies that exceed the cache are evicted.
    pub fn mark_committed(&mut self, end_sequence: u64, now: Timestamp) {
        while self.count_uncommitted() > 0 {
            let sequence = self.first_uncommitted_sequence;
            let is_cache_full = self.is_over_cache_limit(|usage| usage.body_bytes);
            let slot = self.table.get_mut(sequence).expect("only a purge removes an uncommitted message");
            if slot.is_durable && sequence >= end_sequence {
                return;
            }
            self.first_uncommitted_sequence += 1;
            self.uncommitted_bytes -= u64::from(slot.size_bytes);
            if slot.state == MessageState::Delayed {
                self.uncommitted_delayed_count -= 1;
                slot.state = slot.compute_state(now);
            }
            self.index.add_message(sequence, slot);
            self.next_due_at = self.next_due_at.min(compute_next_due_at(slot, &self.record.settings));
            if is_cache_full && slot.is_durable {
                let old_usage = Usage::from_slot(slot);
                slot.content = None;
                let new_usage = Usage::from_slot(slot);
                self.replace_usage(old_usage, new_usage);
            }
        }
        debug_assert!(self.uncommitted_bytes == 0 && self.uncommitted_delayed_count == 0);
    }
}
