//! A queue's dead letters, grouped by error.

use std::{cmp::Reverse, collections::BTreeMap};

use maud::{Markup, html};
use serde_json::json;
use siding::{Filter, Selection, StoredMessage, Timestamp};
use siding_core::engine::{QueueHandle, Search};

use super::{
    messages::{self, MAX_ERROR_PREVIEW_CHARS},
    queue::{build_queue_page, load_queue_status},
};
use crate::{
    console::{
        api_call::ApiCall,
        format::{format_count, format_integer, truncate_text},
        layout::Page,
        request::{PageRequest, format_queue_path},
        widgets::{self, render_numeric_cell, render_relative_time},
    },
    error::Result,
};

/// Grouping reads each dead letter, so this limit bounds the cost of a page.
const MAX_GROUPED_MESSAGES: usize = 5000;
const MAX_SHOWN_GROUPS: usize = 12;

/// The calls that replay and discard one set of dead letters.
pub struct DeadLetterCalls {
    pub replay: ApiCall,
    pub discard: ApiCall,
}

impl DeadLetterCalls {
    /// Returns calls with no request body. `description` names the dead letters in the discard confirmation.
    pub fn new(request: &PageRequest, queue: &QueueHandle, description: &str) -> Self {
        let url = request.build_api_url(&format_queue_path(queue, "/dead"));
        Self {
            replay: ApiCall::new("POST", format!("{url}/replay"), "Replayed {count}"),
            discard: ApiCall::new("POST", format!("{url}/discard"), "Discarded {count}")
                .with_confirmation(queue.get_name(), format!("{description} will be permanently deleted.")),
        }
    }

    pub fn map_calls(self, transform: impl Fn(ApiCall) -> ApiCall) -> Self {
        Self { replay: transform(self.replay), discard: transform(self.discard) }
    }

    fn with_filter(self, filter: &Filter) -> Self {
        self.map_calls(|call| call.with_body(json!(Selection::Matching(filter.clone()))))
    }

    fn render_buttons(&self, label_suffix: &str) -> Markup {
        html! {
            (self.replay.render_button(&format!("Replay{label_suffix}")))
            (self.discard.render_button(&format!("Discard{label_suffix}")))
        }
    }
}

pub async fn list_dead_letters(request: PageRequest) -> Result<Page> {
    let status = load_queue_status(&request).await?;
    let queue = &status.queue;
    if status.counts.dead == 0 {
        return Ok(build_queue_page(&request, &status, "Dead letters", render_empty_state(queue)));
    }
    let filter = messages::build_filter(&request);
    let is_filtered = filter != Filter::default();
    let error_groups = if is_filtered || request.get_query_parameter("after").is_some() {
        html! {}
    } else {
        let oldest = queue.browse_dead_letters(Search { limit: MAX_GROUPED_MESSAGES, ..Search::default() }).await?;
        render_error_groups(&request, queue, &oldest)
    };
    let results = messages::fetch_results(&request, |search| queue.browse_dead_letters(search)).await?;
    let headings = ["", "Dead letter", "#Deliveries", "#Dead-lettered"];
    let render_cells = |message: &StoredMessage| {
        let delivery_count = message.death().map_or(0, |death| death.deliveries);
        html! {
            td.selection-cell { input type="checkbox" name="selected" value=(message.id) aria-label="Select"; }
            (messages::render_preview_cell(&request, message))
            (render_numeric_cell("Deliveries", &format_integer(delivery_count.into())))
            td.numeric data-label="Dead-lettered" { (render_relative_time(&request, message.enqueued_at)) }
        }
    };
    let selection_calls =
        DeadLetterCalls::new(&request, queue, "The selected dead letters").map_calls(ApiCall::with_selection);
    let description =
        if is_filtered { "Every dead letter that matches, shown or not," } else { "Every dead letter of this queue" };
    let filter_calls = DeadLetterCalls::new(&request, queue, description).with_filter(&filter);
    let content = html! {
        (error_groups)
        @if let Some(error) = &filter.error {
            .notice {
                b { "Filtered by error. " } a href=(request.build_list_url("error", None)) { "Show all" }
                pre { (error) }
            }
        }
        .toolbar {
            .actions {
                label.button { input #select-all type="checkbox"; "Select shown" }
                (selection_calls.render_buttons(" selected"))
                (filter_calls.render_buttons(if is_filtered { " all that match" } else { " all" }))
            }
            (widgets::render_search_box(&request, "text", messages::SEARCH_LABEL))
        }
        (messages::render_results(&request, &results, &headings, render_cells, "No dead letters."))
    };
    Ok(build_queue_page(&request, &status, "Dead letters", content))
}

fn render_empty_state(queue: &QueueHandle) -> Markup {
    let hint = if queue.get_dead_letter_queue().is_some() {
        "A message is dead-lettered when it is rejected or exceeds the redelivery limit."
    } else {
        "This queue has no dead-letter queue. Its settings determine how failed messages are handled."
    };
    html! { #no-dead-letters data-live { (widgets::render_empty_state("No dead letters", html! { p { (hint) } })) } }
}

#[derive(Default)]
struct ErrorGroup {
    count: u64,
    latest_time: Timestamp,
}

/// Renders the most frequent errors in `dead_letters`.
fn render_error_groups(request: &PageRequest, queue: &QueueHandle, dead_letters: &siding::Page) -> Markup {
    let mut groups_by_error = BTreeMap::<&str, ErrorGroup>::new();
    for message in &dead_letters.messages {
        let group = groups_by_error.entry(message.get_last_error().unwrap_or_default()).or_default();
        group.count += 1;
        group.latest_time = group.latest_time.max(message.enqueued_at);
    }
    let mut groups = Vec::from_iter(groups_by_error);
    groups.sort_by_key(|(_, group)| Reverse(group.count));
    let message_count = dead_letters.messages.len();
    let omitted_count = groups.len().saturating_sub(MAX_SHOWN_GROUPS);
    let rows = html! {
        @for (error, group) in groups.iter().take(MAX_SHOWN_GROUPS) {
            @let filter = Filter::default().error(*error);
            @let calls = DeadLetterCalls::new(request, queue, "Every dead letter with this error").with_filter(&filter);
            tr {
                td.primary-cell.preview {
                    a href=(request.build_list_url("error", Some(*error))) {
                        code {
                            @if error.is_empty() { "No error was recorded" }
                            @else { (truncate_text(error, MAX_ERROR_PREVIEW_CHARS)) }
                        }
                    }
                }
                td.ratio-bar { progress value=(group.count) max=(message_count) aria-hidden="true" {} }
                (render_numeric_cell("Count", &format_integer(group.count)))
                td.numeric data-label="Latest" { (render_relative_time(request, group.latest_time)) }
                td.buttons { (calls.render_buttons("")) }
            }
        }
    };
    html! {
        section #groups .card.flush {
            (widgets::render_table(&["Error", "", "#Count", "#Latest", ""], rows))
            @if omitted_count > 0 {
                p.table-note { "And " (format_count(omitted_count as u64, "less frequent error")) "." }
            }
            @if dead_letters.next.is_some() {
                p.table-note {
                    "These counts are of the oldest " (format_integer(message_count as u64))
                    " dead letters. Replay and discard apply to every dead letter with the error."
                }
            }
        }
    }
}
