//! The form for a queue's settings.

use maud::{Markup, html};
use serde_json::{Value, json};
use siding_core::engine::QueueHandle;

use super::queue::{build_queue_page, load_queue_status};
use crate::{
    console::{
        api_call::ApiCall,
        fields::{
            Field,
            FieldKind::{self, Checkbox, Megabytes, ModeSelect, Number, Select, Text, VerbatimText},
            render_conditional_fields,
        },
        format::truncate_text,
        layout::Page,
        request::{PageRequest, format_queue_path},
        widgets::render_card,
    },
    error::Result,
};

const NO_LIMIT: &str = "No limit";
const MAX_QUEUE_LIST_CHARS: usize = 1000;

pub async fn show_settings(request: PageRequest) -> Result<Page> {
    let status = load_queue_status(&request).await?;
    let form = SettingsForm { values: json!(status.queue.fetch_settings().await?) };
    let sections = [
        ("Delivery", form.render_delivery_fields()),
        ("Retries", form.render_retry_fields()),
        ("Dead letters", form.render_dead_letter_fields()),
        ("Size and age", form.render_limit_fields()),
    ];
    let cards = html! { @for (title, fields) in sections { (render_card(title, html! { .fields { (fields) } })) } };
    let save_call =
        ApiCall::new("PATCH", request.build_api_url(&format_queue_path(&status.queue, "")), "Settings saved");
    let delete_card = render_delete_card(&request, &status.queue).await;
    let content = html! { .settings { (save_call.render_form("Save settings", cards)) } (delete_card) };
    Ok(build_queue_page(&request, &status, "Settings", content))
}

struct SettingsForm {
    /// The current settings, as the native API serializes them.
    values: Value,
}

impl SettingsForm {
    fn build_field(&self, kind: FieldKind, name: &str, label: &'static str) -> Field {
        Field::new(kind, name, label).value_from(&self.values)
    }

    fn render_delivery_fields(&self) -> Markup {
        let rate_modes = ModeSelect(&[("false", NO_LIMIT), ("true", "Limited")]);
        html! {
            (self.build_field(Number, "max_in_flight", "Max in progress").placeholder(NO_LIMIT)
                .hint("Across all consumers."))
            (self.build_field(Number, "max_in_flight_per_group", "Max in progress per group").placeholder(NO_LIMIT))
            (Field::new(rate_modes, "is_rate_limited", "Rate").value(!self.values["rate"].is_null()))
            (render_conditional_fields("is_rate_limited", "true", html! {
                (self.build_field(Number, "rate.deliveries", "Deliveries").required())
                (self.build_field(Number, "rate.period_seconds", "Sliding window, in seconds").required())
            }))
            (self.build_field(Number, "lease_seconds", "Lease, in seconds").required()
                .hint("How long a reserved message is unavailable to other consumers."))
            (self.build_field(Number, "delay_seconds", "Delay, in seconds").required()
                .hint("The default for messages that specify no delay."))
            (self.build_field(Checkbox, "ordered", "Deliver each group strictly in order")
                .hint("Can be changed only while the queue is empty."))
            (self.build_field(Checkbox, "strict_receipts", "Invalidate a receipt when its lease expires"))
        }
    }

    fn render_retry_fields(&self) -> Markup {
        let backoff_kinds = Select(&[("exponential", "Exponential"), ("constant", "Constant")]);
        html! {
            (self.build_field(Number, "max_redeliveries", "Max redeliveries").placeholder(NO_LIMIT))
            (self.build_field(backoff_kinds, "backoff.kind", "Backoff"))
            (render_conditional_fields("backoff.kind", "exponential", html! {
                (self.build_field(Number, "backoff.first_seconds", "Initial backoff, in seconds").required())
                (self.build_field(Number, "backoff.factor", "Factor").required())
                (self.build_field(Number, "backoff.max_seconds", "Max backoff, in seconds").required())
            }))
            (render_conditional_fields("backoff.kind", "constant", html! {
                (self.build_field(Number, "backoff.delay_seconds", "Backoff, in seconds").required())
            }))
            (self.build_field(Checkbox, "count_every_delivery", "Count every delivery, not only failures"))
        }
    }

    fn render_dead_letter_fields(&self) -> Markup {
        let targets = Select(&[
            ("queue", "A queue"),
            ("exchange", "An exchange"),
            ("none", "None: retry indefinitely"),
            ("discard", "None: discard the message"),
        ]);
        html! {
            (self.build_field(targets, "dead_letters.to", "Target"))
            (render_conditional_fields("dead_letters.to", "queue", html! {
                (self.build_field(Text, "dead_letters.name", "Queue").required())
            }))
            (render_conditional_fields("dead_letters.to", "exchange", html! {
                (self.build_field(VerbatimText, "dead_letters.name", "Exchange").placeholder("The default exchange"))
                (self.build_field(Text, "dead_letters.key", "Routing key").placeholder("The message's routing key"))
                (self.build_field(Checkbox, "discard_unroutable_dead_letters", "Delete dead letters that have no route"))
            }))
            (self.build_field(Checkbox, "dead_letter_dropped", "Dead-letter expired and overflowing messages"))
            (self.build_field(Checkbox, "dead_letters_keep_history", "Preserve the message's age and delivery count"))
        }
    }

    fn render_limit_fields(&self) -> Markup {
        let overflow_policies = Select(&[("refuse", "Refuse the push"), ("drop_oldest", "Drop the oldest")]);
        html! {
            (self.build_field(Number, "max_messages", "Max messages").placeholder(NO_LIMIT))
            (self.build_field(Megabytes, "max_bytes", "Max total size, in MB").placeholder(NO_LIMIT))
            (self.build_field(overflow_policies, "overflow", "When full"))
            (self.build_field(Megabytes, "max_message_bytes", "Max message size, in MB").required())
            (self.build_field(Number, "retention_seconds", "Retention, in seconds").placeholder(NO_LIMIT))
            (self.build_field(Number, "dedupe_window_seconds", "Dedupe window, in seconds").required())
            (self.build_field(Checkbox, "limits_count_in_flight", "Count messages in progress towards the limits"))
            (self.build_field(Checkbox, "expire_in_flight", "Allow messages in progress to expire"))
            (self.build_field(Checkbox, "dedupe_per_group", "Match dedupe keys within a group only"))
        }
    }
}

/// Renders the card that deletes `queue`. The card is omitted if the principal may not delete it.
async fn render_delete_card(request: &PageRequest, queue: &QueueHandle) -> Markup {
    // Without a confirmation argument, this is a dry run that reports what would be deleted.
    let dry_run = request.state.provisioning.remove_queue(&request.principal, queue.get_app(), queue.get_name(), None);
    let Ok(removal) = dry_run.await else {
        return html! {};
    };
    let queue_names: Vec<_> = removal.queues.iter().map(|queue| queue.name.as_str()).collect();
    let queue_list = truncate_text(&queue_names.join(", "), MAX_QUEUE_LIST_CHARS);
    let mut warning = format!("This permanently deletes {queue_list}, including all messages.");
    if let Some(user) = removal.login {
        warning += &format!(" The login {user} is also deleted.");
    }
    let call = ApiCall::new("POST", request.build_api_url(&format_queue_path(queue, "/remove")), "Queue deleted")
        .with_body(json!({ "confirm": queue.get_name() }))
        .with_confirmation(queue.get_name(), &warning)
        .with_redirect(request.build_url("/"));
    render_card("Delete this queue", html! { .toolbar { p.muted { (warning) } (call.render_button("Delete queue")) } })
}
