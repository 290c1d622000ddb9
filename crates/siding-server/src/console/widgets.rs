//! HTML components that several pages use.

use maud::{Markup, Render, html};
use siding::Timestamp;

use super::{
    format::{format_integer, format_seconds},
    request::{PageRequest, format_resource_path},
};

pub const ROWS_PER_PAGE: usize = 50;
pub const SECRET_MASK: &str = "••••••••••••";

/// Renders `time` relative to now, with the exact time as a tooltip.
pub fn render_relative_time(request: &PageRequest, time: Timestamp) -> Markup {
    let now = request.state.engine.now();
    let offset = format_seconds(now.duration_since(time).max(time.duration_since(now)).as_secs() as f64);
    html! { time datetime=(time) title=(time) { @if time > now { "in " (offset) } @else { (offset) " ago" } } }
}

/// Renders a right-aligned table cell. Zero values are dimmed.
pub fn render_numeric_cell(label: &str, text: &str) -> Markup {
    html! { td.numeric.zero[matches!(text, "0" | "–")] data-label=(label) { (text) } }
}

pub fn render_label_with_count(label: &str, count: u64) -> Markup {
    html! { (label) span.count { (format_integer(count)) } }
}

pub fn render_tile(label: &str, color_class: &str, value: impl Render, note: impl Render) -> Markup {
    html! { .tile { dt { i.swatch.(color_class) {} (label) } dd.value { (value) } dd.note { (note) } } }
}

/// Renders one entry of a `dl.properties` list.
pub fn render_property(label: &str, value: impl Render) -> Markup {
    html! { div { dt { (label) } dd { (value) } } }
}

pub fn render_card(title: &str, content: Markup) -> Markup {
    html! { section.card { h2 { (title) } (content) } }
}

pub fn render_empty_state(title: &str, content: Markup) -> Markup {
    html! { section.card.empty { h2 { (title) } (content) } }
}

/// Renders a table. The prefix `#` marks an element of `headings` as the heading of a numeric column.
pub fn render_table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        table {
            thead { tr {
                @for heading in headings { th.numeric[heading.starts_with('#')] { (heading.trim_start_matches('#')) } }
            } }
            tbody { (rows) }
        }
    }
}

pub fn render_queue_link(request: &PageRequest, app: &str, queue_name: &str) -> Markup {
    let url = request.build_url(&format_resource_path(app, "queues", queue_name));
    html! { a.name href=(url) { span.muted { (app) " / " } (queue_name) } }
}

/// Renders a link for each value and label in `options`, which sets the query parameter `name` to that value.
/// The first option is the default, so its link removes the parameter.
pub fn render_choice_links<'a>(
    request: &PageRequest,
    name: &str,
    options: impl IntoIterator<Item = (&'a str, impl Render)>,
) -> Markup {
    html! {
        nav.choices aria-label=(name) {
            @for (index, (value, label)) in options.into_iter().enumerate() {
                @let is_current = request.get_query_parameter(name).map_or(index == 0, |current| current == value);
                @let url = request.build_list_url(name, (index > 0).then_some(value));
                a href=(url) aria-current=[is_current.then_some("true")] { (label) }
            }
        }
    }
}

/// Renders a search box for the query parameter `name`.
pub fn render_search_box(request: &PageRequest, name: &str, label: &str) -> Markup {
    html! {
        form.search role="search" {
            input type="search" name=(name) value=[request.get_query_parameter(name)] placeholder=(label)
                aria-label=(label);
        }
    }
}

pub struct ListPage<'a, T> {
    pub items: &'a [T],
    /// The links to the previous and next pages. Empty if there is only one page.
    pub pager: Markup,
}

/// Returns the page of `items` that the query parameter `page` selects, clamped to the valid range.
pub fn paginate_items<'a, T>(request: &PageRequest, items: &'a [T]) -> ListPage<'a, T> {
    let page_count = items.len().div_ceil(ROWS_PER_PAGE).max(1);
    let requested_page = request.get_query_parameter("page").and_then(|text| text.parse().ok());
    let page_number = requested_page.unwrap_or(1).clamp(1, page_count);
    let start = (page_number - 1) * ROWS_PER_PAGE;
    let end = (start + ROWS_PER_PAGE).min(items.len());
    let render_link = |page_number: usize, label| {
        html! { a.button href=(request.build_list_url("page", Some(&page_number.to_string()))) { (label) } }
    };
    let pager = html! {
        @if page_count > 1 {
            footer.pager {
                span {
                    (format_integer(start as u64 + 1)) "–" (format_integer(end as u64))
                    " of " (format_integer(items.len() as u64))
                }
                @if page_number > 1 { (render_link(page_number - 1, "Previous")) }
                @if page_number < page_count { (render_link(page_number + 1, "Next")) }
            }
        }
    };
    ListPage { items: &items[start..end], pager }
}

/// Renders the requested page of `items` as a table, or `empty_state` if `items` is empty.
pub fn render_paginated_table<T>(
    request: &PageRequest,
    items: &[T],
    headings: &[&str],
    render_cells: impl Fn(&T) -> Markup,
    empty_state: Markup,
) -> Markup {
    if items.is_empty() {
        return empty_state;
    }
    let page = paginate_items(request, items);
    let rows = html! { @for item in page.items { tr { (render_cells(item)) } } };
    html! { section.card.flush { (render_table(headings, rows)) (page.pager) } }
}

/// Returns `secret` if it is present and the query parameter `reveal` is set, and [`SECRET_MASK`] otherwise.
/// The mask is applied on the server, so that the HTML does not contain a hidden secret.
pub fn mask_secret<'a>(request: &PageRequest, secret: Option<&'a str>) -> &'a str {
    match secret {
        Some(secret) if request.get_query_parameter("reveal").is_some() => secret,
        _ => SECRET_MASK,
    }
}

pub fn render_secrets_toggle(request: &PageRequest) -> Markup {
    let is_revealed = request.get_query_parameter("reveal").is_some();
    let url = request.build_url(&request.build_path_and_query(&[("reveal", (!is_revealed).then_some("secrets"))]));
    html! { a.button href=(url) { @if is_revealed { "Hide secrets" } @else { "Show secrets" } } }
}

pub fn render_copyable_block(content: impl Render) -> Markup {
    html! { .copyable { pre tabindex="0" { (content) } button type="button" data-copy { "Copy" } } }
}
