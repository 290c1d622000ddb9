//! The store's copy of each queue's settings. They select how pushes are batched and who is notified; the SQL enforces
//! every rule itself, so a stale copy costs only time.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    QueueId, QueueSettings,
    store::{CatalogChanges, DocumentKey, QueueRecord},
};

#[derive(Default)]
pub struct QueueCache {
    revision: u64,
    ids: HashMap<DocumentKey, QueueId>,
    records: HashMap<QueueId, Arc<QueueRecord>>,
}

#[derive(Default)]
pub struct QueueCacheUpdate {
    pub deleted_queues: Vec<QueueId>,
    pub has_changed_settings: bool,
}

impl QueueCache {
    pub fn get_settings(&self, queue: QueueId) -> Option<&QueueSettings> {
        self.records.get(&queue).map(|record| &record.settings)
    }

    pub fn apply_changes(&mut self, changes: &CatalogChanges) -> QueueCacheUpdate {
        let mut update = QueueCacheUpdate::default();
        // Reads of the catalog can overlap, and a later one includes an earlier one.
        if changes.revision <= self.revision {
            return update;
        }
        self.revision = changes.revision;
        for key in &changes.removed_keys {
            self.replace_record(key, None, &mut update);
        }
        for document in changes.written_documents.iter().filter(|document| document.key.kind == QueueRecord::KIND) {
            self.replace_record(&document.key, document.parse_value(), &mut update);
        }
        update
    }

    fn replace_record(&mut self, key: &DocumentKey, record: Option<Arc<QueueRecord>>, update: &mut QueueCacheUpdate) {
        let new_id = record.as_ref().map(|record| record.id);
        if let Some(old_id) = self.ids.remove(key).filter(|old_id| Some(*old_id) != new_id) {
            self.records.remove(&old_id);
            update.deleted_queues.push(old_id);
        }
        if let Some(record) = record {
            self.ids.insert(key.clone(), record.id);
            update.has_changed_settings |= self.records.insert(record.id, record).is_some();
        }
    }
}
