//! `siding queues`.

use std::time::Duration;

use anyhow::bail;
use reqwest::Method;
use serde_json::{Value, json};
use siding::internal::wire::QueueView;

use super::{
    arguments::{ResourceName, build_confirmation_error, parse_name_value},
    client::ApiClient,
    output::{OutputFormat, format_count, format_optional, print_json, print_line, print_table, row},
};
use crate::{
    service::{
        logins::LoginView,
        provisioning::{ProvisionRequest, QuotaLimits, RemovalReport, SettingsPatch},
    },
    util::units,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Creates a queue, its dead-letter queue and a login, and the app if it is new
    #[command(after_help = "Example:\n  siding queues create shop orders --max-deliveries 3 --storage 5")]
    Create {
        #[command(flatten)]
        queue: ResourceName,
        /// Uses this queue's login for the app's AMQP_URL
        #[arg(long)]
        default: bool,
        #[command(flatten)]
        settings: SettingsOptions,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Lists queues with their counts
    List {
        app: Option<String>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Shows a queue's counts and settings
    Show {
        #[command(flatten)]
        queue: ResourceName,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Changes a queue's settings
    #[command(
        after_help = "Examples:\n  siding queues update shop orders --rate 100/1m --max-in-flight 10\n  siding queues update shop orders --set retention_seconds=null"
    )]
    Update {
        #[command(flatten)]
        queue: ResourceName,
        #[command(flatten)]
        settings: SettingsOptions,
    },
    /// Pauses deliveries; pushes are still accepted
    Pause(ResourceName),
    /// Resumes deliveries
    Resume(ResourceName),
    /// Deletes the ready and delayed messages
    Purge {
        #[command(flatten)]
        queue: ResourceName,
        /// Also deletes the in-flight messages
        #[arg(long)]
        in_flight: bool,
    },
    /// Replaces the password of the queue's login; open connections are kept
    RotatePassword(ResourceName),
    /// Deletes a queue, its dead letters, its login and the queues created with that login
    Delete {
        #[command(flatten)]
        queue: ResourceName,
        /// Must equal the queue's name. Without it, the command only prints what it would delete
        #[arg(long, value_name = "NAME")]
        confirm: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct SettingsOptions {
    /// Sets max_redeliveries: a message is dead-lettered after its first delivery and this many more [default: 5]
    #[arg(long, value_name = "1..20", value_parser = clap::value_parser!(u32).range(1..=20))]
    max_deliveries: Option<u32>,
    /// Limits the message bodies that the login's queues keep in memory; 0 is unlimited
    #[arg(long, value_name = "MB", value_parser = units::parse_megabytes)]
    memory: Option<u64>,
    /// Limits the total size of the login's queues; accepts a unit, as in 10MB, and 0 is unlimited
    #[arg(long, value_name = "GB", value_parser = units::parse_gigabytes)]
    storage: Option<u64>,
    /// The lease duration of a reserved message [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = units::parse_seconds)]
    lease: Option<Duration>,
    /// The retention period of a message, such as 7d [default: unlimited]
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    retention: Option<Duration>,
    /// Delivers each group's messages strictly in order
    #[arg(long)]
    ordered: bool,
    /// Refuses pushes while the queue contains this many messages
    #[arg(long, value_name = "N")]
    max_messages: Option<u64>,
    /// The maximum number of in-flight messages
    #[arg(long, value_name = "N")]
    max_in_flight: Option<u32>,
    /// The maximum number of in-flight messages per group
    #[arg(long, value_name = "N")]
    max_in_flight_per_group: Option<u32>,
    /// The maximum number of deliveries per period, such as 100/1m
    #[arg(long, value_name = "N/PERIOD", value_parser = parse_rate)]
    rate: Option<Value>,
    /// Sets any setting that `show` lists to a JSON value; null clears it
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    set: Vec<(String, String)>,
}

fn parse_rate(text: &str) -> Result<Value, String> {
    const SYNTAX_ERROR: &str = "expected N/PERIOD, such as 100/1m";
    let (count_text, period_text) = text.split_once('/').ok_or(SYNTAX_ERROR)?;
    let delivery_count: u32 = count_text.trim().parse().map_err(|_| SYNTAX_ERROR)?;
    // `100/m` means `100/1m`.
    let period = units::parse_duration(period_text)
        .or_else(|error| units::parse_duration(&format!("1{period_text}")).map_err(|_| error))?;
    Ok(json!({ "deliveries": delivery_count, "period_seconds": period.as_secs_f64() }))
}

impl SettingsOptions {
    fn build_patch(&self) -> anyhow::Result<SettingsPatch> {
        let flag_values = [
            ("max_redeliveries", json!(self.max_deliveries)),
            ("lease_seconds", json!(self.lease.map(|lease| lease.as_secs_f64()))),
            ("retention_seconds", json!(self.retention.map(|retention| retention.as_secs_f64()))),
            ("ordered", json!(self.ordered.then_some(true))),
            ("max_messages", json!(self.max_messages)),
            ("max_in_flight", json!(self.max_in_flight)),
            ("max_in_flight_per_group", json!(self.max_in_flight_per_group)),
            ("rate", json!(self.rate)),
        ];
        let mut patch: SettingsPatch = flag_values
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name.to_owned(), value))
            .collect();
        for (name, text) in &self.set {
            // Text that is not JSON is a string, so that a string needs no quotation marks.
            let value = serde_json::from_str(text).unwrap_or(json!(text));
            if let Some(previous) = patch.insert(name.clone(), value) {
                bail!("the setting {name} is given twice, as {previous} and as {text}");
            }
        }
        Ok(patch)
    }
}

impl Command {
    pub async fn run_command(self, client: &ApiClient) -> anyhow::Result<()> {
        let get_queue = |queue: &ResourceName| client.get_queue(&queue.app, &queue.name);
        let build_request = |queue: &ResourceName, method, path: &[&str]| get_queue(queue).build_request(method, path);
        let patch_queue = async |queue: &ResourceName, patch: Value| {
            client.send_request(build_request(queue, Method::PATCH, &[]).json(&patch)).await
        };
        match self {
            Self::Create { queue: ResourceName { app, name }, default, settings, format } => {
                let body = ProvisionRequest {
                    name,
                    max_deliveries: settings.max_deliveries,
                    storage_bytes: settings.storage,
                    memory_bytes: settings.memory,
                    default,
                    settings: settings.build_patch()?,
                };
                let request = client.build_api_request(Method::POST, &["apps", &app, "queues"]).json(&body);
                let login: LoginView = client.fetch_json(request).await?;
                let text = format!(
                    "Created {}, its dead-letter queue and the login {}. `siding env {app}` prints the variables.",
                    body.name, login.user
                );
                format.print_item(&login, text)?;
            }
            Self::List { app, format } => print_queues(&client.list_queues(app.as_deref()).await?, format)?,
            Self::Show { queue, format } => {
                let view = get_queue(&queue).fetch_view().await?;
                if format.json {
                    return Ok(print_json(&view)?);
                }
                let settings = json!(view.settings);
                print_queues(&[view], format)?;
                print_line("")?;
                print_table(&[], settings.as_object().into_iter().flatten().map(|(name, value)| row![name, value]))?;
            }
            Self::Update { queue, settings } => {
                let patch = settings.build_patch()?;
                let limits = QuotaLimits { storage_bytes: settings.storage, memory_bytes: settings.memory };
                let has_limits = limits.storage_bytes.is_some() || limits.memory_bytes.is_some();
                if !has_limits && patch.is_empty() {
                    bail!("nothing to change; `siding queues update --help` lists the settings");
                }
                patch_queue(&queue, patch.into()).await?;
                if has_limits {
                    client.send_request(build_request(&queue, Method::PATCH, &["caps"]).json(&limits)).await?;
                }
                print_line(format_args!("Updated {}.", queue.name))?;
            }
            Self::Pause(queue) => {
                patch_queue(&queue, json!({ "paused": true })).await?;
                print_line(format_args!("Paused {}.", queue.name))?;
            }
            Self::Resume(queue) => {
                patch_queue(&queue, json!({ "paused": false })).await?;
                print_line(format_args!("Resumed {}.", queue.name))?;
            }
            Self::Purge { queue, in_flight } => {
                let purged_count = get_queue(&queue).purge_messages(in_flight).await?;
                print_line(format_args!("Purged {} from {}.", format_count(purged_count, "message"), queue.name))?;
            }
            Self::RotatePassword(queue) => {
                let request = build_request(&queue, Method::POST, &["rotate-password"]);
                let LoginView { user, app, .. } = client.fetch_json(request).await?;
                print_line(format_args!("The login {user} has a new password. `siding env {app}` prints it."))?;
            }
            Self::Delete { queue, confirm } => {
                let request = build_request(&queue, Method::POST, &["remove"]).json(&json!({ "confirm": confirm }));
                let report: RemovalReport = client.fetch_json(request).await?;
                print_removal_report(&report)?;
                if !report.removed {
                    return Err(build_confirmation_error(&queue.name));
                }
            }
        }
        Ok(())
    }
}

fn print_queues(queues: &[QueueView], format: OutputFormat) -> std::io::Result<()> {
    let headings = ["APP", "QUEUE", "READY", "DELAYED", "IN FLIGHT", "DEAD", "OLDEST", "SIZE", "CONSUMERS", "STATE"];
    format.print_list(queues, "No queues. `siding queues create APP NAME` creates one.", &headings, build_queue_row)
}

fn build_queue_row(queue: &QueueView) -> Vec<String> {
    let counts = queue.counts;
    let state = if queue.paused { "paused" } else { "active" };
    row![
        queue.app,
        queue.name,
        counts.ready,
        counts.delayed,
        counts.in_flight,
        counts.dead,
        format_optional(counts.oldest_ready.map(units::format_duration)),
        units::format_bytes(counts.bytes),
        queue.activity.consumers,
        state
    ]
}

fn print_removal_report(report: &RemovalReport) -> std::io::Result<()> {
    print_line(if report.removed { "Deleted:" } else { "This would delete:" })?;
    for queue in &report.queues {
        print_line(format_args!("  the queue {} ({})", queue.name, format_count(queue.counts.get_total(), "message")))?;
    }
    if let Some(user) = &report.login {
        print_line(format_args!("  the login {user}"))?;
    }
    Ok(())
}
