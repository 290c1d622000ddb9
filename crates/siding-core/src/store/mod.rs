//! The contract between the engine and a storage backend.
//!
//! A store **selects** and **commits**. It does not compute state transitions: it reports what is
//! [overdue](Store::list_overdue), and the engine responds with [changes](Change).

mod catalog;
mod change;
mod memory;
#[cfg(feature = "postgres")]
mod postgres;
mod reply;
mod select;
#[cfg(feature = "sqlite")]
mod sqlite;
mod stored_settings;

use std::{any::Any, sync::Arc};

pub use catalog::{CatalogChanges, Document, DocumentKey, Edit, ExpectedVersion, Lifetime, QueueRecord};
pub use change::{Action, Applied, Batch, Change, Precondition, Push, PushMode};
pub use memory::MemoryStore;
#[cfg(feature = "postgres")]
pub use postgres::{PostgresStore, TransactionalPush};
pub use reply::{Reply, ReplySender};
pub use select::{Browse, Claim, Claimed, Overdue, OverdueMessage, OverdueReason, QueueCounts, Scope};
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;
pub use stored_settings::deserialize_exported_settings;

use crate::{Clock, QueueId, Result, StoredMessage, Timestamp};

/// Persists queues, their messages and a catalog of small documents.
///
/// Every operation **starts before the call returns**: it takes effect even if its [`Reply`] is dropped, and commits
/// take effect in call order. Commits that arrive during a write are grouped into the next one.
pub trait Store: Any + Send + Sync {
    /// The store's time.
    fn now(&self) -> Timestamp;

    /// Sets the receiver of this store's notifications.
    fn set_watcher(&self, watcher: Arc<dyn Watcher>);

    /// Applies `changes` in one atomic write, and returns a result for each. A change that fails has no effect, and
    /// does not affect the others. (On Postgres, a push whose key is locked by an open transaction is written later.)
    /// The reply follows the fsync if there is a durable push, and otherwise the write.
    fn commit_changes(&self, changes: Batch<Change>) -> Reply<Batch<Result<Applied>>>;

    /// Leases the next messages in delivery order.
    fn claim_messages(&self, claim: Claim) -> Reply<Claimed>;

    /// Reads messages without leasing them, in order of their sequence numbers.
    fn browse_messages(&self, browse: Browse) -> Reply<Vec<StoredMessage>>;

    /// Returns an upper bound: every message now in the queue has a sequence number at most this, and every later
    /// push a higher one.
    fn get_last_sequence(&self, queue: QueueId) -> Reply<u64>;

    /// Counts the messages of each of `queues`. A missing queue counts as empty.
    fn count_messages(&self, queues: Vec<QueueId>) -> Reply<Vec<QueueCounts>>;

    /// Makes due delayed messages ready, and lists a batch of the messages that need a state transition, in `queue`
    /// or in all queues.
    fn list_overdue(&self, queue: Option<QueueId>) -> Reply<Overdue>;

    /// Returns the catalog changes after revision `since`. Revision 0 returns every document.
    fn read_catalog_changes(&self, since: u64) -> Reply<CatalogChanges>;

    /// Applies all `edits` and `pushes` durably, or fails with [`Error::Conflict`](crate::Error::Conflict) and applies none. A refused push
    /// does not affect the rest. A document of kind [`QueueRecord::KIND`] creates, updates or
    /// deletes that queue.
    fn edit_catalog(&self, edits: Vec<Edit>, pushes: Vec<Push>) -> Reply<Vec<Result<Applied>>>;

    /// Reports that the engine's catalog cache has `revision`. This and the next two methods matter only to a store
    /// that several nodes share.
    fn acknowledge_catalog_revision(&self, _revision: u64) {}

    /// Whether the acknowledged catalog cache is known to have every edit that another node has confirmed. It does
    /// no I/O.
    fn is_catalog_cache_valid(&self) -> bool {
        true
    }

    /// Waits until every other node has acknowledged `revision`, or has an invalid catalog cache.
    fn wait_for_catalog_propagation(&self, _revision: u64) -> Reply<()> {
        Reply::ready(Ok(()))
    }

    /// Returns the store's status and resource usage.
    fn get_health(&self) -> Health;

    /// The properties of the store that behaviour may depend on. They never change.
    fn get_capabilities(&self) -> StoreCapabilities {
        StoreCapabilities { is_shared: false, is_persistent: true }
    }

    /// Completes the operations in progress and releases the storage. Later calls fail.
    fn close(&self) -> Reply<()>;
}

/// Receives a store's notifications. They are hints, so a spurious one is harmless. A watcher must not call the store.
pub trait Watcher: Send + Sync + 'static {
    /// `queue` may have a ready message, after a claim that reported [none remaining](Claimed::has_more).
    fn notify_ready(&self, queue: QueueId);

    /// A message becomes due before the last reported [`Overdue::next_due_at`].
    fn notify_due(&self);

    /// The catalog has changed.
    fn notify_catalog_changed(&self);
}

/// A store's status and resource usage.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// `memory`, `sqlite` or `postgres`.
    pub kind: &'static str,
    /// The error with which calls are failing, if any.
    pub error: Option<String>,
    /// The limit at which every push is refused, if any.
    pub reached_limit: Option<crate::Limit>,
    /// The memory used by messages and their index in this process.
    pub memory_bytes: u64,
    /// The free space on the disk that holds the store, if this process can see it.
    pub free_disk_bytes: Option<u64>,
}

/// The properties in which stores differ.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StoreCapabilities {
    /// Whether several nodes can use the store at once.
    pub is_shared: bool,
    /// Whether its contents outlive the process.
    pub is_persistent: bool,
}

/// Options for opening a store.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreOptions {
    /// The time source.
    pub clock: Clock,
    /// Pushes are refused while messages use more memory than this. The default is half of the machine's or the
    /// container's memory.
    pub max_memory_bytes: Option<u64>,
    /// The size of SQLite's in-memory cache of bodies.
    pub cache_bytes: u64,
    /// SQLite refuses pushes while its disk has less free space than this.
    pub min_free_disk_bytes: u64,
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self { clock: Clock::default(), max_memory_bytes: None, cache_bytes: 64 << 20, min_free_disk_bytes: 64 << 20 }
    }
}

/// Generates lease tokens. They count up from a random start, so none repeats after a restart or on another node.
struct TokenGenerator(u64);

impl TokenGenerator {
    fn new() -> Self {
        // The top two bits are clear, so that a token always fits Postgres's signed 64-bit integer.
        Self(crate::generate_random_u64() >> 2)
    }

    fn next(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}
