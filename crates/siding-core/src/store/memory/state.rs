//! The operations that span queues: commits, moves and catalog edits.

use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::{
    catalog::{Catalog, DocumentChange},
    change_tracker::ChangeTracker,
    page_mask::PAGE_LEN,
    queue::{PurgedData, QueueState, SelectedMessages},
    usage::{MemoryLimits, UsageCounter},
};
use crate::{
    Error, Limit, MessageId, QueueId, Result, Timestamp,
    store::{
        Action, Applied, Batch, Browse, Change, Claim, Claimed, Document, Edit, Health, Lifetime, Overdue,
        Precondition, Push, PushMode, QueueCounts, QueueRecord, TokenGenerator, Watcher,
    },
};

/// The maximum number of messages that one call to [`StoreState::list_overdue`] returns.
const OVERDUE_BATCH_SIZE: usize = 1000;

/// All queues and the catalog. Each store keeps it behind one lock.
pub struct StoreState {
    pub queues: HashMap<QueueId, Box<QueueState>>,
    pub catalog: Catalog,
    pub tracker: ChangeTracker,
    limits: MemoryLimits,
    lease_tokens: TokenGenerator,
    store_usage: Arc<UsageCounter>,
    /// Keyed by app name and quota name.
    usage_by_quota: HashMap<(String, String), Weak<UsageCounter>>,
    /// The first sequence number of each new queue.
    pub first_sequence: u64,
    /// While set, pushes to durable queues are refused with [`Limit::Disk`].
    pub is_disk_low: bool,
    /// While set, every operation fails with this error.
    pub fatal_error: Option<Error>,
    /// The data removed by purges and queue deletions, until the store frees it.
    pub purged_data: Vec<PurgedData>,
}

impl StoreState {
    pub fn new(limits: MemoryLimits) -> Self {
        Self {
            queues: HashMap::default(),
            catalog: Catalog::default(),
            tracker: ChangeTracker::default(),
            limits,
            lease_tokens: TokenGenerator::new(),
            store_usage: Arc::default(),
            usage_by_quota: HashMap::default(),
            first_sequence: PAGE_LEN,
            is_disk_low: false,
            fatal_error: None,
            purged_data: Vec::new(),
        }
    }

    pub fn check_available(&self) -> Result<()> {
        match &self.fatal_error {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Runs `operation` on a queue and tracks its side effects. Returns `None` if the queue does not exist.
    pub fn update_queue<T>(
        &mut self,
        queue_id: QueueId,
        now: Timestamp,
        operation: impl FnOnce(&mut QueueState) -> T,
    ) -> Option<T> {
        let queue = self.queues.get_mut(&queue_id)?;
        let result = operation(queue);
        self.tracker.track_changes(queue, now);
        Some(result)
    }

    pub fn apply_changes(&mut self, changes: Batch<Change>, now: Timestamp) -> Batch<Result<Applied>> {
        match changes.into_inner() {
            // The common single change needs no allocation.
            Ok([change]) => Batch::from_buf([self.apply_change(change, now)]),
            Err(changes) => {
                let results = changes.into_vec().into_iter().map(|change| self.apply_change(change, now));
                Batch::from_vec(results.collect())
            }
        }
    }

    fn apply_change(&mut self, change: Change, now: Timestamp) -> Result<Applied> {
        match change {
            Change::Push(push) => self.push_message(push, now),
            Change::Settle { id, precondition, action } => {
                self.settle_message(id, precondition, action, now)?;
                Ok(Applied::Settled)
            }
            Change::Purge { queue: queue_id, in_flight: include_in_flight } => {
                let queue = self.queues.get_mut(&queue_id).ok_or(Error::NoSuchQueue(None))?;
                let purged = queue.purge_messages(include_in_flight, now);
                self.tracker.track_changes(queue, now);
                self.tracker.pending_writes.record_purge(queue);
                let message_count = purged.message_count;
                self.purged_data.push(purged);
                Ok(Applied::Purged(message_count))
            }
        }
    }

    fn push_message(&mut self, push: Push, now: Timestamp) -> Result<Applied> {
        let queue = self.queues.get_mut(&push.queue).ok_or(Error::NoSuchQueue(None))?;
        let needs_fsync = queue.is_durable && !push.message.transient;
        let applied = match push.mode {
            PushMode::Checked => Applied::Pushed(queue.push_message(push.message, self.is_disk_low, now)?),
            PushMode::Forced => Applied::Pushed(queue.force_push_message(push.message, now)),
            PushMode::ForcedWithKey => queue.force_push_with_key(push.message, now),
        };
        // A duplicate waits for an fsync too, because its original may be in the write that is in progress.
        if needs_fsync {
            self.tracker.pending_writes.require_fsync();
        }
        self.tracker.track_changes(queue, now);
        Ok(applied)
    }

    fn settle_message(
        &mut self,
        id: MessageId,
        precondition: Precondition,
        action: Action,
        now: Timestamp,
    ) -> Result<()> {
        // Checked before anything changes, so that a move is atomic.
        let has_missing_destination = match &action {
            Action::Move(pushes) => pushes.iter().any(|push| !self.queues.contains_key(&push.queue)),
            _ => false,
        };
        let queue = self.queues.get_mut(&id.queue).ok_or(Error::NoSuchMessage(None))?;
        queue.check_precondition(id.sequence, precondition, now)?;
        if has_missing_destination {
            return Err(Error::NoSuchQueue(None));
        }
        let mut destination_pushes = Vec::new();
        match action {
            Action::Delete => queue.remove_message(id.sequence),
            Action::Release { delay, delivery_state: progress } => {
                queue.release_message(id.sequence, delay, progress, now)
            }
            Action::SetLease { duration, can_shorten: shorten, delivery_state: progress } => {
                queue.set_lease(id.sequence, now + duration, shorten, progress, now);
            }
            Action::Move(pushes) => {
                queue.remove_message(id.sequence);
                destination_pushes = pushes;
            }
        }
        self.tracker.track_changes(queue, now);
        for push in destination_pushes {
            self.update_queue(push.queue, now, |queue| queue.force_push_message(push.message, now))
                .expect("every destination queue was checked");
        }
        Ok(())
    }

    /// Leases messages. They are returned in the [`SelectedMessages`], not in the [`Claimed`].
    pub fn claim_messages(&mut self, claim: &Claim, now: Timestamp) -> Result<(Claimed, SelectedMessages)> {
        let lease_token = self.lease_tokens.next();
        self.update_queue(claim.queue, now, |queue| queue.claim_messages(claim, lease_token, now))
            .ok_or(Error::NoSuchQueue(None))
    }

    pub fn browse_messages(&mut self, browse: &Browse, now: Timestamp) -> Result<SelectedMessages> {
        self.update_queue(browse.queue, now, |queue| queue.browse_messages(browse, now)).ok_or(Error::NoSuchQueue(None))
    }

    pub fn get_last_sequence(&self, queue_id: QueueId) -> Result<u64> {
        let queue = self.queues.get(&queue_id).ok_or(Error::NoSuchQueue(None))?;
        Ok(queue.next_sequence - 1)
    }

    /// Returns a sequence number above every one that an existing queue has issued.
    pub fn get_max_next_sequence(&self) -> u64 {
        self.queues.values().map(|queue| queue.next_sequence).fold(self.first_sequence, u64::max)
    }

    /// Counts each queue's messages. A queue that does not exist counts as empty.
    pub fn count_messages(&mut self, queue_ids: &[QueueId], now: Timestamp) -> Vec<QueueCounts> {
        queue_ids
            .iter()
            .map(|queue_id| self.update_queue(*queue_id, now, |queue| queue.count_messages(now)).unwrap_or_default())
            .collect()
    }

    /// Lists a batch of overdue messages from `only_queue_id`, or from all queues whose timer is due.
    pub fn list_overdue(&mut self, only_queue_id: Option<QueueId>, now: Timestamp) -> Overdue {
        let queue_ids: Vec<QueueId> = match only_queue_id {
            Some(queue_id) => vec![queue_id],
            None => self.tracker.iter_due_queues(now).take(OVERDUE_BATCH_SIZE).collect(),
        };
        let mut messages = Vec::new();
        for queue_id in queue_ids {
            if messages.len() >= OVERDUE_BATCH_SIZE {
                break;
            }
            let Some(queue) = self.queues.get_mut(&queue_id) else { break };
            messages.extend(queue.list_overdue(now, OVERDUE_BATCH_SIZE - messages.len()));
            self.tracker.track_changes(queue, now);
            if only_queue_id.is_none() {
                // A queue that is still overdue moves behind the other due queues, so that it cannot starve them.
                self.tracker.schedule_queue(queue, queue.next_due_at.max(now));
            }
        }
        Overdue { messages, next_due_at: self.tracker.get_next_timer() }
    }

    pub fn edit_catalog(
        &mut self,
        edits: Vec<Edit>,
        pushes: Vec<Push>,
        now: Timestamp,
    ) -> Result<Vec<Result<Applied>>> {
        if !edits.iter().all(|edit| self.catalog.is_precondition_met(edit)) {
            return Err(Error::Conflict(None));
        }
        self.catalog.revision += 1;
        for edit in edits {
            self.apply_edit(edit, now);
        }
        if let Some(watcher) = &self.tracker.watcher {
            watcher.notify_catalog_changed();
        }
        Ok(pushes.into_iter().map(|push| self.push_message(push, now)).collect())
    }

    fn apply_edit(&mut self, edit: Edit, now: Timestamp) {
        let DocumentChange { old_document, new_document } = self.catalog.apply_edit(edit);
        let Some(document) = new_document.as_ref().or(old_document.as_ref()) else { return };
        if self.is_persisted(document) {
            self.tracker.pending_writes.document_keys.push(document.key.clone());
            self.tracker.pending_writes.require_fsync();
        }
        let old_queue_id = old_document.as_deref().and_then(read_queue_record).map(|record| record.id);
        let new_queue_id = new_document.as_deref().and_then(read_queue_record).map(|record| record.id);
        if let Some(queue_id) = old_queue_id
            && old_queue_id != new_queue_id
        {
            self.delete_queue(queue_id, now);
        }
        if let Some(document) = new_document {
            self.configure_queue(&document, now);
        }
    }

    fn is_persisted(&self, document: &Document) -> bool {
        self.limits.is_persistent() && document.lifetime == Lifetime::Durable
    }

    /// Adds a document that already has its version, while the state is being rebuilt.
    pub fn restore_document(&mut self, document: Arc<Document>, now: Timestamp) {
        self.configure_queue(&document, now);
        self.catalog.documents.insert(document.key.clone(), document);
    }

    /// Takes over what is not persisted from the state that this one replaces: process-lifetime documents and the
    /// watcher. The watcher is notified of everything, because any part of the state may differ.
    pub fn inherit_process_state(&mut self, previous: &Self, now: Timestamp) {
        for document in previous.catalog.documents.values() {
            if document.lifetime == Lifetime::Process {
                self.restore_document(document.clone(), now);
            }
        }
        self.catalog.reset_change_feed(previous.catalog.revision);
        if let Some(watcher) = &previous.tracker.watcher {
            self.notify_all(&**watcher);
            self.tracker.watcher = Some(watcher.clone());
        }
    }

    fn notify_all(&self, watcher: &dyn Watcher) {
        watcher.notify_catalog_changed();
        watcher.notify_due();
        for queue_id in self.queues.keys() {
            watcher.notify_ready(*queue_id);
        }
    }

    /// Creates or updates the queue that `document` describes. Other kinds of document are ignored.
    fn configure_queue(&mut self, document: &Document, now: Timestamp) {
        let Some(record) = read_queue_record(document) else { return };
        let quota_usage = record.settings.quota.as_ref().map(|quota| {
            let shared_usage = self.usage_by_quota.entry((document.key.app.clone(), quota.name.clone())).or_default();
            let quota_usage = shared_usage.upgrade().unwrap_or_default();
            *shared_usage = Arc::downgrade(&quota_usage);
            quota_usage
        });
        let is_durable = self.is_persisted(document);
        let queue = self.queues.entry(record.id).or_insert_with(|| {
            let store_usage = self.store_usage.clone();
            Box::new(QueueState::new(record.clone(), is_durable, self.first_sequence, self.limits, store_usage))
        });
        queue.apply_settings(record, quota_usage);
        self.tracker.track_changes(queue, now);
    }

    fn delete_queue(&mut self, queue_id: QueueId, now: Timestamp) {
        let Some(mut queue) = self.queues.remove(&queue_id) else { return };
        self.purged_data.push(queue.purge_messages(true, now));
        self.tracker.schedule_queue(&mut queue, Timestamp::NEVER);
        self.tracker.pending_writes.record_purge(&queue);
        if queue.get_settings().quota.is_some() {
            // The queue may hold the last reference to its quota's counter.
            drop(queue);
            self.usage_by_quota.retain(|_, usage| usage.strong_count() > 0);
        }
    }

    pub fn get_health(&self, kind: &'static str) -> Health {
        let memory_bytes = self.store_usage.get_usage().get_memory_bytes();
        // The last accepted push leaves the usage slightly below the limit, so 99% counts as full.
        let is_memory_full = memory_bytes >= self.limits.max_memory_bytes - self.limits.max_memory_bytes / 100;
        Health {
            kind,
            error: self.fatal_error.as_ref().map(Error::to_string),
            reached_limit: if self.is_disk_low { Some(Limit::Disk) } else { is_memory_full.then_some(Limit::Memory) },
            memory_bytes,
            free_disk_bytes: None,
        }
    }
}

fn read_queue_record(document: &Document) -> Option<Arc<QueueRecord>> {
    if document.key.kind == QueueRecord::KIND { document.parse_value() } else { None }
}
