//! Schedule types, and the computation of ticks.

mod stored_plan;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, NewMessage, Result, Seconds, Timestamp, limits::MAX_DURATION};

/// The times at which a schedule fires.
///
/// Ticks that were missed while no process was running fire once. At a daylight saving transition, a skipped time of
/// day fires at the end of the gap, and a repeated one fires at its first occurrence only. An expression with `*` for
/// its hours or minutes fires in both occurrences.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Timing {
    /// A cron expression of five fields, or six with seconds first.
    Cron {
        /// The expression.
        expression: String,
        /// An IANA time zone, such as `Europe/Paris` or `UTC`.
        zone: String,
    },
    /// A fixed interval of at least one second, measured from the creation of the schedule.
    EverySeconds(Seconds),
}

impl Timing {
    /// Fires by a cron `expression` in the IANA time zone `zone`. Using it requires the `cron` feature.
    pub fn cron(expression: &str, zone: &str) -> Self {
        Self::Cron { expression: expression.to_owned(), zone: zone.to_owned() }
    }

    /// Fires at a fixed `interval`.
    pub fn every(interval: Duration) -> Self {
        Self::EverySeconds(Seconds(interval))
    }

    /// Whether this build can compute the ticks.
    pub(crate) fn is_supported(&self) -> bool {
        cfg!(feature = "cron") || !matches!(self, Self::Cron { .. })
    }

    /// Returns the first tick after `now`, so missed ticks between `last` and `now` are skipped. An interval stays
    /// aligned with the tick `last`.
    pub fn compute_next_tick(&self, last: Timestamp, now: Timestamp) -> Result<Timestamp> {
        match self {
            Self::EverySeconds(Seconds(interval)) if (Duration::from_secs(1)..=MAX_DURATION).contains(interval) => {
                // The remainder discards the whole intervals since `last`, which are the missed ticks.
                let elapsed_micros = now.duration_since(last).as_micros() % interval.as_micros();
                Ok(now + (*interval - Duration::from_micros(elapsed_micros as u64)))
            }
            Self::EverySeconds(Seconds(interval)) => Err(Error::invalid(format_args!(
                "a schedule's interval must be 1 second to 100 years, got {interval:?}"
            ))),
            Self::Cron { expression, zone } => compute_next_cron_tick(expression, zone, now),
        }
    }
}

#[cfg(feature = "cron")]
fn compute_next_cron_tick(expression: &str, zone: &str, now: Timestamp) -> Result<Timestamp> {
    let build_error = |error| Error::invalid(format_args!("cron expression {expression:?} is not valid: {error}"));
    let time_zone = jiff::tz::TimeZone::get(zone)
        .map_err(|_| Error::invalid(format_args!("time zone {zone:?} is not in the IANA time zone database")))?;
    let cron: croner::Cron = expression.parse().map_err(build_error)?;
    let whole_second = Timestamp::from_micros(now.as_secs() * 1_000_000);
    let start = jiff::Timestamp::from(whole_second).to_zoned_datetime(time_zone);
    let tick = cron.find_next_occurrence(&start, false).map_err(build_error)?;
    Ok(tick.timestamp().into())
}

#[cfg(not(feature = "cron"))]
fn compute_next_cron_tick(expression: &str, _zone: &str, _now: Timestamp) -> Result<Timestamp> {
    Err(Error::invalid(format_args!("cron expression {expression:?} requires the `cron` feature of the siding crate")))
}

impl std::fmt::Display for Timing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cron { expression, zone } => write!(f, "{expression} ({zone})"),
            Self::EverySeconds(Seconds(interval)) => write!(f, "every {interval:?}"),
        }
    }
}

/// The definition of a schedule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// The name of the target queue.
    pub queue: String,
    /// The times at which the schedule fires.
    pub timing: Timing,
    /// The message to push. The time of the tick is added as the header `scheduled-at`.
    pub message: NewMessage,
}

/// A schedule and its current state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Schedule {
    /// The name, which is unique within the app.
    pub name: String,
    /// The definition.
    #[serde(with = "stored_plan")]
    pub plan: Plan,
    /// The time of the next tick, if there is one.
    pub next_at: Option<Timestamp>,
    /// The time of the last tick that fired.
    pub last_at: Option<Timestamp>,
}

impl Schedule {
    /// The catalog document kind of a schedule.
    pub const KIND: &str = "schedule";
    /// The header that carries the time for which a message was scheduled.
    pub const TICK_HEADER: &str = "scheduled-at";
}

#[cfg(all(test, feature = "cron"))]
mod tests {
    use super::*;

    fn list_ticks(expression: &str, from: &str, count: usize) -> Vec<String> {
        let timing = Timing::cron(expression, "Europe/Paris");
        let ticks = std::iter::successors(from.parse().ok(), |last| timing.compute_next_tick(*last, *last).ok());
        ticks.skip(1).take(count).map(|tick: Timestamp| tick.to_string()).collect()
    }

    #[test]
    fn skipped_time_fires_at_end_of_gap() {
        let expected = ["2027-03-27T01:30:00Z", "2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"];
        assert_eq!(list_ticks("30 2 * * *", "2027-03-27T00:00:00Z", 3), expected);
    }

    #[test]
    fn repeated_time_fires_once() {
        assert_eq!(
            list_ticks("30 2 * * *", "2027-10-30T12:00:00Z", 2),
            ["2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"]
        );
    }

    #[test]
    fn hourly_expression_fires_in_both_repeated_hours() {
        let expected = ["2027-10-30T23:30:00Z", "2027-10-31T00:30:00Z", "2027-10-31T01:30:00Z", "2027-10-31T02:30:00Z"];
        assert_eq!(list_ticks("30 * * * *", "2027-10-30T23:00:00Z", 4), expected);
    }
}
