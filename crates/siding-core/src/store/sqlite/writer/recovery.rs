//! Loading the state machine: at startup, and after a failed write has left it ahead of the file.

use std::time::Duration;

use super::{Writer, maintenance::TICK_INTERVAL, run_transaction};
use crate::{
    Error,
    store::{
        memory::{page_mask::PAGE_LEN, state::StoreState},
        sqlite::{
            body_reader::BodyRowCache,
            checkpoint::{CheckpointMode, run_checkpoint},
            compactor::Compactor,
            error::{SqliteError, SqliteResult},
            load::{LoadReason, load_store},
            migrations::{FORMAT_VERSION, apply_migrations},
            pending_call::PendingCall,
            sequence::choose_first_sequence,
        },
    },
};

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(10);

impl Writer {
    /// Replaces the state machine with the contents of the file. Every queue continues at `first_sequence`.
    pub(super) fn reload_state(&mut self, first_sequence: u64, reason: LoadReason) -> SqliteResult<()> {
        debug_assert!(first_sequence.is_multiple_of(PAGE_LEN), "new messages start on a new page");
        let now = self.shared.clock.now();
        let mut store = StoreState::new(self.shared.limits);
        store.first_sequence = first_sequence;
        // Migrations commit only if the load succeeds, so that a damaged file keeps its format.
        let (previous_version, summary) = run_transaction(&self.connection, || {
            let previous_version = apply_migrations(&self.connection)?;
            Ok((previous_version, load_store(&self.connection, &mut store, reason, now)?))
        })?;
        self.reserve_sequences(first_sequence)?;
        if previous_version != FORMAT_VERSION {
            let file = self.file.path.display();
            tracing::info!(%file, from_version = previous_version, to_version = FORMAT_VERSION, "migrated the SQLite file");
        }
        self.next_page_row_id = self.next_page_row_id.max(summary.next_page_row_id);
        self.body_row_cache = BodyRowCache::default();
        self.compactor = Compactor::default();
        self.compactor.garbage_pages = summary.garbage_pages;
        let free_bytes = self.update_disk_space();
        store.is_disk_low = self.disk_space.is_low(free_bytes);

        let mut state = self.shared.writer_state.lock();
        store.inherit_process_state(&state.store, now);
        store.fatal_error = state.is_closing.then_some(Error::Closed);
        state.free_disk_bytes = free_bytes;
        let previous_store = std::mem::replace(&mut state.store, store);
        // The previous state can be large, so it is freed outside the lock.
        drop(state);
        drop(previous_store);
        Ok(())
    }

    /// Fails `calls`, every call that was built on their changes, and every new call until the state is reloaded.
    pub(super) fn fail_pending_calls(&self, error: &SqliteError, mut calls: Vec<PendingCall>) {
        let mut state = self.shared.writer_state.lock();
        if state.store.fatal_error.is_none() {
            tracing::error!(file = %self.file.path.display(), %error, "SQLite write failed; reloading from the file");
            state.store.fatal_error = Some(error.into());
        }
        calls.append(&mut state.pending_calls);
        drop(state);
        for call in calls {
            call.send_response(Err(error.into()));
        }
    }

    /// Retries the reload, with backoff, until it succeeds or the store closes.
    pub(super) fn recover_from_failure(&mut self) {
        self.syncer.wait_until_idle();
        self.backups.abort_backups("a write to the store failed");
        let mut retry_delay = INITIAL_RETRY_DELAY;
        while !self.shared.writer_state.lock().is_closing {
            let Err(error) = self.reset_wal_and_reload() else {
                return tracing::info!(file = %self.file.path.display(), "SQLite store recovered");
            };
            let retry_delay_ms = retry_delay.as_millis();
            tracing::warn!(file = %self.file.path.display(), %error, retry_delay_ms, "SQLite recovery failed; retrying");
            let mut state = self.shared.writer_state.lock();
            self.backups.requests.extend(state.snapshot_requests.drain(..));
            for request in self.backups.requests.drain(..) {
                request.send(Err((&error).into()));
            }
            if !state.is_closing {
                self.shared.work_available.wait_for(&mut state, retry_delay);
            }
            retry_delay = (retry_delay * 2).min(TICK_INTERVAL);
        }
        // The state machine is ahead of the file, so the final commit must not write any of it.
        let mut state = self.shared.writer_state.lock();
        state.store = StoreState::new(self.shared.limits);
        state.store.fatal_error = Some(Error::Closed);
    }

    fn reset_wal_and_reload(&mut self) -> SqliteResult<()> {
        self.disk_space.release_reserve_if_full();
        if !self.connection.is_autocommit() {
            self.connection.execute_batch("ROLLBACK")?;
        }
        // After a failed fsync, the kernel may have discarded earlier WAL writes while still serving them from its
        // cache. Copying the WAL into the database and truncating it leaves no such gap for later commits to follow.
        if !run_checkpoint(&self.connection, CheckpointMode::Truncate)? {
            return Err(SqliteError::Other("another program has an open transaction on the SQLite file".into()));
        }
        self.syncer.clear_sync_error();
        // The stored limit also covers a queue whose deletion was lost with the failed write.
        let next_sequence = self.shared.writer_state.lock().store.get_max_next_sequence();
        let first_sequence = choose_first_sequence(self.sequence_limit.max(next_sequence.next_multiple_of(PAGE_LEN)));
        self.reload_state(first_sequence, LoadReason::Recovery)
    }
}
