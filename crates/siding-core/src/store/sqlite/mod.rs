//! The memory store's state machine, persisted to SQLite, so that no queue rule is implemented again in SQL.
//!
//! A call changes the state machine under one lock. If it leaves something to write, it becomes a [`PendingCall`].
//! The [`writer`] thread takes all changes as a [`delta`], commits it, and passes the calls to the [`syncer`], which
//! runs the fsync and responds.

mod backup;
mod body_reader;
mod checkpoint;
mod codec;
mod compactor;
mod delta;
mod disk_space;
mod error;
mod file;
mod load;
mod migrations;
mod pending_call;
mod sequence;
mod syncer;
mod writer;

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use parking_lot::{Condvar, Mutex};
use tokio::runtime::{Handle, RuntimeFlavor};

use self::{backup::Snapshot, body_reader::BodyFetch, pending_call::PendingCall, writer::Writer};
use super::{
    Applied, Batch, Browse, CatalogChanges, Change, Claim, Claimed, Edit, Health, Overdue, Push, QueueCounts, Reply,
    ReplySender, Store, StoreOptions, Watcher,
    memory::{state::StoreState, usage::MemoryLimits},
};
use crate::{Clock, Error, QueueId, Result, StoredMessage, Timestamp};

const WRITER_THREAD_NAME: &str = "siding-sqlite";
const SYNCER_THREAD_NAME: &str = "siding-sync";

/// Stores queues in one SQLite file, which one process owns.
pub struct SqliteStore {
    shared: Arc<SharedState>,
    writer_thread: Mutex<Option<JoinHandle<()>>>,
    min_free_disk_bytes: u64,
}

/// What the callers, the writer and the syncer share.
struct SharedState {
    writer_state: Mutex<WriterState>,
    work_available: Condvar,
    /// The length of `pending_calls`, which the writer polls without the lock.
    pending_call_count: AtomicUsize,
    /// Set only for a multi-thread runtime. A current-thread runtime may be idle, and would not run a spawned task.
    runtime: Option<Handle>,
    clock: Clock,
    limits: MemoryLimits,
}

/// The state machine, and the work that waits for the writer.
struct WriterState {
    store: StoreState,
    pending_calls: Vec<PendingCall>,
    snapshot_requests: Vec<ReplySender<Snapshot>>,
    is_closing: bool,
    free_disk_bytes: Option<u64>,
}

/// The result of an operation on the state machine.
struct OperationResult<T> {
    value: T,
    /// Whether the response must wait for the writer even if the operation changed nothing.
    needs_writer: bool,
}

impl SqliteStore {
    /// Opens or creates the file, and migrates it to the current format. A file that is in use, damaged, too new or
    /// another program's is refused unchanged.
    pub async fn open(path: impl AsRef<Path>, options: &StoreOptions) -> Result<Self> {
        let shared = Arc::new(SharedState::new(options));
        let (replier, open_result) = Reply::pending();
        let path = path.as_ref().to_owned();
        let writer_shared = shared.clone();
        let min_free_disk_bytes = options.min_free_disk_bytes;
        let run_writer = move || match Writer::open(&path, writer_shared, min_free_disk_bytes) {
            Ok(writer) => {
                replier.send(Ok(()));
                writer.run_until_closed();
            }
            Err(error) => {
                replier.send(Err(Error::Open(format!("cannot open {}: {}", path.display(), error.to_message()))));
            }
        };
        let writer_thread = thread::Builder::new()
            .name(WRITER_THREAD_NAME.into())
            .spawn(run_writer)
            .map_err(|error| Error::Open(format!("cannot start the SQLite writer thread: {error}")))?;
        // Constructed before the await, so that dropping this future stops the writer.
        let store = Self { shared, writer_thread: Mutex::new(Some(writer_thread)), min_free_disk_bytes };
        open_result.await?;
        Ok(store)
    }

    /// Returns the free disk space below which pushes are refused.
    pub fn get_min_free_disk_bytes(&self) -> u64 {
        self.min_free_disk_bytes
    }

    /// Starts a consistent copy of the database file. The reader's limit is the size of the copy.
    pub fn open_snapshot(&self) -> Reply<Snapshot> {
        let mut state = self.shared.writer_state.lock();
        if let Err(error) = state.store.check_available() {
            return Reply::ready(Err(error));
        }
        let (replier, reply) = Reply::pending();
        state.snapshot_requests.push(replier);
        self.shared.work_available.notify_one();
        reply
    }

    /// Runs `operation` on the state machine. Responds at once with `into_response`, unless the operation left
    /// something to write or needs the writer; then `into_pending_call` queues the response for the next commit.
    fn run_operation<V, T>(
        &self,
        operation: impl FnOnce(&mut StoreState, Timestamp) -> Result<OperationResult<V>>,
        into_response: impl FnOnce(V) -> T,
        into_pending_call: impl FnOnce(ReplySender<T>, V) -> PendingCall,
    ) -> Reply<T> {
        let now = self.shared.clock.now();
        let mut state = self.shared.writer_state.lock();
        let initial_change_count = state.store.tracker.pending_writes.change_count;
        let result = match state.store.check_available().and_then(|()| operation(&mut state.store, now)) {
            Ok(result) => result,
            Err(error) => return Reply::ready(Err(error)),
        };
        let has_changes = state.store.tracker.pending_writes.change_count != initial_change_count;
        if !has_changes && !result.needs_writer {
            return Reply::ready(Ok(into_response(result.value)));
        }
        let (replier, reply) = Reply::pending();
        state.pending_calls.push(into_pending_call(replier, result.value));
        self.shared.pending_call_count.store(state.pending_calls.len(), Relaxed);
        drop(state);
        self.shared.work_available.notify_one();
        reply
    }

    /// Tells the writer to stop. The first call returns its thread.
    fn stop_writer(&self) -> Option<JoinHandle<()>> {
        let mut state = self.shared.writer_state.lock();
        state.is_closing = true;
        state.store.fatal_error = Some(Error::Closed);
        self.shared.work_available.notify_one();
        self.writer_thread.lock().take()
    }
}

impl SharedState {
    fn new(options: &StoreOptions) -> Self {
        let limits = MemoryLimits::for_persistent_store(options);
        let writer_state = WriterState {
            store: StoreState::new(limits),
            pending_calls: Vec::new(),
            snapshot_requests: Vec::new(),
            is_closing: false,
            free_disk_bytes: None,
        };
        let runtime = Handle::try_current().ok();
        Self {
            writer_state: Mutex::new(writer_state),
            work_available: Condvar::new(),
            pending_call_count: AtomicUsize::new(0),
            runtime: runtime.filter(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread),
            clock: options.clock.clone(),
            limits,
        }
    }
}

impl Store for SqliteStore {
    fn now(&self) -> Timestamp {
        self.shared.clock.now()
    }

    fn set_watcher(&self, watcher: Arc<dyn Watcher>) {
        self.shared.writer_state.lock().store.tracker.watcher = Some(watcher);
    }

    fn commit_changes(&self, changes: Batch<Change>) -> Reply<Batch<Result<Applied>>> {
        let apply_changes = |store: &mut StoreState, now| {
            let results = store.apply_changes(changes, now);
            // A missing message or queue may have been removed by an unwritten change, and returns if that write fails.
            let is_missing =
                |result: &Result<Applied>| matches!(result, Err(Error::NoSuchMessage(_) | Error::NoSuchQueue(_)));
            Ok(OperationResult { needs_writer: results.iter().any(is_missing), value: results })
        };
        self.run_operation(apply_changes, |results| results, PendingCall::Commit)
    }

    fn claim_messages(&self, claim: Claim) -> Reply<Claimed> {
        let claim_messages = |store: &mut StoreState, now| {
            let (claimed, selected) = store.claim_messages(&claim, now)?;
            let fetch = BodyFetch::new(selected, store);
            Ok(OperationResult { needs_writer: !fetch.is_complete(), value: (claimed, fetch) })
        };
        self.run_operation(
            claim_messages,
            |(claimed, fetch)| Claimed { messages: fetch.messages, ..claimed },
            |replier, (claimed, fetch)| PendingCall::Claim(replier, claimed, fetch),
        )
    }

    fn browse_messages(&self, browse: Browse) -> Reply<Vec<StoredMessage>> {
        let browse_messages = |store: &mut StoreState, now| {
            let fetch = BodyFetch::new(store.browse_messages(&browse, now)?, store);
            Ok(OperationResult { needs_writer: !fetch.is_complete(), value: fetch })
        };
        self.run_operation(browse_messages, |fetch| fetch.messages, PendingCall::Browse)
    }

    fn get_last_sequence(&self, queue_id: QueueId) -> Reply<u64> {
        let store = &self.shared.writer_state.lock().store;
        Reply::ready(store.check_available().and_then(|()| store.get_last_sequence(queue_id)))
    }

    fn count_messages(&self, queue_ids: Vec<QueueId>) -> Reply<Vec<QueueCounts>> {
        let count_messages = |store: &mut StoreState, now| {
            let counts = store.count_messages(&queue_ids, now);
            // The counts include uncommitted messages, which must be claimable when the caller sees them.
            let mut queues = queue_ids.iter().filter_map(|queue_id| store.queues.get(queue_id));
            Ok(OperationResult { needs_writer: queues.any(|queue| queue.count_uncommitted() > 0), value: counts })
        };
        self.run_operation(count_messages, |counts| counts, PendingCall::Counts)
    }

    fn list_overdue(&self, queue_id: Option<QueueId>) -> Reply<Overdue> {
        let now = self.shared.clock.now();
        let store = &mut self.shared.writer_state.lock().store;
        Reply::ready(store.check_available().map(|()| store.list_overdue(queue_id, now)))
    }

    fn read_catalog_changes(&self, since_revision: u64) -> Reply<CatalogChanges> {
        let list_changes = |store: &mut StoreState, _| {
            // Always waits for the writer, so that no reader sees an edit before its commit.
            Ok(OperationResult { needs_writer: true, value: store.catalog.list_changes(since_revision) })
        };
        self.run_operation(list_changes, |changes| changes, PendingCall::Catalog)
    }

    fn edit_catalog(&self, edits: Vec<Edit>, pushes: Vec<Push>) -> Reply<Vec<Result<Applied>>> {
        let edit_catalog = |store: &mut StoreState, now| {
            Ok(OperationResult { needs_writer: false, value: store.edit_catalog(edits, pushes, now)? })
        };
        self.run_operation(edit_catalog, |results| results, PendingCall::EditCatalog)
    }

    fn get_health(&self) -> Health {
        let state = self.shared.writer_state.lock();
        Health { free_disk_bytes: state.free_disk_bytes, ..state.store.get_health("sqlite") }
    }

    fn close(&self) -> Reply<()> {
        let Some(writer_thread) = self.stop_writer() else { return Reply::ready(Ok(())) };
        let (replier, reply) = Reply::pending();
        // The final checkpoint can take long, so the join must not block the caller's runtime.
        let join_writer = move || {
            let result = writer_thread.join();
            replier.send(result.map_err(|_| Error::Unavailable("the SQLite writer thread panicked".into())));
        };
        match thread::Builder::new().spawn(join_writer) {
            Ok(_) => reply,
            Err(error) => {
                Reply::ready(Err(Error::Unavailable(format!("cannot start a thread to close the store: {error}"))))
            }
        }
    }
}

impl Drop for SqliteStore {
    fn drop(&mut self) {
        // During runtime shutdown, waking a task drops it, so the store's own threads can drop the last handle.
        // Joining the writer from one of them would deadlock.
        let is_store_thread = matches!(thread::current().name(), Some(WRITER_THREAD_NAME | SYNCER_THREAD_NAME));
        if let Some(writer_thread) = self.stop_writer()
            && !is_store_thread
            && writer_thread.join().is_err()
        {
            tracing::error!("the SQLite writer thread panicked");
        }
    }
}
