//! Applies settlements and other state transitions.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::task::JoinHandle;

use super::{
    QueueHandle, Verdict,
    dead_letters::PendingDeadLetter,
    transition::{CounterIncrements, Decision, Transition, VerdictOutcome, compute_precondition, compute_transition},
    validated_commit::ValidatedCommit,
};
use crate::{
    DeliveryState, Error, Receipt, Result,
    retry::RetryBackoff,
    store::{Action, Change, QueueRecord},
};

impl QueueHandle {
    /// Settles messages, and returns a result for each. The commit starts before this returns.
    pub fn settle_messages<I: IntoIterator<Item = (Receipt, Verdict)>>(
        &self,
        verdicts: I,
    ) -> impl Future<Output = Result<Vec<Result<()>>>> + Send + use<I> {
        self.try_settle_messages(&mut verdicts.into_iter().map(Ok))
    }

    /// As [`settle_messages`](Self::settle_messages), but an item that is an error becomes that item's result.
    pub fn try_settle_messages(
        &self,
        verdicts: &mut dyn Iterator<Item = Result<(Receipt, Verdict)>>,
    ) -> impl Future<Output = Result<Vec<Result<()>>>> + Send + use<> {
        let record = self.core.record.load();
        let build_decision = |item: Result<(Receipt, Verdict)>| {
            let (receipt, verdict) = item?;
            if receipt.id.queue != self.get_id() {
                return Err(Error::InvalidReceipt);
            }
            let precondition = compute_precondition(&record.settings, receipt.token, &verdict);
            let state = DeliveryState::new(receipt.deliveries, receipt.failures);
            let VerdictOutcome { transition, increments } =
                compute_transition(&record.settings, state, verdict, fastrand::f64);
            Ok(Decision { id: receipt.id, precondition, transition, increments })
        };
        self.apply_transitions(&record, &mut verdicts.map(build_decision))
    }

    /// Settles one message.
    pub async fn settle_message(&self, receipt: Receipt, verdict: Verdict) -> Result<()> {
        let result = self.settle_messages([(receipt, verdict)]).await?.pop().expect("every verdict has a result");
        result.map_err(|error| self.core.add_message_id(error, receipt.id))
    }

    /// Settles messages in the background, and retries while the store is unavailable, because a lease without an
    /// expiry would otherwise last until this process exits. Returns the task, unless it completed immediately.
    pub fn settle_with_retry(&self, verdicts: Vec<(Receipt, Verdict)>) -> Option<JoinHandle<()>> {
        if verdicts.is_empty() {
            return None;
        }
        let queue = self.clone();
        let mut retry_loop = Box::pin(async move {
            let start_attempt = || queue.try_settle_messages(&mut verdicts.iter().cloned().map(Ok));
            let mut backoff = RetryBackoff::default();
            // An error for a single message means that it is gone or is no longer under this lease, so it is ignored.
            while let Err(error) = start_attempt().await {
                if !error.is_retryable() || queue.engine.0.closed.is_cancelled() {
                    tracing::debug!(app = queue.get_app(), queue = queue.get_name(), %error, "abandoning a settlement");
                    return;
                }
                backoff.wait_before_retry().await;
            }
        });
        // The first attempt starts synchronously, so that it keeps its order among the caller's other commits.
        let _runtime_guard = self.engine.0.runtime.enter();
        if retry_loop.as_mut().now_or_never().is_some() {
            return None;
        }
        Some(self.engine.spawn_tracked_task(retry_loop))
    }

    /// Commits `decisions`, and returns a result for each. Dead-lettering must read the message first, so it runs in
    /// a task of its own, which completes even if the returned future is dropped.
    pub(super) fn apply_transitions(
        &self,
        record: &Arc<QueueRecord>,
        decisions: &mut dyn Iterator<Item = Result<Decision>>,
    ) -> impl Future<Output = Result<Vec<Result<()>>>> + Send + use<> {
        let mut increments = Vec::with_capacity(decisions.size_hint().0);
        let mut dead_letters = Vec::new();
        let changes = decisions.enumerate().map(|(index, decision)| {
            increments.push(decision.as_ref().map_or(CounterIncrements::default(), |decision| decision.increments));
            let Decision { id, precondition, transition, .. } = decision?;
            match transition {
                Transition::Apply(action) => {
                    if let Action::SetLease { duration, .. } = action {
                        self.core.record_lease_duration(duration);
                    }
                    Ok(Change::Settle { id, precondition, action })
                }
                Transition::DeadLetter(reason, state) => {
                    dead_letters.push(PendingDeadLetter { index, id, precondition, reason, state });
                    // The dead-letter task replaces this result if the message exists.
                    Err(Error::NoSuchMessage(None))
                }
            }
        });
        let commit = ValidatedCommit::start_commit(&self.engine, changes);
        let dead_letter_task = (!dead_letters.is_empty()).then(|| {
            self.engine.spawn_tracked_task(self.clone().move_to_dead_letter_queue(record.clone(), dead_letters))
        });
        let core = self.core.clone();
        async move {
            let mut results: Vec<_> = commit.into_results().await?.map(|result| result.map(drop)).collect();
            debug_assert_eq!(results.len(), increments.len());
            if let Some(task) = dead_letter_task {
                for (index, result) in task.await.map_err(|_| Error::Closed)?? {
                    results[index] = result;
                }
            }
            let applied = increments.iter().zip(&results).filter(|(_, result)| result.is_ok());
            core.counters.add_increments(applied.map(|(increments, _)| *increments));
            Ok(results)
        }
    }
}
