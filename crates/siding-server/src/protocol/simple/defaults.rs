//! The settings of the queues that the simple routes create.

use std::time::Duration;

use anyhow::{Context, anyhow};
use siding::QueueSettings;

use crate::util::units;

const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

/// The settings that environment variables override.
#[derive(Clone, Copy, Default)]
pub struct SimpleDefaults {
    lease: Option<Duration>,
    retention: Option<Duration>,
}

impl SimpleDefaults {
    /// The key of the note that marks a queue as created by the simple routes.
    pub const MARKER_NOTE: &str = "simple";

    pub fn from_env() -> anyhow::Result<Self> {
        Ok(Self {
            lease: read_duration_variable("QUEUE_VISIBILITY_TIMEOUT", parse_whole_seconds)?,
            retention: read_duration_variable("QUEUE_RETENTION_PERIOD", units::parse_duration)?,
        })
    }

    pub fn apply_overrides(self, settings: &mut QueueSettings) {
        settings.lease = self.lease.unwrap_or(settings.lease);
        settings.retention = self.retention.or(settings.retention);
    }

    pub(super) fn build_settings(self) -> QueueSettings {
        let mut settings = QueueSettings::without_dead_letters();
        settings.retention = Some(DEFAULT_RETENTION);
        settings.notes.insert(Self::MARKER_NOTE.into(), true.into());
        self.apply_overrides(&mut settings);
        settings
    }
}

/// Returns the positive duration in the environment variable `name`, or `None` if it is unset or empty.
fn read_duration_variable(name: &str, parse: fn(&str) -> Result<Duration, String>) -> anyhow::Result<Option<Duration>> {
    let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let text = value.to_string_lossy();
    let result = match parse(&text) {
        Ok(duration) if duration.is_zero() => Err(anyhow!("it must be more than zero, and is {text:?}")),
        Ok(duration) => Ok(Some(duration)),
        Err(cause) => Err(anyhow!(cause)),
    };
    result.with_context(|| format!("{name} is not valid"))
}

fn parse_whole_seconds(text: &str) -> Result<Duration, String> {
    text.trim().parse::<u32>().map_err(|_| format!("{text:?} is not a whole number of seconds"))?;
    units::parse_seconds(text)
}
