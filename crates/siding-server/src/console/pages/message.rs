//! The page of one message or dead letter.

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use serde_json::json;
use siding::{Error, MessageState, StoredMessage};
use siding_core::engine::QueueHandle;

use super::{
    dead_letters::DeadLetterCalls,
    messages::render_state_badge,
    queue::{build_queue_page, load_queue_status},
};
use crate::{
    console::{
        api_call::ApiCall,
        body::{MAX_SHOWN_BYTES, render_body},
        fields::build_body_field,
        layout::Page,
        request::{PageRequest, format_queue_path},
        widgets::{self, render_card, render_property},
    },
    error::Result,
    util::units::format_bytes,
};

/// A larger body would make the page slow to load and the `textarea` slow to edit.
const MAX_EDITABLE_BYTES: usize = 1 << 20;

/// Returns the message in `queue` that the path parameter `id` identifies.
async fn find_message(request: &PageRequest, queue: &QueueHandle) -> Result<StoredMessage> {
    let id = request.get_path_parameter("id").parse()?;
    Ok(queue.get_message(id).await?.ok_or_else(|| Error::from_missing_message(id, queue.get_name()))?)
}

pub async fn download_body(request: PageRequest) -> Result<Response> {
    let queue = request.find_queue().await?;
    let message = find_message(&request, &queue).await?;
    let content_disposition = format!("attachment; filename=\"{}\"", message.id);
    Ok(([(header::CONTENT_DISPOSITION, content_disposition)], message.body().clone()).into_response())
}

pub async fn show_message(request: PageRequest) -> Result<Page> {
    let status = load_queue_status(&request).await?;
    let queue = &status.queue;
    let message = find_message(&request, queue).await?;
    let delete_call = ApiCall::new("DELETE", request.build_api_url(&request.path), "Message deleted")
        .with_confirmation(queue.get_name(), "This message will be permanently deleted.")
        .with_redirect(request.build_url(&format_queue_path(queue, "/messages")));
    let actions =
        html! { @if message.state != MessageState::InFlight { (delete_call.render_button("Delete message")) } };
    Ok(build_queue_page(&request, &status, "Messages", render_details(&request, queue, &message, actions)))
}

pub async fn show_dead_letter(request: PageRequest) -> Result<Page> {
    let status = load_queue_status(&request).await?;
    let queue = &status.queue;
    let dead_letter_queue = queue
        .get_dead_letter_queue()
        .ok_or_else(|| Error::from_missing_dead_letter(request.get_path_parameter("id"), queue.get_name()))?;
    let message = find_message(&request, &dead_letter_queue).await?;
    let list_url = request.build_url(&format_queue_path(queue, "/dead"));
    let calls = DeadLetterCalls::new(&request, queue, "This dead letter")
        .map_calls(|call| call.with_body(json!({ "ids": [message.id] })).with_redirect(list_url.clone()));
    let edit_url = request.build_api_url(&format!("{}/replay", request.path));
    let edit_call = ApiCall::new("POST", edit_url, "Replayed with the new body").with_redirect(list_url);
    let actions = html! {
        (calls.replay.render_button("Replay"))
        @if message.body().len() <= MAX_EDITABLE_BYTES {
            (edit_call.render_dialog("Edit and replay", "Replay", html! { (build_body_field("", message.body())) }))
        }
        (calls.discard.render_button("Discard"))
    };
    let content = render_details(&request, &dead_letter_queue, &message, actions);
    Ok(build_queue_page(&request, &status, "Dead letters", content))
}

/// Renders `message`, which is stored in `queue`. For a dead letter, `queue` is the dead-letter queue.
fn render_details(request: &PageRequest, queue: &QueueHandle, message: &StoredMessage, actions: Markup) -> Markup {
    let body = render_body(message.body());
    let body_size = message.body().len();
    let download_url = request.build_url(&format_queue_path(queue, &format!("/messages/{}/body", message.id)));
    let body_content = html! {
        (widgets::render_copyable_block(body.markup))
        p.muted {
            (body.format_name) ", " (format_bytes(body_size as u64))
            @if body_size > MAX_SHOWN_BYTES { ", truncated to the first " (format_bytes(MAX_SHOWN_BYTES as u64)) }
            ". " a href=(download_url) { "Download" }
        }
    };
    let headers = html! {
        @if message.get_headers().is_empty() { p.muted { "None." } }
        dl.properties {
            @for (name, value) in message.get_headers() { (render_property(name, html! { code { (value) } })) }
        }
    };
    let delivery = html! { dl.properties { (render_delivery_state(request, message)) (render_push_options(message)) } };
    html! {
        .toolbar { code.identifier { (message.id) } .actions { (actions) } }
        @if let Some(error) = message.get_last_error() { .notice.bad { b { "Last error" } pre { (error) } } }
        .two-columns.with-sidebar {
            div { (render_card("Body", body_content)) (render_card("Headers", headers)) }
            (render_card("Delivery", delivery))
        }
    }
}

/// For a dead letter, the counts and times are those from its source queue.
fn render_delivery_state(request: &PageRequest, message: &StoredMessage) -> Markup {
    let due_label = if message.state == MessageState::InFlight { "Lease expires" } else { "Due" };
    let death = message.death();
    let times = [
        ("Pushed", Some(death.map_or(message.enqueued_at, |death| death.enqueued_at))),
        ("First delivered", death.map_or(message.first_delivered_at, |death| death.first_delivered_at)),
        ("Dead-lettered", death.map(|death| death.died_at)),
        (due_label, message.due_at),
        ("Expires", message.expires_at),
    ];
    html! {
        @if let Some(death) = death {
            @let source_link = widgets::render_queue_link(request, request.get_path_parameter("app"), &death.queue);
            (render_property("Source queue", source_link))
            (render_property("Reason", death.reason.as_str()))
            (render_property("Deliveries", death.deliveries))
        } @else {
            (render_property("State", render_state_badge(message.state)))
            (render_property("Deliveries", message.delivery_state.deliveries))
            (render_property("Failures", message.delivery_state.failures))
        }
        @for (label, time) in times {
            @if let Some(time) = time { (render_property(label, widgets::render_relative_time(request, time))) }
        }
    }
}

fn render_push_options(message: &StoredMessage) -> Markup {
    let meta = message.get_meta();
    html! {
        (render_property("Priority", message.priority))
        @if let Some(group) = message.get_group() { (render_property("Group", group)) }
        @if let Some(key) = &meta.key {
            (render_property(key.get_label(), key.as_str()))
        }
        @if let Some(route) = &meta.route {
            @let exchange = if route.exchange.is_empty() { "The default exchange" } else { route.exchange.as_str() };
            (render_property("Exchange", exchange))
            (render_property("Routing key", route.keys.join(", ")))
        }
        @if message.transient { (render_property("Durability", "Transient: lost on restart")) }
    }
}
