//! The client `siding-sqs`, compared with direct use of the SDK that it wraps.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use siding_sqs::{
    Client,
    sdk::{
        self,
        config::{BehaviorVersion, Credentials, Region},
        types::SendMessageBatchRequestEntry,
    },
};

use crate::{
    load::{DEFAULT_BODY_BYTES, generate_text, library::QUEUE_NAME},
    runner::Runner,
    server::Server,
    statistics::compute_rate,
    store::StoreKind,
};

const MESSAGE_COUNT: usize = 100_000;
const BATCH_SIZE: usize = 10;
/// The same limit that `push_all` uses.
const MAX_CONCURRENT_REQUESTS: usize = 32;

pub async fn run_cases(runner: &Runner) {
    runner
        .define_rate_case("siding-sqs, push_all of 100,000")
        .target_ratio(0.9)
        .baseline("concurrent SDK batch requests", measure_push_rate(runner, push_with_sdk))
        .run_once(measure_push_rate(runner, push_with_client))
        .await;
}

/// Returns messages per second on a new server. The SDK is configured explicitly, so that it never reads the
/// environment or contacts a metadata service.
async fn measure_push_rate(
    runner: &Runner,
    push_messages: impl AsyncFnOnce(&Client, &str) -> Result<()>,
) -> Result<f64> {
    let server = Server::start_with_new_store(runner, StoreKind::Memory).await?;
    let config = sdk::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .endpoint_url(server.get_http_url())
        .region(Region::new("us-east-1"))
        .credentials_provider(Credentials::new("admin", &server.admin_token, None, None, "siding-bench"));
    let client = Client::builder().build_over(sdk::Client::from_conf(config.build()));
    // Creates the queue before the measurement starts.
    client.queue(QUEUE_NAME).fetch_url().await?;
    let started_at = Instant::now();
    push_messages(&client, &generate_text(DEFAULT_BODY_BYTES)).await?;
    let rate = compute_rate(MESSAGE_COUNT as u64, started_at);
    server.check_message_count(MESSAGE_COUNT as u64).await?;
    Ok(rate)
}

async fn push_with_client(client: &Client, body: &str) -> Result<()> {
    for result in client.queue(QUEUE_NAME).push_all(vec![body; MESSAGE_COUNT]).await? {
        result?;
    }
    Ok(())
}

async fn push_with_sdk(client: &Client, body: &str) -> Result<()> {
    let queue_url = client.queue(QUEUE_NAME).fetch_url().await?;
    let build_entry = |id: usize| SendMessageBatchRequestEntry::builder().id(id.to_string()).message_body(body).build();
    let send_batch = async |_| {
        let entries = (0..BATCH_SIZE).map(build_entry).collect::<Result<_, _>>()?;
        let response = client
            .get_sdk_client()
            .send_message_batch()
            .queue_url(&queue_url)
            .set_entries(Some(entries))
            .send()
            .await?;
        ensure!(response.failed.is_empty(), "{} of {BATCH_SIZE} batch entries failed", response.failed.len());
        Ok(())
    };
    let requests = stream::iter(0..MESSAGE_COUNT / BATCH_SIZE).map(send_batch);
    requests.buffer_unordered(MAX_CONCURRENT_REQUESTS).try_collect().await
}
