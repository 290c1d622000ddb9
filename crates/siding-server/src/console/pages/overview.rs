//! The overview: store health, totals and the table of queues.

use std::cmp::Reverse;

use foldhash::HashSet;
use maud::{Markup, html};
use siding::Counts;
use siding_core::engine::QueueHandle;

use crate::{
    auth::principal::Principal,
    console::{
        api_call::ApiCall,
        chart::render_sparkline,
        fields::{Field, FieldKind, render_app_field},
        format::{format_compact_number, format_count, format_integer, format_seconds},
        layout::Page,
        queue_status::QueueStatus,
        request::{PageRequest, format_queue_path},
        snippets::render_snippet_card,
        widgets::{self, render_label_with_count, render_tile},
    },
    error::Result,
    util::units::format_bytes,
};

/// Further apps get no link, and are found with the filter.
const MAX_APP_LINKS: usize = 12;

/// A numeric column of the queue table.
struct Column {
    /// The value of the query parameter `sort`.
    key: &'static str,
    label: &'static str,
    get_value: fn(&QueueStatus) -> f64,
    format_value: fn(f64) -> String,
}

impl Column {
    const fn new_count(key: &'static str, label: &'static str, get_value: fn(&QueueStatus) -> f64) -> Self {
        Self { key, label, get_value, format_value: |value| format_integer(value as u64) }
    }
}

const COLUMNS: [Column; 8] = [
    Column::new_count("ready", "Ready", |status| status.counts.ready as f64),
    Column::new_count("in_flight", "In progress", |status| status.counts.in_flight as f64),
    Column::new_count("delayed", "Delayed", |status| status.counts.delayed as f64),
    Column::new_count("dead", "Dead", |status| status.counts.dead as f64),
    Column {
        key: "oldest",
        label: "Oldest",
        get_value: |status| status.counts.oldest_ready.unwrap_or_default().as_secs_f64(),
        format_value: format_age,
    },
    Column { key: "in", label: "In/s", get_value: QueueStatus::get_push_rate, format_value: format_compact_number },
    Column {
        key: "out",
        label: "Out/s",
        get_value: QueueStatus::get_process_rate,
        format_value: format_compact_number,
    },
    Column::new_count("consumers", "Consumers", |status| status.consumer_count as f64),
];

fn format_age(seconds: f64) -> String {
    if seconds > 0.0 { format_seconds(seconds.ceil()) } else { "–".to_owned() }
}

pub async fn show_overview(request: PageRequest) -> Result<Page> {
    let app = request.get_query_parameter("app").or(request.principal.get_confined_app());
    if let Some(app) = app {
        request.principal.authorize_app(app)?;
    }
    let queues = request.state.engine.list_queues(app);
    let statuses = match &request.catalog_error {
        Some(error) => Err(error.clone()),
        None => QueueStatus::load_statuses(&request.state, &queues).await,
    };
    let queue_section = match statuses {
        Ok(_) if queues.is_empty() => {
            render_getting_started(&request, app.unwrap_or(request.principal.get_default_app()))
        }
        Ok(statuses) => render_queues(&request, &queues, statuses),
        // The error is shown inline, so that the page still reports the health of the store.
        Err(error) => html! { p #store-error .notice.bad.capitalized data-live { (error) } },
    };
    let content = html! {
        header.heading {
            div { h1 { "Queues" } (render_health(&request)) }
            .actions { (render_create_dialog(&request)) }
        }
        (render_app_links(&request))
        (queue_section)
    };
    Ok(Page::new("Queues", content))
}

fn render_health(request: &PageRequest) -> Markup {
    let health = request.state.engine.get_health();
    html! {
        ul #health .health data-live {
            li {
                @if let Some(error) = &health.error {
                    // The error can contain host names and file paths, so only the admin sees it.
                    span.badge.bad { "Store failing" @if request.is_admin() { ": " (error) } }
                } @else if let Some(limit) = health.reached_limit {
                    span.badge.bad { "Refusing pushes: " (limit) }
                } @else {
                    span.badge.good { "Healthy" }
                }
            }
            @if !matches!(request.principal, Principal::Login(_)) {
                li { "Store " b { (health.kind) } }
                li { "Memory " b { (format_bytes(health.memory_bytes)) } }
                @if let Some(bytes) = health.free_disk_bytes { li { "Free disk " b { (format_bytes(bytes)) } } }
            }
        }
    }
}

/// For the admin, the form provisions a queue with a login. For other principals, it only creates the queue.
fn render_create_dialog(request: &PageRequest) -> Markup {
    let queue_path = "/apps/{app}/queues/{name}";
    let call;
    let name_field;
    if request.is_admin() {
        call = ApiCall::new("POST", request.build_api_url("/apps/{app}/queues"), "Queue created");
        name_field =
            Field::new(FieldKind::Text, "name", "Name").hint("A dead-letter queue and a login are also created.");
    } else {
        call = ApiCall::new("PUT", request.build_api_url(queue_path), "Queue created");
        name_field = Field::new(FieldKind::PathParameter, "name", "Name");
    }
    let fields = html! { (render_app_field(request)) (name_field.required()) };
    call.with_redirect(request.build_url(queue_path)).render_dialog("New queue", "Create", fields)
}

fn render_app_links(request: &PageRequest) -> Markup {
    let apps = request.state.apps.list_apps(&request.principal);
    let current_app = request.get_query_parameter("app");
    let mut options = vec![("", "All apps")];
    for (index, app) in apps.iter().enumerate() {
        if index < MAX_APP_LINKS || current_app == Some(app.as_str()) {
            options.push((app.as_str(), app.as_str()));
        }
    }
    html! {
        @if apps.len() > 1 {
            .toolbar {
                (widgets::render_choice_links(request, "app", options))
                @if apps.len() > MAX_APP_LINKS {
                    span.muted { (format_count(apps.len() as u64, "app")) " in total. The filter covers all of them." }
                }
            }
        }
    }
}

fn render_getting_started(request: &PageRequest, app: &str) -> Markup {
    let hint = html! { p { "Run this code to create a queue and push a message." } };
    html! {
        #getting-started data-live {
            (widgets::render_empty_state("No queues yet", hint))
            (render_snippet_card(request, "Push a first message", app, "orders", None))
        }
    }
}

/// Renders the totals, and the table of the queues that the query parameters `show` and `filter` select.
fn render_queues(request: &PageRequest, queues: &[QueueHandle], statuses: Vec<QueueStatus>) -> Markup {
    // Dead-letter queues are listed separately, because their counts appear in the rows of their source queues.
    let dead_letter_queue_ids: HashSet<_> =
        queues.iter().filter_map(|queue| Some(queue.get_dead_letter_queue()?.get_id())).collect();
    let (mut dead_letter_queues, work_queues): (Vec<_>, Vec<_>) = statuses
        .into_iter()
        .partition(|status| dead_letter_queue_ids.contains(&status.queue.get_id()) && status.is_terminal());
    dead_letter_queues.iter_mut().for_each(QueueStatus::suppress_no_consumer_alert);
    let alerting_queues: Vec<_> = work_queues.iter().filter(|status| !status.alerts.is_empty()).collect();
    let view_options = [
        ("all", render_label_with_count("All", work_queues.len() as u64)),
        ("trouble", render_label_with_count("With alerts", alerting_queues.len() as u64)),
        ("dead", render_label_with_count("Dead-letter queues", dead_letter_queues.len() as u64)),
    ];
    let mut rows = match request.get_query_parameter("show") {
        Some("trouble") => alerting_queues,
        Some("dead") => dead_letter_queues.iter().collect(),
        _ => work_queues.iter().collect(),
    };
    if let Some(text) = request.get_query_parameter("filter").map(str::to_lowercase) {
        rows.retain(|status| {
            [status.queue.get_app(), status.queue.get_name()].iter().any(|name| name.to_lowercase().contains(&text))
        });
    }
    let dead_letter_count = dead_letter_queues.iter().map(|status| status.counts.get_total()).sum();
    html! {
        (render_totals(&work_queues, dead_letter_count))
        .toolbar {
            #views data-live { (widgets::render_choice_links(request, "show", view_options)) }
            (widgets::render_search_box(request, "filter", "Filter by queue or app"))
        }
        section #queues .card.flush data-live { (render_queue_table(request, rows)) }
    }
}

fn render_totals(statuses: &[QueueStatus], dead_letter_count: u64) -> Markup {
    let mut counts = Counts::default();
    counts.ready = statuses.iter().map(|status| status.counts.ready).sum();
    counts.in_flight = statuses.iter().map(|status| status.counts.in_flight).sum();
    counts.delayed = statuses.iter().map(|status| status.counts.delayed).sum();
    counts.bytes = statuses.iter().map(|status| status.counts.bytes).sum();
    counts.dead = dead_letter_count;
    counts.oldest_ready = statuses.iter().filter_map(|status| status.counts.oldest_ready).max();
    let consumer_count = statuses.iter().map(|status| status.consumer_count).sum();
    let push_rate = statuses.iter().map(QueueStatus::get_push_rate).sum();
    let process_rate = statuses.iter().map(QueueStatus::get_process_rate).sum();
    render_tiles(&counts, consumer_count, push_rate, process_rate)
}

pub fn render_tiles(counts: &Counts, consumer_count: u64, push_rate: f64, process_rate: f64) -> Markup {
    let ready_note = match counts.oldest_ready {
        Some(age) => format!("Oldest {}", format_age(age.as_secs_f64())),
        None => "No backlog".to_owned(),
    };
    let render_rate = |rate| html! { (format_compact_number(rate)) small { "/s" } };
    html! {
        dl #tiles .tiles data-live {
            (render_tile("Ready", "ready", format_integer(counts.ready), ready_note))
            (render_tile("In progress", "in_flight", format_integer(counts.in_flight),
                format_count(consumer_count, "consumer")))
            (render_tile("Delayed", "delayed", format_integer(counts.delayed), "Not yet due"))
            (render_tile("Dead letters", "dead", format_integer(counts.dead), "Not retried"))
            (render_tile("In", "ready", render_rate(push_rate), format!("{} stored", format_bytes(counts.bytes))))
            (render_tile("Out", "in_flight", render_rate(process_rate), "Last minute"))
        }
    }
}

/// Sorts `rows` by the column `sort_key`: numeric columns descending, `name` ascending, and otherwise alerts first.
/// `rows` must be ordered by app and name. The sorts are stable, so that order breaks ties.
fn sort_rows(rows: &mut [&QueueStatus], sort_key: &str) {
    if let Some(column) = COLUMNS.iter().find(|column| column.key == sort_key) {
        // The bit patterns of non-negative floats have the same order as their values.
        rows.sort_by_cached_key(|status| Reverse((column.get_value)(status).abs().to_bits()));
    } else if sort_key != "name" {
        rows.sort_by_key(|status| status.alerts.is_empty());
    }
}

/// The query parameter `sort` is a column key. The prefix `-` reverses the order.
fn render_queue_table(request: &PageRequest, mut rows: Vec<&QueueStatus>) -> Markup {
    let sort_parameter = request.get_query_parameter("sort").unwrap_or_default();
    let sort_key = sort_parameter.trim_start_matches('-');
    let is_reversed = sort_parameter.starts_with('-');
    sort_rows(&mut rows, sort_key);
    if is_reversed {
        rows.reverse();
    }
    let render_heading = |key: &str, label: &str| {
        let is_numeric = key != "name";
        let order = if is_numeric == is_reversed { "ascending" } else { "descending" };
        let next_sort_parameter = if sort_parameter == key { format!("-{key}") } else { key.to_owned() };
        html! {
            th.numeric[is_numeric] aria-sort=[(sort_key == key).then_some(order)] {
                a href=(request.build_list_url("sort", Some(&next_sort_parameter))) { (label) }
            }
        }
    };
    let page = widgets::paginate_items(request, &rows);
    html! {
        table.queues {
            thead { tr {
                (render_heading("name", "Queue"))
                @for column in &COLUMNS { (render_heading(column.key, column.label)) }
                th.trend { "Ready, 10 min" }
            } }
            tbody { @for status in page.items { (render_queue_row(request, status)) } }
        }
        @if page.items.is_empty() { p.table-note { "No queue matches." } }
        (page.pager)
    }
}

fn render_queue_row(request: &PageRequest, status: &QueueStatus) -> Markup {
    let queue = &status.queue;
    html! {
        tr.(status.alerts.first().map_or("neutral", |alert| alert.get_color_class())) {
            td.primary-cell {
                (widgets::render_queue_link(request, queue.get_app(), queue.get_name())) (status.render_badges())
            }
            @for column in &COLUMNS {
                @let text = (column.format_value)((column.get_value)(status));
                @if column.key == "dead" && status.counts.dead > 0 {
                    td.numeric data-label=(column.label) {
                        a.dead-letter-link href=(request.build_url(&format_queue_path(queue, "/dead"))) { (text) }
                    }
                } @else { (widgets::render_numeric_cell(column.label, &text)) }
            }
            td.trend { (render_sparkline(&status.trend)) }
        }
    }
}
