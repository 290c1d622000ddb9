//! The thread that owns the connection. The calls that arrive during one commit form the next.

mod maintenance;
mod recovery;

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use rusqlite::{Connection, config::DbConfig};

use self::maintenance::MaintenanceSchedule;
use super::{
    SharedState,
    backup::BackupManager,
    body_reader::BodyRowCache,
    checkpoint::CheckpointTuner,
    compactor::Compactor,
    delta::Delta,
    disk_space::DiskSpace,
    error::{SqliteError, SqliteResult},
    file::DatabaseFile,
    load::LoadReason,
    pending_call::PendingCall,
    sequence,
    syncer::{Syncer, WrittenCommit},
};

/// How long messages with an unreadable body stay leased, so that they do not block their queue.
const QUARANTINE_DURATION: Duration = Duration::from_secs(3600);
/// The longest time that the writer polls for returning callers before it sleeps.
const MAX_SPIN_DURATION: Duration = Duration::from_micros(200);

/// Fields drop in declaration order: the connection closes before any other descriptor of the database file, and the
/// lock is released last.
pub struct Writer {
    shared: Arc<SharedState>,
    connection: Connection,
    backups: BackupManager,
    syncer: Syncer,
    file: DatabaseFile,
    disk_space: DiskSpace,
    compactor: Compactor,
    checkpoint_tuner: CheckpointTuner,
    schedule: MaintenanceSchedule,
    body_row_cache: BodyRowCache,
    /// The limit that is stored in the file.
    sequence_limit: u64,
    next_page_row_id: i64,
    /// The number of callers that the previous commit responded to on this thread.
    last_response_count: usize,
    last_commit_duration: Duration,
}

/// The work of one iteration of the writer's loop.
struct WorkBatch {
    calls: Vec<PendingCall>,
    delta: Delta,
    is_tick: bool,
    is_closing: bool,
}

impl Writer {
    pub fn open(path: &Path, shared: Arc<SharedState>, min_free_disk_bytes: u64) -> SqliteResult<Self> {
        let file = DatabaseFile::acquire_lock(path)?;
        let disk_space = DiskSpace::new(&file.path, min_free_disk_bytes);
        disk_space.release_reserve_if_full();
        let backups = BackupManager::new(&file.path)?;
        let connection = file.open_writer_connection()?;
        let sequence_limit = sequence::read_sequence_limit(&connection)?;
        let syncer = Syncer::start_thread(shared.clone(), file.open_wal()?)?;
        let mut writer = Self {
            shared,
            connection,
            backups,
            syncer,
            file,
            disk_space,
            compactor: Compactor::default(),
            checkpoint_tuner: CheckpointTuner::default(),
            schedule: MaintenanceSchedule::new(),
            body_row_cache: BodyRowCache::default(),
            sequence_limit,
            next_page_row_id: 1,
            last_response_count: 0,
            last_commit_duration: Duration::ZERO,
        };
        writer.reload_state(sequence::choose_first_sequence(sequence_limit), LoadReason::Startup)?;
        // The file has been validated, so closing may now checkpoint it.
        writer.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        Ok(writer)
    }

    pub fn run_until_closed(mut self) {
        loop {
            let WorkBatch { calls, mut delta, is_tick, is_closing } = self.wait_for_work();
            let commit_result = self.commit_batch(calls, &mut delta);
            if is_closing {
                return self.close_database();
            }
            let result = commit_result
                .and_then(|()| self.syncer.check_sync_error())
                .and_then(|()| self.run_maintenance(delta, is_tick));
            if let Err(error) = result {
                self.fail_pending_calls(&error, Vec::new());
                self.recover_from_failure();
            }
        }
    }

    fn wait_for_work(&mut self) -> WorkBatch {
        self.spin_for_returning_callers();
        let mut state = self.shared.writer_state.lock();
        let is_idle = state.pending_calls.is_empty()
            && state.snapshot_requests.is_empty()
            && state.store.purged_data.is_empty()
            && !state.is_closing;
        if is_idle {
            self.shared.work_available.wait_until(&mut state, self.get_next_maintenance_time());
        }
        let calls = std::mem::take(&mut state.pending_calls);
        self.shared.pending_call_count.store(0, Relaxed);
        self.backups.requests.extend(state.snapshot_requests.drain(..));
        let delta = Delta::take_from_store(&mut state.store, &mut self.next_page_row_id);
        let is_tick = self.schedule.is_tick_due();
        if is_tick {
            self.compactor.select_sparse_pages(&mut state.store);
        }
        WorkBatch { calls, delta, is_tick, is_closing: state.is_closing }
    }

    /// Callers often return within microseconds of a response. Polling for them costs less than a wake-up, and lets
    /// them share one commit instead of the first having a commit to itself.
    fn spin_for_returning_callers(&self) {
        let deadline = Instant::now() + self.last_commit_duration.min(MAX_SPIN_DURATION);
        while self.shared.pending_call_count.load(Relaxed) < self.last_response_count && Instant::now() < deadline {
            std::thread::yield_now();
        }
    }

    /// Writes `delta`, then passes `calls` to the syncer, or fails them.
    fn commit_batch(&mut self, mut calls: Vec<PendingCall>, delta: &mut Delta) -> SqliteResult<()> {
        let started_at = Instant::now();
        if !calls.is_empty() {
            self.schedule.record_call(started_at);
        }
        self.last_response_count = 0;
        if let Err(error) = self.write_batch(&mut calls, delta) {
            self.fail_pending_calls(&error, calls);
            return Err(error);
        }
        let call_count = calls.len();
        let is_complete = self.syncer.submit_commit(WrittenCommit {
            needs_fsync: delta.needs_fsync && !delta.is_empty(),
            body_bytes: delta.body_bytes,
            end_sequences: std::mem::take(&mut delta.end_sequences),
            calls,
        });
        if is_complete {
            self.last_response_count = call_count;
        }
        self.last_commit_duration = started_at.elapsed();
        Ok(())
    }

    fn write_batch(&mut self, calls: &mut Vec<PendingCall>, delta: &Delta) -> SqliteResult<()> {
        self.syncer.check_sync_error()?;
        // Bodies are read first, because `delta` may delete their rows.
        self.read_evicted_bodies(calls)?;
        if delta.is_empty() {
            return Ok(());
        }
        run_transaction(&self.connection, || delta.write_rows(&self.connection))
    }

    /// Completes the messages of each call. A call with a damaged body fails alone, and is removed from `calls`.
    fn read_evicted_bodies(&mut self, calls: &mut Vec<PendingCall>) -> SqliteResult<()> {
        let mut call_index = 0;
        while let Some(call) = calls.get_mut(call_index) {
            let result = match call.get_body_fetch() {
                Some(fetch) => fetch.read_bodies(&self.connection, &mut self.body_row_cache),
                None => Ok(()),
            };
            match result {
                Ok(()) => call_index += 1,
                Err(error) if error.is_corruption() => self.quarantine_messages(calls.remove(call_index), &error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Fails `call`. If it is a claim, its messages stay leased for [`QUARANTINE_DURATION`].
    fn quarantine_messages(&self, call: PendingCall, error: &SqliteError) {
        tracing::error!(file = %self.file.path.display(), %error, "cannot read a message body");
        if let PendingCall::Claim(_, _, fetch) = &call {
            let now = self.shared.clock.now();
            let mut state = self.shared.writer_state.lock();
            for message in &fetch.messages {
                // The queue or the message may have been removed since the claim.
                state.store.update_queue(message.id.queue, now, |queue| {
                    if queue.table.get(message.id.sequence).is_some_and(|slot| slot.is_leased()) {
                        queue.set_lease(message.id.sequence, now + QUARANTINE_DURATION, true, None, now);
                    }
                });
            }
        }
        call.send_response(Err(error.into()));
    }

    /// Raises the stored sequence limit, durably, if `next_sequence` is close to it.
    fn reserve_sequences(&mut self, next_sequence: u64) -> SqliteResult<()> {
        if let Some(limit) = sequence::compute_raised_limit(self.sequence_limit, next_sequence) {
            run_transaction(&self.connection, || sequence::write_sequence_limit(&self.connection, limit))?;
            self.syncer.sync_wal()?;
            self.sequence_limit = limit;
        }
        Ok(())
    }

    fn close_database(mut self) {
        self.syncer.wait_until_idle();
        self.backups.abort_backups("the store was closed");
        self.disk_space.release_reserve_if_full();
        if let Err((_, error)) = self.connection.close() {
            tracing::warn!(file = %self.file.path.display(), %error, "cannot close the SQLite connection");
        }
        // Closing deleted the WAL. Its space returns to the reserve, so that the next open succeeds on a full disk.
        self.syncer.close_wal();
        self.disk_space.update_reserved_disk_space();
    }
}

/// Runs `operation` in a write transaction. An error leaves the transaction open; recovery or closing rolls it back.
fn run_transaction<T>(connection: &Connection, operation: impl FnOnce() -> SqliteResult<T>) -> SqliteResult<T> {
    connection.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
    let result = operation()?;
    connection.prepare_cached("COMMIT")?.execute([])?;
    Ok(result)
}
