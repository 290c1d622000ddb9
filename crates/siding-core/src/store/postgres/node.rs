//! The state that this process's store calls and maintenance tasks share.

use std::{
    sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::{Mutex, RwLock};
use tokio::runtime;
use tokio_postgres::types::Type;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    catalog_lease::CatalogLease, claims::ClaimScheduler, database::Database, notifications::Notifications,
    pushes::BatchingPolicy, queue_cache::QueueCache,
};
use crate::{Clock, Error, QueueId, Timestamp, time::to_micros};

/// This process, as one of those that share the database.
pub struct Node {
    pub id: i64,
    pub database: Database,
    pub queue_cache: RwLock<QueueCache>,
    pub catalog_lease: CatalogLease,
    pub notifications: Notifications,
    pub claims: ClaimScheduler,
    /// Limits the retries of pushes with locked keys to one connection.
    pub locked_key_retry: tokio::sync::Mutex<()>,
    /// Why heartbeats are failing, if they are.
    pub connection_error: Mutex<Option<String>>,
    /// Whether a notification has arrived on the current control connection. Poolers may deliver none.
    pub receives_notifications: AtomicBool,
    pub has_peers: AtomicBool,
    /// Whether an old snapshot keeps vacuum from removing dead rows.
    pub is_vacuum_blocked: AtomicBool,
    /// An estimate, which schedules vacuum.
    pub changed_row_count: AtomicU64,
    pub runtime: runtime::Handle,
    pub tasks: TaskTracker,
    pub shutdown: CancellationToken,
    clock: Clock,
    started_at: Instant,
    /// `started_at` by the database's clock, which may differ from this machine's.
    started_at_database_micros: AtomicI64,
}

impl Node {
    pub fn new(database: Database, clock: Clock) -> Self {
        Self {
            id: (crate::generate_random_u64() >> 1).cast_signed(),
            claims: ClaimScheduler::new(database.settings.pool_size),
            database,
            queue_cache: RwLock::default(),
            catalog_lease: CatalogLease::new(),
            notifications: Notifications::default(),
            locked_key_retry: tokio::sync::Mutex::new(()),
            connection_error: Mutex::new(None),
            receives_notifications: AtomicBool::new(false),
            has_peers: AtomicBool::new(false),
            is_vacuum_blocked: AtomicBool::new(false),
            changed_row_count: AtomicU64::new(0),
            runtime: runtime::Handle::current(),
            tasks: TaskTracker::new(),
            shutdown: CancellationToken::new(),
            clock,
            started_at: Instant::now(),
            started_at_database_micros: AtomicI64::new(Clock::default().now().as_micros()),
        }
    }

    /// The `manual_time` argument of the SQL functions. With `None` they read the database's clock.
    pub fn get_manual_time(&self) -> Option<i64> {
        self.clock.get_manual_time().map(Timestamp::as_micros)
    }

    /// The database's time, extrapolated from the last heartbeat.
    pub fn estimate_time(&self) -> Timestamp {
        if let Some(manual_time) = self.clock.get_manual_time() {
            return manual_time;
        }
        Timestamp::from_micros(self.started_at_database_micros.load(Relaxed)) + self.started_at.elapsed()
    }

    pub fn synchronize_clock(&self, database_micros: i64) {
        self.started_at_database_micros.store(database_micros - to_micros(self.started_at.elapsed()), Relaxed);
    }

    pub fn get_batching_policy(&self, queue: QueueId) -> BatchingPolicy {
        self.queue_cache.read().get_settings(queue).map_or(BatchingPolicy::Never, BatchingPolicy::from_settings)
    }

    pub fn record_changed_rows(&self, row_count: u64) {
        self.changed_row_count.fetch_add(row_count, Relaxed);
    }

    /// Waits for the calls in progress, and then releases this node's leases and documents.
    pub async fn shut_down(&self) {
        self.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.catalog_lease.invalidate_lease();
        let result = self.database.query("SELECT versioned.deregister_node($1)", &[(&self.id, Type::INT8)]).await;
        if let Err(error) = result.map_err(Error::from) {
            tracing::warn!(node_id = self.id, %error, "node deregistration failed; its leases expire with its heartbeat");
        }
        self.database.close();
    }
}
