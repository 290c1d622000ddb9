//! Buffering a connection's verdicts, so that each read of its socket causes one commit per consumer.

use std::sync::Arc;

use siding::Verdict;
use siding_core::Receipt;
use tokio::task::JoinHandle;

use super::{
    consumer::Consumer,
    requeue::{PendingRequeues, build_requeue_verdict, classify_ambiguous_requeue},
};

/// How many of the latest batches are searched for a consumer's. The acks of a few consumers often interleave.
const MAX_SEARCHED_BATCHES: usize = 8;

struct VerdictBatch {
    consumer: Arc<Consumer>,
    verdicts: Vec<(Receipt, Verdict)>,
}

#[derive(Default)]
pub struct VerdictBuffer {
    pub pending_requeues: PendingRequeues,
    unsubmitted_batches: Vec<VerdictBatch>,
    commits: Vec<JoinHandle<()>>,
    /// Whether prefetch credit has been released since the last submit.
    has_released_credit: bool,
}

impl VerdictBuffer {
    pub(super) fn add_verdict(&mut self, consumer: &Arc<Consumer>, receipt: Receipt, verdict: Verdict) {
        let mut latest_batches = self.unsubmitted_batches.iter_mut().rev().take(MAX_SEARCHED_BATCHES);
        if let Some(batch) = latest_batches.find(|batch| Arc::ptr_eq(&batch.consumer, consumer)) {
            batch.verdicts.push((receipt, verdict));
        } else {
            self.unsubmitted_batches
                .push(VerdictBatch { consumer: consumer.clone(), verdicts: vec![(receipt, verdict)] });
        }
    }

    /// Releases the credit of one delivery that gets no verdict from this connection.
    pub(super) fn release_credit(&mut self, consumer: &Consumer) {
        consumer.release_credit(1);
        self.has_released_credit = true;
    }

    /// Counts a failure for each pending requeue, because no cancel has followed it.
    pub fn fail_pending_requeues(&mut self) {
        if self.pending_requeues.is_empty() {
            return;
        }
        for delivery in self.pending_requeues.take_matching(|_| true) {
            self.add_verdict(&delivery.consumer, delivery.receipt, build_requeue_verdict());
        }
    }

    /// Settles the pending requeues of a consumer that is being cancelled.
    pub(super) fn settle_requeues_at_cancel(&mut self, consumer_id: u64) {
        for delivery in self.pending_requeues.take_matching(|consumer| consumer.id == consumer_id) {
            self.add_verdict(&delivery.consumer, delivery.receipt, classify_ambiguous_requeue(&delivery));
        }
    }

    /// Starts the commits of the buffered verdicts. Returns whether any prefetch credit has been released.
    pub fn submit_batches(&mut self) -> bool {
        if !self.unsubmitted_batches.is_empty() {
            self.has_released_credit = true;
            self.commits.retain(|commit| !commit.is_finished());
        }
        for VerdictBatch { consumer, verdicts } in self.unsubmitted_batches.drain(..) {
            let verdict_count = verdicts.len();
            self.commits.extend(consumer.queue.settle_with_retry(verdicts));
            consumer.release_credit(verdict_count);
        }
        std::mem::take(&mut self.has_released_credit)
    }

    pub async fn wait_for_commits(&mut self) {
        for commit in std::mem::take(&mut self.commits) {
            if let Err(error) = commit.await {
                tracing::error!(%error, "the task that settles AMQP deliveries did not finish");
            }
        }
    }
}
