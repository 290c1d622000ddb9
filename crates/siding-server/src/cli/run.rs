//! `siding run`: runs a command with an app's variables, restarts it when they change, and scales it with a backlog.

mod process_group;
mod process_pool;
mod secrets;

use std::{collections::BTreeSet, ffi::OsString, io::Write, process::ExitCode, time::Duration};

use anyhow::{Context, ensure};
use futures_util::{Stream, StreamExt, stream};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use self::process_pool::ProcessPool;
use super::{client::ApiClient, environment::EnvironmentOptions, output::escape_control_characters};
use crate::{service::environment::EnvironmentVariables, util::units};

const SERVER_POLL_INTERVAL: Duration = Duration::from_millis(500);
const SERVER_POLL_TIMEOUT: Duration = Duration::from_secs(5);
const PROCESS_POLL_INTERVAL: Duration = Duration::from_millis(25);
const FORWARDED_SIGNALS: [Signal; 6] =
    [Signal::TERM, Signal::INT, Signal::QUIT, Signal::HUP, Signal::USR1, Signal::USR2];

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  siding run shop -- node worker.js\n  siding run shop --no-restart -- python manage.py migrate\n  siding run shop --scale-on orders --min 0 --max 8 --per-worker 100 -- node worker.js"
)]
pub struct RunOptions {
    #[command(flatten)]
    environment: EnvironmentOptions,
    /// Scales the number of workers with this queue's ready and in-flight messages; can be repeated
    #[arg(long, value_name = "QUEUE", num_args = 1..)]
    scale_on: Vec<String>,
    /// The minimum number of workers
    #[arg(long, default_value_t = 0, requires = "scale_on")]
    min: usize,
    /// The maximum number of workers
    #[arg(long, default_value_t = 8, requires = "scale_on")]
    max: usize,
    /// The number of messages per worker
    #[arg(long, default_value_t = 100, requires = "scale_on", value_parser = clap::value_parser!(u64).range(1..))]
    per_worker: u64,
    /// How long the backlog must stay low before workers are stopped
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = units::parse_seconds, alias = "cool-down", requires = "scale_on")]
    cooldown: Duration,
    /// The time between SIGTERM and SIGKILL when a worker is stopped
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = units::parse_seconds)]
    grace: Duration,
    /// Runs the command once, even if its variables change: for a migration or another one-shot command
    #[arg(long, conflicts_with_all = ["scale_on", "min", "max", "per_worker", "cooldown"])]
    no_restart: bool,
    /// The command to run
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// The result of one poll of the server.
struct DesiredState {
    variables: EnvironmentVariables,
    worker_count: usize,
}

fn print_notice(text: impl std::fmt::Display) {
    // After a terminal hangup the write fails. That cannot be reported, and the shutdown must continue.
    drop(writeln!(std::io::stderr(), "siding run: {}", escape_control_characters(&text.to_string())));
}

fn listen_for_signals() -> std::io::Result<impl Stream<Item = Signal> + Unpin> {
    let mut streams = Vec::new();
    for kind in FORWARDED_SIGNALS {
        let mut listener = signal(SignalKind::from_raw(kind.as_raw()))?;
        streams.push(stream::poll_fn(move |context| listener.poll_recv(context)).map(move |()| kind));
    }
    Ok(stream::select_all(streams))
}

impl RunOptions {
    fn is_autoscaling(&self) -> bool {
        !self.scale_on.is_empty()
    }

    async fn fetch_desired_state(&self, client: &ApiClient) -> anyhow::Result<DesiredState> {
        let worker_count = if self.is_autoscaling() { self.fetch_worker_count(client).await? } else { 1 };
        let variables = self.environment.fetch_variables(client).await?;
        Ok(DesiredState { variables, worker_count })
    }

    /// Returns the number of workers that the backlog of the `--scale-on` queues requires.
    async fn fetch_worker_count(&self, client: &ApiClient) -> anyhow::Result<usize> {
        let mut backlog = 0;
        for name in self.scale_on.iter().collect::<BTreeSet<_>>() {
            let queue = client.get_queue(&self.environment.app, name);
            let view = queue.fetch_view().await.with_context(|| format!("--scale-on {name:?}"))?;
            backlog += view.counts.ready + view.counts.in_flight;
        }
        Ok(usize::try_from(backlog.div_ceil(self.per_worker))?.clamp(self.min, self.max))
    }

    pub async fn run_command(&self, client: &ApiClient) -> anyhow::Result<ExitCode> {
        let Self { min, max, .. } = *self;
        ensure!(min <= max && max > 0, "--max ({max}) must be at least 1, and at least --min ({min})");
        which::which(&self.command[0]).with_context(|| format!("cannot run {}", self.command[0].display()))?;
        let mut signals = listen_for_signals()?;
        let mut pool = ProcessPool::new(self, self.fetch_desired_state(client).await?);
        // A stream keeps its pending request when another branch of `select!` completes.
        let mut poll_results = std::pin::pin!(stream::repeat(()).then(async |()| {
            tokio::time::sleep(SERVER_POLL_INTERVAL).await;
            tokio::time::timeout(SERVER_POLL_TIMEOUT, self.fetch_desired_state(client)).await?
        }));
        let mut has_reported_error = false;
        while !pool.is_finished() {
            pool.reap_workers()?;
            pool.reconcile_workers()?;
            tokio::select! {
                Some(signal) = signals.next() => pool.forward_signal(signal),
                Some(result) = poll_results.next(), if !self.no_restart && !pool.is_shutting_down() => match result {
                    Ok(desired) => {
                        has_reported_error = false;
                        pool.apply_desired_state(desired);
                    }
                    Err(_) if has_reported_error => {}
                    Err(error) => {
                        has_reported_error = true;
                        print_notice(format_args!("cannot poll the server; the workers keep running: {error:#}"));
                    }
                },
                () = tokio::time::sleep(PROCESS_POLL_INTERVAL) => {}
            }
        }
        Ok(pool.get_exit_code())
    }
}
