//! A queue's counts, rates and alerts.

use std::time::Duration;

use foldhash::HashMap;
use maud::{Markup, html};
use siding::{Counts, DeadLetterTarget};
use siding_core::engine::QueueHandle;

use super::{ConsoleState, format::format_integer};
use crate::{
    error::Result,
    service::metrics_history::{MINUTE_SECONDS, QueueSample, QueueTrend, RECENT_SECONDS, get_time_seconds},
};

/// A polling consumer is not counted between polls, so the alert requires a ready message of at least this age.
const NO_CONSUMER_ALERT_MIN_AGE: Duration = Duration::from_secs(30);
const NEAR_LIMIT_USAGE_RATIO: f64 = 0.8;

pub struct QueueStatus {
    pub queue: QueueHandle,
    pub counts: Counts,
    pub consumer_count: u64,
    pub trend: QueueTrend,
    pub alerts: Vec<QueueAlert>,
}

#[derive(Clone, Copy)]
pub enum QueueAlert {
    DeadLettersGrowing { increase: u64 },
    NoConsumer,
    NearLimit { usage_ratio: f64 },
}

impl QueueAlert {
    pub fn format_label(self) -> String {
        match self {
            Self::DeadLettersGrowing { .. } => "Dead letters growing".to_owned(),
            Self::NoConsumer => "No consumer".to_owned(),
            Self::NearLimit { usage_ratio } => format!("{:.0}% of limit", (usage_ratio * 100.0).floor()),
        }
    }

    pub fn format_description(self) -> String {
        match self {
            Self::DeadLettersGrowing { increase } => {
                format!("The count increased by {} in the last ten minutes.", format_integer(increase))
            }
            Self::NoConsumer => "Messages are ready, but no consumer is reserving them.".to_owned(),
            Self::NearLimit { .. } => "At the limit, pushes are refused or the oldest messages are dropped.".to_owned(),
        }
    }

    pub fn get_color_class(self) -> &'static str {
        match self {
            Self::DeadLettersGrowing { .. } | Self::NearLimit { usage_ratio: 1.0.. } => "bad",
            _ => "warning",
        }
    }
}

/// Returns `used / limit`, or 0 if there is no limit.
fn compute_usage_ratio(used: u64, limit: Option<u64>) -> f64 {
    limit.map_or(0.0, |limit| used as f64 / limit.max(1) as f64)
}

impl QueueStatus {
    /// Returns the status of each of `queues`, in order. The usage of a quota is summed over `queues` only.
    pub async fn load_statuses(state: &ConsoleState, queues: &[QueueHandle]) -> Result<Vec<Self>> {
        let queue_counts = state.engine.count_messages(queues).await?;
        debug_assert_eq!(queue_counts.len(), queues.len());
        let now = get_time_seconds(&state.engine);
        let records: Vec<_> = queues.iter().map(QueueHandle::get_record).collect();

        // The key is the app and the quota name.
        let mut bytes_by_quota = HashMap::<(&str, &str), u64>::default();
        for (index, queue) in queues.iter().enumerate() {
            if let Some(quota) = &records[index].settings.quota
                && quota.max_bytes.is_some()
            {
                *bytes_by_quota.entry((queue.get_app(), quota.name.as_str())).or_default() += queue_counts[index].bytes;
            }
        }

        let mut statuses = Vec::with_capacity(queues.len());
        for (index, queue) in queues.iter().enumerate() {
            let counts = queue_counts[index];
            let settings = &records[index].settings;
            let excluded_count = if settings.limits_count_in_flight { 0 } else { counts.in_flight };
            let mut usage_ratio = compute_usage_ratio(counts.get_total() - excluded_count, settings.max_messages)
                .max(compute_usage_ratio(counts.bytes, settings.max_bytes));
            if let Some(quota) = &settings.quota
                && let Some(used_bytes) = bytes_by_quota.get(&(queue.get_app(), quota.name.as_str()))
            {
                usage_ratio = usage_ratio.max(compute_usage_ratio(*used_bytes, quota.max_bytes));
            }

            let activity = queue.get_activity();
            let trend = state.history.get_trend(queue.get_id(), QueueSample::new(&counts, &activity), now);
            let mut status =
                Self { queue: queue.clone(), counts, consumer_count: activity.consumers, trend, alerts: Vec::new() };
            status.add_alerts(settings.paused, usage_ratio);
            statuses.push(status);
        }
        Ok(statuses)
    }

    /// Returns the status of `queue`. Also counts the queues that share its quota, to compute the quota's usage.
    pub async fn load_status(state: &ConsoleState, queue: &QueueHandle) -> Result<Self> {
        let mut queues = vec![queue.clone()];
        if let Some(quota) = queue.get_record().settings.quota.as_ref().filter(|quota| quota.max_bytes.is_some()) {
            let shares_quota = |other: &QueueHandle| {
                other.get_id() != queue.get_id() && other.get_record().settings.quota.as_ref() == Some(quota)
            };
            queues.extend(state.engine.list_queues(Some(queue.get_app())).into_iter().filter(shares_quota));
        }
        Ok(Self::load_statuses(state, &queues).await?.swap_remove(0))
    }

    fn add_alerts(&mut self, is_paused: bool, usage_ratio: f64) {
        if self.counts.dead > 0 {
            let increase = self.trend.get_increase(|sample| sample.dead.into(), 0.0, RECENT_SECONDS) as u64;
            if increase > 0 {
                self.alerts.push(QueueAlert::DeadLettersGrowing { increase });
            }
        }
        // Consumers on other nodes are not counted, so they are inferred from in-flight messages or a falling backlog.
        if self.counts.oldest_ready >= Some(NO_CONSUMER_ALERT_MIN_AGE)
            && !is_paused
            && self.consumer_count + self.counts.in_flight == 0
            && self.get_process_rate() == 0.0
            && self.trend.get_increase(|sample| sample.ready.into(), 0.0, MINUTE_SECONDS) >= 0.0
        {
            self.alerts.push(QueueAlert::NoConsumer);
        }
        if usage_ratio >= NEAR_LIMIT_USAGE_RATIO {
            self.alerts.push(QueueAlert::NearLimit { usage_ratio });
        }
    }

    /// Whether the queue has no consumer and no dead-letter target. This distinguishes a dead-letter queue from a
    /// work queue that is the dead-letter target of a retry queue.
    pub fn is_terminal(&self) -> bool {
        self.consumer_count == 0 && self.queue.get_record().settings.dead_letters == DeadLetterTarget::None
    }

    /// Used for dead-letter queues, which are expected to have no consumer.
    pub fn suppress_no_consumer_alert(&mut self) {
        self.alerts.retain(|alert| !matches!(alert, QueueAlert::NoConsumer));
    }

    /// Returns the messages pushed per second in the last minute.
    pub fn get_push_rate(&self) -> f64 {
        self.trend.get_rate(|sample| sample.pushed, 0.0, MINUTE_SECONDS)
    }

    /// Returns the messages processed per second in the last minute.
    pub fn get_process_rate(&self) -> f64 {
        self.trend.get_rate(|sample| sample.processed, 0.0, MINUTE_SECONDS)
    }

    pub fn render_badges(&self) -> Markup {
        html! {
            @if self.queue.get_record().settings.paused { span.badge { "Paused" } }
            @for alert in &self.alerts {
                span.badge.(alert.get_color_class()) title=(alert.format_description()) { (alert.format_label()) }
            }
        }
    }
}
