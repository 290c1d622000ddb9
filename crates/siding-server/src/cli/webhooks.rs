//! `siding webhooks`.

use std::time::Duration;

use reqwest::Method;
use siding::internal::wire::Seconds;

use super::{arguments::QueueName, client::ApiClient, output::print_json};
use crate::{config::get_environment_variable, service::webhooks::WebhookSpec, util::units};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Creates or replaces a queue's webhook, and prints the secret that signs each request
    Set {
        #[command(flatten)]
        queue: QueueName,
        url: String,
        /// The maximum number of concurrent requests per node [default: 16]
        #[arg(long)]
        concurrency: Option<u16>,
        /// The response timeout [default: 15s]
        #[arg(long, value_name = "DURATION", value_parser = units::parse_seconds)]
        timeout: Option<Duration>,
    },
    /// Shows a queue's webhook and whether it is paused; only the admin sees its full URL and its secret
    Show(QueueName),
    /// Resumes a webhook that a 410 response paused
    Resume(QueueName),
    /// Deletes a queue's webhook
    Delete(QueueName),
}

impl Command {
    pub async fn run_command(self, client: &ApiClient) -> anyhow::Result<()> {
        let build_request = |queue: &QueueName, method, path: &[&str]| {
            queue.to_remote_queue(client).build_request(method, &[&["webhook"], path].concat())
        };
        match self {
            Self::Set { queue, url, concurrency, timeout } => {
                // The secret has no flag, because any local user can read a process's arguments.
                let secret = get_environment_variable("SIDING_WEBHOOK_SECRET");
                let timeout_seconds = timeout.map(Seconds);
                let spec = WebhookSpec { url, secret, concurrency, timeout_seconds, paused: Some(false) };
                let stored: WebhookSpec =
                    client.fetch_json(build_request(&queue, Method::PUT, &[]).json(&spec)).await?;
                print_json(&stored)?;
            }
            Self::Show(queue) => {
                let stored: WebhookSpec = client.fetch_json(build_request(&queue, Method::GET, &[])).await?;
                print_json(&stored)?;
            }
            Self::Resume(queue) => {
                client.send_request(build_request(&queue, Method::POST, &["resume"])).await?;
            }
            Self::Delete(queue) => {
                client.send_request(build_request(&queue, Method::DELETE, &[])).await?;
            }
        }
        Ok(())
    }
}
