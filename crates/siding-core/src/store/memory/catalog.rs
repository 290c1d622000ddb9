//! Catalog documents and their change feed.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use crate::store::{CatalogChanges, Document, DocumentKey, Edit, ExpectedVersion};

/// The number of changes that the feed retains. A reader that is further behind receives the whole catalog.
const MAX_FEED_LEN: usize = 10_000;

#[derive(Default)]
pub struct Catalog {
    pub documents: BTreeMap<DocumentKey, Arc<Document>>,
    pub revision: u64,
    /// The revision and key of each recent change, oldest first.
    change_feed: VecDeque<(u64, DocumentKey)>,
    /// `change_feed` contains every change after this revision.
    feed_start_revision: u64,
}

/// A document before and after an edit.
pub struct DocumentChange {
    pub old_document: Option<Arc<Document>>,
    pub new_document: Option<Arc<Document>>,
}

impl Catalog {
    pub fn is_precondition_met(&self, edit: &Edit) -> bool {
        let version = self.documents.get(&edit.key).map(|document| document.version);
        match edit.expected_version {
            ExpectedVersion::Any => true,
            ExpectedVersion::Absent => version.is_none(),
            ExpectedVersion::Version(expected_version) => version == Some(expected_version),
        }
    }

    /// Applies `edit` as part of the current revision.
    pub fn apply_edit(&mut self, edit: Edit) -> DocumentChange {
        let old_document = self.documents.remove(&edit.key);
        let lifetime = old_document.as_ref().map_or(edit.lifetime, |document| document.lifetime);
        let new_document =
            edit.value.map(|value| Arc::new(Document::new(edit.key.clone(), self.revision, lifetime, value)));
        if let Some(document) = &new_document {
            self.documents.insert(edit.key.clone(), document.clone());
        }
        self.change_feed.push_back((self.revision, edit.key));
        if self.change_feed.len() > MAX_FEED_LEN
            && let Some((dropped_revision, _)) = self.change_feed.pop_front()
        {
            self.feed_start_revision = dropped_revision;
        }
        DocumentChange { old_document, new_document }
    }

    /// Moves to a revision above `previous_revision` and every document version, so that each reader receives the
    /// whole catalog next.
    pub fn reset_change_feed(&mut self, previous_revision: u64) {
        let versions = self.documents.values().map(|document| document.version);
        self.revision = versions.fold(previous_revision, u64::max) + 1;
        self.feed_start_revision = self.revision;
    }

    pub fn list_changes(&self, since_revision: u64) -> CatalogChanges {
        let complete = since_revision == 0 || since_revision < self.feed_start_revision;
        let mut changes =
            CatalogChanges { revision: self.revision, is_full_snapshot: complete, ..CatalogChanges::default() };
        if complete {
            changes.written_documents.extend(self.documents.values().cloned());
            return changes;
        }
        let recent_changes = self.change_feed.iter().rev().take_while(|(revision, _)| *revision > since_revision);
        let changed_keys: BTreeSet<_> = recent_changes.map(|(_, key)| key).collect();
        for key in changed_keys {
            match self.documents.get(key) {
                Some(document) => changes.written_documents.push(document.clone()),
                None => changes.removed_keys.push(key.clone()),
            }
        }
        changes
    }
}
