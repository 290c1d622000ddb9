//! The queue rules, behind operations that take batches. Protocol adapters and the `siding` crate call them.

mod catalog;
mod catalog_cache;
mod counters;
mod dead_letters;
mod inspect;
mod maintenance;
#[cfg(feature = "metrics")]
mod metrics;
mod push;
mod queue;
mod queue_lifecycle;
mod replay;
mod reserve;
mod schedules;
mod settle;
mod store_access;
mod topology;
mod transition;
mod validated_commit;

use std::{
    io::{Read, Take},
    sync::{Arc, OnceLock},
};

pub use counters::Activity;
pub use inspect::{Filter, Page, Search};
#[cfg(feature = "metrics")]
pub use metrics::create_duration_histogram;
pub use queue::{ConsumerGuard, QueueHandle};
pub use replay::Selection;
pub use reserve::{Reserve, Reserved};
use tokio::runtime;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
pub use transition::Verdict;

use self::catalog_cache::CatalogCache;
use crate::{
    Clock, Error, Result, Timestamp, generate_random_u64,
    model::ReceiptKey,
    store::{Health, Store},
};

/// The app that is used when a caller names none.
pub const DEFAULT_APP: &str = "default";

/// A running engine over one store. Clones share it.
#[derive(Clone)]
pub struct Engine(Arc<EngineState>);

struct EngineState {
    store: Box<dyn Store>,
    catalog_cache: Arc<CatalogCache>,
    receipt_key: OnceLock<ReceiptKey>,
    dead_letter_suffix: String,
    runtime: runtime::Handle,
    /// Tasks that continue after their caller returns. [`Engine::close`] waits for them.
    tracked_tasks: TaskTracker,
    /// Concurrent sweeps would select the same messages, so they run one at a time.
    sweep_lock: tokio::sync::Mutex<()>,
    /// Catalog edits that conflicted retry one at a time, under the lock that their document hashes to.
    conflict_locks: [tokio::sync::Mutex<()>; 64],
    closed: CancellationToken,
}

impl Drop for EngineState {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

impl Engine {
    /// Loads the catalog from `store` and starts the maintenance tasks. `clock` must be the store's clock.
    pub async fn start(store: Box<dyn Store>, clock: Clock, dead_letter_suffix: String) -> Result<Self> {
        let catalog_cache = Arc::new(CatalogCache::default());
        store.set_watcher(catalog_cache.clone());
        let engine = Self(Arc::new(EngineState {
            store,
            catalog_cache,
            receipt_key: OnceLock::new(),
            dead_letter_suffix,
            runtime: runtime::Handle::current(),
            tracked_tasks: TaskTracker::new(),
            sweep_lock: tokio::sync::Mutex::new(()),
            conflict_locks: std::array::from_fn(|_| tokio::sync::Mutex::new(())),
            closed: CancellationToken::new(),
        }));
        engine.refresh_catalog().await?;
        let key =
            *engine.get_or_create_constant("receipt-key", || [generate_random_u64(), generate_random_u64()]).await?;
        engine.0.receipt_key.get_or_init(|| ReceiptKey::new(key));
        maintenance::spawn_tasks(&engine, clock);
        Ok(engine)
    }

    fn spawn_tracked_task<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.0.tracked_tasks.spawn_on(task, &self.0.runtime)
    }

    /// Returns the underlying store.
    pub fn get_store(&self) -> &dyn Store {
        &*self.0.store
    }

    /// The store's time.
    pub fn now(&self) -> Timestamp {
        self.0.store.now()
    }

    /// Returns the store's status and resource usage.
    pub fn get_health(&self) -> Health {
        self.0.store.get_health()
    }

    /// Returns a blocking reader of a consistent copy of a live SQLite store. Its limit is the size of the copy. A read
    /// fails if the store aborts the copy to keep disk space for pushes.
    pub async fn open_snapshot(&self) -> Result<Take<Box<dyn Read + Send>>> {
        #[cfg(feature = "sqlite")]
        if let Some(store) = (&*self.0.store as &dyn std::any::Any).downcast_ref::<crate::store::SqliteStore>() {
            return store.open_snapshot().await;
        }
        Err(Error::invalid("only a SQLite store can be backed up this way; use export, or pg_dump"))
    }

    /// Fails waiting reserves, waits for operations in progress and closes the store.
    pub async fn close(&self) -> Result<()> {
        self.0.closed.cancel();
        self.0.tracked_tasks.close();
        self.0.tracked_tasks.wait().await;
        self.0.store.close().await
    }
}
