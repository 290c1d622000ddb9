//! The list of schedules.

use maud::{Markup, html};
use serde_json::json;
use siding::{Timing, internal::wire::NewMessage, schedule::Schedule};

use crate::{
    console::{
        api_call::ApiCall,
        fields::{Field, FieldKind, render_app_field, render_conditional_fields, render_message_fields},
        layout::Page,
        request::{PageRequest, format_resource_path},
        widgets,
    },
    error::Result,
};

pub async fn list_schedules(request: PageRequest) -> Result<Page> {
    let documents = request.state.engine.list_documents(Schedule::KIND, request.principal.get_confined_app());
    let schedules: Vec<_> = documents
        .iter()
        .filter_map(|document| Some((&document.key.app, document.parse_value::<Schedule>()?)))
        .collect();
    let hint = html! { p { "A schedule pushes a message by cron expression or at a fixed interval." } };
    let table = widgets::render_paginated_table(
        &request,
        &schedules,
        &["Schedule", "Queue", "Timing", "#Last", "#Next", ""],
        |(app, schedule)| render_cells(&request, app, schedule),
        widgets::render_empty_state("No schedules", hint),
    );
    Ok(Page::with_heading(
        "Schedules",
        "Each tick pushes one message, regardless of the number of nodes.",
        render_create_dialog(&request),
        html! { #schedules data-live { (table) } },
    ))
}

fn render_create_dialog(request: &PageRequest) -> Markup {
    let fields = html! {
        (render_app_field(request))
        (Field::new(FieldKind::PathParameter, "name", "Name").required())
        (render_plan_fields(None))
    };
    let call = ApiCall::new("PUT", request.build_api_url("/apps/{app}/schedules/{name}"), "Schedule saved");
    call.render_dialog("New schedule", "Save", fields)
}

/// Renders the fields with the values of `schedule`, or with the defaults if it is `None`.
fn render_plan_fields(schedule: Option<&Schedule>) -> Markup {
    let plan = schedule.map(|schedule| &schedule.plan);
    let values = match plan {
        Some(plan) => json!(plan),
        None => json!({ "timing": { "cron": { "zone": "UTC" } } }),
    };
    let build_field = |kind, name, label| Field::new(kind, name, label).value_from(&values).required();
    let modes = FieldKind::ModeSelect(&[("cron", "By cron"), ("interval", "At an interval")]);
    let current_mode = if values["timing"]["cron"].is_null() { "interval" } else { "cron" };
    html! {
        (build_field(FieldKind::Text, "queue", "Queue"))
        (Field::new(modes, "mode", "Timing").value(current_mode))
        (render_conditional_fields("mode", "cron", html! {
            (build_field(FieldKind::Text, "timing.cron.expression", "Expression").placeholder("30 2 * * *"))
            (build_field(FieldKind::Text, "timing.cron.zone", "Time zone").placeholder("Europe/Paris"))
        }))
        (render_conditional_fields("mode", "interval", html! {
            (build_field(FieldKind::Number, "timing.every_seconds", "Interval, in seconds"))
        }))
        (render_message_fields("message.", plan.map_or(&NewMessage::default(), |plan| &plan.message)))
    }
}

fn render_cells(request: &PageRequest, app: &str, schedule: &Schedule) -> Markup {
    let url = request.build_api_url(&format_resource_path(app, "schedules", &schedule.name));
    // PUT replaces the plan, so the request body starts from it to preserve the values that have no form field.
    // The form supplies the message body.
    let mut base_plan = schedule.plan.clone();
    base_plan.message.body = None;
    base_plan.message.body_base64 = None;
    let edit_call = ApiCall::new("PUT", url.clone(), "Schedule saved").with_body(json!(base_plan));
    let delete_call = ApiCall::new("DELETE", url, "Schedule deleted")
        .with_confirmation(&schedule.name, "The schedule will push no more messages.");
    let render_tick_time = |time: Option<_>| match time {
        Some(time) => widgets::render_relative_time(request, time),
        None => html! { span.muted { "Never" } },
    };
    html! {
        td.primary-cell { span.name { (schedule.name) } }
        td data-label="Queue" { (widgets::render_queue_link(request, app, &schedule.plan.queue)) }
        td data-label="Timing" {
            @match &schedule.plan.timing {
                Timing::Cron { expression, zone } => { code { (expression) } " " span.muted { (zone) } }
                interval => (interval),
            }
        }
        td.numeric data-label="Last" { (render_tick_time(schedule.last_at)) }
        td.numeric data-label="Next" { (render_tick_time(schedule.next_at)) }
        td.buttons {
            (edit_call.render_dialog("Edit", "Save", render_plan_fields(Some(schedule))))
            (delete_call.render_button("Delete"))
        }
    }
}
