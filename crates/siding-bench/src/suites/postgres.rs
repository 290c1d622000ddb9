//! The Postgres store: throughput, large backlogs, vacuum behavior, and multiple nodes.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::Result;
use siding::Siding;

use crate::{
    baselines::{lease_rows, pgmq::PgmqLoad},
    load::{
        LoadSize,
        feature::QueueFeature,
        fixed_rate::{measure_latencies, sleep_for},
        http_protocol::HttpProtocol,
        library::{LibraryLoad, MessageDecorator, QUEUE_NAME, fill_queue},
        requests::HttpLoad,
    },
    report::{Unit, format_count},
    runner::{LazyResult, Runner},
    server::Server,
    statistics::{compute_quantile, measure_median_millis},
    store::{StoreKind, TemporaryStore},
};

/// The target for table growth: 1% of the total size of the bodies in a full run.
const MAX_GROWTH_MEGABYTES: f64 = 10.0;
/// Exceeds the default `autovacuum_naptime` of one minute.
const AUTOVACUUM_TIMEOUT: Duration = Duration::from_secs(70);

#[derive(Clone, Copy)]
struct BacklogResults {
    cycles_per_second: f64,
    count_millis: f64,
}

pub async fn run_cases(runner: &Runner) {
    run_throughput_cases(runner).await;
    run_backlog_cases(runner).await;
    run_vacuum_cases(runner).await;
    run_multi_node_cases(runner).await;
}

async fn run_throughput_cases(runner: &Runner) {
    const CASE_NAME: &str = "Library, Postgres, 1,000 tasks";
    let measure_siding = || LibraryLoad::DEFAULT.measure_on_store(runner, StoreKind::Postgres);
    let measure_pgmq = || PgmqLoad::new_batched(QueueFeature::Plain).measure_rate(runner);
    runner
        .define_rate_case(CASE_NAME)
        .target_ratio(2.0)
        .run_interleaved("pgmq, batches of 1,000", measure_pgmq, measure_siding)
        .await;

    let siding_rate = LazyResult::new(measure_siding());
    let variants = [("settled in one call", 1), ("settled in 10 calls, with an extend and a cancel", 10)];
    for (label, chunk_count) in variants {
        runner
            .define_rate_case(format!("{CASE_NAME}, vs. lease rows {label}"))
            .baseline(format!("one lease row per 1,000, {label}"), lease_rows::measure_rate(runner, chunk_count))
            .run_once(siding_rate.get_value())
            .await;
    }
}

async fn run_backlog_cases(runner: &Runner) {
    let message_count = runner.select_scale(5_000_000, 500_000);
    let backlogs: [(_, _, MessageDecorator); 3] = [
        ("ready", QUEUE_NAME, |message| message),
        ("delayed", QUEUE_NAME, |message| message.delay(Duration::from_secs(3600))),
        ("ready in another queue", "other", |message| message),
    ];
    for (backlog_label, queue_name, decorate) in backlogs {
        let format_name = |label| format!("Postgres, {} {backlog_label}: {label}", format_count(message_count));
        let backlog_results = LazyResult::new(measure_with_backlog(runner, queue_name, message_count, decorate));
        runner
            .define_rate_case(format_name("cycles"))
            .target_ratio(0.8)
            .baseline("Postgres, empty", LibraryLoad::ALTERNATING.measure_on_store(runner, StoreKind::Postgres))
            .run_once(backlog_results.select_field(|results| results.cycles_per_second))
            .await;
        runner
            .define_case(format_name("counts"), Unit::Millis)
            .target_value(10.0)
            .run_once(backlog_results.select_field(|results| results.count_millis))
            .await;
    }
}

async fn run_vacuum_cases(runner: &Runner) {
    let seconds = runner.select_scale(300, 30);
    let name = format!("Postgres, 5,000/s for {seconds} s with an open snapshot: maximum latency of the last 10%");
    // If consumers fell behind the offered rate, the latency would exceed one second by the end.
    runner
        .define_case(name, Unit::Millis)
        .target_value(1000.0)
        .run_once(measure_latency_with_open_snapshot(runner, Duration::from_secs(seconds)))
        .await;

    let cycle_count = runner.select_scale(10_000_000, 300_000);
    runner
        .define_case(format!("Postgres, growth after {} cycles", format_count(cycle_count)), Unit::Megabytes)
        .target_value(MAX_GROWTH_MEGABYTES)
        .run_once(measure_table_growth(runner, cycle_count))
        .await;
}

async fn run_multi_node_cases(runner: &Runner) {
    runner
        .define_case("Postgres, cross-node latency: median", Unit::Millis)
        .target_value(5.0)
        .run_once(measure_cross_node_latency(runner))
        .await;
    for server_count in [2, 4] {
        runner
            .define_rate_case(format!("Postgres, {server_count} servers, /v1 batches of 100"))
            .baseline("one server", measure_cluster_rate(runner, 1))
            .run_once(measure_cluster_rate(runner, server_count))
            .await;
    }
}

/// The tables are analyzed while empty and autovacuum is disabled, so the query planner has stale statistics.
async fn measure_with_backlog(
    runner: &Runner,
    queue_name: &str,
    message_count: u64,
    decorate: MessageDecorator,
) -> Result<BacklogResults> {
    let store = TemporaryStore::new(runner, StoreKind::Postgres)?;
    let measure = async |siding: &Siding| {
        let queue = siding.queue(queue_name).await?;
        let schema = store.get_schema()?;
        let client = schema.open_connection().await?;
        for table in schema.list_tables().await? {
            let name = table.qualified_name;
            client
                .batch_execute(&format!("ALTER TABLE {name} SET (autovacuum_enabled = false); ANALYZE {name}"))
                .await?;
        }
        fill_queue(&queue, message_count, decorate).await?;
        let count_millis = measure_median_millis(async |_| {
            queue.counts().await?;
            Ok(())
        })
        .await?;
        let cycles_per_second = LibraryLoad::ALTERNATING.measure_rate(siding, runner.get_load_duration()).await?;
        Ok(BacklogResults { cycles_per_second, count_millis })
    };
    store.open_and_run(measure).await
}

/// An open snapshot prevents vacuum from removing dead rows. Returns the maximum latency of the last 10% of messages.
async fn measure_latency_with_open_snapshot(runner: &Runner, duration: Duration) -> Result<f64> {
    let store = TemporaryStore::new(runner, StoreKind::Postgres)?;
    let measure = async |siding: &Siding| {
        let queue = siding.queue(QUEUE_NAME).await?;
        let snapshot_client = store.get_schema()?.open_connection().await?;
        snapshot_client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()").await?;
        let latencies = measure_latencies(&queue, &queue, 5000.0, sleep_for(duration)).await?;
        snapshot_client.batch_execute("COMMIT").await?;
        Ok(compute_quantile(&latencies[latencies.len() * 9 / 10..], 1.0))
    };
    store.open_and_run(measure).await
}

async fn sum_table_megabytes(store: &TemporaryStore) -> Result<f64> {
    let tables = store.get_schema()?.list_tables().await?;
    Ok(tables.iter().map(|table| table.total_bytes as f64 / 1e6).sum())
}

/// Returns the growth in megabytes after `cycle_count` cycles, allowing [`AUTOVACUUM_TIMEOUT`] for it to shrink.
async fn measure_table_growth(runner: &Runner, cycle_count: u64) -> Result<f64> {
    let store = TemporaryStore::new(runner, StoreKind::Postgres)?;
    let measure = async |siding: &Siding| {
        let initial_megabytes = sum_table_megabytes(&store).await?;
        let mut completed_count = 0;
        while completed_count < cycle_count {
            completed_count += LibraryLoad::DEFAULT.run_load(siding, runner.get_load_duration()).await?.cycle_count;
        }
        let load_ended_at = Instant::now();
        loop {
            let growth_megabytes = sum_table_megabytes(&store).await? - initial_megabytes;
            if growth_megabytes <= MAX_GROWTH_MEGABYTES || load_ended_at.elapsed() > AUTOVACUUM_TIMEOUT {
                return Ok(growth_megabytes);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    store.open_and_run(measure).await
}

/// Returns the median latency in milliseconds from a push on one node to an idle worker on another.
async fn measure_cross_node_latency(runner: &Runner) -> Result<f64> {
    let store = TemporaryStore::new(runner, StoreKind::Postgres)?;
    let measure = async |producer_node: &Siding, consumer_node: &Siding| {
        let producer = producer_node.queue(QUEUE_NAME).await?;
        let consumer = consumer_node.queue(QUEUE_NAME).await?;
        let latencies = measure_latencies(&producer, &consumer, 20.0, sleep_for(runner.get_load_duration())).await?;
        Ok(compute_quantile(&latencies, 0.5))
    };
    store
        .open_and_run(async |producer_node| {
            store.open_and_run(async |consumer_node| measure(producer_node, consumer_node).await).await
        })
        .await
}

async fn measure_cluster_rate(runner: &Runner, server_count: usize) -> Result<f64> {
    let store = Rc::new(TemporaryStore::new(runner, StoreKind::Postgres)?);
    let mut servers = Vec::new();
    for _ in 0..server_count {
        servers.push(Server::start_with_store(runner, store.clone()).await?);
    }
    let load = HttpLoad { size: LoadSize::from_client_count(32), ..HttpLoad::new(HttpProtocol::Native, 100) };
    load.measure_on_servers(&servers, runner.get_load_duration()).await
}
