//! Signalling a command and the processes that it starts.
//!
//! A program with a process pool, such as Celery, stops its children once they have finished their tasks. So a signal
//! goes to the main process only. A wrapper such as `sh -c` exits without forwarding it, so each orphaned process
//! then receives SIGTERM. The whole group receives SIGKILL when the grace period ends.

use std::{
    collections::HashSet,
    fs, io,
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::Context;
use rustix::{
    io::Errno,
    process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group},
};

use super::print_notice;

/// A command that leads its own process group. Dropping it kills the group.
pub struct ProcessGroup {
    main_process: tokio::process::Child,
    /// The id of both the main process and the group.
    id: Pid,
    grace_period: Duration,
    /// Set once the group is stopping.
    kill_at: Option<Instant>,
    exit_status: Option<ExitStatus>,
    /// Orphans that have received SIGTERM. Many programs abort on a second one.
    terminated_orphans: HashSet<Pid>,
}

impl ProcessGroup {
    pub fn new(main_process: tokio::process::Child, grace_period: Duration) -> anyhow::Result<Self> {
        let id = main_process.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self {
            main_process,
            id: id.context("the command has no process id")?,
            grace_period,
            kill_at: None,
            exit_status: None,
            terminated_orphans: HashSet::new(),
        })
    }

    pub fn is_stopping(&self) -> bool {
        self.kill_at.is_some()
    }

    /// Signals the main process or, once that has exited, the processes that it orphaned.
    pub fn signal_main_process(&self, signal: Signal) {
        if self.exit_status.is_none() {
            report_signal_error(kill_process(self.id, signal), signal, self.id);
            return;
        }
        for orphan in &self.terminated_orphans {
            report_signal_error(kill_process(*orphan, signal), signal, *orphan);
        }
    }

    pub fn signal_group(&self, signal: Signal) {
        report_signal_error(kill_process_group(self.id, signal), signal, self.id);
    }

    /// Has no effect if the grace period has started already.
    pub fn start_grace_period(&mut self) {
        self.kill_at.get_or_insert(Instant::now() + self.grace_period);
    }

    /// Sends SIGTERM, unless the group is stopping already.
    pub fn terminate_group(&mut self) {
        if !self.is_stopping() {
            self.signal_main_process(Signal::TERM);
            self.start_grace_period();
        }
    }

    /// Returns the main process's exit status, once it has exited.
    pub fn poll_exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.exit_status = self.main_process.try_wait()?;
        Ok(self.exit_status)
    }

    /// Sends the signals that are due. Returns whether the whole group has exited or been killed.
    pub fn advance_shutdown(&mut self) -> bool {
        if self.kill_at.is_some_and(|kill_at| Instant::now() >= kill_at) {
            self.signal_group(Signal::KILL);
            return self.exit_status.is_some();
        }
        if self.exit_status.is_none() {
            return false;
        }
        self.start_grace_period();
        if test_kill_process_group(self.id).is_err() {
            return true;
        }
        let Ok(orphans) = list_orphans(self.id) else {
            // Without /proc, as on macOS, the remaining processes can only be signalled together.
            if self.terminated_orphans.insert(self.id) {
                self.signal_group(Signal::TERM);
            }
            return false;
        };
        for orphan in orphans.difference(&self.terminated_orphans) {
            report_signal_error(kill_process(*orphan, Signal::TERM), Signal::TERM, *orphan);
        }
        self.terminated_orphans = orphans;
        self.terminated_orphans.is_empty()
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal_group(Signal::KILL);
    }
}

fn report_signal_error(result: Result<(), Errno>, signal: Signal, process_id: Pid) {
    match result {
        // The process has exited already.
        Ok(()) | Err(Errno::SRCH) => {}
        Err(error) => {
            print_notice(format_args!("cannot send signal {} to process {process_id}: {error}", signal.as_raw()))
        }
    }
}

/// Lists the running members of `group_id` whose parent is not a member.
fn list_orphans(group_id: Pid) -> io::Result<HashSet<Pid>> {
    let mut members = Vec::new();
    for entry in fs::read_dir("/proc")? {
        // Not every entry is a process, and a process can exit during the scan.
        let Ok(stat) = fs::read(entry?.path().join("stat")) else { continue };
        let process = ProcessStat::parse_stat_line(&String::from_utf8_lossy(&stat));
        members.extend(process.filter(|process| process.group_id == group_id && !process.is_zombie));
    }
    let member_ids: HashSet<Pid> = members.iter().map(|member| member.id).collect();
    let orphans = members.iter().filter(|member| member.parent_id.is_none_or(|parent| !member_ids.contains(&parent)));
    Ok(orphans.map(|orphan| orphan.id).collect())
}

struct ProcessStat {
    id: Pid,
    parent_id: Option<Pid>,
    group_id: Pid,
    is_zombie: bool,
}

impl ProcessStat {
    /// Parses `/proc/PID/stat`: `pid (name) state ppid pgrp …`, where the name can contain spaces and parentheses.
    fn parse_stat_line(stat: &str) -> Option<Self> {
        let parse_pid = |field: &str| Pid::from_raw(field.parse::<i32>().ok().filter(|id| *id > 0)?);
        let id = parse_pid(stat.split_once(' ')?.0)?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let is_zombie = fields.next()? == "Z";
        let parent_id = parse_pid(fields.next()?);
        let group_id = parse_pid(fields.next()?)?;
        Some(Self { id, parent_id, group_id, is_zombie })
    }
}
