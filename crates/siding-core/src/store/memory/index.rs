//! The secondary indexes over one queue's committed messages.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use foldhash::HashMap;

use super::{ready_index::ReadyIndex, sequence_set::SequenceSet, slot::Slot, table::MessageTable};
use crate::{MessageState, Timestamp};

/// Sequence numbers, ordered by the time at which each is due.
pub type TimerSet = BTreeSet<(Timestamp, u64)>;

/// Derived data: all of it can be rebuilt from the [`MessageTable`].
///
/// Each message gets one [`add_message`](Self::add_message) and one [`remove_message`](Self::remove_message). Any
/// change to it in between is preceded by [`remove_from_state_index`](Self::remove_from_state_index) and followed by
/// [`add_to_state_index`](Self::add_to_state_index).
#[derive(Default)]
pub struct QueueIndex {
    is_ordered: bool,
    messages_by_state: [SequenceSet; 3],
    pub ready_index: ReadyIndex,
    pub delay_timers: TimerSet,
    pub lease_timers: TimerSet,
    pub expiry_timers: TimerSet,
    /// In an ordered queue, each group's messages. Only the head is in `ready_index`. The head always exists; the
    /// other members are removed lazily.
    ordered_groups: HashMap<Option<Arc<str>>, VecDeque<u64>>,
    in_flight_count_by_group: HashMap<Arc<str>, u32>,
    pub total_bytes: u64,
    pub in_flight_bytes: u64,
}

impl QueueIndex {
    pub fn new(is_ordered: bool) -> Self {
        Self { is_ordered, ..Self::default() }
    }

    pub fn get_messages(&self, state: MessageState) -> &SequenceSet {
        &self.messages_by_state[state as usize]
    }

    pub fn count_messages(&self, state: MessageState) -> u64 {
        self.get_messages(state).len()
    }

    pub fn add_message(&mut self, sequence: u64, slot: &Slot) {
        let extension = slot.get_extension();
        self.total_bytes += u64::from(slot.size_bytes);
        if let Some(expires_at) = extension.expires_at {
            self.expiry_timers.insert((expires_at, sequence));
        }
        if self.is_ordered {
            let members = self.ordered_groups.entry(extension.group.clone()).or_default();
            debug_assert!(members.back().is_none_or(|last| *last < sequence), "messages are added in order");
            members.push_back(sequence);
        }
        self.add_to_state_index(sequence, slot);
    }

    /// Removes a message that is no longer in `table`.
    pub fn remove_message(&mut self, sequence: u64, slot: &Slot, table: &MessageTable) {
        debug_assert!(table.get(sequence).is_none());
        self.remove_from_state_index(sequence, slot);
        self.total_bytes -= u64::from(slot.size_bytes);
        if let Some(expires_at) = slot.get_extension().expires_at {
            self.expiry_timers.remove(&(expires_at, sequence));
        }
        if self.is_ordered {
            self.advance_group_head(&slot.get_extension().group, sequence, table);
        }
    }

    /// If `removed_sequence` was the head of `group`, makes the next existing member the head.
    fn advance_group_head(&mut self, group: &Option<Arc<str>>, removed_sequence: u64, table: &MessageTable) {
        let Some(members) = self.ordered_groups.get_mut(group) else { return };
        if members[0] != removed_sequence {
            return;
        }
        while let Some(&head_sequence) = members.front() {
            if let Some(head) = table.get(head_sequence) {
                if head.state == MessageState::Ready {
                    self.ready_index.insert(head_sequence, head.priority, None);
                }
                return;
            }
            members.pop_front();
        }
        self.ordered_groups.remove(group);
    }

    pub fn add_to_state_index(&mut self, sequence: u64, slot: &Slot) {
        self.messages_by_state[slot.state as usize].insert(sequence);
        match slot.state {
            MessageState::Ready => {
                if !self.is_ordered || self.ordered_groups[&slot.get_extension().group][0] == sequence {
                    self.ready_index.insert(sequence, slot.priority, self.get_fair_group(slot));
                }
            }
            MessageState::Delayed => {
                self.delay_timers.insert((slot.get_due_at(), sequence));
            }
            MessageState::InFlight => {
                self.in_flight_bytes += u64::from(slot.size_bytes);
                if let Some(lease_expiry) = slot.get_due_at().to_finite() {
                    self.lease_timers.insert((lease_expiry, sequence));
                }
                if let Some(group) = self.get_fair_group(slot) {
                    *self.in_flight_count_by_group.entry(group.clone()).or_default() += 1;
                }
            }
        }
    }

    pub fn remove_from_state_index(&mut self, sequence: u64, slot: &Slot) {
        self.messages_by_state[slot.state as usize].remove(sequence);
        match slot.state {
            MessageState::Ready => self.ready_index.remove(sequence, slot.priority, self.get_fair_group(slot)),
            MessageState::Delayed => {
                let was_indexed = self.delay_timers.remove(&(slot.get_due_at(), sequence));
                debug_assert!(was_indexed, "a slot does not change while it is indexed");
            }
            MessageState::InFlight => {
                self.in_flight_bytes -= u64::from(slot.size_bytes);
                if let Some(lease_expiry) = slot.get_due_at().to_finite() {
                    self.lease_timers.remove(&(lease_expiry, sequence));
                }
                if let Some(group) = self.get_fair_group(slot) {
                    self.decrement_in_flight_count(group);
                    self.ready_index.unthrottle_group(group);
                }
            }
        }
    }

    fn decrement_in_flight_count(&mut self, group: &str) {
        match self.in_flight_count_by_group.get_mut(group) {
            Some(in_flight_count) if *in_flight_count > 1 => *in_flight_count -= 1,
            _ => {
                self.in_flight_count_by_group.remove(group);
            }
        }
    }

    /// Returns the group that round-robin scheduling uses. An ordered queue schedules its group heads FIFO instead.
    fn get_fair_group<'a>(&self, slot: &'a Slot) -> Option<&'a Arc<str>> {
        if self.is_ordered { None } else { slot.get_extension().group.as_ref() }
    }

    /// Returns the next message to claim. The caller must then lease it.
    pub fn select_next(&mut self, max_in_flight_per_group: Option<u32>) -> Option<u64> {
        self.ready_index.select_next(|group| {
            let Some(limit) = max_in_flight_per_group else { return false };
            self.in_flight_count_by_group.get(group).is_some_and(|in_flight_count| *in_flight_count >= limit)
        })
    }

    /// Iterates over the consecutive ready messages that follow `head` in its ordered group.
    pub fn iter_ready_successors<'a>(
        &'a self,
        head: &Slot,
        table: &'a MessageTable,
    ) -> impl Iterator<Item = u64> + use<'a> {
        let successors = self.ordered_groups.get(&head.get_extension().group).into_iter().flatten().skip(1);
        successors
            .filter_map(|sequence| Some((*sequence, table.get(*sequence)?)))
            .map_while(|(sequence, slot)| (slot.state == MessageState::Ready).then_some(sequence))
    }
}
