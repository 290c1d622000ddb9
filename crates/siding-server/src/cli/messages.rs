//! `siding push`, `reserve`, `settle`, `cancel` and `peek`.

use std::{path::PathBuf, time::Duration};

use anyhow::bail;
use clap::builder::RangedU64ValueParser;
use siding::{
    MessageId, StoredMessage, Verdict,
    internal::wire::{Affected, MessageView, Seconds, SettleAction, Settlement},
};
use siding_core::engine::Reserve;

use super::{
    arguments::{MessageOptions, QueueName},
    browse::{BrowseOptions, format_body},
    client::ApiClient,
    input::{push_lines, read_body_from_stdin},
    output::{OutputFormat, format_count, print_line, print_table, row},
};
use crate::util::units;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Pushes a message from the argument, standard input, or each line of a file
    #[command(
        after_help = "Examples:\n  siding push shop orders '{\"id\": 17}' --delay 5m\n  siding push shop orders < photo.jpg\n  siding push shop orders --file orders.jsonl"
    )]
    Push {
        #[command(flatten)]
        queue: QueueName,
        #[arg(conflicts_with = "file")]
        body: Option<String>,
        /// Pushes each line that is not blank; `-` is standard input
        #[arg(long, conflicts_with_all = ["dedupe", "unique"])]
        file: Option<PathBuf>,
        #[command(flatten)]
        options: MessageOptions,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Leases messages, and prints them with their receipts
    Reserve {
        #[command(flatten)]
        queue: QueueName,
        /// The maximum number of messages to reserve
        #[arg(long, default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
        max: usize,
        /// How long to wait for the first message
        #[arg(long, value_name = "DURATION", value_parser = units::parse_seconds, default_value = "0")]
        wait: Duration,
        /// The lease duration [default: the queue's setting]
        #[arg(long, value_name = "DURATION", value_parser = units::parse_seconds)]
        lease: Option<Duration>,
        /// Deletes the messages after printing them
        #[arg(long)]
        delete: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Deletes, defers, extends, fails or rejects a reserved message
    #[command(after_help = "Example:\n  siding settle shop orders defer RECEIPT --for 10m")]
    Settle {
        #[command(flatten)]
        queue: QueueName,
        #[arg(value_parser = ["delete", "defer", "extend", "fail", "reject"])]
        action: String,
        #[arg(allow_hyphen_values = true)]
        receipt: String,
        /// For defer and fail, the delay; for extend, the new lease duration
        #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_seconds)]
        duration: Option<Duration>,
        /// For fail and reject, the error message
        #[arg(long)]
        error: Option<String>,
    },
    /// Deletes a message that is not in flight
    Cancel {
        #[command(flatten)]
        queue: QueueName,
        id: MessageId,
    },
    /// Lists messages without reserving them
    Peek {
        #[command(flatten)]
        queue: QueueName,
        /// Selects messages in this state
        #[arg(long, value_parser = ["ready", "delayed", "in_flight"])]
        state: Option<String>,
        #[command(flatten)]
        options: BrowseOptions,
    },
}

impl Command {
    pub async fn run_command(self, client: &ApiClient) -> anyhow::Result<()> {
        match self {
            Self::Push { queue, file: Some(path), options, format, .. } => {
                let count = push_lines(&queue.to_remote_queue(client), &path, &options).await?;
                format.print_item(&Affected { count }, format_args!("Pushed {}.", format_count(count, "message")))?;
            }
            Self::Push { queue, body, options, format, .. } => {
                let body = match body {
                    Some(text) => text.into_bytes(),
                    None => read_body_from_stdin()?,
                };
                let message = options.build_message(body);
                let pushed = queue.to_remote_queue(client).push_messages([message]).await?.remove(0)?;
                let suffix = if pushed.duplicate { " (a duplicate; nothing was added)" } else { "" };
                format.print_item(&pushed, format_args!("{}{suffix}", pushed.id))?;
            }
            Self::Reserve { queue, max, wait, lease, delete, format } => {
                let queue = queue.to_remote_queue(client);
                let request = Reserve { wait_timeout: wait, lease_duration: lease, ..Reserve::with_timed_lease(max) };
                let deliveries = queue.reserve_messages(request).await?;
                print_deliveries(&deliveries, format)?;
                if delete {
                    let settlements = deliveries.into_iter().map(|(receipt, _)| (receipt, &Verdict::Delete));
                    for result in queue.settle_messages(settlements).await? {
                        result?;
                    }
                }
            }
            Self::Settle { queue, action, receipt, duration, error } => {
                if duration.is_some() && !["defer", "extend", "fail"].contains(&action.as_str()) {
                    bail!("--for applies to defer, extend and fail, not to {action}");
                }
                if error.is_some() && !["fail", "reject"].contains(&action.as_str()) {
                    bail!("--error applies to fail and reject, not to {action}");
                }
                let action: SettleAction = serde_json::from_value(action.into())?;
                let settlement = Settlement { action, receipts: Vec::new(), seconds: duration.map(Seconds), error };
                let queue = queue.to_remote_queue(client);
                let default_lease = queue.fetch_view().await?.settings.unwrap_or_default().lease;
                let verdict = settlement.to_verdict(default_lease);
                queue.settle_messages([(receipt, &verdict)].into_iter()).await?.remove(0)?;
            }
            Self::Cancel { queue, id } => queue.to_remote_queue(client).cancel_message(id).await?,
            Self::Peek { queue, state, options } => {
                let queue = queue.to_remote_queue(client);
                let state = serde_json::from_value(state.into())?;
                options.print_messages(state, async |search| queue.browse_messages(search).await).await?;
            }
        }
        Ok(())
    }
}

/// Prints `deliveries`, each of which is a receipt and its message.
fn print_deliveries(deliveries: &[(String, StoredMessage)], format: OutputFormat) -> std::io::Result<()> {
    if format.json || deliveries.is_empty() {
        let views: Vec<_> = deliveries
            .iter()
            .map(|(receipt, message)| MessageView { receipt: Some(receipt.clone()), ..MessageView::from(message) })
            .collect();
        return format.print_item(&views, "No message is ready.");
    }
    for (receipt, message) in deliveries {
        let field_rows =
            [row!["id", message.id], row!["receipt", receipt], row!["deliveries", message.delivery_state.deliveries]];
        let header_rows = message.get_headers().iter().map(|(name, value)| row!["header", format!("{name}={value}")]);
        print_table(&[], field_rows.into_iter().chain(header_rows))?;
        for line in format_body(message).lines() {
            print_line(line)?;
        }
        print_line("")?;
    }
    Ok(())
}
