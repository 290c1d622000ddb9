//! `siding schedules`.

use std::time::Duration;

use anyhow::bail;
use siding::{Timestamp, Timing, schedule::Plan};

use super::{
    arguments::{MessageOptions, ResourceName},
    client::ApiClient,
    output::{OutputFormat, format_optional, print_line, row},
};
use crate::util::units;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Creates or replaces a schedule
    #[command(
        after_help = "Examples:\n  siding schedules set shop digest emails '{}' --cron '0 9 * * MON-FRI' --zone Europe/Paris\n  siding schedules set shop cleanup maintenance cleanup --every 10m"
    )]
    #[command(group = clap::ArgGroup::new("timing").required(true).args(["cron", "every"]))]
    Set {
        #[command(flatten)]
        schedule: ResourceName,
        queue: String,
        body: String,
        /// A cron expression of five fields, or six with seconds first
        #[arg(long, value_name = "EXPRESSION")]
        cron: Option<String>,
        /// The cron expression's IANA time zone
        #[arg(long, default_value = "UTC", conflicts_with = "every")]
        zone: String,
        /// An interval of at least one second
        #[arg(long, value_name = "DURATION", value_parser = units::parse_seconds)]
        every: Option<Duration>,
        #[command(flatten)]
        options: Box<MessageOptions>,
    },
    /// Lists an app's schedules
    List {
        app: String,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Deletes a schedule
    Delete(ResourceName),
}

impl Command {
    pub async fn run_command(self, client: &ApiClient) -> anyhow::Result<()> {
        match self {
            Self::Set { schedule, queue, body, cron, zone, every, options } => {
                let timing = match every {
                    Some(interval) => Timing::every(interval),
                    None => Timing::cron(&cron.unwrap_or_default(), &zone),
                };
                let plan = Plan { queue, timing, message: (&options.build_message(body)).into() };
                let stored = client.set_schedule(&schedule.app, &schedule.name, plan).await?;
                let next_at = stored.next_at.unwrap_or(Timestamp::NEVER);
                print_line(format_args!("The schedule {} next fires at {next_at:.0}.", stored.name))?;
            }
            Self::List { app, format } => {
                let schedules = client.list_schedules(&app).await?;
                let headings = ["NAME", "QUEUE", "TIMING", "NEXT", "LAST"];
                format.print_list(&schedules, "No schedules.", &headings, |schedule| {
                    let next_at = format_timestamp(schedule.next_at);
                    let last_at = format_timestamp(schedule.last_at);
                    row![schedule.name, schedule.plan.queue, schedule.plan.timing, next_at, last_at]
                })?;
            }
            Self::Delete(ResourceName { app, name }) => {
                if !client.remove_schedule(&app, &name).await? {
                    bail!("schedule {name:?} does not exist in app {app:?}; see `siding schedules list {app}`");
                }
            }
        }
        Ok(())
    }
}

fn format_timestamp(timestamp: Option<Timestamp>) -> String {
    format_optional(timestamp.map(|timestamp| format!("{timestamp:.0}")))
}
