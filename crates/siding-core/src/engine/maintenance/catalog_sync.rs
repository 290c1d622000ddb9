//! Refreshes the catalog cache when the store reports a change.

use std::sync::Arc;

use super::{WeakEngine, retry_until_success};
use crate::engine::{Engine, catalog_cache::CatalogCache};

pub async fn run_catalog_sync(weak_engine: WeakEngine, catalog_cache: Arc<CatalogCache>) {
    let refresh_catalog = |engine: Engine| async move { engine.refresh_catalog().await };
    loop {
        catalog_cache.catalog_changed.notified().await;
        if retry_until_success(&weak_engine, "catalog sync", refresh_catalog).await.is_none() {
            return;
        }
    }
}
