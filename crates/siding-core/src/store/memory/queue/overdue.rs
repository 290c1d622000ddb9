//! Timers, and the overdue messages that the engine must decide on: lease expiry, message expiry and overflow.

use super::{QueueState, push::QueueDepth};
use crate::{
    LeaseKind, MessageState, Overflow, QueueSettings, Timestamp,
    store::{OverdueMessage, OverdueReason, memory::slot::Slot},
};

/// The maximum number of timers of each kind that one call processes. It bounds how long the store's lock is held.
const MAX_TIMERS_PER_CALL: usize = 10_000;

impl QueueState {
    /// Ends the delays, dedupe entries and rate window entries that are due, and recomputes `next_due_at`. Returns
    /// whether a message is still overdue.
    pub(super) fn process_timers(&mut self, now: Timestamp) -> bool {
        if now < self.next_due_at {
            return false;
        }
        self.end_due_delays(now);
        self.update_dedupe_window(|window| window.remove_expired_entries(now, MAX_TIMERS_PER_CALL));
        self.rate_limiter.remove_expired_entries(now);

        let message_due_at = if self.has_overflow() { now } else { self.find_next_message_timer() };
        let rate_due_at =
            self.get_settings().rate.map_or(Timestamp::NEVER, |rate| self.rate_limiter.get_next_available_at(rate));
        self.next_due_at = message_due_at.min(rate_due_at).min(self.dedupe_window.get_next_expiry());
        message_due_at <= now
    }

    fn end_due_delays(&mut self, now: Timestamp) {
        for _ in 0..MAX_TIMERS_PER_CALL {
            let Some(&(due_at, sequence)) = self.index.delay_timers.first() else { break };
            if due_at > now {
                break;
            }
            // Not `update_slot`: a reload derives this state from the time, so there is nothing to write.
            let slot = self.table.get_mut(sequence).expect("every indexed message is in the table");
            self.index.remove_from_state_index(sequence, slot);
            slot.state = MessageState::Ready;
            self.index.add_to_state_index(sequence, slot);
        }
    }

    fn find_next_message_timer(&self) -> Timestamp {
        let first_timers = [
            self.index.delay_timers.first().copied(),
            self.index.lease_timers.first().copied(),
            self.iter_expiry_timers().next(),
            self.iter_retention_timers().next(),
        ];
        first_timers.into_iter().flatten().map(|(due_at, _)| due_at).min().unwrap_or(Timestamp::NEVER)
    }

    fn iter_expiry_timers(&self) -> impl Iterator<Item = (Timestamp, u64)> {
        let timers = self.index.expiry_timers.iter().copied();
        timers.filter(|(_, sequence)| can_expire(self.get_indexed_slot(*sequence), self.get_settings()))
    }

    /// Needs no index, because `enqueued_at` is monotonic in sequence order.
    fn iter_retention_timers(&self) -> impl Iterator<Item = (Timestamp, u64)> {
        self.get_settings().retention.into_iter().flat_map(move |retention| {
            let committed_messages = self.table.iter().take_while(|(sequence, _)| self.is_committed(*sequence));
            committed_messages
                .filter(|(_, slot)| can_expire(slot, self.get_settings()))
                .map(move |(sequence, slot)| (slot.enqueued_at + retention, sequence))
        })
    }

    /// Iterates over the oldest ready messages that must be dropped to bring the queue within its limits.
    fn iter_overflow(&self) -> impl Iterator<Item = u64> {
        let QueueDepth { mut message_count, mut size_bytes } = self.get_depth();
        self.index.get_messages(MessageState::Ready).iter_from(0).take_while(move |sequence| {
            let is_over_limit = self.get_settings().find_exceeded_limit(message_count, size_bytes).is_some();
            message_count -= 1;
            size_bytes -= u64::from(self.get_indexed_slot(*sequence).size_bytes);
            is_over_limit
        })
    }

    pub fn has_overflow(&self) -> bool {
        self.get_settings().overflow == Overflow::DropOldest && self.iter_overflow().next().is_some()
    }

    /// Lists up to `max_messages` overdue messages. Only the first kind of timer that has any is listed, because one
    /// message can be overdue for several reasons and must not be listed twice.
    pub fn list_overdue(&mut self, now: Timestamp, max_messages: usize) -> Vec<OverdueMessage> {
        if !self.process_timers(now) {
            return Vec::new();
        }
        let list_due = |timers: &mut dyn Iterator<Item = (Timestamp, u64)>, get_reason: fn(&Slot) -> OverdueReason| {
            let due_timers = timers.take_while(|(due_at, _)| *due_at <= now).take(max_messages);
            due_timers.map(|(_, sequence)| self.build_overdue_message(sequence, get_reason)).collect::<Vec<_>>()
        };
        let mut messages = list_due(&mut self.index.lease_timers.iter().copied(), |slot| {
            OverdueReason::LeaseExpired(slot.get_extension().lease_kind.unwrap_or(LeaseKind::Timed))
        });
        if messages.is_empty() {
            messages = list_due(&mut self.iter_expiry_timers(), |_| OverdueReason::Expired);
        }
        if messages.is_empty() {
            messages = list_due(&mut self.iter_retention_timers(), |_| OverdueReason::Expired);
        }
        if messages.is_empty() && self.has_overflow() {
            messages = list_due(&mut self.iter_overflow().map(|sequence| (now, sequence)), |_| OverdueReason::Overflow);
        }
        messages
    }

    fn build_overdue_message(&self, sequence: u64, get_reason: fn(&Slot) -> OverdueReason) -> OverdueMessage {
        let slot = self.get_indexed_slot(sequence);
        OverdueMessage {
            id: self.get_message_id(sequence),
            token: slot.get_extension().lease_token,
            delivery_state: slot.get_extension().delivery_state.clone(),
            reason: get_reason(slot),
        }
    }
}

/// Returns the earliest of a message's delay, lease expiry, message expiry and retention limit.
pub(super) fn compute_next_due_at(slot: &Slot, settings: &QueueSettings) -> Timestamp {
    let state_due_at = if slot.state == MessageState::Ready { Timestamp::NEVER } else { slot.get_due_at() };
    if !can_expire(slot, settings) {
        return state_due_at;
    }
    let retained_until = settings.retention.map_or(Timestamp::NEVER, |retention| slot.enqueued_at + retention);
    let expires_at = slot.get_extension().expires_at.unwrap_or(Timestamp::NEVER);
    state_due_at.min(retained_until).min(expires_at)
}

/// A message that is leased while it waits for a missing dead-letter queue must not expire again.
fn can_expire(slot: &Slot, settings: &QueueSettings) -> bool {
    slot.state != MessageState::InFlight
        || (settings.expire_in_flight && slot.get_extension().delivery_state.pending_dead_letter_reason.is_none())
}
