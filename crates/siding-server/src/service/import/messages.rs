//! Importing one queue's messages, resumably.
//!
//! Each batch commits together with a checkpoint, so a second run adds only what the first did not.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use siding::{DeliveryState, Message, StoredMessage, When};
use siding_core::{
    engine::{Engine, QueueHandle},
    store::{Applied, Document, DocumentKey, Edit, Push, PushMode},
};

use super::ImportReport;
use crate::error::{Result, ServiceError};

const CHECKPOINT_KIND: &str = "import";
const MAX_BATCH_MESSAGES: usize = 5000;
const MAX_BATCH_BYTES: u64 = 8 << 20;

/// The progress of an import from one exported queue to one queue. It is stored as a catalog document.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Checkpoint {
    /// The sequence number in the export of the last imported message.
    last_sequence: u64,
    /// How many messages have been imported. 0.1.0 did not record it.
    message_count: Option<u64>,
}

impl Checkpoint {
    const INITIAL: Self = Self { last_sequence: 0, message_count: Some(0) };

    fn from_document(document: &Document) -> Option<Self> {
        // 0.1.0 stored only the sequence number.
        if let Some(last_sequence) = document.value.as_u64() {
            return Some(Self { last_sequence, message_count: None });
        }
        Self::deserialize(&document.value).ok()
    }
}

pub struct MessageImporter<'a> {
    engine: &'a Engine,
    pub queue: QueueHandle,
    checkpoint_key: DocumentKey,
    /// The checkpoint that this run last read or committed.
    checkpoint: Checkpoint,
    /// How many of the export's messages the checkpoint covered.
    skipped_count: u64,
    batch: Vec<Push>,
    batch_bytes: u64,
    /// The sequence number in the export of the last message in `batch`.
    batch_last_sequence: u64,
    /// How many messages were imported with a key that was in use.
    pub key_conflict_count: u64,
}

impl<'a> MessageImporter<'a> {
    pub fn new(engine: &'a Engine, exported_queue_id: &str, queue: QueueHandle) -> Self {
        let name = format!("{exported_queue_id} to {:016x}", queue.get_id().0);
        let checkpoint_key = DocumentKey::new(CHECKPOINT_KIND, queue.get_app(), &name);
        let checkpoint = engine.get_document(&checkpoint_key).and_then(|document| Checkpoint::from_document(&document));
        Self {
            engine,
            queue,
            checkpoint_key,
            checkpoint: checkpoint.unwrap_or(Checkpoint::INITIAL),
            skipped_count: 0,
            batch: Vec::new(),
            batch_bytes: 0,
            batch_last_sequence: 0,
            key_conflict_count: 0,
        }
    }

    pub async fn add_message(&mut self, message: StoredMessage, report: &mut ImportReport) -> Result<()> {
        if message.id.sequence <= self.checkpoint.last_sequence {
            report.skipped += 1;
            return self.skip_message();
        }
        self.batch_bytes += message.get_size();
        self.batch_last_sequence = message.id.sequence;
        self.batch.push(self.build_push(message));
        if self.batch.len() >= MAX_BATCH_MESSAGES || self.batch_bytes >= MAX_BATCH_BYTES {
            Box::pin(self.commit_batch(report)).await?;
        }
        Ok(())
    }

    /// Fails if the checkpoint covers more messages than were imported, because skipping them would lose some.
    fn skip_message(&mut self) -> Result<()> {
        self.skipped_count += 1;
        if self.checkpoint.message_count.is_some_and(|imported_count| self.skipped_count > imported_count) {
            return Err(ServiceError::invalid(format_args!(
                "queue {:?} in app {:?} was imported from a file that lacked some of these messages, and they cannot \
                 be inserted in order; delete that queue and run the import again",
                self.queue.get_name(),
                self.queue.get_app()
            )));
        }
        Ok(())
    }

    /// The message was accepted by its original queue, so the checks that admit a new message do not apply.
    fn build_push(&self, exported: StoredMessage) -> Push {
        let mode = if self.has_active_key(&exported) { PushMode::ForcedWithKey } else { PushMode::Forced };
        let retention = self.queue.get_record().settings.retention;
        let retained_until = retention.map(|retention| exported.enqueued_at + retention);
        let mut message = Message::from(Arc::unwrap_or_clone(exported.content)).priority(exported.priority);
        // A message that was in flight becomes ready when its lease would have expired.
        message.deliver = Some(When::At(exported.due_at.unwrap_or_default()));
        message.expire = exported.expires_at.into_iter().chain(retained_until).min().map(When::At);
        if exported.delivery_state != DeliveryState::default() {
            message.delivery_state = Some(Box::new(exported.delivery_state));
        }
        Push { queue: self.queue.get_id(), message, mode }
    }

    /// Returns whether `message` has a key that should still make a later push a duplicate.
    fn has_active_key(&self, message: &StoredMessage) -> bool {
        let meta = message.get_meta();
        // A dead letter has released its key.
        if !meta.deaths.is_empty() {
            return false;
        }
        let Some(key) = &meta.key else { return false };
        key.is_active(message.enqueued_at, self.queue.get_record().settings.dedupe_window, self.engine.now())
    }

    pub async fn commit_batch(&mut self, report: &mut ImportReport) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        // Forced pushes bypass the store's memory and disk limits too.
        if let Some(limit) = self.engine.get_health().reached_limit {
            return Err(ServiceError::unavailable(format_args!("{limit}; free some space and run the import again")));
        }
        let pushes = std::mem::take(&mut self.batch);
        self.batch_bytes = 0;
        let checkpoint = Checkpoint {
            last_sequence: self.batch_last_sequence,
            message_count: self.checkpoint.message_count.map(|count| count + pushes.len() as u64),
        };
        let results =
            self.engine.commit_edits_with_pushes(vec![self.build_checkpoint_edit(checkpoint)], pushes).await?;
        self.checkpoint = checkpoint;
        for result in results {
            if matches!(result?, Applied::PushedWithoutKey(_)) {
                self.key_conflict_count += 1;
            }
            report.messages += 1;
        }
        Ok(())
    }

    /// If a concurrent import of the same file has changed the checkpoint, the edit fails with a conflict.
    fn build_checkpoint_edit(&self, new_checkpoint: Checkpoint) -> Edit {
        match self.engine.get_document(&self.checkpoint_key) {
            Some(document) if Checkpoint::from_document(&document) == Some(self.checkpoint) => {
                Edit::replace(&document, &new_checkpoint)
            }
            _ => Edit::create(self.checkpoint_key.clone(), &new_checkpoint),
        }
    }
}
