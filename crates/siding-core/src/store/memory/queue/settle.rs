//! Changing or removing one committed message.

use std::time::Duration;

use super::{QueueState, overdue::compute_next_due_at};
use crate::{
    DeliveryState, Error, LeaseKind, Result, Timestamp,
    store::{
        Precondition,
        memory::{slot::Slot, usage::Usage},
    },
};

impl QueueState {
    pub fn check_precondition(&self, sequence: u64, precondition: Precondition, now: Timestamp) -> Result<()> {
        match self.table.get(sequence) {
            Some(slot) if self.is_committed(sequence) => slot.check_precondition(precondition, now),
            _ => Err(Error::NoSuchMessage(None)),
        }
    }

    /// Applies `update` to a message, reindexes it and marks it for writing.
    pub(super) fn update_slot(&mut self, sequence: u64, now: Timestamp, update: impl FnOnce(&mut Slot)) -> &Slot {
        debug_assert!(self.is_committed(sequence));
        let slot = self.table.get_for_update(sequence).expect("every indexed message is in the table");
        self.index.remove_from_state_index(sequence, slot);
        update(slot);
        slot.state = slot.compute_state(now);
        self.index.add_to_state_index(sequence, slot);
        self.next_due_at = self.next_due_at.min(compute_next_due_at(slot, &self.record.settings));
        slot
    }

    pub fn release_message(&mut self, sequence: u64, delay: Duration, delivery_state: DeliveryState, now: Timestamp) {
        self.update_slot(sequence, now, |slot| {
            slot.update_delivery_state(delivery_state);
            let extension = slot.get_extension_mut();
            extension.lease_kind = None;
            extension.deadline = now + delay;
        });
    }

    /// Puts a message under a timed lease until `expires_at`. A later existing expiry is kept unless `can_shorten`.
    pub fn set_lease(
        &mut self,
        sequence: u64,
        expires_at: Timestamp,
        can_shorten: bool,
        delivery_state: Option<DeliveryState>,
        now: Timestamp,
    ) {
        self.update_slot(sequence, now, |slot| {
            if let Some(delivery_state) = delivery_state {
                slot.update_delivery_state(delivery_state);
            }
            let extension = slot.get_extension_mut();
            let keeps_later_expiry = !can_shorten && extension.lease_kind == Some(LeaseKind::Timed);
            extension.deadline = if keeps_later_expiry { extension.deadline.max(expires_at) } else { expires_at };
            extension.lease_kind = Some(LeaseKind::Timed);
        });
    }

    pub fn remove_message(&mut self, sequence: u64) {
        debug_assert!(self.is_committed(sequence));
        let slot = self.table.remove(sequence).expect("the precondition check found the message");
        self.index.remove_message(sequence, &slot, &self.table);
        self.replace_usage(Usage::from_slot(&slot), Usage::default());
        if let Some(unique_key) = &slot.get_extension().unique_key {
            self.sequences_by_unique_key.remove(unique_key);
        }
    }
}
