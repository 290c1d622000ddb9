//! Exports queue counts, counters and store health as Prometheus metrics.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text},
    metrics::{
        MetricType,
        counter::ConstCounter,
        gauge::ConstGauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::{Activity, Engine, QueueHandle};
use crate::{Counts, store::Health};

type CounterGetter = fn(&Activity) -> u64;

/// The name, help text and getter of each counter.
const COUNTERS: [(&str, &str, CounterGetter); 8] = [
    ("siding_pushed", "Messages stored", |activity| activity.pushed),
    ("siding_refused", "Pushes refused at a limit", |activity| activity.refused),
    ("siding_delivered", "Deliveries", |activity| activity.delivered),
    ("siding_processed", "Messages deleted by a consumer", |activity| activity.processed),
    ("siding_errors", "Deliveries that failed, were rejected or reached lease expiry", |activity| activity.errors),
    ("siding_retries", "Failures that led to a redelivery", |activity| activity.retries),
    ("siding_dead", "Messages dead-lettered", |activity| activity.dead),
    ("siding_expired", "Messages that expired or were dropped from a full queue", |activity| activity.expired),
];

/// Creates a histogram of handler durations in seconds, with buckets from 1 millisecond to 17 minutes.
pub fn create_duration_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 11))
}

impl QueueHandle {
    /// Returns the histogram in which this queue's workers record handler durations. Clones share it.
    pub fn get_handler_durations(&self) -> Histogram {
        self.core.handler_durations.get_or_init(create_duration_histogram).clone()
    }
}

impl Engine {
    /// Builds a Prometheus collector for `queues`, and for the store if `includes_store`.
    pub async fn build_metrics_collector(&self, queues: Vec<QueueHandle>, includes_store: bool) -> Box<dyn Collector> {
        // During an outage the other metrics are still reported, `siding_store_up` among them.
        let counts = self.count_messages(&queues).await.unwrap_or_else(|error| {
            tracing::debug!(%error, "omitting queue counts from the metrics");
            Vec::new()
        });
        Box::new(MetricsSnapshot { queues, counts, health: includes_store.then(|| self.get_health()) })
    }

    /// Renders the metrics of every queue and of the store in the OpenMetrics text format.
    pub async fn render_metrics(&self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(self.build_metrics_collector(self.list_queues(None), true).await);
        let mut output = String::new();
        text::encode(&mut output, &registry).expect("writing to a String cannot fail");
        output
    }
}

#[derive(Debug)]
struct MetricsSnapshot {
    queues: Vec<QueueHandle>,
    /// One for each queue, or empty if the store is unavailable.
    counts: Vec<Counts>,
    health: Option<Health>,
}

impl MetricsSnapshot {
    /// Encodes one metric family, with a series for each queue for which `get_metric` returns a value.
    fn encode_queue_family<M: EncodeMetric>(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        name: &str,
        help: &str,
        metric_type: MetricType,
        get_metric: impl Fn(&QueueHandle, Option<&Counts>) -> Option<M>,
    ) -> fmt::Result {
        let mut family = encoder.encode_descriptor(name, help, None, metric_type)?;
        for (index, queue) in self.queues.iter().enumerate() {
            if let Some(metric) = get_metric(queue, self.counts.get(index)) {
                metric.encode(family.encode_family(&[("app", queue.get_app()), ("queue", queue.get_name())])?)?;
            }
        }
        Ok(())
    }

    fn encode_message_counts(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let mut family = encoder.encode_descriptor("siding_messages", "Messages by state", None, MetricType::Gauge)?;
        for (queue, counts) in self.queues.iter().zip(&self.counts) {
            let states = [
                ("ready", counts.ready),
                ("delayed", counts.delayed),
                ("in_flight", counts.in_flight),
                ("dead", counts.dead),
            ];
            for (state, count) in states {
                let labels = [("app", queue.get_app()), ("queue", queue.get_name()), ("state", state)];
                ConstGauge::new(count).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}

fn encode_store_health(encoder: &mut DescriptorEncoder<'_>, health: &Health) -> fmt::Result {
    let gauges = [
        ("siding_store_up", "Whether the store is available", Some(health.error.is_none().into())),
        ("siding_store_refusing", "Whether every push is being refused", Some(health.reached_limit.is_some().into())),
        ("siding_store_memory_bytes", "Memory used by messages and their index", Some(health.memory_bytes)),
        ("siding_store_free_disk_bytes", "Free space on the store's disk", health.free_disk_bytes),
    ];
    for (name, help, value) in gauges {
        if let Some(value) = value {
            ConstGauge::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Gauge)?)?;
        }
    }
    Ok(())
}

impl Collector for MetricsSnapshot {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let encoder = &mut encoder;
        self.encode_message_counts(encoder)?;
        self.encode_queue_family(
            encoder,
            "siding_stored_bytes",
            "Total size of the stored messages",
            MetricType::Gauge,
            |_, counts| Some(ConstGauge::new(counts?.bytes)),
        )?;
        self.encode_queue_family(
            encoder,
            "siding_oldest_ready_seconds",
            "Age of the oldest ready message",
            MetricType::Gauge,
            |_, counts| Some(ConstGauge::new(counts?.oldest_ready.unwrap_or_default().as_secs_f64())),
        )?;
        self.encode_queue_family(
            encoder,
            "siding_consumers",
            "Workers, subscriptions and waiting reserves",
            MetricType::Gauge,
            |queue, _| Some(ConstGauge::new(queue.get_activity().consumers)),
        )?;
        for (name, help, get_counter) in COUNTERS {
            self.encode_queue_family(encoder, name, help, MetricType::Counter, |queue, _| {
                Some(ConstCounter::new(get_counter(&queue.get_activity())))
            })?;
        }
        self.encode_queue_family(
            encoder,
            "siding_handler_duration_seconds",
            "Duration of handler calls",
            MetricType::Histogram,
            |queue, _| queue.core.handler_durations.get().cloned(),
        )?;
        if let Some(health) = &self.health {
            encode_store_health(encoder, health)?;
        }
        Ok(())
    }
}
