//! The command line. Apart from `serve`, `migrate` and `restore`, every command is a client of the native API.

mod apps;
mod arguments;
mod browse;
mod caches;
mod client;
mod dead_letters;
mod environment;
mod input;
mod local_token;
mod logins;
mod messages;
mod migrate;
mod output;
mod queues;
mod run;
mod schedules;
mod transfer;
mod webhooks;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use clap::{CommandFactory, Parser, Subcommand};
use reqwest::Method;
use serde_json::Value;
use siding::Error;

use self::{
    client::{ApiClient, explain_connection_error},
    output::{OutputFormat, escape_control_characters, print_line},
};
use crate::{
    server::{ServerOptions, run_server, telemetry::start_telemetry},
    util::process::{EXEC_DEPENDENT_ARGUMENT, exec_dependent_command},
};

const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "\
Examples:
  siding                                    Run the server, with SQLite in the data directory
  siding queues create shop orders          Create a queue, its dead-letter queue and a login
  siding env shop                           Print the app's environment variables
  siding push shop orders '{\"id\": 17}'      Push a message
  siding dead replay shop orders --all      Replay the dead letters

Commands connect to the server at SIDING_URL (default http://127.0.0.1:8080) with SIDING_TOKEN, or else the token in the \
data directory, which is sent only to the server that runs from that directory.";

/// A message queue that supports REST, SQS and AMQP 0-9-1, on memory, SQLite or Postgres
#[derive(Parser)]
#[command(name = "siding", version, args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten, next_help_heading = "Options of `serve`, which is the default command")]
    serve: ServerOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Runs the server
    #[command(
        after_help = "Examples:\n  siding serve --store memory\n  SIDING_STORE=postgres://user:password@host/db siding serve"
    )]
    Serve(Box<ServerOptions>),
    /// Creates, shows, changes and deletes queues
    #[command(subcommand)]
    Queues(queues::Command),
    /// Creates, shows and deletes Valkey caches
    #[command(subcommand)]
    Caches(caches::Command),
    #[command(flatten)]
    Messages(messages::Command),
    /// Lists, replays and discards dead letters
    #[command(subcommand)]
    Dead(dead_letters::Command),
    /// Prints the environment variables for connecting to an app's queues and caches
    #[command(after_help = "Examples:\n  siding env shop > .env\n  set -a; eval \"$(siding env shop)\"")]
    Env {
        #[command(flatten)]
        options: environment::EnvironmentOptions,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Lists and deletes apps
    #[command(subcommand)]
    Apps(apps::Command),
    /// Lists, creates and deletes logins
    #[command(subcommand)]
    Logins(logins::Command),
    /// Sets, lists and deletes schedules, which push a message periodically
    #[command(subcommand)]
    Schedules(schedules::Command),
    /// Sets, shows and deletes webhooks, which post a queue's messages to a URL
    #[command(subcommand)]
    Webhooks(webhooks::Command),
    /// Prints a single-use sign-in link for the console
    Console,
    /// Exits with status 0 if the server and its store are available
    Health,
    /// Runs a command with an app's variables, restarts it when they change, and can scale it with a backlog
    Run(run::RunOptions),
    #[command(flatten)]
    Transfer(transfer::Command),
    /// Migrates a store to this release's format, or prints the migration SQL
    Migrate(migrate::MigrateOptions),
    /// Prints a completion script for a shell
    #[command(after_help = "Example:\n  siding completions bash > ~/.local/share/bash-completion/completions/siding")]
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_some_and(|first| first == EXEC_DEPENDENT_ARGUMENT) {
        // It returns only if `exec` fails.
        return report_error(&exec_dependent_command(arguments.collect()));
    }
    run_in_runtime(Arguments::parse()).unwrap_or_else(|error| report_error(&error))
}

fn report_error(error: &anyhow::Error) -> ExitCode {
    // The reader of standard output, such as `head`, has exited.
    if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", escape_control_characters(&format!("{error:#}")));
    if let Some(hint) = error.downcast_ref().and_then(get_error_hint) {
        eprintln!("{hint}");
    }
    ExitCode::FAILURE
}

fn get_error_hint(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::NoSuchQueue(_) => {
            "`siding queues list` lists the queues, and `siding queues create APP NAME` creates one."
        }
        Error::Denied(_) => "Set SIDING_TOKEN to the server's admin token, or SIDING_DATA_DIR to its data directory.",
        Error::Full(_) => "Wait for consumers to reduce the backlog, or raise the limit with `siding queues update`.",
        _ => return None,
    })
}

fn run_in_runtime(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let command = arguments.command.unwrap_or_else(|| Command::Serve(Box::new(arguments.serve)));
    let _telemetry = matches!(command, Command::Serve(_)).then(start_telemetry).transpose()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(run_command(command));
    // Dropping the runtime would wait for a thread that may be blocked on standard input.
    runtime.shutdown_background();
    result.map_err(explain_connection_error)
}

async fn run_command(command: Command) -> anyhow::Result<ExitCode> {
    let create_client = ApiClient::from_environment;
    match command {
        Command::Serve(options) => run_server(*options).await?,
        Command::Queues(command) => command.run_command(&create_client()?).await?,
        Command::Caches(command) => command.run_command(&create_client()?).await?,
        Command::Messages(command) => command.run_command(&create_client()?).await?,
        Command::Dead(command) => command.run_command(&create_client()?).await?,
        Command::Env { options, format } => options.print_variables(&create_client()?, format).await?,
        Command::Apps(command) => command.run_command(&create_client()?).await?,
        Command::Logins(command) => command.run_command(&create_client()?).await?,
        Command::Schedules(command) => command.run_command(&create_client()?).await?,
        Command::Webhooks(command) => command.run_command(&create_client()?).await?,
        Command::Console => print_sign_in_link(&create_client()?).await?,
        Command::Health => check_health().await?,
        Command::Run(options) => return options.run_command(&create_client()?).await,
        Command::Transfer(command) => command.run_command().await?,
        Command::Migrate(options) => options.run_command().await?,
        Command::Completions { shell } => print_completions(shell)?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn print_sign_in_link(client: &ApiClient) -> anyhow::Result<()> {
    let link: Value = client.fetch_json(client.build_api_request(Method::POST, &["sign-in-links"])).await?;
    Ok(print_line(link["url"].as_str().unwrap_or_default())?)
}

async fn check_health() -> anyhow::Result<()> {
    let client = ApiClient::create_for_health_check()?;
    client.send_request(client.build_request(Method::GET, &["healthz"]).timeout(HEALTH_CHECK_TIMEOUT)).await?;
    Ok(print_line("ok")?)
}

fn print_completions(shell: clap_complete::Shell) -> io::Result<()> {
    // Buffered, because `generate` panics on a write error.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "siding", &mut script);
    io::stdout().write_all(&script)
}

#[test]
fn argument_definitions_are_consistent() {
    Arguments::command().debug_assert();
}
