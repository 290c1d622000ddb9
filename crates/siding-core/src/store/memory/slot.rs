//! The in-memory state of one message.

use std::sync::Arc;

use crate::{
    Content, DeliveryState, Error, LeaseKind, MessageId, MessageState, Result, StoredMessage, Timestamp,
    store::Precondition,
};

/// The fields that every message needs. The others are in [`SlotExtension`], which keeps a backlog small.
#[derive(Default)]
pub struct Slot {
    pub enqueued_at: Timestamp,
    /// When the initial delay ends. The message's age is measured from here.
    pub ready_at: Timestamp,
    pub size_bytes: u32,
    pub priority: u8,
    pub state: MessageState,
    /// Whether the message was pushed as transient. It can still be durable, so that its body can be evicted.
    pub is_transient: bool,
    /// Whether the message is persisted.
    pub is_durable: bool,
    /// `None` after the body has been evicted and exists only on disk.
    pub content: Option<Arc<Content>>,
    pub extension: Option<Box<SlotExtension>>,
}

const _: () = assert!(size_of::<Slot>() <= 40);

/// Allocated when a message is first leased, or has a group, unique key or expiry.
#[derive(Clone, Default)]
pub struct SlotExtension {
    /// The token of the most recent lease, or 0.
    pub lease_token: u64,
    pub lease_kind: Option<LeaseKind>,
    /// The lease expiry while the message is leased, and otherwise the end of the delay after the last lease.
    pub deadline: Timestamp,
    pub delivery_state: DeliveryState,
    pub first_delivered_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    pub group: Option<Arc<str>>,
    pub unique_key: Option<Arc<str>>,
}

static DEFAULT_EXTENSION: SlotExtension = SlotExtension {
    lease_token: 0,
    lease_kind: None,
    deadline: Timestamp::EPOCH,
    delivery_state: DeliveryState { deliveries: 0, failures: 0, last_error: None, pending_dead_letter_reason: None },
    first_delivered_at: None,
    expires_at: None,
    group: None,
    unique_key: None,
};

impl Slot {
    pub fn get_extension(&self) -> &SlotExtension {
        self.extension.as_deref().unwrap_or(&DEFAULT_EXTENSION)
    }

    pub fn get_extension_mut(&mut self) -> &mut SlotExtension {
        self.extension.get_or_insert_default()
    }

    pub fn is_leased(&self) -> bool {
        self.get_extension().lease_kind.is_some()
    }

    /// Returns when the current delay or lease ends.
    pub fn get_due_at(&self) -> Timestamp {
        match self.get_extension().deadline {
            Timestamp::EPOCH if !self.is_leased() => self.ready_at,
            deadline => deadline,
        }
    }

    pub fn compute_state(&self, now: Timestamp) -> MessageState {
        if self.is_leased() {
            return MessageState::InFlight;
        }
        // A message that was pushed without a delay stays ready even if the clock has since been set back.
        let due_at = self.get_due_at();
        if due_at > now && due_at != self.enqueued_at { MessageState::Delayed } else { MessageState::Ready }
    }

    pub fn check_precondition(&self, precondition: Precondition, now: Timestamp) -> Result<()> {
        let extension = self.get_extension();
        let is_leased = self.is_leased();
        // Token 0 means "never delivered". That also holds after a lease that was released before its delivery.
        let is_current_token = |token| {
            if token == 0 && !is_leased {
                extension.delivery_state.deliveries == 0
            } else {
                extension.lease_token == token
            }
        };
        match precondition {
            Precondition::Receipt(token) | Precondition::LeaseActive(token) if !is_current_token(token) => {
                Err(Error::LeaseLost)
            }
            Precondition::LeaseExpired(token) if extension.lease_token != token => Err(Error::LeaseLost),
            Precondition::LeaseActive(_) if !is_leased || extension.deadline <= now => Err(Error::LeaseEnded),
            Precondition::LeaseExpired(_) if !is_leased => Err(Error::LeaseEnded),
            Precondition::LeaseExpired(_) if extension.deadline > now => Err(Error::InFlight),
            Precondition::Waiting if is_leased => Err(Error::InFlight),
            _ => Ok(()),
        }
    }

    /// Replaces the delivery state. The stored `last_error` is kept if `update` has none.
    pub fn update_delivery_state(&mut self, update: DeliveryState) {
        let stored = &mut self.get_extension_mut().delivery_state;
        *stored = DeliveryState { last_error: update.last_error.or(stored.last_error.take()), ..update };
    }

    pub fn to_message(&self, id: MessageId, content: Arc<Content>) -> StoredMessage {
        let extension = self.get_extension();
        StoredMessage {
            id,
            content,
            priority: self.priority,
            transient: self.is_transient,
            state: self.state,
            enqueued_at: self.enqueued_at,
            due_at: self.get_due_at().to_finite().filter(|_| self.state != MessageState::Ready),
            expires_at: extension.expires_at,
            first_delivered_at: extension.first_delivered_at,
            delivery_state: extension.delivery_state.clone(),
            token: extension.lease_token,
        }
    }
}
