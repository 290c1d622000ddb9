//! Reads and edits catalog documents.

use std::{hash::BuildHasher, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use foldhash::fast::FixedState;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::watch;

use super::Engine;
use crate::{
    Error, Result,
    limits::MAX_NAME_BYTES,
    store::{Document, DocumentKey, Edit, ExpectedVersion},
};

/// Much shorter than the policy for an unavailable store, because a conflicting edit has already committed.
const CONFLICT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(1))
    .with_max_delay(Duration::from_millis(16))
    .with_jitter()
    .without_max_times();

pub(super) fn validate_name(kind: &str, name: &str) -> Result<()> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        length => {
            Err(Error::invalid(format_args!("{kind} name must be 1 to {MAX_NAME_BYTES} bytes, got {length} bytes")))
        }
    }
}

impl Engine {
    /// Updates the catalog cache from the store. The catalog sync task also does so after each change.
    pub async fn refresh_catalog(&self) -> Result<()> {
        let since = *self.0.catalog_cache.revision.borrow();
        let changes = self.0.store.read_catalog_changes(since).await?;
        let revision = changes.revision;
        self.0.catalog_cache.apply_changes(changes);
        self.0.store.acknowledge_catalog_revision(revision);
        Ok(())
    }

    /// Ensures that the catalog cache has every [edit](Self::edit_catalog) that has returned on any node. Call it at the start
    /// of each request. It does I/O only if the store has lost its lease on the cache, as after an outage.
    pub async fn ensure_catalog_current(&self) -> Result<()> {
        if self.0.store.is_catalog_cache_valid() {
            return Ok(());
        }
        // Boxed, so that it does not enlarge the future of every request.
        Box::pin(self.refresh_catalog()).await
    }

    /// Returns a receiver of the catalog cache's revision.
    pub fn subscribe_to_catalog(&self) -> watch::Receiver<u64> {
        self.0.catalog_cache.revision.subscribe()
    }

    /// Returns the document at `key` from the catalog cache.
    pub fn get_document(&self, key: &DocumentKey) -> Option<Arc<Document>> {
        self.0.catalog_cache.index.read().documents.get(key).cloned()
    }

    /// Lists the documents of `kind` in `app`, or in all apps, sorted by app and name.
    pub fn list_documents(&self, kind: &str, app: Option<&str>) -> Vec<Arc<Document>> {
        self.list_documents_from(DocumentKey::new(kind, app.unwrap_or_default(), ""), |key| {
            key.kind == kind && app.is_none_or(|app| key.app == app)
        })
    }

    /// Lists the documents in key order from `first_key`, while `is_included` returns true.
    pub fn list_documents_from(
        &self,
        first_key: DocumentKey,
        is_included: impl Fn(&DocumentKey) -> bool,
    ) -> Vec<Arc<Document>> {
        let index = self.0.catalog_cache.index.read();
        let entries = index.documents.range(first_key..).take_while(|(key, _)| is_included(key));
        entries.map(|(_, document)| document.clone()).collect()
    }

    /// Commits the edits that `plan` returns, all or none. After a version conflict it calls `plan` again, as often
    /// as it takes, so callers do not see conflicts.
    ///
    /// When it returns, the result is visible on every node after [`ensure_catalog_current`](Self::ensure_catalog_current).
    pub async fn edit_catalog<T, E: From<Error>>(
        &self,
        plan: impl FnMut() -> Result<(Vec<Edit>, T), E>,
    ) -> Result<T, E> {
        let result = self.commit_plan(plan).await?;
        // A plan with no edits waits too, because it confirms a concurrent edit that may still be propagating.
        let revision = *self.0.catalog_cache.revision.borrow();
        self.0.store.wait_for_catalog_propagation(revision).await?;
        Ok(result)
    }

    async fn commit_plan<T, E: From<Error>>(
        &self,
        mut plan: impl FnMut() -> Result<(Vec<Edit>, T), E>,
    ) -> Result<T, E> {
        /// A plan that keeps expecting the same versions after a refresh is wrong, and would never succeed.
        const MAX_IDENTICAL_ATTEMPTS: usize = 64;

        // A plan that fails or returns no edits has no precondition to catch a stale catalog cache.
        self.refresh_catalog().await?;
        let mut conflict_lock = None;
        let mut backoff = CONFLICT_BACKOFF.build();
        let mut previous_preconditions = Vec::new();
        let mut identical_attempts = 0;
        loop {
            let (edits, result) = plan()?;
            if edits.is_empty() {
                return Ok(result);
            }
            let conditional_edits = edits.iter().filter(|edit| edit.expected_version != ExpectedVersion::Any);
            let preconditions: Vec<_> =
                conditional_edits.map(|edit| (edit.key.clone(), edit.expected_version)).collect();
            match self.0.store.edit_catalog(edits, Vec::new()).await {
                Err(Error::Conflict(_)) => {}
                committed => {
                    self.refresh_catalog().await?;
                    return Ok(committed.map(|_| result)?);
                }
            }

            identical_attempts = if preconditions == previous_preconditions { identical_attempts + 1 } else { 0 };
            if identical_attempts == MAX_IDENTICAL_ATTEMPTS {
                let key = preconditions.last().map(|(key, _)| key);
                let error = key.map_or(Error::Conflict(None), |key| Error::from_conflict(&key.kind, &key.name));
                return Err(error.into());
            }
            if conflict_lock.is_none() {
                // N callers that all retry at once need N² attempts; in a queue they need N.
                let contended_key = preconditions.last().map(|(key, _)| key);
                let hash = FixedState::default().hash_one(contended_key) as usize;
                conflict_lock = Some(self.0.conflict_locks[hash % self.0.conflict_locks.len()].lock().await);
            } else if let Some(delay) = backoff.next() {
                // The conflict is with another node, or with a first attempt.
                tokio::time::sleep(delay).await;
            }
            previous_preconditions = preconditions;
            self.refresh_catalog().await?;
        }
    }

    /// Returns the store-wide constant `name`. The first process to request it stores the result of `create_value`.
    pub async fn get_or_create_constant<T>(&self, name: &str, create_value: impl Fn() -> T) -> Result<Arc<T>>
    where
        T: Serialize + DeserializeOwned + Send + Sync + 'static,
    {
        let key = DocumentKey::new("constant", "", name);
        let plan_creation = || self.get_document(&key).is_none().then(|| Edit::create(key.clone(), &create_value()));
        self.edit_catalog(|| Ok::<_, Error>((Vec::from_iter(plan_creation()), ()))).await?;
        let value = self.get_document(&key).and_then(|document| document.parse_value());
        value.ok_or_else(|| Error::Open(format!("the store's constant {name:?} cannot be parsed")))
    }
}
