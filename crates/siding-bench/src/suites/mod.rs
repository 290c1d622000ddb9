//! The benchmark cases, with their baselines and targets.

mod amqp;
mod backlog;
mod bulk_operations;
mod features;
mod latency;
mod library;
mod native;
mod postgres;
mod rest;
mod sqs;
#[cfg(feature = "sdk")]
mod sqs_client;
mod wide;

use crate::runner::Runner;

/// The default target for a feature or an input, relative to the throughput of a plain load.
const MIN_RATIO_TO_PLAIN: f64 = 1.0 / 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Suite {
    /// The library on memory and SQLite
    Library,
    /// A backlog of ten million messages on SQLite, including console pages
    Backlog,
    /// The simple REST API
    Rest,
    /// The library and multiple servers on Postgres
    Postgres,
    /// The native API, the command line, and ten thousand queues
    Native,
    /// The SQS API, and the SQS client if the Cargo feature `sdk` is enabled
    Sqs,
    /// The AMQP protocol
    Amqp,
    /// Limits, fairness, ordering, unique keys and tracing
    Features,
    /// A sample of protocols, stores, sizes, features and bulk operations, sorted by ratio
    Wide,
    /// Latency at a fixed offered rate, including during bulk operations
    Latency,
}

impl Suite {
    pub async fn run_cases(self, runner: &Runner) {
        runner.current_suite.set(self);
        match self {
            Self::Library => library::run_cases(runner).await,
            Self::Backlog => backlog::run_cases(runner).await,
            Self::Rest => rest::run_cases(runner).await,
            Self::Postgres => postgres::run_cases(runner).await,
            Self::Native => native::run_cases(runner).await,
            Self::Sqs => sqs::run_cases(runner).await,
            Self::Amqp => amqp::run_cases(runner).await,
            Self::Features => features::run_cases(runner).await,
            Self::Wide => wide::run_cases(runner).await,
            Self::Latency => latency::run_cases(runner).await,
        }
    }
}
