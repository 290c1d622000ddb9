//! Leases messages, and releases those that never reach a consumer.

use std::{
    pin::Pin,
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    QueueHandle, Verdict,
    transition::{CounterIncrements, Decision, Transition},
};
use crate::{
    DeliveryState, Error, LeaseKind, Receipt, Result, StoredMessage, Timestamp,
    limits::{MAX_BATCH_BYTES, MAX_BATCH_MESSAGES, MAX_DURATION},
    retry::RetryBackoff,
    store::{Action, Claim, Claimed, Precondition, Reply},
};

/// The parameters of a reserve.
#[derive(Clone, Copy, Debug)]
pub struct Reserve {
    /// The maximum number of messages, capped at [`MAX_BATCH_MESSAGES`].
    pub max_messages: usize,
    /// The maximum wait for the first message. A partial batch is returned without further waiting.
    pub wait_timeout: Duration,
    /// The kind of lease.
    pub lease_kind: LeaseKind,
    /// The duration of a timed lease. With `None`, the queue's setting applies.
    pub lease_duration: Option<Duration>,
    /// In an ordered queue, whether to lease several consecutive messages of a group at once.
    pub batch_by_group: bool,
}

impl Reserve {
    /// Requests up to `max_messages` messages under the queue's timed lease, without waiting.
    pub fn with_timed_lease(max_messages: usize) -> Self {
        Self {
            max_messages,
            wait_timeout: Duration::ZERO,
            lease_kind: LeaseKind::Timed,
            lease_duration: None,
            batch_by_group: false,
        }
    }

    /// Requests up to `max_messages` messages under leases that last until this process exits, and waits without a timeout.
    pub fn with_process_lease(max_messages: usize, lease_kind: LeaseKind) -> Self {
        Self { wait_timeout: Duration::MAX, lease_kind, ..Self::with_timed_lease(max_messages) }
    }
}

/// Leased messages. The caller must settle them, or let their timed leases expire.
#[derive(Debug, Default)]
pub struct Reserved {
    /// The messages, in order of delivery.
    pub messages: Vec<StoredMessage>,
    lease_token: u64,
    claimed_at: Timestamp,
}

impl Reserved {
    /// Returns the receipt of each message.
    pub fn iter_receipts(&self) -> impl Iterator<Item = Receipt> {
        self.messages.iter().map(|message| message.build_receipt(self.lease_token, self.claimed_at))
    }

    /// Returns each message with its receipt.
    pub fn into_deliveries(self) -> impl ExactSizeIterator<Item = (Receipt, StoredMessage)> {
        self.messages
            .into_iter()
            .map(move |message| (message.build_receipt(self.lease_token, self.claimed_at), message))
    }
}

impl From<Claimed> for Reserved {
    fn from(claimed: Claimed) -> Self {
        Self { messages: claimed.messages, lease_token: claimed.token, claimed_at: claimed.claimed_at }
    }
}

impl QueueHandle {
    /// Leases messages. If the future is dropped, they are released without counting a delivery.
    pub fn reserve_messages(&self, request: Reserve) -> impl Future<Output = Result<Reserved>> + Send + use<'_> {
        self.reserve_messages_until(request, std::future::pending())
    }

    /// As [`reserve_messages`](Self::reserve_messages), but returns no messages if `interrupt` completes while it waits.
    ///
    /// Unlike dropping the future, this never abandons a claim. An abandoned claim's messages are released in the
    /// background, so the caller's next reserve could overtake them.
    pub async fn reserve_messages_until(
        &self,
        request: Reserve,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Reserved> {
        let mut reserved = self.try_reserve(request).await?;
        if !reserved.messages.is_empty() || request.wait_timeout.is_zero() || request.max_messages == 0 {
            return Ok(reserved);
        }
        let _consumer_guard = (request.lease_kind == LeaseKind::Timed).then(|| self.register_consumer());
        // The cap keeps the sum within the range of `Instant` on every platform.
        let deadline = Instant::now() + request.wait_timeout.min(MAX_DURATION / 4);
        let mut interrupt = std::pin::pin!(interrupt);
        while reserved.messages.is_empty() {
            tokio::select! {
                biased;
                () = &mut interrupt => break,
                () = self.core.ready.notified() => {}
                () = tokio::time::sleep_until(deadline) => break,
                () = self.core.deleted.cancelled() => return Err(self.core.build_missing_error()),
                () = self.engine.0.closed.cancelled() => return Err(Error::Closed),
            }
            reserved = self.try_reserve(request).await?;
            if Instant::now() >= deadline {
                break;
            }
        }
        Ok(reserved)
    }

    /// Claims without waiting. An overdue message may belong before the ready ones, so it is swept first; that happens
    /// at most once per reserve, so that a backlog of them cannot starve consumers.
    async fn try_reserve(&self, request: Reserve) -> Result<Reserved> {
        let mut claim = Claim {
            queue: self.get_id(),
            max_messages: request.max_messages.min(MAX_BATCH_MESSAGES),
            max_bytes: MAX_BATCH_BYTES,
            lease_kind: request.lease_kind,
            lease_duration: request
                .lease_duration
                .unwrap_or_else(|| self.core.record.load().settings.lease)
                .min(MAX_DURATION),
            batch_by_group: request.batch_by_group,
            ignore_overdue: false,
        };
        if claim.lease_kind == LeaseKind::Timed {
            self.core.record_lease_duration(claim.lease_duration);
        }
        let mut notify_guard = NotifyNextGuard { queue: self, should_notify: true };
        loop {
            let claimed = PendingClaim { queue: self, reply: Some(self.engine.0.store.claim_messages(claim)) }
                .await
                .map_err(|error| self.core.add_queue_name(error))?;
            let has_more = claimed.has_more;
            let has_overdue = claimed.has_overdue;
            let claimed_count = claimed.messages.len();
            let reserved = self.release_expired_messages(claimed.into());
            if has_overdue || (claimed_count > 0 && reserved.messages.is_empty()) {
                self.engine.sweep_overdue_messages(Some(self.get_id())).await?;
                claim.ignore_overdue = true;
                continue;
            }
            notify_guard.should_notify = has_more;
            self.count_deliveries(&reserved);
            return Ok(reserved);
        }
    }

    /// The sweeper can lag behind a large number of expiries, and an expired message must still not be delivered.
    fn release_expired_messages(&self, mut reserved: Reserved) -> Reserved {
        let retention = self.core.record.load().settings.retention;
        let now = reserved.claimed_at;
        let expired = reserved.messages.extract_if(.., |message| {
            message.expires_at.is_some_and(|expiry| expiry <= now)
                || retention.is_some_and(|retention| message.enqueued_at + retention <= now)
        });
        let expired = Reserved { messages: expired.collect(), lease_token: reserved.lease_token, claimed_at: now };
        self.release_undelivered(expired.iter_receipts());
        reserved
    }

    fn count_deliveries(&self, reserved: &Reserved) {
        let mut first_delivery_count = 0;
        let mut waited_micros = 0;
        for message in reserved.messages.iter().filter(|message| message.delivery_state.deliveries == 1) {
            first_delivery_count += 1;
            waited_micros += (reserved.claimed_at.as_micros() - message.enqueued_at.as_micros()).max(0).unsigned_abs();
        }
        let counters = &self.core.counters;
        counters.delivered.fetch_add(reserved.messages.len() as u64, Relaxed);
        counters.first_deliveries.fetch_add(first_delivery_count, Relaxed);
        counters.waited_micros.fetch_add(waited_micros, Relaxed);
    }

    /// Releases messages that were reserved but never reached a consumer, without counting a delivery.
    pub fn release_undelivered(&self, receipts: impl IntoIterator<Item = Receipt>) {
        self.settle_with_retry(receipts.into_iter().map(|receipt| (receipt, Verdict::HandBack)).collect());
    }

    /// Releases a reserved message that could not be delivered. It is hidden for `delay`, and `error` becomes its last
    /// error. Neither a delivery nor a failure is counted, so this never dead-letters or drops it.
    pub fn postpone_delivery(&self, receipt: Receipt, delay: Duration, error: &str) {
        let state = DeliveryState {
            deliveries: receipt.deliveries.saturating_sub(1),
            failures: receipt.failures,
            last_error: Some(error.into()),
            ..DeliveryState::default()
        };
        let queue = self.clone();
        self.engine.spawn_tracked_task(async move {
            // The lease has no expiry, so the release is retried until the store accepts it.
            let mut backoff = RetryBackoff::default();
            while !queue.engine.0.closed.is_cancelled() {
                let decision = Decision {
                    id: receipt.id,
                    precondition: Precondition::Receipt(receipt.token),
                    transition: Transition::Apply(Action::Release { delay, delivery_state: state.clone() }),
                    increments: CounterIncrements::default(),
                };
                let commit = queue.apply_transitions(&queue.get_record(), &mut std::iter::once(Ok(decision)));
                match commit.await {
                    // An error for the message itself means that it is gone or is no longer under this lease.
                    Ok(_) => return,
                    Err(error) if error.is_retryable() => backoff.wait_before_retry().await,
                    Err(error) => return tracing::warn!(queue = queue.get_name(), %error, "cannot postpone a delivery"),
                }
            }
        });
    }
}

/// A notification wakes only one waiter. This guard wakes the next, unless the claim showed that no message remains,
/// so that a failed or cancelled reserve does not lose the notification.
struct NotifyNextGuard<'a> {
    queue: &'a QueueHandle,
    should_notify: bool,
}

impl Drop for NotifyNextGuard<'_> {
    fn drop(&mut self) {
        if self.should_notify {
            self.queue.core.ready.notify_one();
        }
    }
}

/// A claim in progress. If it is dropped before completion, its messages are released.
struct PendingClaim<'a> {
    queue: &'a QueueHandle,
    reply: Option<Reply<Claimed>>,
}

impl Future for PendingClaim<'_> {
    type Output = Result<Claimed>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let reply = self.reply.as_mut().expect("a claim is not polled after completion");
        let claimed = ready!(Pin::new(reply).poll(context));
        self.reply = None;
        Poll::Ready(claimed)
    }
}

impl Drop for PendingClaim<'_> {
    fn drop(&mut self) {
        if let Some(reply) = self.reply.take() {
            let queue = self.queue.clone();
            self.queue.engine.spawn_tracked_task(async move {
                // A failed claim leaves nothing to release.
                if let Ok(claimed) = reply.await {
                    queue.release_undelivered(Reserved::from(claimed).iter_receipts());
                }
            });
        }
    }
}
