//! Throughput of the SQS API, and the cost of many concurrent long polls.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::task::JoinSet;

use crate::{
    baselines::{noop_server, rustack},
    load::{
        DEFAULT_BODY_BYTES, generate_text,
        http::Connection,
        http_protocol::{HttpProtocol, QueueCodec},
        library::QUEUE_NAME,
        requests::HttpLoad,
        sigv4::Signer,
    },
    report::Unit,
    runner::{LazyResult, Runner},
    server::Server,
    statistics::{compute_quantile, to_millis},
    store::StoreKind,
};

const LONG_POLL_COUNT: usize = 10_000;
const LATENCY_SAMPLE_COUNT: usize = 20;

#[derive(Clone, Copy)]
struct LongPollResults {
    idle_cpu_percent: f64,
    median_latency_millis: f64,
}

pub async fn run_cases(runner: &Runner) {
    const UNSIGNED_CASE_NAME: &str = "SQS, memory, single calls";
    let batch_load = HttpLoad::new(HttpProtocol::SqsJson, 10);
    for (store_kind, target_ratio) in [(StoreKind::Memory, 2.0), (StoreKind::Sqlite, 1.0)] {
        runner
            .define_rate_case(format!("SQS, {store_kind}, batches of 10"))
            .target_ratio(target_ratio)
            .baseline("rustack, in memory", rustack::measure_rate(runner, batch_load.clone()))
            .run_once(batch_load.clone().measure_on_store(runner, store_kind))
            .await;
    }

    let measure_noop = || noop_server::measure_rate(runner, HttpLoad::DEFAULT_SIZE);
    let measure_unsigned = || HttpLoad::new(HttpProtocol::SqsJson, 1).measure_on_store(runner, StoreKind::Memory);
    runner
        .define_rate_case(UNSIGNED_CASE_NAME)
        .target_ratio(0.8)
        .run_interleaved(noop_server::BASELINE_NAME, measure_noop, measure_unsigned)
        .await;
    runner
        .define_rate_case(format!("{UNSIGNED_CASE_NAME}, signed"))
        .target_ratio(0.85)
        .run_interleaved(UNSIGNED_CASE_NAME, measure_unsigned, || measure_signed_rate(runner))
        .await;

    let long_poll_results = LazyResult::new(measure_long_polls(runner));
    let define_case = |label, unit| runner.define_case(format!("SQS, SQLite, 10,000 long polls: {label}"), unit);
    define_case("idle server", Unit::PercentOfCore)
        .target_value(1.0)
        .run_once(long_poll_results.select_field(|results| results.idle_cpu_percent))
        .await;
    define_case("push-to-delivery latency, median", Unit::Millis)
        .target_value(5.0)
        .run_once(long_poll_results.select_field(|results| results.median_latency_millis))
        .await;

    #[cfg(feature = "sdk")]
    super::sqs_client::run_cases(runner).await;
}

async fn measure_signed_rate(runner: &Runner) -> Result<f64> {
    let server = Server::start_with_new_store(runner, StoreKind::Memory).await?;
    let signer = Signer::new("admin", &server.admin_token);
    let load = HttpLoad { signer: Some(signer), ..HttpLoad::new(HttpProtocol::SqsJson, 1) };
    load.measure_on_servers(&[server], runner.get_load_duration()).await
}

/// Both measurements must finish before the long polls time out after 20 seconds.
async fn measure_long_polls(runner: &Runner) -> Result<LongPollResults> {
    let server = Server::start_with_new_store(runner, StoreKind::Sqlite).await?;
    let address = server.process.address;
    let codec = QueueCodec::new(HttpProtocol::SqsJson, address, QUEUE_NAME, None);
    let mut producer = Connection::connect_to(address).await?;
    producer.send_request(&codec.encode_create_queue()).await?;
    let poll_request = codec.encode_long_poll();
    let mut poll_tasks = JoinSet::new();
    for _ in 0..LONG_POLL_COUNT {
        let mut connection = Connection::connect_to(address).await?;
        connection.write_request(&poll_request).await?;
        poll_tasks.spawn(async move {
            let response_body = connection.read_response().await?.body.to_vec();
            anyhow::Ok((response_body, Instant::now()))
        });
    }
    let idle_cpu_percent = server.process.measure_idle_cpu_percent(runner.get_load_duration() * 3).await?;

    let push_request = codec.encode_push(&[&generate_text(DEFAULT_BODY_BYTES)]);
    let mut latencies = Vec::new();
    for _ in 0..LATENCY_SAMPLE_COUNT {
        ensure!(poll_tasks.try_join_next().is_none(), "a long poll returned although no message was pushed");
        let pushed_at = Instant::now();
        producer.send_request(&push_request).await?;
        let task_result = poll_tasks.join_next().await.context("no long poll is pending")?;
        let (response_body, received_at) = task_result??;
        ensure!(
            codec.extract_receipts(&response_body)?.len() == 1,
            "a long poll returned {}, expected one message",
            String::from_utf8_lossy(&response_body)
        );
        latencies.push(to_millis(received_at - pushed_at));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(LongPollResults { idle_cpu_percent, median_latency_millis: compute_quantile(&latencies, 0.5) })
}
