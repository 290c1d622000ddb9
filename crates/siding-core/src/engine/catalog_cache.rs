//! This process's copy of the catalog, which also receives the store's notifications.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, HashSet};
use parking_lot::RwLock;
use tokio::sync::{Notify, watch};

use super::queue::QueueCore;
use crate::{
    QueueId,
    routing::{Binding, Exchange, Router},
    store::{CatalogChanges, Document, DocumentKey, QueueRecord, Watcher},
};

#[derive(Default)]
pub struct CatalogCache {
    pub index: RwLock<CatalogIndex>,
    /// The catalog revision that `index` reflects.
    pub revision: watch::Sender<u64>,
    /// Wakes the sweeper.
    pub due_time_changed: Notify,
    /// Wakes the catalog sync task.
    pub catalog_changed: Notify,
}

#[derive(Default)]
pub struct CatalogIndex {
    pub documents: BTreeMap<DocumentKey, Arc<Document>>,
    pub queues_by_id: HashMap<QueueId, Arc<QueueCore>>,
    pub apps: HashMap<String, AppIndex>,
    empty_app: AppIndex,
}

#[derive(Default)]
pub struct AppIndex {
    pub queues: HashMap<String, Arc<QueueCore>>,
    pub router: Router,
}

impl CatalogCache {
    pub fn apply_changes(&self, changes: CatalogChanges) {
        let mut index = self.index.write();
        // Refreshes can overlap. A later revision includes every change of an earlier one.
        if changes.revision <= *self.revision.borrow() {
            return;
        }
        let mut removed_keys = changes.removed_keys;
        if changes.is_full_snapshot {
            let current_keys: HashSet<_> = changes.written_documents.iter().map(|document| &document.key).collect();
            removed_keys.extend(index.documents.keys().filter(|key| !current_keys.contains(key)).cloned());
        }
        for key in removed_keys {
            index.replace_document(key, None);
        }
        for document in changes.written_documents {
            index.replace_document(document.key.clone(), Some(document));
        }
        self.revision.send_replace(changes.revision);
    }
}

impl CatalogIndex {
    pub fn get_app(&self, name: &str) -> &AppIndex {
        self.apps.get(name).unwrap_or(&self.empty_app)
    }

    fn replace_document(&mut self, key: DocumentKey, new: Option<Arc<Document>>) {
        let old = self.documents.remove(&key);
        match key.kind.as_str() {
            QueueRecord::KIND => self.replace_queue(&key, new.as_deref()),
            Exchange::KIND | Binding::KIND => {
                let router = &mut self.apps.entry(key.app.clone()).or_default().router;
                if let Some(old) = &old {
                    router.remove_document(old);
                }
                if let Some(new) = &new {
                    router.add_document(new);
                }
            }
            _ => {}
        }
        if let Some(new) = new {
            self.documents.insert(key, new);
        }
    }

    /// Updates the queue at `key` in place if its id is unchanged. Otherwise the old queue was deleted, and its handles
    /// must not follow the name to a new queue.
    fn replace_queue(&mut self, key: &DocumentKey, document: Option<&Document>) {
        let queues = &mut self.apps.entry(key.app.clone()).or_default().queues;
        let new = document.and_then(|document| Some((document.parse_value::<QueueRecord>()?, document.lifetime)));
        if let Some(queue) = queues.get(&key.name) {
            match &new {
                // A newer node wrote a value that this version cannot parse. The queue keeps its last settings.
                None if document.is_some() => return,
                Some((record, _)) if record.id == queue.id => return queue.update_record(record.clone()),
                _ => queue.deleted.cancel(),
            }
            self.queues_by_id.remove(&queue.id);
            queues.remove(&key.name);
        }
        if let Some((record, lifetime)) = new {
            let queue = Arc::new(QueueCore::new(key, record, lifetime));
            self.queues_by_id.insert(queue.id, queue.clone());
            queues.insert(key.name.clone(), queue);
        }
    }
}

impl Watcher for CatalogCache {
    fn notify_ready(&self, queue: QueueId) {
        if let Some(queue) = self.index.read().queues_by_id.get(&queue) {
            queue.ready.notify_one();
        }
    }

    fn notify_due(&self) {
        self.due_time_changed.notify_one();
    }

    fn notify_catalog_changed(&self) {
        self.catalog_changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{QueueSettings, Timestamp, store::Lifetime};

    #[test]
    fn unreadable_queue_document_keeps_the_last_settings() {
        let key = DocumentKey::new(QueueRecord::KIND, "shop", "orders");
        let settings = QueueSettings { max_messages: Some(7), ..QueueSettings::default() };
        let record =
            QueueRecord { id: QueueId(1), created_at: Timestamp::EPOCH, modified_at: Timestamp::EPOCH, settings };
        let mut value = serde_json::to_value(&record).unwrap();
        let mut index = CatalogIndex::default();
        index.replace_document(
            key.clone(),
            Some(Arc::new(Document::new(key.clone(), 1, Lifetime::Durable, value.clone()))),
        );

        value["settings"]["overflow"] = "future_policy".into();
        index.replace_document(key.clone(), Some(Arc::new(Document::new(key, 2, Lifetime::Durable, value))));
        let queue = &index.get_app("shop").queues["orders"];
        assert!(!queue.deleted.is_cancelled());
        assert_eq!(**queue.record.load(), record);
    }
}
