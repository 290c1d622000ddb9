//! Applies the transitions of overdue messages: lease expiry, message expiry and queue overflow.

use std::{sync::Arc, time::Duration};

use super::{WeakEngine, retry_until_success};
use crate::{
    Clock, QueueId, Result, Timestamp,
    engine::{Engine, catalog_cache::CatalogCache, transition::compute_overdue_transition},
    store::{OverdueMessage, OverdueReason},
};

/// The delay after a sweep that changed nothing although messages were due, as when another node swept them first.
const CONTENTION_DELAY: Duration = Duration::from_millis(2);

pub struct SweepResult {
    /// Whether another sweep should follow immediately.
    pub should_repeat: bool,
    next_due_at: Option<Timestamp>,
}

pub async fn run_sweeper(weak_engine: WeakEngine, catalog_cache: Arc<CatalogCache>, clock: Clock) {
    let sweep_all_queues =
        |engine: Engine| async move { Ok((engine.sweep_overdue_messages(None).await?, engine.now())) };
    while let Some((result, now)) = retry_until_success(&weak_engine, "sweeper", sweep_all_queues).await {
        if result.should_repeat {
            tokio::task::yield_now().await;
            continue;
        }
        match result.next_due_at {
            Some(due_at) if due_at <= now => tokio::time::sleep(CONTENTION_DELAY).await,
            Some(due_at) => tokio::select! {
                () = catalog_cache.due_time_changed.notified() => {}
                () = clock.sleep_until_or_recheck(now, due_at) => {}
            },
            None => catalog_cache.due_time_changed.notified().await,
        }
    }
}

impl Engine {
    /// Applies the transitions of one batch of overdue messages, in the queue `queue_id` or in all queues.
    pub(in crate::engine) async fn sweep_overdue_messages(&self, queue_id: Option<QueueId>) -> Result<SweepResult> {
        let _sweep_guard = self.0.sweep_lock.lock().await;
        let revision_before = *self.0.catalog_cache.revision.borrow();
        let mut overdue = self.0.store.list_overdue(queue_id).await?;
        overdue.messages.sort_by_key(|message| message.id.queue);

        // The store selects expired and overflowing messages by its own copy of the settings, which can be newer
        // than the catalog cache. The refresh reveals any update that the selection may have seen.
        let depends_on_settings = |message: &OverdueMessage| !matches!(message.reason, OverdueReason::LeaseExpired(_));
        if overdue
            .messages
            .iter()
            .any(|message| depends_on_settings(message) || self.get_queue_by_id(message.id.queue).is_none())
        {
            self.refresh_catalog().await?;
        }
        let mut commits = Vec::new();
        let mut is_incomplete = false;
        for batch in overdue.messages.chunk_by(|first, second| first.id.queue == second.id.queue) {
            // A deleted queue needs no sweep.
            let Some(queue) = self.get_queue_by_id(batch[0].id.queue) else { continue };
            let Ok((document, record)) = queue.get_document() else { continue };
            if document.version > revision_before {
                // The batch may have been selected by other settings than `record`. The next sweep selects it again.
                is_incomplete = true;
                continue;
            }
            let mut decisions =
                batch.iter().map(|message| Ok(compute_overdue_transition(&record.settings, message.clone())));
            commits.push(queue.apply_transitions(&record, &mut decisions));
        }
        let mut changed_count = 0;
        for commit in commits {
            changed_count += commit.await?.iter().filter(|result| result.is_ok()).count();
        }
        Ok(SweepResult { should_repeat: changed_count > 0 || is_incomplete, next_due_at: overdue.next_due_at })
    }
}
