//! Distributing the messages of a queue among its consumers on this node.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use siding::{Error, QueueId, StoredMessage};
use siding_core::retry::RetryBackoff;
use siding_core::{
    LeaseKind, Receipt,
    engine::{ConsumerGuard, QueueHandle, Reserve},
};
use tokio::sync::Notify;

use super::consumer::Consumer;
use crate::{
    protocol::amqp::mailbox::Event, service::consumer_registry::ActiveConsumerTracker, util::shutdown::ShutdownHandle,
};

/// The maximum number of messages in one reserve.
pub const MAX_RESERVE_SIZE: u32 = 1000;
/// A consumer with this many unacked deliveries has enough work for a reserve to be delayed.
const ACK_BATCHING_MIN_UNACKED: u32 = 32;
const ACK_BATCHING_MIN_TIMEOUT: Duration = Duration::from_millis(2);
const ACK_BATCHING_MAX_TIMEOUT: Duration = Duration::from_millis(20);
/// The estimated size of a delivery's frames, excluding the body.
const DELIVERY_OVERHEAD_BYTES: usize = 128;

pub type Delivery = (Receipt, StoredMessage);

/// Deliveries in a connection's mailbox. Dropping the batch releases those that remain, without counting a delivery.
pub struct DeliveryBatch {
    pub(super) consumer: Arc<Consumer>,
    pub(super) deliveries: Vec<Delivery>,
    pub(super) byte_count: usize,
}

impl Drop for DeliveryBatch {
    fn drop(&mut self) {
        if !self.deliveries.is_empty() {
            self.consumer.queue.release_undelivered(self.deliveries.iter().map(|(receipt, _)| *receipt));
            self.consumer.release_credit(self.deliveries.len());
        }
    }
}

/// The credit for `deliveries` must have been acquired.
fn send_deliveries(consumer: &Arc<Consumer>, deliveries: Vec<Delivery>) {
    let byte_count = deliveries.iter().map(|(_, message)| message.body().len() + DELIVERY_OVERHEAD_BYTES).sum();
    consumer.mailbox.add_backlog_bytes(byte_count);
    consumer.mailbox.send_event(Event::Deliver(DeliveryBatch { consumer: consumer.clone(), deliveries, byte_count }));
}

struct AttachedConsumer {
    consumer: Arc<Consumer>,
    /// Counts the consumer in the queue's statistics.
    _guard: ConsumerGuard,
}

/// The consumers of one queue on this node, shared with the task that delivers to them.
#[derive(Default)]
pub struct QueueDispatcher {
    /// By descending priority, and in round-robin order within a priority.
    consumers: Mutex<Vec<AttachedConsumer>>,
    credit_available: Notify,
    consumers_changed: Notify,
}

/// The dispatcher of each queue that has consumers on this node.
#[derive(Default)]
pub struct DispatcherMap(Mutex<HashMap<QueueId, Arc<QueueDispatcher>>>);

impl DispatcherMap {
    /// Sets `consumer.dispatcher` and starts deliveries. The first consumer of a queue starts its dispatcher task.
    pub(super) fn attach_consumer(&self, shutdown: &ShutdownHandle, mut consumer: Consumer) -> Arc<Consumer> {
        let mut dispatchers = self.0.lock();
        let dispatcher = dispatchers.entry(consumer.queue.get_id()).or_insert_with(|| {
            let dispatcher = Arc::<QueueDispatcher>::default();
            shutdown.tasks.spawn(run_dispatcher(consumer.queue.clone(), dispatcher.clone()));
            dispatcher
        });
        consumer.dispatcher = dispatcher.clone();
        let consumer = Arc::new(consumer);

        let mut consumers = dispatcher.consumers.lock();
        let index = consumers.partition_point(|attached| attached.consumer.priority >= consumer.priority);
        consumers
            .insert(index, AttachedConsumer { consumer: consumer.clone(), _guard: consumer.queue.register_consumer() });
        dispatcher.consumers_changed.notify_one();
        consumer
    }

    /// Stops deliveries to `consumer`. The dispatcher task ends with the last consumer.
    pub(super) fn detach_consumer(&self, consumer: &Consumer) {
        let mut dispatchers = self.0.lock();
        let mut consumers = consumer.dispatcher.consumers.lock();
        let removed_count = consumers.extract_if(.., |attached| attached.consumer.id == consumer.id).count();
        if removed_count > 0 && consumers.is_empty() {
            dispatchers.remove(&consumer.queue.get_id());
        }
        consumer.dispatcher.consumers_changed.notify_one();
    }
}

/// Reserves as many messages as the consumers have credit for and distributes them, until no consumer remains.
async fn run_dispatcher(queue: QueueHandle, dispatcher: Arc<QueueDispatcher>) {
    // The task is spawned before its first consumer is attached.
    dispatcher.consumers_changed.notified().await;
    let mut active_tracker = ActiveConsumerTracker::new(&queue);
    let mut backoff = RetryBackoff::default();
    loop {
        let active_consumers = active_tracker.find_active_consumers();
        let get_credit = |consumer: &Consumer| {
            if active_consumers.contains_consumer(&queue, consumer.id) { consumer.get_available_credit() } else { 0 }
        };
        let total_credit: u32 = match dispatcher.consumers.lock().as_slice() {
            [] => return,
            consumers => consumers.iter().map(|attached| get_credit(&attached.consumer)).sum(),
        };
        let reserve_size = total_credit.min(MAX_RESERVE_SIZE) as usize;

        // A waiting reserve is interrupted only when the consumers change, and not at every ack.
        let request = Reserve::with_process_lease(reserve_size, LeaseKind::Relay);
        let started_at = Instant::now();
        let result = tokio::select! {
            biased;
            result = queue.reserve_messages_until(request, dispatcher.consumers_changed.notified()),
                if reserve_size > 0 => result,
            () = dispatcher.consumers_changed.notified(), if reserve_size == 0 => continue,
            () = dispatcher.credit_available.notified(), if reserve_size == 0 => continue,
            () = active_tracker.wait_for_change(), if reserve_size == 0 => continue,
            () = queue.wait_until_deleted(), if reserve_size == 0 => {
                Err(Error::from_missing_queue(queue.get_app(), queue.get_name()))
            }
        };
        match result {
            Ok(reserved) => {
                let has_backlog = reserved.messages.len() == reserve_size;
                dispatcher.distribute_deliveries(&queue, reserved.into_deliveries(), get_credit);
                if has_backlog {
                    dispatcher.wait_for_ack_batch(started_at.elapsed() / 2).await;
                }
            }
            Err(error) if error.is_retryable() => {
                tracing::debug!(app = queue.get_app(), queue = queue.get_name(), %error, "retrying a reserve for AMQP consumers");
                backoff.wait_before_retry().await;
            }
            Err(error) => {
                if !matches!(error, Error::NoSuchQueue(_) | Error::Closed) {
                    tracing::error!(app = queue.get_app(), queue = queue.get_name(), %error, "cancelling AMQP consumers after a failed reserve");
                }
                return dispatcher.cancel_all_consumers().await;
            }
        }
        tokio::task::coop::consume_budget().await;
    }
}

impl QueueDispatcher {
    pub fn notify_credit_available(&self) {
        self.credit_available.notify_one();
    }

    /// Sends `delivery` to the first consumer that has credit and a `frame_max` of at least `frame_size`. Returns false
    /// if there is none.
    pub(super) fn try_redirect_delivery(&self, delivery: &Delivery, frame_size: usize) -> bool {
        for AttachedConsumer { consumer, .. } in self.consumers.lock().iter() {
            if consumer.frame_max >= frame_size
                && consumer.get_available_credit() > 0
                && consumer.acquire_credit(1) == 1
            {
                send_deliveries(consumer, vec![delivery.clone()]);
                return true;
            }
        }
        false
    }

    /// Delays the next reserve by up to `timeout` while every consumer has [`ACK_BATCHING_MIN_UNACKED`] or more unacked
    /// deliveries, so that a slow store gets fewer, larger claims.
    async fn wait_for_ack_batch(&self, timeout: Duration) {
        if timeout < ACK_BATCHING_MIN_TIMEOUT {
            return;
        }
        let is_busy =
            |attached: &AttachedConsumer| attached.consumer.credit.get_unacked_count() >= ACK_BATCHING_MIN_UNACKED;
        let are_all_busy = || self.consumers.lock().iter().all(is_busy);
        let wait_while_busy = async {
            while are_all_busy() {
                self.credit_available.notified().await;
            }
        };
        // The dispatcher continues in the same way after a timeout.
        drop(tokio::time::timeout(timeout.min(ACK_BATCHING_MAX_TIMEOUT), wait_while_busy).await);
    }

    /// Cancels the consumers, including any that attach before the last one has detached.
    async fn cancel_all_consumers(&self) {
        loop {
            {
                let consumers = self.consumers.lock();
                if consumers.is_empty() {
                    return;
                }
                for AttachedConsumer { consumer, .. } in consumers.iter() {
                    consumer.mailbox.send_event(Event::Cancel(consumer.clone()));
                }
            }
            self.consumers_changed.notified().await;
        }
    }

    /// Uses the credit of higher-priority consumers first, and distributes round-robin within a priority. Deliveries
    /// that remain, because credit has decreased during the reserve, are released.
    fn distribute_deliveries(
        &self,
        queue: &QueueHandle,
        mut deliveries: impl ExactSizeIterator<Item = Delivery>,
        get_credit: impl Fn(&Consumer) -> u32,
    ) {
        let mut consumers = self.consumers.lock();
        for peers in consumers.chunk_by_mut(|left, right| left.consumer.priority == right.consumer.priority) {
            let credits: Vec<_> = peers.iter().map(|attached| get_credit(&attached.consumer)).collect();
            let allocation = allocate_round_robin(&credits, deliveries.len() as u32);
            send_interleaved(peers, &allocation.delivery_counts, &mut deliveries);
            peers.rotate_left(allocation.next_index);
        }
        queue.release_undelivered(deliveries.map(|(receipt, _)| receipt));
    }
}

struct Allocation {
    /// The number of deliveries for each consumer.
    delivery_counts: Vec<u32>,
    /// The index after that of the consumer that was served last.
    next_index: usize,
}

/// Divides `total_count` deliveries as evenly as the consumers' `credits` allow.
fn allocate_round_robin(credits: &[u32], total_count: u32) -> Allocation {
    let mut delivery_counts = vec![0; credits.len()];
    let mut next_index = 0;
    let mut remaining_count = total_count;
    let mut indexes_with_credit: Vec<_> = (0..credits.len()).filter(|&index| credits[index] > 0).collect();
    while remaining_count > 0 && !indexes_with_credit.is_empty() {
        let even_share = (remaining_count / indexes_with_credit.len() as u32).max(1);
        for &index in &indexes_with_credit {
            let share = even_share.min(credits[index] - delivery_counts[index]).min(remaining_count);
            if share > 0 {
                delivery_counts[index] += share;
                remaining_count -= share;
                next_index = index + 1;
            }
        }
        indexes_with_credit.retain(|&index| delivery_counts[index] < credits[index]);
    }
    Allocation { delivery_counts, next_index }
}

/// Sends each consumer one batch. Consecutive messages go to different consumers, as in RabbitMQ.
fn send_interleaved(
    peers: &[AttachedConsumer],
    delivery_counts: &[u32],
    deliveries: &mut impl Iterator<Item = Delivery>,
) {
    struct PartialBatch<'a> {
        consumer: &'a Arc<Consumer>,
        expected_count: usize,
        deliveries: Vec<Delivery>,
    }

    let mut batches = Vec::new();
    for (AttachedConsumer { consumer, .. }, &delivery_count) in peers.iter().zip(delivery_counts) {
        if delivery_count == 0 {
            continue;
        }
        let expected_count = consumer.acquire_credit(delivery_count) as usize;
        if expected_count > 0 {
            batches.push(PartialBatch { consumer, expected_count, deliveries: Vec::with_capacity(expected_count) });
        }
    }
    while !batches.is_empty() {
        batches.retain_mut(|batch| {
            batch.deliveries.push(deliveries.next().expect("the allocation does not exceed the number of deliveries"));
            let is_complete = batch.deliveries.len() == batch.expected_count;
            if is_complete {
                send_deliveries(batch.consumer, std::mem::take(&mut batch.deliveries));
            }
            !is_complete
        });
    }
}
