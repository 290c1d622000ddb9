//! Latency at a fixed offered rate, and the effect of heavy operations on the latency of another queue.

use anyhow::Result;
use siding::Siding;

use super::bulk_operations::BulkOperation;
use crate::{
    load::{
        DEFAULT_BODY_BYTES, LoadSize,
        amqp::{AmqpLoad, Broker},
        fixed_rate::{measure_latencies, sleep_for},
        generate_text,
        library::{LibraryLoad, QUEUE_NAME, check_message_count},
    },
    report::{Unit, format_count},
    runner::Runner,
    statistics::compute_quantile,
    store::StoreKind,
};

/// The rate of the probe queue, which detects any stall of more than about a millisecond.
const PROBE_MESSAGES_PER_SECOND: f64 = 2000.0;

pub async fn run_cases(runner: &Runner) {
    run_half_load_cases(runner).await;
    run_interference_cases(runner).await;
}

async fn run_half_load_cases(runner: &Runner) {
    runner
        .define_case("Library, SQLite, half of peak load: p99", Unit::Millis)
        .target_value(10.0)
        .run_once(measure_library_p99(runner))
        .await;

    let measure_siding = || measure_amqp_p99(runner, Broker::Siding(StoreKind::Sqlite));
    let measure_rabbitmq = || measure_amqp_p99(runner, Broker::RabbitQuorum);
    runner
        .define_case("AMQP, SQLite, half of peak load: p99", Unit::Millis)
        .target_value(10.0)
        .run_once(measure_siding())
        .await;
    runner
        .define_case("AMQP, SQLite, half of peak load: p99 vs. RabbitMQ", Unit::Millis)
        .target_ratio(0.5)
        .run_interleaved("RabbitMQ quorum at half of its own peak", measure_rabbitmq, measure_siding)
        .await;
}

async fn run_interference_cases(runner: &Runner) {
    let define_case = |activity: &str| {
        let name = format!("SQLite, maximum latency of another queue during {activity}");
        runner.define_case(name, Unit::Millis).target_value(50.0)
    };
    let message_count = runner.select_scale(1_000_000, 200_000);
    for operation in [BulkOperation::Purge, BulkOperation::DeleteQueue, BulkOperation::Expiry] {
        let measurement = StoreKind::Sqlite.run_on_new_store(runner, async |siding| {
            let queue = operation.prepare_queue(siding, message_count).await?;
            let activity = async {
                operation.apply_to_queue(&queue, message_count).await?;
                // The store continues to delete rows after the operation returns, so the probe continues too.
                sleep_for(runner.get_load_duration()).await
            };
            measure_max_probe_latency(siding, activity).await
        });
        define_case(&format!("{} of {}", operation.get_label(), format_count(message_count)))
            .run_once(measurement)
            .await;
    }

    let backlog_growth = StoreKind::Sqlite.run_on_new_store(runner, async |siding| {
        let queue = siding.queue("bulk").await?;
        let body = generate_text(DEFAULT_BODY_BYTES);
        let activity = async {
            for _ in 0..message_count / 1000 {
                queue.push_all(vec![body.as_str(); 1000]).await?;
            }
            check_message_count(&queue, message_count).await
        };
        measure_max_probe_latency(siding, activity).await
    });
    define_case(&format!("backlog growth to {}", format_count(message_count))).run_once(backlog_growth).await;

    let checkpoints = StoreKind::Sqlite.run_on_new_store(runner, async |siding| {
        // Large bodies fill the WAL quickly, which causes frequent checkpoints.
        let load = LibraryLoad::new(LoadSize { body_bytes: 64 << 10, ..LoadSize::from_client_count(4) });
        let activity = async {
            load.run_load(siding, runner.get_load_duration()).await?;
            Ok(())
        };
        measure_max_probe_latency(siding, activity).await
    });
    define_case("checkpoints").run_once(checkpoints).await;
}

/// Returns the 99th percentile latency in milliseconds at half of the measured peak rate.
async fn measure_library_p99(runner: &Runner) -> Result<f64> {
    let peak_rate = LibraryLoad::DEFAULT.measure_on_store(runner, StoreKind::Sqlite).await?;
    let measure = async |siding: &Siding| {
        let queue = siding.queue(QUEUE_NAME).await?;
        let latencies =
            measure_latencies(&queue, &queue, peak_rate / 2.0, sleep_for(runner.get_load_duration())).await?;
        Ok(compute_quantile(&latencies, 0.99))
    };
    StoreKind::Sqlite.run_on_new_store(runner, measure).await
}

/// Returns the 99th percentile latency in milliseconds at half of the measured peak rate of `broker`.
async fn measure_amqp_p99(runner: &Runner, broker: Broker) -> Result<f64> {
    let peak_rate = AmqpLoad::DEFAULT.measure_rate(runner, broker).await?;
    let load = AmqpLoad { offered_rate: Some(peak_rate / 2.0), ..AmqpLoad::DEFAULT };
    let result = load.run_load(runner, broker).await?;
    Ok(compute_quantile(&result.latencies_millis, 0.99))
}

/// Returns the maximum latency in milliseconds of a lightly loaded queue while `activity` runs.
async fn measure_max_probe_latency(siding: &Siding, activity: impl Future<Output = Result<()>>) -> Result<f64> {
    let probe_queue = siding.queue("probe").await?;
    let latencies = measure_latencies(&probe_queue, &probe_queue, PROBE_MESSAGES_PER_SECOND, activity).await?;
    Ok(compute_quantile(&latencies, 1.0))
}
