//! The queue state machine, and the store that runs it without persistence.
//!
//! [`StoreState`] holds every queue and the catalog. It performs no I/O and takes the current time as a parameter.
//! The SQLite store runs the same state machine and persists the changes that it records in
//! [`PendingWrites`](change_tracker::PendingWrites).

// The fields and methods that support persistence have no caller without the SQLite store.
#![cfg_attr(not(feature = "sqlite"), allow(dead_code))]

mod catalog;
mod change_tracker;
pub(super) mod dedupe;
mod index;
pub(super) mod page_mask;
pub(super) mod queue;
pub(super) mod rate_limiter;
mod ready_index;
mod sequence_set;
pub(super) mod slot;
pub(super) mod state;
pub(super) mod table;
pub(super) mod usage;

use std::sync::Arc;

use parking_lot::Mutex;

use self::{queue::free_purged_data, state::StoreState, usage::MemoryLimits};
use super::{
    Applied, Batch, Browse, CatalogChanges, Change, Claim, Claimed, Edit, Health, Overdue, Push, QueueCounts, Reply,
    Store, StoreCapabilities, StoreOptions, Watcher,
};
use crate::{Clock, Error, QueueId, Result, StoredMessage, Timestamp};

/// Stores everything in this process's memory. Nothing survives the process.
pub struct MemoryStore {
    state: Mutex<StoreState>,
    clock: Clock,
}

impl MemoryStore {
    /// Creates an empty store.
    pub fn new(options: &StoreOptions) -> Self {
        let state = StoreState::new(MemoryLimits::for_memory_store(options));
        Self { state: Mutex::new(state), clock: options.clock.clone() }
    }

    fn run_operation<T>(&self, operation: impl FnOnce(&mut StoreState, Timestamp) -> Result<T>) -> Reply<T> {
        let now = self.clock.now();
        let mut state = self.state.lock();
        let result = state.check_available().and_then(|()| operation(&mut state, now));
        if !state.purged_data.is_empty() {
            free_purged_data(std::mem::take(&mut state.purged_data));
        }
        Reply::ready(result)
    }
}

impl Store for MemoryStore {
    fn now(&self) -> Timestamp {
        self.clock.now()
    }

    fn set_watcher(&self, watcher: Arc<dyn Watcher>) {
        self.state.lock().tracker.watcher = Some(watcher);
    }

    fn commit_changes(&self, changes: Batch<Change>) -> Reply<Batch<Result<Applied>>> {
        self.run_operation(|state, now| Ok(state.apply_changes(changes, now)))
    }

    fn claim_messages(&self, claim: Claim) -> Reply<Claimed> {
        self.run_operation(|state, now| {
            let (claimed, selected) = state.claim_messages(&claim, now)?;
            Ok(Claimed { messages: selected.messages, ..claimed })
        })
    }

    fn browse_messages(&self, browse: Browse) -> Reply<Vec<StoredMessage>> {
        self.run_operation(|state, now| Ok(state.browse_messages(&browse, now)?.messages))
    }

    fn get_last_sequence(&self, queue_id: QueueId) -> Reply<u64> {
        self.run_operation(|state, _| state.get_last_sequence(queue_id))
    }

    fn count_messages(&self, queue_ids: Vec<QueueId>) -> Reply<Vec<QueueCounts>> {
        self.run_operation(|state, now| Ok(state.count_messages(&queue_ids, now)))
    }

    fn list_overdue(&self, queue_id: Option<QueueId>) -> Reply<Overdue> {
        self.run_operation(|state, now| Ok(state.list_overdue(queue_id, now)))
    }

    fn read_catalog_changes(&self, since_revision: u64) -> Reply<CatalogChanges> {
        self.run_operation(|state, _| Ok(state.catalog.list_changes(since_revision)))
    }

    fn edit_catalog(&self, edits: Vec<Edit>, pushes: Vec<Push>) -> Reply<Vec<Result<Applied>>> {
        self.run_operation(|state, now| state.edit_catalog(edits, pushes, now))
    }

    fn get_capabilities(&self) -> StoreCapabilities {
        StoreCapabilities { is_shared: false, is_persistent: false }
    }

    fn get_health(&self) -> Health {
        self.state.lock().get_health("memory")
    }

    fn close(&self) -> Reply<()> {
        self.state.lock().fatal_error = Some(Error::Closed);
        Reply::ready(Ok(()))
    }
}
