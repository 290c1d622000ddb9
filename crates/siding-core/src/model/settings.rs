use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Limit, Result,
    limits::{DEFAULT_MAX_MESSAGE_BYTES, MAX_DURATION, MAX_MESSAGE_BYTES},
    time::seconds,
};

/// A queue's settings. The defaults are the library's; a protocol adapter applies its own protocol's defaults when
/// it creates a queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct QueueSettings {
    /// The default lease duration of a reserved message.
    #[serde(rename = "lease_seconds", with = "seconds")]
    #[cfg_attr(feature = "openapi", schema(value_type = f64, minimum = 0))]
    pub lease: Duration,
    /// The number of redeliveries after which a message is dead-lettered. `None` is unlimited.
    pub max_redeliveries: Option<u32>,
    /// Whether every delivery counts towards `max_redeliveries`, instead of only failed ones.
    pub count_every_delivery: bool,
    /// The delay before a failed message is retried.
    pub backoff: Backoff,
    /// The destination of dead letters.
    pub dead_letters: DeadLetterTarget,
    /// Whether expired and overflowing messages are dead-lettered instead of deleted.
    pub dead_letter_dropped: bool,
    /// Whether a dead letter keeps its delivery count and its age, so that retention runs from the first push.
    pub dead_letters_keep_history: bool,
    /// Whether a dead letter that its exchange cannot route is deleted, instead of waiting in this queue for a route.
    pub discard_unroutable_dead_letters: bool,
    /// The maximum age of a message. `None` is unlimited.
    #[serde(rename = "retention_seconds", with = "seconds::optional")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<f64>, minimum = 0))]
    pub retention: Option<Duration>,
    /// Whether a leased message can expire.
    pub expire_in_flight: bool,
    /// The default delay before a message's first delivery.
    #[serde(rename = "delay_seconds", with = "seconds")]
    #[cfg_attr(feature = "openapi", schema(value_type = f64, minimum = 0))]
    pub delay: Duration,
    /// The duration for which a dedupe key is retained.
    #[serde(rename = "dedupe_window_seconds", with = "seconds")]
    #[cfg_attr(feature = "openapi", schema(value_type = f64, minimum = 0))]
    pub dedupe_window: Duration,
    /// Whether a dedupe key only matches within its group.
    pub dedupe_per_group: bool,
    /// Whether each group's messages run strictly in order. Messages without a group form one group.
    pub ordered: bool,
    /// Whether a receipt becomes invalid at lease expiry, instead of at the next delivery.
    pub strict_receipts: bool,
    /// The maximum size of one message.
    pub max_message_bytes: u64,
    /// The maximum number of messages in the queue.
    pub max_messages: Option<u64>,
    /// The maximum total size of the messages in the queue.
    pub max_bytes: Option<u64>,
    /// Whether messages in flight count towards `max_messages` and `max_bytes`.
    pub limits_count_in_flight: bool,
    /// The behaviour of a push at `max_messages` or `max_bytes`.
    pub overflow: Overflow,
    /// A size limit that is shared with other queues.
    pub quota: Option<Quota>,
    /// The maximum number of messages in flight, across all consumers.
    pub max_in_flight: Option<u32>,
    /// The maximum number of messages of one group in flight.
    pub max_in_flight_per_group: Option<u32>,
    /// The delivery rate limit, across all consumers.
    pub rate: Option<Rate>,
    /// Whether deliveries are paused. Pushes are still accepted.
    pub paused: bool,
    /// Data that protocol adapters store with the queue, by protocol. The engine does not read it.
    pub notes: BTreeMap<String, serde_json::Value>,
}

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(30),
            max_redeliveries: Some(5),
            count_every_delivery: false,
            backoff: Backoff::default(),
            dead_letters: DeadLetterTarget::Sibling,
            dead_letter_dropped: false,
            dead_letters_keep_history: false,
            discard_unroutable_dead_letters: false,
            retention: None,
            expire_in_flight: false,
            delay: Duration::ZERO,
            dedupe_window: Duration::from_secs(300),
            dedupe_per_group: false,
            ordered: false,
            strict_receipts: false,
            max_message_bytes: DEFAULT_MAX_MESSAGE_BYTES,
            max_messages: None,
            max_bytes: None,
            limits_count_in_flight: true,
            overflow: Overflow::Refuse,
            quota: None,
            max_in_flight: None,
            max_in_flight_per_group: None,
            rate: None,
            paused: false,
            notes: BTreeMap::new(),
        }
    }
}

impl QueueSettings {
    /// The defaults, with unlimited retries and no dead letters. A dead-letter queue starts with these.
    pub fn without_dead_letters() -> Self {
        Self { max_redeliveries: None, dead_letters: DeadLetterTarget::None, ..Self::default() }
    }

    /// Returns the limit that a queue with `message_count` messages and `bytes` bytes would exceed.
    pub(crate) fn find_exceeded_limit(&self, message_count: u64, bytes: u64) -> Option<Limit> {
        if self.max_messages.is_some_and(|max_messages| message_count > max_messages) {
            return Some(Limit::Messages);
        }
        self.max_bytes.is_some_and(|max_bytes| bytes > max_bytes).then_some(Limit::Bytes)
    }

    pub(crate) fn validate_settings(&self) -> Result<()> {
        validate_duration("lease_seconds", self.lease)?;
        validate_duration("delay_seconds", self.delay)?;
        validate_duration("dedupe_window_seconds", self.dedupe_window)?;
        validate_duration("retention_seconds", self.retention.unwrap_or_default())?;
        validate_limit("max_messages", self.max_messages)?;
        validate_limit("max_bytes", self.max_bytes)?;
        if !(1..=MAX_MESSAGE_BYTES).contains(&self.max_message_bytes) {
            return Err(build_setting_error("max_message_bytes", "1 byte to 128 MiB", self.max_message_bytes));
        }
        if self.max_in_flight == Some(0) {
            return Err(Error::invalid("max_in_flight must be at least 1, got 0; pause the queue to stop deliveries"));
        }
        if self.max_in_flight_per_group == Some(0) {
            return Err(build_setting_error("max_in_flight_per_group", "at least 1", 0));
        }
        match self.backoff {
            Backoff::Constant { delay } => validate_duration("backoff.delay_seconds", delay)?,
            Backoff::Exponential { factor, max, .. } => {
                validate_duration("backoff.max_seconds", max)?;
                if !(1.0..=1000.0).contains(&factor) {
                    return Err(build_setting_error("backoff.factor", "1 to 1,000", factor));
                }
            }
        }
        if let Some(rate) = self.rate {
            validate_duration("rate.period_seconds", rate.period)?;
            if rate.deliveries == 0 {
                return Err(build_setting_error("rate.deliveries", "at least 1", 0));
            }
            if rate.period < Duration::from_millis(1) {
                return Err(build_setting_error("rate.period_seconds", "at least 0.001", rate.period.as_secs_f64()));
            }
        }
        if let Some(quota) = &self.quota {
            validate_limit("quota.max_bytes", quota.max_bytes)?;
            if quota.name.contains('\0') {
                return Err(Error::invalid(format_args!("quota.name must not contain NUL, got {:?}", quota.name)));
            }
        }
        Ok(())
    }
}

fn build_setting_error(parameter: &str, requirement: &str, value: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("{parameter} must be {requirement}, got {value}"))
}

fn validate_duration(parameter: &str, duration: Duration) -> Result<()> {
    if duration > MAX_DURATION {
        return Err(build_setting_error(parameter, "at most 100 years", duration.as_secs_f64()));
    }
    Ok(())
}

/// Postgres stores limits as signed 64-bit integers.
fn validate_limit(parameter: &str, limit: Option<u64>) -> Result<()> {
    match limit {
        Some(limit) if i64::try_from(limit).is_err() => Err(build_setting_error(parameter, "less than 2^63", limit)),
        _ => Ok(()),
    }
}

/// The delay before a failed message is retried.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum Backoff {
    /// The delay grows with each failure. It has 20% jitter, so that messages that failed together are not retried
    /// together.
    Exponential {
        /// The delay after the first failure.
        #[serde(rename = "first_seconds", with = "seconds")]
        #[cfg_attr(feature = "openapi", schema(value_type = f64, minimum = 0))]
        first: Duration,
        /// The multiplier for each further failure.
        factor: f64,
        /// The maximum delay.
        #[serde(rename = "max_seconds", with = "seconds")]
        #[cfg_attr(feature = "openapi", schema(value_type = f64, minimum = 0))]
        max: Duration,
    },
    /// The same delay after every failure.
    Constant {
        /// The delay.
        #[serde(rename = "delay_seconds", with = "seconds")]
        #[cfg_attr(feature = "openapi", schema(value_type = f64, minimum = 0))]
        delay: Duration,
    },
}

impl Default for Backoff {
    fn default() -> Self {
        Self::Exponential { first: Duration::from_secs(5), factor: 4.0, max: Duration::from_secs(3600) }
    }
}

impl Backoff {
    /// Creates a backoff with the same `delay` after every failure.
    pub fn constant(delay: Duration) -> Self {
        Self::Constant { delay }
    }

    /// Returns the delay after failure number `failures`, counted from 1. `jitter` is a random number from 0 to 1.
    pub fn compute_delay(&self, failures: u32, jitter: f64) -> Duration {
        match *self {
            Self::Constant { delay } => delay,
            Self::Exponential { first, factor, max } => {
                let growth = factor.powf(f64::from(failures.saturating_sub(1))).min(f64::MAX);
                let base_seconds = (first.as_secs_f64() * growth).min(max.as_secs_f64());
                Duration::try_from_secs_f64(base_seconds * (0.8 + 0.4 * jitter)).map_or(max, |delay| delay.min(max))
            }
        }
    }
}

/// The destination of a queue's dead letters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "to", rename_all = "snake_case", deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum DeadLetterTarget {
    /// The queue's own name with the dead-letter suffix. It is saved as [`DeadLetterTarget::Queue`].
    Sibling,
    /// Another queue of the same app, which is created with this one. If it is deleted, dead letters wait for it.
    Queue {
        /// The name of the dead-letter queue.
        name: String,
    },
    /// The queues that an exchange routes to. An unroutable dead letter waits for a route, unless
    /// `discard_unroutable_dead_letters` is set.
    Exchange {
        /// The name of the exchange.
        name: String,
        /// The routing key; without it, the message's own.
        key: Option<String>,
    },
    /// No destination: a message is retried instead of dead-lettered.
    None,
    /// No destination: a message is deleted instead of dead-lettered.
    Discard,
}

/// The behaviour of a push when its queue is at `max_messages` or `max_bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum Overflow {
    /// It fails with [`Error::Full`].
    Refuse,
    /// It succeeds, and the oldest ready message is dropped.
    DropOldest,
}

/// A limit on the total size of several queues.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Quota {
    /// Queues of one app with the same quota name share the limit.
    pub name: String,
    /// The maximum total size of their messages.
    pub max_bytes: Option<u64>,
    /// The maximum total size of their bodies in memory. Beyond it, SQLite keeps bodies only on disk, and the memory
    /// store refuses pushes.
    pub max_memory_bytes: Option<u64>,
}

/// A limit on the number of deliveries in a sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Rate {
    /// The maximum number of deliveries in the window.
    pub deliveries: u32,
    /// The length of the window.
    #[serde(rename = "period_seconds", with = "seconds")]
    #[cfg_attr(feature = "openapi", schema(value_type = f64, minimum = 0))]
    pub period: Duration,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_backoff_quadruples_from_five_seconds_up_to_one_hour() {
        let delays = [1, 2, 3, 6, u32::MAX]
            .map(|failures| Backoff::default().compute_delay(failures, 0.5).as_secs_f64().round());
        assert_eq!(delays, [5.0, 20.0, 80.0, 3600.0, 3600.0]);
        assert_eq!(Backoff::default().compute_delay(1, 0.0), Duration::from_secs(4));
        assert_eq!(Backoff::default().compute_delay(9, 1.0), Duration::from_secs(3600));
    }
}
