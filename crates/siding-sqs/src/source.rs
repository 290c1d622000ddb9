//! Implements the worker's [`Source`] trait for an SQS queue.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use siding::{
    Result, StoredMessage,
    worker::{Source, Verdicts},
};

use crate::{
    Delivery, MAX_BATCH_MESSAGES, MAX_CONCURRENT_REQUESTS, Queue, reserve::MAX_LONG_POLL_DURATION,
    settle::SettlementSender,
};

/// The message source of a worker on an SQS queue.
pub struct QueueSource {
    settlement_sender: SettlementSender,
    /// The number of concurrent receives in the next reserve: twice the number of full responses in the previous one.
    next_request_count: AtomicUsize,
}

impl QueueSource {
    pub(crate) fn new(queue: Queue) -> Self {
        Self { settlement_sender: SettlementSender::new(queue), next_request_count: AtomicUsize::new(1) }
    }
}

impl Source for QueueSource {
    type Lease = Delivery;

    fn get_queue_name(&self) -> &str {
        self.settlement_sender.queue.get_name()
    }

    /// An idle worker keeps one long poll open. A busy worker sends several short polls concurrently, because a
    /// response has at most 10 messages.
    async fn reserve_messages(&self, max_messages: usize) -> Result<Vec<(Delivery, StoredMessage)>> {
        let queue = &self.settlement_sender.queue;
        // A FIFO receive can return several messages of one group, and their handlers would run concurrently.
        let batch_size = if queue.is_fifo() { 1 } else { MAX_BATCH_MESSAGES.min(max_messages) };
        let request_count = self.next_request_count.load(Relaxed);
        let wait = if request_count == 1 { MAX_LONG_POLL_DURATION } else { Duration::ZERO };
        let lease = queue.get_options().worker_lease;
        let requests = (0..max_messages).step_by(batch_size).take(request_count).map(|requested_count| {
            let remaining_count = max_messages - requested_count;
            queue.reserve_many(batch_size.min(remaining_count)).wait(wait).lease(lease).into_future()
        });
        let mut results = join_all(requests).await;
        // If any request succeeded, its messages are leased and must be returned. A persistent error recurs later.
        if results.iter().all(Result::is_err) {
            results.swap_remove(0)?;
        }
        let deliveries: Vec<Delivery> = results.into_iter().filter_map(Result::ok).flatten().collect();
        let full_response_count = deliveries.len() / batch_size;
        self.next_request_count.store((full_response_count * 2).clamp(1, MAX_CONCURRENT_REQUESTS), Relaxed);
        Ok(deliveries.into_iter().map(|delivery| (delivery.clone(), StoredMessage::clone(&delivery))).collect())
    }

    fn settle_messages(
        &self,
        settlements: Verdicts<Delivery>,
    ) -> impl Future<Output = Verdicts<Delivery>> + Send + use<> {
        self.settlement_sender.clone().send_settlements(settlements)
    }

    fn get_lease_duration(&self) -> Option<Duration> {
        Some(self.settlement_sender.queue.get_options().worker_lease)
    }
}
