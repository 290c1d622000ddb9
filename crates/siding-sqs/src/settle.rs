//! Applies a worker's settlements with the two operations that SQS has: delete, and change of visibility timeout.

use std::{sync::Arc, time::Duration};

use aws_sdk_sqs::types::{
    BatchResultErrorEntry, ChangeMessageVisibilityBatchRequestEntry, DeleteMessageBatchRequestEntry,
};
use futures_util::future::{join, join_all};
use parking_lot::Mutex;
use siding::{Backoff, Error, Result, Verdict, worker::Verdicts};

use crate::{
    Delivery, MAX_BATCH_MESSAGES, Queue,
    error::{REQUIRED_FIELDS_ARE_SET, convert_entry_error},
};

/// How long a partial batch of deletes waits for more entries. Amazon charges per request.
const DELETE_BATCHING_DELAY: Duration = Duration::from_millis(5);

type SettlementBatch<'a> = &'a [(Delivery, Verdict)];

#[derive(Clone)]
pub struct SettlementSender {
    pub queue: Queue,
    /// Deletes that are waiting for [`DELETE_BATCHING_DELAY`]. The first task whose delay ends sends all of them.
    pending_deletes: Arc<Mutex<Verdicts<Delivery>>>,
}

impl SettlementSender {
    pub fn new(queue: Queue) -> Self {
        Self { queue, pending_deletes: Arc::default() }
    }

    /// Applies `settlements`, and returns those that failed with a retryable error.
    pub async fn send_settlements(self, mut settlements: Verdicts<Delivery>) -> Verdicts<Delivery> {
        join_all(settlements.iter_mut().map(|(delivery, verdict)| self.resolve_rejection(delivery, verdict))).await;
        let (deletes, visibility_changes): (Vec<_>, Vec<_>) =
            settlements.into_iter().partition(|(_, verdict)| *verdict == Verdict::Delete);
        let visibility_requests =
            join_all(visibility_changes.chunks(MAX_BATCH_MESSAGES).map(|batch| self.change_visibility_batch(batch)));
        let delete_requests = async {
            let deletes = self.coalesce_deletes(deletes).await;
            join_all(deletes.chunks(MAX_BATCH_MESSAGES).map(|batch| self.delete_batch(batch))).await
        };
        let (visibility_retries, delete_retries) = join(visibility_requests, delete_requests).await;
        visibility_retries.into_iter().chain(delete_retries).flatten().collect()
    }

    /// Replaces a `Reject` verdict, which SQS has no operation for. The message is copied to the dead-letter queue and
    /// the verdict becomes `Delete`. If the copy fails, the verdict becomes `Fail`, so that the message is not lost.
    async fn resolve_rejection(&self, delivery: &Delivery, verdict: &mut Verdict) {
        let Verdict::Reject(error) = verdict else { return };
        let queue = self.queue.get_name();
        let id = delivery.get_id();
        match self.copy_to_dead_letter_queue(delivery).await {
            Ok(()) => {
                // SQS has no field for the handler's error, so the log is its only record.
                tracing::warn!(queue, id, %error, "moved a rejected message to the dead-letter queue");
                *verdict = Verdict::Delete;
            }
            Err(cause) => {
                tracing::warn!(queue, id, %error, %cause, "failed to dead-letter a rejected message; requeuing it");
                *verdict = Verdict::Fail { error: error.clone(), delay: None };
            }
        }
    }

    async fn copy_to_dead_letter_queue(&self, delivery: &Delivery) -> Result<()> {
        let Some(policy) = self.queue.redrive_policy().await? else {
            return Err(Error::Invalid(format!("queue {:?} has no RedrivePolicy", self.queue.get_name())));
        };
        let dead_letter_queue = self.queue.open_queue_by_arn(&policy.dead_letter_target_arn);
        dead_letter_queue.send_entry(delivery.to_dead_letter_entry()).await?;
        Ok(())
    }

    /// Returns the deletes that this task must send: its own if they fill whole batches, and otherwise all that are
    /// pending after [`DELETE_BATCHING_DELAY`].
    async fn coalesce_deletes(&self, deletes: Verdicts<Delivery>) -> Verdicts<Delivery> {
        if deletes.len().is_multiple_of(MAX_BATCH_MESSAGES) {
            return deletes;
        }
        self.pending_deletes.lock().extend(deletes);
        tokio::time::sleep(DELETE_BATCHING_DELAY).await;
        std::mem::take(&mut self.pending_deletes.lock())
    }

    async fn delete_batch(&self, batch: SettlementBatch<'_>) -> Verdicts<Delivery> {
        let entries = batch.iter().enumerate().map(|(entry_id, (delivery, _))| {
            DeleteMessageBatchRequestEntry::builder()
                .id(entry_id.to_string())
                .receipt_handle(delivery.receipt())
                .build()
                .expect(REQUIRED_FIELDS_ARE_SET)
        });
        let entries = Some(entries.collect());
        let result = self
            .queue
            .send_request(|sdk, url| sdk.delete_message_batch().queue_url(url).set_entries(entries).send())
            .await;
        self.collect_retryable_settlements(batch, result.map(|response| response.failed))
    }

    async fn change_visibility_batch(&self, batch: SettlementBatch<'_>) -> Verdicts<Delivery> {
        let entries = batch.iter().enumerate().map(|(entry_id, (delivery, verdict))| {
            let timeout = get_visibility_timeout(delivery, verdict);
            ChangeMessageVisibilityBatchRequestEntry::builder()
                .id(entry_id.to_string())
                .receipt_handle(delivery.receipt())
                .visibility_timeout(delivery.clamp_visibility_timeout(timeout))
                .build()
                .expect(REQUIRED_FIELDS_ARE_SET)
        });
        let entries = Some(entries.collect());
        let result = self
            .queue
            .send_request(|sdk, url| sdk.change_message_visibility_batch().queue_url(url).set_entries(entries).send())
            .await;
        self.collect_retryable_settlements(batch, result.map(|response| response.failed))
    }

    /// Returns the settlements that failed with a retryable error, and logs the other failures. `failed_entries` is an
    /// error if the whole request failed.
    fn collect_retryable_settlements(
        &self,
        batch: SettlementBatch<'_>,
        failed_entries: Result<Vec<BatchResultErrorEntry>>,
    ) -> Verdicts<Delivery> {
        let find_error = |entry_id: usize| match &failed_entries {
            Ok(entries) => entries.iter().find(|entry| entry.id == entry_id.to_string()).map(convert_entry_error),
            Err(error) => Some(error.clone()),
        };
        let mut retryable_settlements = Vec::new();
        for (entry_id, (delivery, verdict)) in batch.iter().enumerate() {
            let Some(error) = find_error(entry_id) else { continue };
            if error.is_retryable() {
                retryable_settlements.push((delivery.clone(), verdict.clone()));
            } else {
                tracing::warn!(queue = self.queue.get_name(), id = delivery.get_id(), %error, "failed to settle a message");
            }
        }
        retryable_settlements
    }
}

/// Returns the visibility timeout that implements `verdict` for a message that is not deleted.
fn get_visibility_timeout(delivery: &Delivery, verdict: &Verdict) -> Duration {
    match *verdict {
        Verdict::Defer(duration)
        | Verdict::Extend(duration)
        | Verdict::ExtendRunning(duration)
        | Verdict::Hide(duration)
        | Verdict::Fail { delay: Some(duration), .. } => duration,
        Verdict::Fail { delay: None, .. } => Backoff::default().compute_delay(delivery.get_attempt(), fastrand::f64()),
        // `HandBack` and `Reject` make the message visible immediately.
        _ => Duration::ZERO,
    }
}
