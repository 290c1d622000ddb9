//! The message list and its search. Neither leases messages.

use maud::{Markup, html};
use serde::{
    Deserialize,
    de::value::{Error as DeserializeError, StrDeserializer},
};
use siding::{Filter, MessageId, MessageState, StoredMessage};
use siding_core::{engine::Search, format_serde_message};

use super::queue::{build_queue_page, load_queue_status};
use crate::{
    console::{
        body::format_preview,
        format::{format_integer, truncate_text},
        layout::Page,
        request::PageRequest,
        widgets::{self, ROWS_PER_PAGE, render_label_with_count, render_numeric_cell},
    },
    error::{Result, ServiceError},
    util::units::format_bytes,
};

pub const SEARCH_LABEL: &str = "Search bodies and headers";
pub const MAX_ERROR_PREVIEW_CHARS: usize = 200;

pub async fn list_messages(request: PageRequest) -> Result<Page> {
    let status = load_queue_status(&request).await?;
    let results = fetch_results(&request, |search| status.queue.browse_messages(search)).await?;
    let counts = status.counts;
    let state_options = [
        ("", render_label_with_count("All", counts.get_total())),
        ("ready", render_label_with_count(MessageState::Ready.get_label(), counts.ready)),
        ("in_flight", render_label_with_count(MessageState::InFlight.get_label(), counts.in_flight)),
        ("delayed", render_label_with_count(MessageState::Delayed.get_label(), counts.delayed)),
    ];
    let headings = ["Message", "State", "#Deliveries", "#Size", "#Pushed"];
    let render_cells = |message: &StoredMessage| {
        html! {
            (render_preview_cell(&request, message))
            td data-label="State" { (render_state_badge(message.state)) }
            (render_numeric_cell("Deliveries", &format_integer(message.delivery_state.deliveries.into())))
            (render_numeric_cell("Size", &format_bytes(message.body().len() as u64)))
            td.numeric data-label="Pushed" { (widgets::render_relative_time(&request, message.enqueued_at)) }
        }
    };
    let content = html! {
        .toolbar {
            #states data-live { (widgets::render_choice_links(&request, "state", state_options)) }
            (widgets::render_search_box(&request, "text", SEARCH_LABEL))
        }
        (render_results(&request, &results, &headings, render_cells, "No messages."))
    };
    Ok(build_queue_page(&request, &status, "Messages", content))
}

pub fn render_state_badge(state: MessageState) -> Markup {
    html! { span.state { i.swatch.(state) {} (state.get_label()) } }
}

/// Builds a filter from the query parameters `text` and `error`.
pub fn build_filter(request: &PageRequest) -> Filter {
    let mut filter = Filter::default();
    filter.text = request.get_query_parameter("text").map(str::to_owned);
    filter.error = request.get_query_parameter("error").map(str::to_owned);
    filter
}

fn parse_state(text: &str) -> Result<MessageState> {
    MessageState::deserialize(StrDeserializer::<DeserializeError>::new(text))
        .map_err(|error| ServiceError::invalid(format!("query parameter state: {}", format_serde_message(&error))))
}

/// Calls `browse` for the page of messages that the query parameters of `request` select.
pub async fn fetch_results<F>(request: &PageRequest, browse: impl FnOnce(Search) -> F) -> Result<siding::Page>
where
    F: Future<Output = siding::Result<siding::Page>>,
{
    let state = request.get_query_parameter("state").map(parse_state).transpose()?;
    let after = request.get_query_parameter("after").map(str::parse).transpose()?;
    let filter = build_filter(request);
    // A search can be slow, so its first page is empty and has only a cursor. `console.js` then fetches the results
    // incrementally.
    if after.is_none() && filter != Filter::default() {
        let mut page = siding::Page::default();
        page.next = Some(MessageId::default());
        return Ok(page);
    }
    Ok(browse(Search { state, after, limit: ROWS_PER_PAGE, filter }).await?)
}

/// Renders the table cell that links to the page of `message`.
pub fn render_preview_cell(request: &PageRequest, message: &StoredMessage) -> Markup {
    html! {
        td.primary-cell.preview {
            a href={ (request.build_url(&request.path)) "/" (message.id) } { code { (format_preview(message.body())) } }
            @if let Some(error) = message.get_last_error() {
                span.error { (truncate_text(error, MAX_ERROR_PREVIEW_CHARS)) }
            }
        }
    }
}

/// Renders `results` as a table with pagination links. `console.js` continues a search if `data-scanned` is present.
pub fn render_results(
    request: &PageRequest,
    results: &siding::Page,
    headings: &[&str],
    render_cells: impl Fn(&StoredMessage) -> Markup,
    empty_text: &str,
) -> Markup {
    let is_search = build_filter(request) != Filter::default();
    let rows = html! { @for message in &results.messages { tr { (render_cells(message)) } } };
    html! {
        section #results .card.flush data-scanned=[is_search.then_some(results.scanned)] data-batch=(ROWS_PER_PAGE) {
            (widgets::render_table(headings, rows))
            footer.pager {
                span #progress role="status" {
                    @if !is_search && results.messages.is_empty() { (empty_text) }
                    @else if !is_search { "Oldest first. Browsing does not lease messages." }
                }
                button #stop type="button" hidden { "Stop" }
                @if request.get_query_parameter("after").is_some() {
                    a.button href=(request.build_list_url("after", None)) { "First" }
                }
                @if let Some(cursor) = results.next {
                    a #more .button href=(request.build_list_url("after", Some(&cursor.to_string()))) {
                        @if is_search { "Keep searching" } @else { "Next" }
                    }
                }
            }
        }
    }
}
