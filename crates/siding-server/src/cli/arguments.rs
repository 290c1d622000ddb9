//! Arguments that several commands share.

use std::time::Duration;

use anyhow::anyhow;
use siding::{Message, internal::remote::RemoteQueue};

use super::client::ApiClient;
use crate::util::units;

#[derive(clap::Args)]
pub struct ResourceName {
    pub app: String,
    pub name: String,
}

#[derive(clap::Args)]
pub struct QueueName {
    pub app: String,
    pub queue: String,
}

impl QueueName {
    pub fn to_remote_queue(&self, client: &ApiClient) -> RemoteQueue {
        client.get_queue(&self.app, &self.queue)
    }
}

#[derive(clap::Args)]
pub struct MessageOptions {
    /// Messages with a higher priority are delivered first
    #[arg(long, value_name = "0..255", default_value_t = 0)]
    priority: u8,
    /// Delays the first delivery by this duration
    #[arg(long, value_name = "DURATION", value_parser = units::parse_seconds)]
    delay: Option<Duration>,
    /// Expires the message after this duration
    #[arg(long, value_name = "DURATION", value_parser = units::parse_seconds)]
    expire: Option<Duration>,
    /// The message group
    #[arg(long)]
    group: Option<String>,
    /// Deduplicates pushes with this key during the queue's dedupe window
    #[arg(long, value_name = "KEY", conflicts_with = "unique")]
    dedupe: Option<String>,
    /// Deduplicates pushes with this key while the message is queued or in flight
    #[arg(long, value_name = "KEY")]
    unique: Option<String>,
    /// Adds a header
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    header: Vec<(String, String)>,
}

impl MessageOptions {
    pub fn build_message(&self, body: impl Into<Message>) -> Message {
        let mut message = body.into().priority(self.priority);
        if let Some(delay) = self.delay {
            message = message.delay(delay);
        }
        if let Some(time_to_live) = self.expire {
            message = message.expire_after(time_to_live);
        }
        if let Some(group) = self.group.as_deref() {
            message = message.group(group);
        }
        if let Some(key) = self.dedupe.as_deref() {
            message = message.dedupe(key);
        }
        if let Some(key) = self.unique.as_deref() {
            message = message.unique(key);
        }
        for (name, value) in &self.header {
            message = message.header(name, value.as_str());
        }
        message
    }
}

pub fn parse_name_value(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// The error of a `delete` command whose `--confirm` does not equal `name`.
pub fn build_confirmation_error(name: &str) -> anyhow::Error {
    anyhow!("nothing was deleted; to proceed, add --confirm {name}")
}
