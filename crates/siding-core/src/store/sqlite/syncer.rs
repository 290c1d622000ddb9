//! Completes written commits: syncs the WAL, makes the new messages claimable and sends the responses.
//!
//! The store runs the fsync itself, so that the fsync of a large commit can overlap the write of the next.

use std::{
    fs::File,
    io,
    sync::{Arc, mpsc},
    thread,
};

use parking_lot::{Condvar, Mutex};

use super::{
    SYNCER_THREAD_NAME, SharedState,
    error::{SqliteError, SqliteResult},
    pending_call::PendingCall,
};
use crate::{Error, QueueId};

/// A commit with fewer body bytes syncs too quickly to be worth a thread switch.
const MIN_BACKGROUND_SYNC_BYTES: u64 = 256 << 10;

/// A commit that has been written to the WAL.
#[derive(Default)]
pub struct WrittenCommit {
    pub needs_fsync: bool,
    pub body_bytes: u64,
    /// For each changed queue, the first sequence number that the commit does not include.
    pub end_sequences: Vec<(QueueId, u64)>,
    pub calls: Vec<PendingCall>,
}

/// Sends its responses when it is dropped, so that they are sent even if a runtime that is shutting down drops the task.
struct ResponseGuard {
    calls: Vec<PendingCall>,
    sync_result: Result<(), Error>,
}

impl Drop for ResponseGuard {
    fn drop(&mut self) {
        for call in self.calls.drain(..) {
            // A written lease survives a failed fsync, so its caller must receive the messages.
            let result = if matches!(call, PendingCall::Claim(..)) { Ok(()) } else { self.sync_result.clone() };
            call.send_response(result);
        }
    }
}

/// Completes commits in the order in which they were written.
pub struct Syncer {
    state: Arc<SyncerState>,
    background_sender: mpsc::Sender<WrittenCommit>,
}

/// Only one thread at a time completes commits, so a failed fsync is recorded before any later one runs.
struct SyncerState {
    shared: Arc<SharedState>,
    /// `None` after the store has closed.
    wal_file: Mutex<Option<File>>,
    /// Stays set until the WAL is reset, because a later fsync could succeed and still leave a gap in the WAL.
    sync_error: Mutex<Option<String>>,
    /// The number of commits that the syncer thread has not completed yet.
    background_commit_count: Mutex<usize>,
    commits_completed: Condvar,
}

impl Syncer {
    pub fn start_thread(shared: Arc<SharedState>, wal_file: File) -> io::Result<Self> {
        let state = Arc::new(SyncerState {
            shared,
            wal_file: Mutex::new(Some(wal_file)),
            sync_error: Mutex::default(),
            background_commit_count: Mutex::default(),
            commits_completed: Condvar::new(),
        });
        let (background_sender, receiver) = mpsc::channel();
        let thread_state = state.clone();
        thread::Builder::new().name(SYNCER_THREAD_NAME.into()).spawn(move || thread_state.run_sync_loop(&receiver))?;
        Ok(Self { state, background_sender })
    }

    /// Completes `commit` on this thread or on the syncer thread. Returns true if it is already complete.
    pub fn submit_commit(&self, commit: WrittenCommit) -> bool {
        let is_slow = commit.needs_fsync && commit.body_bytes >= MIN_BACKGROUND_SYNC_BYTES;
        let mut background_commit_count = self.state.background_commit_count.lock();
        if is_slow || *background_commit_count > 0 {
            *background_commit_count += 1;
            drop(background_commit_count);
            self.background_sender.send(commit).expect("the syncer thread runs until its sender is dropped");
            return false;
        }
        drop(background_commit_count);
        self.state.complete_commits(vec![commit]);
        true
    }

    pub fn wait_until_idle(&self) {
        let mut background_commit_count = self.state.background_commit_count.lock();
        self.state.commits_completed.wait_while(&mut background_commit_count, |count| *count > 0);
    }

    /// Syncs everything that has been written.
    pub fn sync_wal(&self) -> SqliteResult<()> {
        self.wait_until_idle();
        self.state.complete_commits(vec![WrittenCommit { needs_fsync: true, ..WrittenCommit::default() }]);
        self.check_sync_error()
    }

    pub fn check_sync_error(&self) -> SqliteResult<()> {
        match &*self.state.sync_error.lock() {
            Some(message) => Err(SqliteError::Other(message.clone())),
            None => Ok(()),
        }
    }

    /// Closes the WAL's descriptor. A deleted WAL keeps its disk space until then.
    pub fn close_wal(&self) {
        *self.state.wal_file.lock() = None;
    }

    /// The caller must have checkpointed and truncated the WAL.
    pub fn clear_sync_error(&self) {
        *self.state.sync_error.lock() = None;
    }
}

impl SyncerState {
    fn run_sync_loop(&self, receiver: &mpsc::Receiver<WrittenCommit>) {
        while let Ok(first_commit) = receiver.recv() {
            let commits: Vec<_> = std::iter::once(first_commit).chain(receiver.try_iter()).collect();
            let commit_count = commits.len();
            self.complete_commits(commits);
            *self.background_commit_count.lock() -= commit_count;
            self.commits_completed.notify_one();
        }
    }

    fn complete_commits(&self, commits: Vec<WrittenCommit>) {
        // One fsync covers the whole WAL, including earlier commits that needed none.
        if commits.iter().any(|commit| commit.needs_fsync)
            && self.sync_error.lock().is_none()
            && let Some(wal_file) = &*self.wal_file.lock()
            && let Err(error) = wal_file.sync_data()
        {
            *self.sync_error.lock() = Some(format!("fsync of the write-ahead log failed: {error}"));
            self.shared.work_available.notify_one();
        }
        let sync_result = match &*self.sync_error.lock() {
            Some(message) => Err(Error::Unavailable(message.clone())),
            None => Ok(()),
        };
        let mut responses = ResponseGuard { calls: Vec::new(), sync_result };
        for mut commit in commits {
            if commit.body_bytes > 0 && responses.sync_result.is_ok() {
                self.mark_committed(&commit.end_sequences);
            }
            responses.calls.append(&mut commit.calls);
        }
        // Waking a task from this thread costs a system call, so one spawned task sends all the responses.
        if let Some(runtime) = &self.shared.runtime
            && responses.calls.len() > 1
        {
            runtime.spawn(async move { drop(responses) });
        }
    }

    fn mark_committed(&self, end_sequences: &[(QueueId, u64)]) {
        let now = self.shared.clock.now();
        let mut state = self.shared.writer_state.lock();
        for (queue_id, end_sequence) in end_sequences {
            // This does nothing for a queue that has been deleted since the write.
            state.store.update_queue(*queue_id, now, |queue| queue.mark_committed(*end_sequence, now));
        }
    }
}
