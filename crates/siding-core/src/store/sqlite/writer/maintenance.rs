//! The writer's work between commits: backups, disk space checks, sequence reservations and compaction.

use std::time::{Duration, Instant};

use super::{Writer, run_transaction};
use crate::store::{
    memory::queue::free_purged_data,
    sqlite::{
        backup,
        checkpoint::{CheckpointMode, SHORT_INTERVAL_PAGES, run_checkpoint_with_reserve, set_checkpoint_interval},
        compactor::MAX_STEP_DURATION,
        delta::Delta,
        disk_space::{DiskSpace, RESERVED_WAL_BYTES},
        error::SqliteResult,
    },
};

/// How often the writer checks the disk, the sequence limit and the compactor's work.
pub const TICK_INTERVAL: Duration = Duration::from_secs(1);
/// The disk is also checked after this many body bytes.
const DISK_CHECK_INTERVAL_BYTES: u64 = 4 << 20;
/// On a nearly full disk, a busy writer checkpoints this often, so that the WAL stays within its reserved space.
const FULL_DISK_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// After this long without a call, compaction may use all of the writer's time.
const IDLE_THRESHOLD: Duration = Duration::from_millis(50);
/// Under load, a compaction step is followed by a delay of this multiple of its duration.
const COMPACTION_DELAY_FACTOR: u32 = 9;

pub struct MaintenanceSchedule {
    next_tick_at: Instant,
    next_compaction_at: Instant,
    idle_at: Instant,
    /// Set while the disk is nearly full.
    next_full_disk_check_at: Option<Instant>,
    body_bytes_since_disk_check: u64,
}

impl MaintenanceSchedule {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            next_tick_at: now,
            next_compaction_at: now,
            idle_at: now,
            next_full_disk_check_at: None,
            body_bytes_since_disk_check: 0,
        }
    }

    pub fn is_tick_due(&self) -> bool {
        Instant::now() >= self.next_tick_at
    }

    pub fn record_call(&mut self, now: Instant) {
        self.idle_at = now + IDLE_THRESHOLD;
    }

    fn is_disk_check_due(&self) -> bool {
        self.body_bytes_since_disk_check > DISK_CHECK_INTERVAL_BYTES
            || self.next_full_disk_check_at.is_some_and(|check_at| Instant::now() >= check_at)
    }

    fn is_compaction_due(&self) -> bool {
        Instant::now() >= self.next_compaction_at.min(self.idle_at)
    }
}

impl Writer {
    /// Returns when an idle writer must wake up.
    pub(super) fn get_next_maintenance_time(&self) -> Instant {
        if self.can_compact() {
            Instant::now() + MAX_STEP_DURATION / 3
        } else if self.backups.is_active() {
            Instant::now() + backup::POLL_INTERVAL
        } else {
            self.schedule.next_tick_at
        }
    }

    /// Compaction pauses while a backup pins the file, because it would only grow the WAL.
    fn can_compact(&self) -> bool {
        self.compactor.has_work() && !self.backups.is_file_pinned()
    }

    /// Runs after `delta` has been committed.
    pub(super) fn run_maintenance(&mut self, delta: Delta, is_tick: bool) -> SqliteResult<()> {
        self.schedule.body_bytes_since_disk_check += delta.body_bytes;
        self.queue_compaction_work(delta);
        if self.backups.is_active() {
            let is_refusing_pushes = self.shared.writer_state.lock().store.is_disk_low;
            self.backups.update_backups(&self.connection, &self.disk_space, is_refusing_pushes)?;
        }
        if is_tick || self.schedule.is_disk_check_due() {
            self.check_disk_space()?;
        }
        if is_tick {
            self.run_tick()?;
        }
        if self.can_compact() && self.schedule.is_compaction_due() {
            self.run_compaction_step()?;
        }
        Ok(())
    }

    fn queue_compaction_work(&mut self, delta: Delta) {
        let purged_pages = delta.purged_data.iter().flat_map(|purged| purged.table.pages.values());
        let stored_pages = purged_pages.map(|page| page.location).filter(|location| location.is_stored());
        self.compactor.garbage_pages.extend(stored_pages);
        free_purged_data(delta.purged_data);
        for page_key in delta.sparse_pages {
            self.compactor.sparse_pages.insert(page_key, Instant::now());
        }
    }

    /// Decides whether pushes are refused, after reclaiming what it can from the WAL.
    fn check_disk_space(&mut self) -> SqliteResult<()> {
        self.schedule.body_bytes_since_disk_check = 0;
        if !self.backups.is_file_pinned() {
            self.limit_wal_size()?;
        }
        let free_bytes = self.update_disk_space();
        let mut state = self.shared.writer_state.lock();
        state.free_disk_bytes = free_bytes;
        state.store.is_disk_low = self.disk_space.is_low(free_bytes);
        Ok(())
    }

    /// Restores the reserved disk space, and returns the free space that remains.
    pub(super) fn update_disk_space(&mut self) -> Option<u64> {
        self.disk_space.update_reserved_disk_space();
        let free_bytes = self.disk_space.get_free_bytes();
        self.schedule.next_full_disk_check_at =
            DiskSpace::is_nearly_full(free_bytes).then(|| Instant::now() + FULL_DISK_CHECK_INTERVAL);
        free_bytes
    }

    fn limit_wal_size(&mut self) -> SqliteResult<()> {
        let free_bytes = self.disk_space.get_free_bytes();
        let is_nearly_full = DiskSpace::is_nearly_full(free_bytes);
        if !is_nearly_full && !self.disk_space.is_low(free_bytes) {
            let interval_pages = self.checkpoint_tuner.choose_interval(&self.connection)?;
            return set_checkpoint_interval(&self.connection, interval_pages);
        }
        set_checkpoint_interval(&self.connection, SHORT_INTERVAL_PAGES)?;
        // Truncating the WAL may free enough space to accept pushes, but a nearly full disk needs the reserved part.
        let is_wal_reserved = is_nearly_full && self.disk_space.get_wal_bytes() <= RESERVED_WAL_BYTES;
        let mode = if is_wal_reserved { CheckpointMode::Passive } else { CheckpointMode::Truncate };
        // If a reader blocks the checkpoint, the next disk check retries it.
        run_checkpoint_with_reserve(&self.connection, mode, &self.disk_space)?;
        Ok(())
    }

    fn run_tick(&mut self) -> SqliteResult<()> {
        self.schedule.next_tick_at = Instant::now() + TICK_INTERVAL;
        let state = self.shared.writer_state.lock();
        let next_sequence = state.store.get_max_next_sequence();
        let is_disk_low = state.store.is_disk_low;
        drop(state);
        self.reserve_sequences(next_sequence)?;
        self.compactor.find_work(&self.connection, is_disk_low, self.shared.clock.now())
    }

    fn run_compaction_step(&mut self) -> SqliteResult<()> {
        let started_at = Instant::now();
        let has_shrunk = run_transaction(&self.connection, || self.compactor.run_step(&self.connection))?;
        if has_shrunk {
            // The file itself is truncated only by a checkpoint.
            run_checkpoint_with_reserve(&self.connection, CheckpointMode::Passive, &self.disk_space)?;
        }
        self.schedule.next_compaction_at = Instant::now() + started_at.elapsed() * COMPACTION_DELAY_FACTOR;
        Ok(())
    }
}
