//! The heading, buttons and tabs that all pages of a queue share.

use maud::{Markup, html};
use serde_json::json;
use siding::internal::wire::NewMessage;
use siding_core::engine::QueueHandle;

use crate::{
    console::{
        api_call::ApiCall,
        fields::render_message_fields,
        layout::Page,
        queue_status::QueueStatus,
        request::{PageRequest, format_queue_path},
        widgets::render_label_with_count,
    },
    error::Result,
    util::url::escape_url_component,
};

/// Returns the status of the queue in the path of `request`.
pub async fn load_queue_status(request: &PageRequest) -> Result<QueueStatus> {
    let queue = request.find_queue().await?;
    let mut status = QueueStatus::load_status(&request.state, &queue).await?;
    let dead_letters_to_queue =
        |source: &QueueHandle| source.get_dead_letter_queue().is_some_and(|target| target.get_id() == queue.get_id());
    if status.is_terminal()
        && !status.alerts.is_empty()
        && request.state.engine.list_queues(Some(queue.get_app())).iter().any(dead_letters_to_queue)
    {
        status.suppress_no_consumer_alert();
    }
    Ok(status)
}

struct Tab {
    label: &'static str,
    subpath: &'static str,
    count: Option<u64>,
}

/// Returns a page with `content` below the queue's heading and tabs. `current_tab` is the label of the selected tab.
pub fn build_queue_page(request: &PageRequest, status: &QueueStatus, current_tab: &str, content: Markup) -> Page {
    let QueueStatus { queue, counts, .. } = status;
    let tabs = [
        Tab { label: "Activity", subpath: "", count: None },
        Tab { label: "Messages", subpath: "/messages", count: Some(counts.get_total()) },
        Tab { label: "Dead letters", subpath: "/dead", count: Some(counts.dead) },
        Tab { label: "Settings", subpath: "/settings", count: None },
        Tab { label: "Connect", subpath: "/connect", count: None },
    ];
    debug_assert!(tabs.iter().any(|tab| tab.label == current_tab), "unknown tab {current_tab:?}");
    let app_url = request.build_url(&format!("/?app={}", escape_url_component(queue.get_app())));
    let content = html! {
        header.heading {
            div {
                a.muted href=(app_url) { (queue.get_app()) " /" }
                .titled { h1 { (queue.get_name()) } span #badges data-live { (status.render_badges()) } }
            }
            .actions { (render_actions(request, queue)) }
        }
        nav #tabs .tabs aria-label="Queue" data-live {
            @for Tab { label, subpath, count } in tabs {
                @let url = request.build_url(&format_queue_path(queue, subpath));
                a href=(url) aria-current=[(label == current_tab).then_some("page")] {
                    @if let Some(count) = count { (render_label_with_count(label, count)) } @else { (label) }
                }
            }
        }
        (content)
    };
    Page::new(format!("{} · {current_tab}", queue.get_name()), content)
}

fn render_actions(request: &PageRequest, queue: &QueueHandle) -> Markup {
    let build_url = |subpath| request.build_api_url(&format_queue_path(queue, subpath));
    let is_paused = queue.get_record().settings.paused;
    let push_call = ApiCall::new("POST", build_url("/messages"), "Message pushed");
    let push_fields = render_message_fields("messages.0.", &NewMessage::default());
    let pause_message = if is_paused { "Deliveries resumed" } else { "Deliveries paused" };
    let pause_call = ApiCall::new("PATCH", build_url(""), pause_message).with_body(json!({ "paused": !is_paused }));
    let purge_call = ApiCall::new("POST", build_url("/purge"), "Purged {count}").with_confirmation(
        queue.get_name(),
        "All ready and delayed messages will be permanently deleted. Messages in progress and dead letters are kept.",
    );
    html! {
        (push_call.render_dialog("Push a message", "Push", push_fields))
        span #pause-toggle data-live { (pause_call.render_button(if is_paused { "Resume" } else { "Pause" })) }
        (purge_call.render_button("Purge"))
    }
}
