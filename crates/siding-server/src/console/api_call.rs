//! Buttons and forms. Each carries the description of a native API call, which `console.js` sends.

use maud::{Markup, html};
use serde::Serialize;
use serde_json::Value;

/// Serialized into the `data-call` attribute, so `console.js` depends on the field names.
///
/// In `url` and `redirect_url`, `{name}` is replaced with the value of the form field `name`.
#[derive(Default, Serialize)]
pub struct ApiCall {
    method: &'static str,
    url: String,
    /// The request body, into which the form's fields are merged.
    body: Option<Value>,
    /// `{count}` is replaced with the message count in the response.
    success_message: &'static str,
    /// The page to open after success. If it is `None`, the current page is reloaded.
    redirect_url: Option<String>,
    confirmation: Option<Confirmation>,
    /// Whether the request body is the ids of the selected messages.
    uses_selection: bool,
}

#[derive(Serialize)]
struct Confirmation {
    /// The text that the user must type to confirm the call.
    name: String,
    warning: String,
}

impl ApiCall {
    pub fn new(method: &'static str, url: String, success_message: &'static str) -> Self {
        Self { method, url, success_message, ..Self::default() }
    }

    pub fn with_body(self, body: Value) -> Self {
        Self { body: Some(body), ..self }
    }

    pub fn with_redirect(self, url: String) -> Self {
        Self { redirect_url: Some(url), ..self }
    }

    /// Shows `warning` and requires the user to type `name` before the call is sent.
    pub fn with_confirmation(self, name: &str, warning: impl Into<String>) -> Self {
        Self { confirmation: Some(Confirmation { name: name.to_owned(), warning: warning.into() }), ..self }
    }

    pub fn with_selection(self) -> Self {
        Self { uses_selection: true, ..self }
    }

    fn to_json(&self) -> String {
        serde_json::to_string(self).expect("an API call contains only JSON-serializable values")
    }

    pub fn render_button(&self, label: &str) -> Markup {
        html! {
            button.danger[self.confirmation.is_some()] type="button" data-call=(self.to_json())
                data-for-selection[self.uses_selection] disabled[self.uses_selection] { (label) }
        }
    }

    pub fn render_form(&self, submit_label: &str, fields: Markup) -> Markup {
        html! {
            form data-call=(self.to_json()) autocomplete="off" {
                (fields)
                p.form-error role="alert" {}
                footer {
                    button type="button" data-close { "Cancel" }
                    button.primary type="submit" { (submit_label) }
                }
            }
        }
    }

    /// Renders a dialog that contains the form, and a button labelled `title` that opens it.
    pub fn render_dialog(&self, title: &str, submit_label: &str, fields: Markup) -> Markup {
        let form = self.render_form(submit_label, html! { .fields { (fields) } });
        html! {
            button type="button" data-open { (title) }
            dialog aria-label=(title) { h2 { (title) } (form) }
        }
    }
}
