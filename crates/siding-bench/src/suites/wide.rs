//! Inputs that nothing was tuned for. Each case changes one parameter of the plain load: 100 B, 64 clients, one queue.

use std::{fmt, time::Instant};

use anyhow::Result;
use siding::Siding;

use super::{
    MIN_RATIO_TO_PLAIN,
    backlog::measure_reopen_duration,
    bulk_operations::BulkOperation,
    features::{define_case_with_plain_baseline, run_feature_case},
    library::SQLITE_COMMITS_BASELINE_NAME,
};
use crate::{
    baselines::{machine, noop_server, pgmq::PgmqLoad},
    load::{
        LoadSize,
        amqp::{AmqpLoad, Broker},
        feature::QueueFeature,
        http_protocol::HttpProtocol,
        library::{LibraryLoad, QUEUE_NAME, fill_queue},
        requests::HttpLoad,
    },
    report::format_count,
    runner::Runner,
    statistics::compute_rate,
    store::{StoreKind, TemporaryStore},
};

const PLAIN_SIZE: LoadSize = LoadSize::from_client_count(64);
/// The largest body is within the SQS limit of 1 MiB.
const LARGE_BODY_SIZES: [(&str, LoadSize); 2] = [
    ("64 KB", LoadSize { body_bytes: 64 << 10, ..PLAIN_SIZE }),
    ("1 MB", LoadSize { body_bytes: 1_000_000, ..LoadSize::from_client_count(16) }),
];
const SIZE_VARIATIONS: [(&str, LoadSize); 4] = [
    ("16 B", LoadSize { body_bytes: 16, ..PLAIN_SIZE }),
    ("1 KB", LoadSize { body_bytes: 1 << 10, ..PLAIN_SIZE }),
    ("1,000 clients", LoadSize::from_client_count(1000)),
    ("1,000 queues", LoadSize { queue_count: 1000, ..PLAIN_SIZE }),
];
const FEATURES: [QueueFeature; 5] = [
    QueueFeature::Priorities,
    QueueFeature::Delays,
    QueueFeature::DedupeKeys,
    QueueFeature::Failures,
    QueueFeature::FewOrderedGroups,
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Library,
    Http(HttpProtocol),
    Amqp,
}

impl Protocol {
    const ALL: [Self; 6] = [
        Self::Library,
        Self::Http(HttpProtocol::Rest),
        Self::Http(HttpProtocol::Native),
        Self::Http(HttpProtocol::SqsJson),
        Self::Http(HttpProtocol::SqsQuery),
        Self::Amqp,
    ];

    /// Returns cycles per second, with one message per call. AMQP bodies are random bytes; the others are random text.
    async fn measure_rate(self, runner: &Runner, store_kind: StoreKind, size: LoadSize) -> Result<f64> {
        match self {
            Self::Library => LibraryLoad::new(size).measure_on_store(runner, store_kind).await,
            Self::Http(protocol) => {
                HttpLoad { size, ..HttpLoad::new(protocol, 1) }.measure_on_store(runner, store_kind).await
            }
            Self::Amqp => AmqpLoad::new(size).measure_rate(runner, Broker::Siding(store_kind)).await,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Library => "Library",
            Self::Http(HttpProtocol::Rest) => "Simple REST",
            Self::Http(HttpProtocol::Native) => "/v1",
            Self::Http(HttpProtocol::SqsJson) => "SQS JSON",
            Self::Http(HttpProtocol::SqsQuery) => "SQS Query",
            Self::Amqp => "AMQP",
        })
    }
}

pub async fn run_cases(runner: &Runner) {
    for protocol in Protocol::ALL {
        run_store_cases(runner, protocol).await;
        run_size_cases(runner, protocol, StoreKind::Sqlite).await;
    }
    for store_kind in [StoreKind::Memory, StoreKind::Postgres] {
        run_size_cases(runner, Protocol::Library, store_kind).await;
    }
    run_size_cases(runner, Protocol::Http(HttpProtocol::Rest), StoreKind::Memory).await;
    for store_kind in StoreKind::ALL {
        for feature in FEATURES {
            run_feature_case(runner, store_kind, feature, MIN_RATIO_TO_PLAIN).await;
        }
        run_bulk_operation_cases(runner, store_kind).await;
    }
    run_pgmq_cases(runner).await;
    runner.sort_suite_results();
}

/// Compares the slowest loads on Postgres with the same loads on pgmq.
async fn run_pgmq_cases(runner: &Runner) {
    let define_case = |label: &str, pgmq_load: PgmqLoad| {
        runner
            .define_rate_case(format!("Library, Postgres, {label}, vs. pgmq"))
            .baseline(format!("pgmq, {label}"), pgmq_load.measure_rate(runner))
    };
    let client_counts = [("1 client", LoadSize::from_client_count(1)), ("64 clients", PLAIN_SIZE)];
    for (label, size) in client_counts.into_iter().chain(LARGE_BODY_SIZES) {
        define_case(label, PgmqLoad::new_unbatched(size))
            .run_once(Protocol::Library.measure_rate(runner, StoreKind::Postgres, size))
            .await;
    }
    for feature in [QueueFeature::FairGroups, QueueFeature::OrderedGroups] {
        let load = LibraryLoad { feature, ..LibraryLoad::DEFAULT };
        define_case(feature.get_label(), PgmqLoad::new_batched(feature))
            .run_once(load.measure_on_store(runner, StoreKind::Postgres))
            .await;
    }
}

/// A case and a baseline with the same name share one measurement.
fn format_plain_case_name(protocol: Protocol, store_kind: StoreKind) -> String {
    format!("{protocol}, {store_kind}, 64 clients")
}

async fn run_store_cases(runner: &Runner, protocol: Protocol) {
    if matches!(protocol, Protocol::Http(_)) {
        runner
            .define_rate_case(format_plain_case_name(protocol, StoreKind::Memory))
            .target_ratio(MIN_RATIO_TO_PLAIN)
            .baseline(noop_server::BASELINE_NAME, noop_server::measure_rate(runner, PLAIN_SIZE))
            .run_once(protocol.measure_rate(runner, StoreKind::Memory, PLAIN_SIZE))
            .await;
    }
    for store_kind in [StoreKind::Sqlite, StoreKind::Postgres] {
        runner
            .define_rate_case(format_plain_case_name(protocol, store_kind))
            .baseline(format!("{protocol} on memory, or synced writes"), measure_durable_upper_bound(runner, protocol))
            .run_once(protocol.measure_rate(runner, store_kind, PLAIN_SIZE))
            .await;
    }
}

/// A durable store is limited both by the protocol's rate without a disk and by the disk's rate without a protocol.
async fn measure_durable_upper_bound(runner: &Runner, protocol: Protocol) -> Result<f64> {
    let memory_rate = protocol.measure_rate(runner, StoreKind::Memory, PLAIN_SIZE).await?;
    let disk_rate = machine::measure_synced_write_rate(runner, PLAIN_SIZE).await?;
    Ok(memory_rate.min(disk_rate))
}

async fn run_size_cases(runner: &Runner, protocol: Protocol, store_kind: StoreKind) {
    let define_case = |label| runner.define_rate_case(format!("{protocol}, {store_kind}, {label}"));
    let measure_rate = |size| protocol.measure_rate(runner, store_kind, size);
    for (label, size) in SIZE_VARIATIONS {
        define_case(label)
            .target_ratio(MIN_RATIO_TO_PLAIN)
            .baseline(format_plain_case_name(protocol, store_kind), measure_rate(PLAIN_SIZE))
            .run_once(measure_rate(size))
            .await;
    }
    // Large bodies are limited by bandwidth, so their baseline is the slowest transport that they pass through.
    for (label, size) in LARGE_BODY_SIZES {
        let case = define_case(label);
        let case = match (store_kind, protocol) {
            (StoreKind::Memory, Protocol::Library) => case
                .baseline(format!("a Tokio channel, {label}"), machine::measure_channel_rate(runner, size.body_bytes)),
            (StoreKind::Memory, _) => case
                .baseline(format!("{}, {label}", noop_server::BASELINE_NAME), noop_server::measure_rate(runner, size)),
            _ => case.baseline(format!("synced writes, {label}"), machine::measure_synced_write_rate(runner, size)),
        };
        case.run_once(measure_rate(size)).await;
    }
    if store_kind != StoreKind::Memory {
        define_case("1 client")
            .baseline(SQLITE_COMMITS_BASELINE_NAME, machine::measure_sqlite_commit_rate(runner))
            .run_once(measure_rate(LoadSize::from_client_count(1)))
            .await;
    }
}

async fn run_bulk_operation_cases(runner: &Runner, store_kind: StoreKind) {
    let mut message_count = runner.select_scale(500_000, 100_000);
    if store_kind == StoreKind::Postgres {
        message_count /= 5;
    }
    for operation in BulkOperation::ALL {
        let format_label = |count| format!("{} of {}", operation.get_label(), format_count(count));
        let measure_rate = |count| measure_bulk_operation_rate(runner, store_kind, operation, count);
        define_case_with_plain_baseline(runner, store_kind, &format_label(message_count))
            .target_ratio(MIN_RATIO_TO_PLAIN)
            .run_once(measure_rate(message_count))
            .await;
        // These operations process each message, so their duration must be linear in the message count.
        if matches!(operation, BulkOperation::Expiry | BulkOperation::Replay) {
            runner
                .define_rate_case(format!(
                    "Library, {store_kind}, {}, vs. a tenth as many",
                    format_label(message_count)
                ))
                .target_ratio(0.7)
                .baseline(
                    format!("{store_kind}, {}", format_label(message_count / 10)),
                    measure_rate(message_count / 10),
                )
                .run_once(measure_rate(message_count))
                .await;
        }
    }
    if store_kind != StoreKind::Memory {
        define_case_with_plain_baseline(runner, store_kind, &format!("restart with {}", format_count(message_count)))
            .target_ratio(MIN_RATIO_TO_PLAIN)
            .run_once(measure_restart_rate(runner, store_kind, message_count))
            .await;
    }
}

/// Returns affected messages per second.
async fn measure_bulk_operation_rate(
    runner: &Runner,
    store_kind: StoreKind,
    operation: BulkOperation,
    message_count: u64,
) -> Result<f64> {
    let measure = async |siding: &Siding| {
        let queue = operation.prepare_queue(siding, message_count).await?;
        let started_at = Instant::now();
        operation.apply_to_queue(&queue, message_count).await?;
        Ok(compute_rate(message_count, started_at))
    };
    store_kind.run_on_new_store(runner, measure).await
}

/// Returns `message_count` divided by the seconds that it takes to reopen a store with that backlog.
async fn measure_restart_rate(runner: &Runner, store_kind: StoreKind, message_count: u64) -> Result<f64> {
    let store = TemporaryStore::new(runner, store_kind)?;
    let fill_store = async |siding: &Siding| {
        let queue = siding.queue(QUEUE_NAME).await?;
        fill_queue(&queue, message_count, |message| message).await
    };
    store.open_and_run(fill_store).await?;
    let reopen_duration = measure_reopen_duration(&store, message_count).await?;
    Ok(message_count as f64 / reopen_duration.as_secs_f64())
}
