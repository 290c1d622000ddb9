//! Claiming, browsing and counting messages.

use std::sync::{Arc, LazyLock};

use super::QueueState;
use crate::{
    Content, Counts, LeaseKind, MessageId, MessageState, Rate, StoredMessage, Timestamp,
    store::{
        Browse, Claim, Claimed, QueueCounts, Scope,
        memory::{rate_limiter::RateWindowEntry, slot::Slot},
    },
};

/// The messages of a claim or browse. The store must still read the evicted bodies from disk.
#[derive(Default)]
pub struct SelectedMessages {
    pub messages: Vec<StoredMessage>,
    /// The indexes in `messages` whose content is a placeholder for an evicted body.
    pub evicted_indexes: Vec<usize>,
    size_bytes: u64,
}

impl SelectedMessages {
    fn add_message(&mut self, id: MessageId, slot: &Slot) {
        static PLACEHOLDER_CONTENT: LazyLock<Arc<Content>> = LazyLock::new(Arc::default);
        let content = match &slot.content {
            Some(content) => content.clone(),
            None => {
                self.evicted_indexes.push(self.messages.len());
                PLACEHOLDER_CONTENT.clone()
            }
        };
        self.size_bytes += u64::from(slot.size_bytes);
        self.messages.push(slot.to_message(id, content));
    }

    fn has_capacity(&self, max_messages: usize, max_bytes: u64) -> bool {
        self.messages.len() < max_messages && self.size_bytes < max_bytes
    }
}

impl QueueState {
    /// Returns how many deliveries the `paused`, `max_in_flight` and `rate` settings permit at `now`.
    fn get_available_deliveries(&mut self, now: Timestamp) -> usize {
        let settings = &self.record.settings;
        if settings.paused {
            return 0;
        }
        let in_flight_count = self.index.count_messages(MessageState::InFlight) as usize;
        let in_flight_capacity =
            settings.max_in_flight.map_or(usize::MAX, |limit| (limit as usize).saturating_sub(in_flight_count));
        let rate_capacity =
            settings.rate.map_or(usize::MAX, |rate| self.rate_limiter.get_available_deliveries(rate, now));
        in_flight_capacity.min(rate_capacity)
    }

    /// Returns false only if a claim would return no message.
    pub fn may_deliver(&mut self, now: Timestamp) -> bool {
        self.index.ready_index.may_have_next() && self.get_available_deliveries(now) > 0
    }

    /// Leases messages. They are returned in the [`SelectedMessages`], not in the [`Claimed`].
    pub fn claim_messages(&mut self, claim: &Claim, lease_token: u64, now: Timestamp) -> (Claimed, SelectedMessages) {
        let mut selected = SelectedMessages::default();
        let has_overdue = self.process_timers(now);
        if has_overdue && !claim.ignore_overdue {
            return (Claimed { has_overdue: true, claimed_at: now, ..Claimed::default() }, selected);
        }
        let max_messages = claim.max_messages.min(self.get_available_deliveries(now));
        selected.messages.reserve(max_messages.min(self.index.count_messages(MessageState::Ready) as usize));
        let mut successors = Vec::new();
        while selected.has_capacity(max_messages, claim.max_bytes) {
            let Some(head) = self.index.select_next(self.record.settings.max_in_flight_per_group) else { break };
            if claim.batch_by_group && self.get_settings().ordered {
                let head_slot = self.get_indexed_slot(head);
                let batch_size = self.get_max_group_batch_size(head_slot).min(max_messages - selected.messages.len());
                successors.extend(self.index.iter_ready_successors(head_slot, &self.table).take(batch_size - 1));
            }
            for sequence in std::iter::once(head).chain(successors.drain(..)) {
                if selected.has_capacity(max_messages, claim.max_bytes) {
                    let message_id = self.get_message_id(sequence);
                    selected.add_message(message_id, self.lease_message(sequence, claim, lease_token, now));
                }
            }
        }
        if let Some(rate) = self.get_settings().rate {
            self.record_deliveries(rate, selected.messages.len(), now);
        }
        let may_have_more = self.may_deliver(now);
        self.has_waiter = !may_have_more;
        (Claimed { token: lease_token, has_more: may_have_more, claimed_at: now, ..Claimed::default() }, selected)
    }

    /// Returns how many messages of an ordered group, starting at `head`, one claim may lease. Only that many of the
    /// group's first messages are ever leased, which enforces `max_in_flight_per_group` without counting them.
    fn get_max_group_batch_size(&self, head: &Slot) -> usize {
        match self.get_settings().max_in_flight_per_group {
            Some(limit) if head.get_extension().group.is_some() => limit as usize,
            _ => usize::MAX,
        }
    }

    /// Counts deliveries towards `rate`, and sets a timer if that exhausts it.
    fn record_deliveries(&mut self, rate: Rate, delivery_count: usize, now: Timestamp) {
        if delivery_count > 0 {
            let expires_at = now + rate.period;
            self.rate_limiter.add_entry(RateWindowEntry { expires_at, delivery_count });
            if self.is_durable {
                // The merged entry takes the later expiry, so the window restored from it is never too permissive.
                let pending = self.pending_rate_entry.get_or_insert(RateWindowEntry { expires_at, delivery_count: 0 });
                pending.expires_at = pending.expires_at.max(expires_at);
                pending.delivery_count += delivery_count;
            }
        }
        self.next_due_at = self.next_due_at.min(self.rate_limiter.get_next_available_at(rate));
    }

    fn lease_message(&mut self, sequence: u64, claim: &Claim, lease_token: u64, now: Timestamp) -> &Slot {
        self.update_slot(sequence, now, |slot| {
            debug_assert_eq!(slot.state, MessageState::Ready);
            let extension = slot.get_extension_mut();
            extension.lease_token = lease_token;
            extension.lease_kind = Some(claim.lease_kind);
            extension.deadline =
                if claim.lease_kind == LeaseKind::Timed { now + claim.lease_duration } else { Timestamp::NEVER };
            // The delivery count returns to 0 if a lease is released before the message reaches a consumer.
            if extension.delivery_state.deliveries == 0 || extension.first_delivered_at.is_none() {
                extension.first_delivered_at = Some(now);
            }
            extension.delivery_state.deliveries = extension.delivery_state.deliveries.saturating_add(1);
        })
    }

    pub fn browse_messages(&mut self, browse: &Browse, now: Timestamp) -> SelectedMessages {
        self.process_timers(now);
        let sequences: Box<dyn Iterator<Item = u64>> = match &browse.scope {
            Scope::Exactly(sequences) => Box::new(sequences.iter().copied()),
            Scope::After { sequence, state: None } => {
                Box::new(self.table.iter_sequences_from(sequence.saturating_add(1)))
            }
            Scope::After { sequence, state: Some(state) } => {
                Box::new(self.index.get_messages(*state).iter_from(sequence.saturating_add(1)))
            }
        };
        let mut selected = SelectedMessages::default();
        for sequence in sequences.take_while(|sequence| self.is_committed(*sequence)) {
            if !selected.has_capacity(browse.max_messages, browse.max_bytes) {
                break;
            }
            if let Some(slot) = self.table.get(sequence) {
                selected.add_message(self.get_message_id(sequence), slot);
            }
        }
        selected
    }

    /// Includes uncommitted messages, so that a message that is being moved is counted in one of its two queues.
    pub fn count_messages(&mut self, now: Timestamp) -> QueueCounts {
        let overdue = self.process_timers(now);
        let ready_messages = self.index.get_messages(MessageState::Ready);
        let counts = Counts {
            ready: ready_messages.len() + self.count_uncommitted() - self.uncommitted_delayed_count,
            delayed: self.index.count_messages(MessageState::Delayed) + self.uncommitted_delayed_count,
            in_flight: self.index.count_messages(MessageState::InFlight),
            dead: 0,
            bytes: self.index.total_bytes + self.uncommitted_bytes,
            oldest_ready: ready_messages
                .first()
                .map(|sequence| now.duration_since(self.get_indexed_slot(sequence).ready_at)),
        };
        QueueCounts { counts, has_overdue: overdue }
    }
}
