//! Starts, restarts and stops the worker processes of `siding run`.

use std::{
    io::IsTerminal,
    os::unix::process::ExitStatusExt,
    process::{ExitCode, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::process::Signal;

use super::{DesiredState, RunOptions, print_notice, process_group::ProcessGroup, secrets::remove_secrets};
use crate::{service::environment::EnvironmentVariables, util::process::build_dependent_command};

const MIN_RESTART_BACKOFF: Duration = Duration::from_millis(250);
const MAX_RESTART_BACKOFF: Duration = Duration::from_secs(30);

/// One instance of the command, with its descendants.
struct WorkerProcess {
    group: ProcessGroup,
    started_at: Instant,
    /// The app's variables at `started_at`.
    variables: EnvironmentVariables,
}

/// A period in which the desired worker count has stayed below the target.
struct Cooldown {
    started_at: Instant,
    /// The highest desired count since `started_at`, which becomes the target when the period ends.
    peak_worker_count: usize,
}

pub struct ProcessPool<'a> {
    options: &'a RunOptions,
    variables: EnvironmentVariables,
    workers: Vec<WorkerProcess>,
    target_worker_count: usize,
    cooldown: Option<Cooldown>,
    restart_backoff: Duration,
    next_start_at: Instant,
    is_shutting_down: bool,
    started_in_terminal: bool,
    last_exit_status: Option<ExitStatus>,
}

fn is_in_terminal() -> bool {
    std::io::stdin().is_terminal() || std::io::stderr().is_terminal()
}

impl<'a> ProcessPool<'a> {
    pub fn new(options: &'a RunOptions, desired: DesiredState) -> Self {
        Self {
            options,
            variables: desired.variables,
            workers: Vec::new(),
            target_worker_count: desired.worker_count,
            cooldown: None,
            restart_backoff: MIN_RESTART_BACKOFF,
            next_start_at: Instant::now(),
            is_shutting_down: false,
            started_in_terminal: is_in_terminal(),
            last_exit_status: None,
        }
    }

    pub fn is_shutting_down(&self) -> bool {
        self.is_shutting_down
    }

    pub fn is_finished(&self) -> bool {
        self.is_shutting_down && self.workers.is_empty()
    }

    /// Returns the command's exit code, or 128 plus the signal that terminated it. With `--scale-on`, returns 0.
    pub fn get_exit_code(&self) -> ExitCode {
        match self.last_exit_status {
            Some(status) if !self.options.is_autoscaling() => {
                ExitCode::from(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8)
            }
            _ => ExitCode::SUCCESS,
        }
    }

    /// Sends `signal` to the workers. SIGTERM, SIGINT and SIGQUIT also start the shutdown.
    pub fn forward_signal(&mut self, mut signal: Signal) {
        // A terminal hangup starts the shutdown. Any other SIGHUP is forwarded unchanged, and usually means reload.
        let is_hangup = signal == Signal::HUP && self.started_in_terminal && !is_in_terminal();
        if is_hangup {
            signal = Signal::TERM;
        }
        // A terminal sends Ctrl-C and Ctrl-\ to a whole process group, so a shell does not forward them to children.
        let is_from_keyboard = self.started_in_terminal && [Signal::INT, Signal::QUIT].contains(&signal);
        let is_terminating = [Signal::TERM, Signal::INT, Signal::QUIT].contains(&signal);
        // Many programs abort on a second signal, so a worker receives one only if the user repeats it.
        let is_repeated = self.is_shutting_down && !is_hangup;
        for WorkerProcess { group, .. } in &mut self.workers {
            if is_terminating && group.is_stopping() && !is_repeated {
                continue;
            }
            if is_from_keyboard {
                group.signal_group(signal);
            } else {
                group.signal_main_process(signal);
            }
            if is_terminating {
                group.start_grace_period();
            }
        }
        self.is_shutting_down |= is_terminating;
    }

    /// Stops the workers that have an outdated variable, and updates the target worker count.
    pub fn apply_desired_state(&mut self, desired: DesiredState) {
        for worker in self.workers.iter_mut().filter(|worker| !worker.group.is_stopping()) {
            let outdated = worker.variables.iter().find(|(name, value)| desired.variables.get(*name) != Some(value));
            if let Some((name, _)) = outdated {
                print_notice(format_args!("{name} has changed or been removed; restarting"));
                worker.group.terminate_group();
            }
        }
        self.variables = desired.variables;
        self.update_target_count(desired.worker_count);
    }

    /// Scales up immediately, and down only after `desired_count` has been below the target for `--cooldown`.
    fn update_target_count(&mut self, desired_count: usize) {
        let mut cooldown =
            self.cooldown.take().unwrap_or(Cooldown { started_at: Instant::now(), peak_worker_count: 0 });
        cooldown.peak_worker_count = cooldown.peak_worker_count.max(desired_count);
        let new_count = cooldown.peak_worker_count;
        if new_count < self.target_worker_count && cooldown.started_at.elapsed() < self.options.cooldown {
            self.cooldown = Some(cooldown);
        } else if new_count != self.target_worker_count {
            print_notice(format_args!("scaling from {} to {new_count}", self.target_worker_count));
            self.target_worker_count = new_count;
        }
    }

    /// Records exit statuses, and removes each worker whose whole process group has exited.
    pub fn reap_workers(&mut self) -> std::io::Result<()> {
        for mut worker in std::mem::take(&mut self.workers) {
            if let Some(status) = worker.group.poll_exit_status()? {
                self.last_exit_status = Some(status);
                if !worker.group.is_stopping() {
                    self.handle_unrequested_exit(status, worker.started_at.elapsed());
                }
            }
            let has_exited = worker.group.advance_shutdown();
            if !has_exited {
                self.workers.push(worker);
            }
        }
        Ok(())
    }

    fn handle_unrequested_exit(&mut self, status: ExitStatus, uptime: Duration) {
        if !self.options.is_autoscaling() {
            self.is_shutting_down = true;
            return;
        }
        self.restart_backoff = if uptime > MAX_RESTART_BACKOFF {
            MIN_RESTART_BACKOFF
        } else {
            (self.restart_backoff * 2).min(MAX_RESTART_BACKOFF)
        };
        self.next_start_at = Instant::now() + self.restart_backoff;
        print_notice(format_args!("a worker exited ({status}); the next one starts in {:?}", self.restart_backoff));
    }

    /// Stops or starts workers until `target_worker_count` are active.
    pub fn reconcile_workers(&mut self) -> anyhow::Result<()> {
        let active_workers = self.workers.iter_mut().filter(|worker| !worker.group.is_stopping());
        for worker in active_workers.skip(self.target_worker_count) {
            worker.group.terminate_group();
        }
        if self.is_shutting_down || Instant::now() < self.next_start_at {
            return Ok(());
        }
        // Stopping workers count towards the limit: a single worker may be bound to a port that its replacement needs.
        let max_worker_count = if self.options.is_autoscaling() { self.options.max } else { 1 };
        while self.count_active_workers() < self.target_worker_count && self.workers.len() < max_worker_count {
            self.spawn_worker()?;
        }
        Ok(())
    }

    fn count_active_workers(&self) -> usize {
        self.workers.iter().filter(|worker| !worker.group.is_stopping()).count()
    }

    fn spawn_worker(&mut self) -> anyhow::Result<()> {
        // A worker is not in the terminal's foreground process group, so a read from it would raise SIGTTIN.
        let inherits_stdin = !self.options.is_autoscaling() && !std::io::stdin().is_terminal();
        let stdin = if inherits_stdin { Stdio::inherit() } else { Stdio::null() };
        let mut command = build_dependent_command(&self.options.command[0], &self.options.command[1..])?;
        remove_secrets(&mut command);
        let main_process = command.envs(&self.variables).stdin(stdin).spawn()?;
        let group = ProcessGroup::new(main_process, self.options.grace)?;
        self.workers.push(WorkerProcess { group, started_at: Instant::now(), variables: self.variables.clone() });
        Ok(())
    }
}
