//! A consumer and its prefetch credit, which its connection and its queue's dispatcher share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use siding_core::engine::QueueHandle;

use super::dispatch::{MAX_RESERVE_SIZE, QueueDispatcher};
use crate::{
    protocol::amqp::{mailbox::Mailbox, session::SessionContext},
    service::topology::declaration::{QueueOptions, get_queue_options},
};

/// The id of the temporary consumer of a basic.get. No subscription has this id.
const GET_CONSUMER_ID: u64 = 0;

/// A prefetch limit, and the number of unacked deliveries that count towards it.
#[derive(Default)]
pub struct Credit {
    /// Zero means unlimited.
    limit: AtomicU32,
    unacked_count: AtomicU32,
}

impl Credit {
    pub fn get_limit(&self) -> u32 {
        self.limit.load(SeqCst)
    }

    pub fn set_limit(&self, limit: u32) {
        self.limit.store(limit, SeqCst);
    }

    pub fn get_unacked_count(&self) -> u32 {
        self.unacked_count.load(SeqCst)
    }

    fn compute_available(&self, unacked_count: u32) -> u32 {
        match self.get_limit() {
            0 => MAX_RESERVE_SIZE,
            limit => limit.saturating_sub(unacked_count),
        }
    }

    fn get_available(&self) -> u32 {
        self.compute_available(self.get_unacked_count())
    }

    /// Acquires credit for at most `requested_count` deliveries, and returns the number granted.
    fn acquire_up_to(&self, requested_count: u32) -> u32 {
        let compute_grant = |unacked_count| requested_count.min(self.compute_available(unacked_count));
        let previous_count = self.unacked_count.update(SeqCst, SeqCst, |count| count + compute_grant(count));
        compute_grant(previous_count)
    }
}

/// A subscription, or the temporary consumer of a basic.get.
pub struct Consumer {
    pub id: u64,
    pub channel_number: u16,
    pub tag: String,
    pub queue: QueueHandle,
    /// `None` for a queue that was not declared over AMQP.
    pub queue_options: Option<QueueOptions>,
    pub no_ack: bool,
    pub priority: i64,
    /// How long a delivery may stay unacked.
    pub ack_timeout: Option<Duration>,
    /// The `frame_max` of its connection.
    pub frame_max: usize,
    pub credit: Credit,
    /// The credit that the channel's consumers share. `None` if prefetch does not apply to this consumer.
    pub channel_credit: Option<Arc<Credit>>,
    /// Whether one of the requeues around its cancel has counted a failure. See [`super::requeue`].
    pub has_failed_at_cancel: AtomicBool,
    pub mailbox: Mailbox,
    pub dispatcher: Arc<QueueDispatcher>,
}

impl Consumer {
    /// Creates a consumer as basic.get needs it: without an id, a tag or a prefetch limit, and with an idle dispatcher.
    pub fn new(context: &SessionContext, channel_number: u16, queue: &QueueHandle, no_ack: bool) -> Self {
        let queue_options = get_queue_options(&queue.get_record().settings);
        Self {
            id: GET_CONSUMER_ID,
            channel_number,
            tag: String::new(),
            queue: queue.clone(),
            queue_options,
            no_ack,
            priority: 0,
            ack_timeout: queue_options.and_then(|options| options.consumer_timeout_millis).map(Duration::from_millis),
            frame_max: context.parameters.frame_max,
            credit: Credit::default(),
            channel_credit: None,
            has_failed_at_cancel: AtomicBool::new(false),
            mailbox: context.mailbox.clone(),
            dispatcher: Arc::default(),
        }
    }

    pub fn is_basic_get(&self) -> bool {
        self.id == GET_CONSUMER_ID
    }

    /// Returns the number of deliveries that the consumer can accept now.
    pub fn get_available_credit(&self) -> u32 {
        if self.mailbox.is_full() {
            return 0;
        }
        match &self.channel_credit {
            Some(channel_credit) => channel_credit.get_available().min(self.credit.get_available()),
            None => MAX_RESERVE_SIZE,
        }
    }

    /// Acquires credit for at most `requested_count` deliveries, and returns the number granted.
    ///
    /// The caller holds the dispatcher's lock and has checked the available credit, so the consumer's own credit is
    /// sufficient. The dispatchers of other queues may have acquired the channel's credit since that check.
    pub fn acquire_credit(&self, requested_count: u32) -> u32 {
        let Some(channel_credit) = &self.channel_credit else { return requested_count };
        let granted_count = channel_credit.acquire_up_to(requested_count);
        self.credit.unacked_count.fetch_add(granted_count, SeqCst);
        granted_count
    }

    /// Releases the credit of `delivery_count` deliveries, and wakes the dispatcher.
    pub fn release_credit(&self, delivery_count: usize) {
        if let Some(channel_credit) = &self.channel_credit {
            channel_credit.unacked_count.fetch_sub(delivery_count as u32, SeqCst);
            self.credit.unacked_count.fetch_sub(delivery_count as u32, SeqCst);
            self.dispatcher.notify_credit_available();
        }
    }
}
