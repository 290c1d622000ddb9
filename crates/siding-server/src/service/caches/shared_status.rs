//! On a shared store, the node that runs a cache publishes its status in the catalog. A command on another node reads
//! it to wait until a password rotation or a deletion has taken effect.

use std::{collections::HashMap, sync::Arc};

use siding_core::retry::RetryBackoff;
use siding_core::store::{DocumentKey, Edit, Lifetime};

use super::{CacheService, CacheStatus};

/// One document for each running cache, by id. Its value is the password that the process accepts.
const STATUS_KIND: &str = "cache-status";

fn build_status_key(cache_id: &str) -> DocumentKey {
    DocumentKey::new(STATUS_KIND, "", cache_id)
}

impl CacheService {
    /// Keeps the status documents equal to the statuses of this node's caches.
    pub(super) async fn publish_statuses(self: Arc<Self>) {
        let mut statuses = self.statuses.subscribe();
        let mut published_passwords = HashMap::new();
        let mut backoff = RetryBackoff::for_background_task();
        loop {
            let mut passwords = HashMap::new();
            for (cache_id, status) in statuses.borrow_and_update().iter() {
                if let CacheStatus::Running { password, .. } = status {
                    passwords.insert(cache_id.clone(), password.clone());
                }
            }
            if passwords != published_passwords {
                if let Err(error) = self.write_statuses(&published_passwords, &passwords).await {
                    tracing::warn!(%error, "cannot publish the cache statuses; retrying");
                    backoff.wait_before_retry().await;
                    continue;
                }
                published_passwords = passwords;
            }
            if statuses.changed().await.is_err() {
                return;
            }
        }
    }

    async fn write_statuses(
        &self,
        old_passwords: &HashMap<String, String>,
        new_passwords: &HashMap<String, String>,
    ) -> siding::Result<()> {
        let mut edits = Vec::new();
        for cache_id in old_passwords.keys().filter(|cache_id| !new_passwords.contains_key(*cache_id)) {
            edits.push(Edit::remove(build_status_key(cache_id)));
        }
        for (cache_id, password) in new_passwords {
            edits.push(Edit::put(build_status_key(cache_id), password).with_lifetime(Lifetime::Process));
        }
        self.engine.edit_catalog(|| Ok((edits.clone(), ()))).await
    }

    /// Waits until `is_expected_status` accepts the published status of `cache_id`, which is `None` unless the
    /// cache is running.
    pub(super) async fn wait_for_published_status(
        &self,
        cache_id: &str,
        is_expected_status: impl Fn(Option<&CacheStatus>) -> bool,
    ) {
        let mut revisions = self.engine.subscribe_to_catalog();
        loop {
            let document = self.engine.get_document(&build_status_key(cache_id));
            let password = document.and_then(|document| document.parse_value::<String>());
            let status = password
                .map(|password| CacheStatus::Running { password: String::clone(&password), is_refusing_writes: false });
            if is_expected_status(status.as_ref()) || revisions.changed().await.is_err() {
                return;
            }
        }
    }
}
