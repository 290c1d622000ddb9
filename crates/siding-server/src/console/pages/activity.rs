//! A queue's main page: alerts, charts, AMQP consumers and bindings.

use maud::{Markup, html};
use serde_json::json;
use siding_core::{engine::QueueHandle, routing::Destination};

use super::{
    overview::render_tiles,
    queue::{build_queue_page, load_queue_status},
};
use crate::{
    console::{
        chart::{Chart, READY_SERIES, Series},
        format::{format_compact_number, format_integer, format_seconds},
        layout::Page,
        request::PageRequest,
        widgets::{ROWS_PER_PAGE, render_choice_links, render_numeric_cell, render_table},
    },
    error::Result,
    service::metrics_history::{DAY_SECONDS, HOUR_SECONDS, QueueTrend, RECENT_SECONDS},
};

struct TimeSpan {
    /// The value of the query parameter `span`.
    key: &'static str,
    label: &'static str,
    seconds: f64,
}

const TIME_SPANS: [TimeSpan; 3] = [
    TimeSpan { key: "recent", label: "10 minutes", seconds: RECENT_SECONDS },
    TimeSpan { key: "hour", label: "Hour", seconds: HOUR_SECONDS },
    TimeSpan { key: "day", label: "Day", seconds: DAY_SECONDS },
];

const CHARTS: [Chart; 3] = [
    Chart {
        title: "Depth",
        format_value: format_compact_number,
        series: &[
            READY_SERIES,
            Series::new("In progress", "in_flight", |trend, age, _| {
                trend.get_value(|sample| sample.in_flight.into(), age)
            }),
            Series::new("Delayed", "delayed", |trend, age, _| trend.get_value(|sample| sample.delayed.into(), age)),
            Series::new("Dead", "dead", |trend, age, _| trend.get_value(|sample| sample.dead.into(), age)),
        ],
    },
    Chart {
        title: "Messages per second",
        format_value: format_compact_number,
        series: &[
            Series::new("In", "ready", |trend, age, step| trend.get_rate(|sample| sample.pushed, age, step)),
            Series::new("Out", "in_flight", |trend, age, step| trend.get_rate(|sample| sample.processed, age, step)),
            Series::new("Failed", "dead", |trend, age, step| trend.get_rate(|sample| sample.errors, age, step)),
        ],
    },
    Chart {
        title: "Wait time",
        format_value: format_seconds,
        series: &[
            Series::new("Oldest ready", "ready", |trend, age, _| {
                trend.get_value(|sample| sample.oldest_seconds.into(), age)
            }),
            Series::new("Mean until delivery", "in_flight", compute_mean_wait_seconds),
        ],
    },
];

/// Returns the mean wait time of the messages first delivered in the `step_seconds` that ended `age_seconds` ago.
fn compute_mean_wait_seconds(trend: &QueueTrend, age_seconds: f64, step_seconds: f64) -> f64 {
    let delivery_count = trend.get_increase(|sample| sample.first_deliveries, age_seconds, step_seconds);
    let total_seconds = trend.get_increase(|sample| sample.waited_seconds, age_seconds, step_seconds);
    if delivery_count > 0.0 { total_seconds / delivery_count } else { 0.0 }
}

pub async fn show_activity(request: PageRequest) -> Result<Page> {
    let status = load_queue_status(&request).await?;
    let span_key = request.get_query_parameter("span");
    let span_seconds = TIME_SPANS.iter().find(|span| Some(span.key) == span_key).unwrap_or(&TIME_SPANS[0]).seconds;
    let content = html! {
        #alerts data-live {
            @for alert in &status.alerts {
                p.notice.(alert.get_color_class()) { b { (alert.format_label()) ". " } (alert.format_description()) }
            }
        }
        (render_tiles(&status.counts, status.consumer_count, status.get_push_rate(), status.get_process_rate()))
        .toolbar {
            (render_choice_links(&request, "span", TIME_SPANS.map(|span| (span.key, span.label))))
            span.muted { "Sampled by this node since it started" }
        }
        #charts .charts data-live { @for chart in &CHARTS { (chart.render_trend(&status.trend, span_seconds)) } }
        #amqp .two-columns data-live { (render_consumers(&request, &status.queue)) (render_bindings(&status.queue)) }
    };
    Ok(build_queue_page(&request, &status, "Activity", content))
}

/// Renders a card with the first [`ROWS_PER_PAGE`] of `items`, or with `empty_text` if there are none.
fn render_truncated_table<T>(
    title: &str,
    empty_text: &str,
    headings: &[&str],
    items: &[T],
    render_cells: impl Fn(&T) -> Markup,
) -> Markup {
    let rows = html! { @for item in items.iter().take(ROWS_PER_PAGE) { tr { (render_cells(item)) } } };
    let omitted_count = items.len().saturating_sub(ROWS_PER_PAGE);
    html! {
        section.card.flush {
            h2 { (title) }
            @if items.is_empty() { p.table-note { (empty_text) } } @else { (render_table(headings, rows)) }
            @if omitted_count > 0 { p.table-note { "And " (format_integer(omitted_count as u64)) " more." } }
        }
    }
}

fn render_consumers(request: &PageRequest, queue: &QueueHandle) -> Markup {
    let consumers = request.state.consumers.list_consumers(queue);
    let headings = ["Tag", "User", "#Prefetch", "#Unacked", "#Priority"];
    let empty_text = "No consumer is connected to this node.";
    render_truncated_table("AMQP consumers", empty_text, &headings, &consumers, |consumer| {
        html! {
            td.primary-cell { code { (consumer.tag) } @if consumer.exclusive { span.badge { "Exclusive" } } }
            td data-label="User" { (consumer.user) }
            (render_numeric_cell("Prefetch", &format_integer(consumer.prefetch.into())))
            (render_numeric_cell("Unacked", &format_integer(consumer.unacked.into())))
            (render_numeric_cell("Priority", &consumer.priority.to_string()))
        }
    })
}

fn render_bindings(queue: &QueueHandle) -> Markup {
    let bindings = queue.get_engine().list_bindings_to(queue.get_app(), &Destination::Queue(queue.get_id()));
    let headings = ["Exchange", "Routing key", "Arguments"];
    let empty_text = "Only the default exchange routes to this queue, with the queue name as the routing key.";
    render_truncated_table("AMQP bindings", empty_text, &headings, &bindings, |binding| {
        html! {
            td.primary-cell { (binding.source) }
            td data-label="Routing key" { code { (binding.key) } }
            td data-label="Arguments" { @if !binding.arguments.is_empty() { code { (json!(binding.arguments)) } } }
        }
    })
}
