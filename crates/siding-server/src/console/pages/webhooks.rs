//! The list of webhooks.

use maud::{Markup, html};
use serde_json::json;
use siding_core::store::DocumentKey;

use crate::{
    console::{
        api_call::ApiCall,
        fields::{Field, FieldKind, render_app_field},
        format::format_integer,
        layout::Page,
        request::{PageRequest, format_resource_path},
        widgets::{self, render_numeric_cell},
    },
    error::Result,
    service::webhooks::{WEBHOOK_KIND, WebhookSpec},
};

pub async fn list_webhooks(request: PageRequest) -> Result<Page> {
    request.principal.authorize_secrets(request.principal.get_default_app())?;
    let documents = request.state.engine.list_documents(WEBHOOK_KIND, request.principal.get_confined_app());
    let webhooks: Vec<_> = documents
        .iter()
        .filter_map(|document| {
            let webhook = request.state.webhooks.find_webhook(&document.key.app, &document.key.name)?;
            Some((&document.key, webhook.to_view(&request.principal)))
        })
        .collect();
    let actions = html! {
        @if request.is_admin() && !webhooks.is_empty() { (widgets::render_secrets_toggle(&request)) }
        @if request.is_admin() { (render_create_dialog(&request)) }
    };
    let hint = html! { p { "The admin can create a webhook, which posts a queue's messages to a URL." } };
    let table = widgets::render_paginated_table(
        &request,
        &webhooks,
        &["Queue", "URL", "Signing secret", "#Delivered", "#Failed", ""],
        |(key, spec)| render_cells(&request, key, spec),
        widgets::render_empty_state("No webhooks", hint),
    );
    let description = "Each message is sent as a signed POST request. A 2xx response deletes the message, 410 pauses \
        the webhook, and any other response causes a retry.";
    Ok(Page::with_heading("Webhooks", description, actions, html! { #webhooks data-live { (table) } }))
}

fn render_create_dialog(request: &PageRequest) -> Markup {
    let fields = html! {
        (render_app_field(request))
        (Field::new(FieldKind::PathParameter, "queue", "Queue").required())
        (render_spec_fields(&WebhookSpec::default()))
    };
    let call = ApiCall::new("PUT", request.build_api_url("/apps/{app}/queues/{queue}/webhook"), "Webhook saved");
    call.render_dialog("New webhook", "Save", fields)
}

fn render_spec_fields(spec: &WebhookSpec) -> Markup {
    let values = json!(spec);
    html! {
        (Field::new(FieldKind::Text, "url", "URL").value_from(&values).required()
            .placeholder("https://example.com/hooks/orders"))
        (Field::new(FieldKind::Text, "secret", "Signing secret").placeholder("whsec_…")
            .hint("If empty, the current secret is kept, or a new one is generated."))
        (Field::new(FieldKind::Number, "concurrency", "Concurrent requests").value_from(&values).placeholder("16"))
        (Field::new(FieldKind::Number, "timeout_seconds", "Timeout, in seconds").value_from(&values).placeholder("15"))
    }
}

fn render_actions(request: &PageRequest, key: &DocumentKey, spec: &WebhookSpec) -> Markup {
    let url = request.build_api_url(&format_resource_path(&key.app, "queues", &key.name)) + "/webhook";
    let resume_call = ApiCall::new("POST", format!("{url}/resume"), "Webhook resumed");
    let edit_call = ApiCall::new("PUT", url.clone(), "Webhook saved");
    let delete_call = ApiCall::new("DELETE", url, "Webhook deleted").with_confirmation(
        &key.name,
        "The webhook and its signing secret will be deleted. Messages stay in the queue for other consumers.",
    );
    html! {
        @if spec.is_paused() { (resume_call.render_button("Resume")) }
        (edit_call.render_dialog("Edit", "Save", render_spec_fields(spec)))
        (delete_call.render_button("Delete"))
    }
}

fn render_cells(request: &PageRequest, key: &DocumentKey, spec: &WebhookSpec) -> Markup {
    let activity =
        request.state.engine.get_queue(&key.app, &key.name).map(|queue| queue.get_activity()).unwrap_or_default();
    html! {
        td.primary-cell {
            (widgets::render_queue_link(request, &key.app, &key.name))
            @if spec.is_paused() { " " span.badge.warning title="A 410 response pauses a webhook." { "Paused" } }
        }
        td.long data-label="URL" { code { (spec.url) } }
        td.long data-label="Signing secret" { code { (widgets::mask_secret(request, spec.secret.as_deref())) } }
        (render_numeric_cell("Delivered", &format_integer(activity.processed)))
        (render_numeric_cell("Failed", &format_integer(activity.errors)))
        td.buttons { @if request.is_admin() { (render_actions(request, key, spec)) } }
    }
}
