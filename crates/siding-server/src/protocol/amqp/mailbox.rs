//! The events that other tasks send to a connection.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::sync::mpsc;

use super::{
    consume::{Consumer, DeliveryBatch},
    error::AmqpError,
};

/// A connection is sent no more deliveries while its mailbox contains this many bytes of them.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

pub enum Event {
    Deliver(DeliveryBatch),
    /// The consumer's queue has been deleted, or can no longer be read.
    Cancel(Arc<Consumer>),
    Close(AmqpError),
}

/// The sending side of a connection's event channel.
#[derive(Clone)]
pub struct Mailbox {
    sender: mpsc::UnboundedSender<Event>,
    backlog_bytes: Arc<AtomicUsize>,
}

impl Mailbox {
    pub fn new(sender: mpsc::UnboundedSender<Event>) -> Self {
        Self { sender, backlog_bytes: Arc::default() }
    }

    pub fn send_event(&self, event: Event) {
        // A send fails only after the connection has ended. Dropping the event then releases any deliveries in it.
        drop(self.sender.send(event));
    }

    pub fn is_full(&self) -> bool {
        self.backlog_bytes.load(SeqCst) >= MAX_BACKLOG_BYTES
    }

    pub fn add_backlog_bytes(&self, byte_count: usize) {
        self.backlog_bytes.fetch_add(byte_count, SeqCst);
    }

    /// Returns true if the mailbox was full and no longer is.
    pub fn subtract_backlog_bytes(&self, byte_count: usize) -> bool {
        let previous_bytes = self.backlog_bytes.fetch_sub(byte_count, SeqCst);
        previous_bytes >= MAX_BACKLOG_BYTES && previous_bytes - byte_count < MAX_BACKLOG_BYTES
    }
}
