//! Benchmarks Siding, other queues and the machine's limits in one run.

mod baselines;
mod chart;
mod child;
mod load;
mod process;
mod report;
mod runner;
mod server;
mod statistics;
mod store;
mod suites;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{report::CaseStatus, runner::Runner, suites::Suite};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Benchmarks Siding against other queues and the machine's limits.
///
/// A cycle is one message pushed, delivered and deleted. Bodies are 100 bytes unless the case name gives a size. Files
/// are created in TMPDIR, which must be on a physical disk. The exit status is 1 if a case fails or its message counts
/// do not match; a missed target does not affect it.
#[derive(Parser)]
struct Options {
    /// The suites to run; the default is all
    suites: Vec<Suite>,
    /// Run only the cases whose name contains TEXT
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Use shorter runs and smaller backlogs
    #[arg(long)]
    quick: bool,
    /// The server executable; the default is `siding` in the directory of this executable
    #[arg(long, value_name = "PATH")]
    siding: Option<PathBuf>,
    /// A Postgres database in which the benchmark may create and drop schemas
    #[arg(long, value_name = "URL")]
    postgres: Option<String>,
    /// A RabbitMQ 4 broker, as amqp://user:password@host:port
    #[arg(long, value_name = "URL")]
    rabbitmq: Option<url::Url>,
    /// The `rustack` executable, from the crate rustack-cli
    #[arg(long, value_name = "PATH")]
    rustack: Option<PathBuf>,
    /// The `valkey-server` executable, for the server's caches
    #[arg(long, value_name = "PATH")]
    valkey: Option<PathBuf>,
    /// Also write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also write the measurements and ratios as Markdown tables, without targets
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Also write a chart of the ratios as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    role: Option<child::ChildTask>,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if let Some(task) = options.role {
        task.run_task().await?;
        return Ok(ExitCode::SUCCESS);
    }
    raise_open_file_limit()?;

    let runner = Runner::new(options);
    let options = &runner.options;
    let suites = if options.suites.is_empty() { Suite::value_variants() } else { &options.suites };
    let all_suites = async {
        for suite in suites {
            suite.run_cases(&runner).await;
        }
    };
    // Dropping `all_suites` stops its servers and removes its files and schemas.
    tokio::select! {
        () = all_suites => {}
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
    }

    let results = runner.get_results();
    print!("{}", report::format_terminal_report(&results));
    if let Some(path) = &options.json {
        write_report(path, &report::format_json_report(&results, options.quick))?;
    }
    if let Some(path) = &options.markdown {
        write_report(path, &report::format_markdown_report(&results))?;
    }
    if let Some(path) = &options.chart {
        write_report(path, &chart::render_svg(&results))?;
    }
    let has_failure = results.iter().any(|result| result.compute_status() == CaseStatus::Failed);
    Ok(if has_failure { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Each of 10,000 long polls needs a file descriptor in this process and in the server, which inherits the limit.
fn raise_open_file_limit() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    let soft_limit = limit.maximum.unwrap_or(u64::MAX).min(1 << 16);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(soft_limit), ..limit })?)
}

fn write_report(path: &Path, contents: &str) -> Result<()> {
    std::fs::write(path, contents).with_context(|| format!("failed to write {}", path.display()))
}
