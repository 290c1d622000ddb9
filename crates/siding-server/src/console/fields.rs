//! Form fields. The `data-as` attribute of a field selects how `console.js` converts its value to JSON.

use std::fmt::Display;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use maud::{Markup, Render, html};
use serde_json::Value;
use siding::internal::wire::NewMessage;

use super::request::PageRequest;
use crate::util::units;

/// The value and label of each option of a `select` element.
type SelectOptions = &'static [(&'static str, &'static str)];

/// The input element of a field, and its representation in the request body.
#[derive(Clone, Copy)]
pub enum FieldKind {
    Text,
    /// Text that is sent even if it is empty.
    VerbatimText,
    /// Text that is substituted into the URL, and omitted from the request body.
    PathParameter,
    Number,
    /// Entered in megabytes and sent in bytes.
    Megabytes,
    /// Multiline text that is sent even if it is empty.
    MultilineText,
    Json,
    Checkbox,
    Select(SelectOptions),
    /// Controls a [conditional fieldset](render_conditional_fields), and is omitted from the request body.
    ModeSelect(SelectOptions),
}

/// An empty field is omitted from the request body, unless its kind specifies otherwise.
pub struct Field {
    kind: FieldKind,
    /// The path in the request body, such as `rate.deliveries`.
    name: String,
    label: &'static str,
    value: Option<String>,
    hint: Option<&'static str>,
    placeholder: Option<&'static str>,
    is_required: bool,
}

impl Field {
    pub fn new(kind: FieldKind, name: &str, label: &'static str) -> Self {
        Self { kind, name: name.to_owned(), label, value: None, hint: None, placeholder: None, is_required: false }
    }

    pub fn value(self, value: impl Display) -> Self {
        Self { value: Some(value.to_string()), ..self }
    }

    /// Sets the initial value to the member of `document` at the field's path.
    pub fn value_from(self, document: &Value) -> Self {
        let pointer = format!("/{}", self.name.replace('.', "/"));
        let value = match document.pointer(&pointer) {
            None | Some(Value::Null) => None,
            Some(Value::String(text)) => Some(text.clone()),
            Some(Value::Number(number)) => {
                let unit = if matches!(self.kind, FieldKind::Megabytes) { units::MB as f64 } else { 1.0 };
                number.as_f64().map(|number| (number / unit).to_string())
            }
            Some(other) => Some(other.to_string()),
        };
        Self { value, ..self }
    }

    pub fn hint(self, hint: &'static str) -> Self {
        Self { hint: Some(hint), ..self }
    }

    pub fn placeholder(self, placeholder: &'static str) -> Self {
        Self { placeholder: Some(placeholder), ..self }
    }

    pub fn required(self) -> Self {
        Self { is_required: true, ..self }
    }

    fn render_control(&self) -> Markup {
        match self.kind {
            FieldKind::Text => self.render_input("text", "text"),
            FieldKind::VerbatimText => self.render_input("text", "verbatim"),
            FieldKind::PathParameter => self.render_input("text", "omitted"),
            FieldKind::Number => self.render_input("number", "number"),
            FieldKind::Megabytes => self.render_input("number", "megabytes"),
            FieldKind::MultilineText => self.render_text_area(7, "verbatim"),
            FieldKind::Json => self.render_text_area(2, "json"),
            FieldKind::Checkbox => html! {
                input type="checkbox" name=(self.name) data-as="flag" checked[self.value.as_deref() == Some("true")];
            },
            FieldKind::Select(options) => self.render_select(options, "text"),
            FieldKind::ModeSelect(options) => self.render_select(options, "omitted"),
        }
    }

    fn render_input(&self, input_type: &str, encoding: &str) -> Markup {
        let is_number = input_type == "number";
        html! {
            input type=(input_type) name=(self.name) value=[self.value.as_deref()] data-as=(encoding)
                placeholder=[self.placeholder] required[self.is_required] min=[is_number.then_some(0)]
                step=[is_number.then_some("any")] autocapitalize="off" spellcheck="false";
        }
    }

    fn render_text_area(&self, row_count: u32, encoding: &str) -> Markup {
        html! {
            textarea name=(self.name) rows=(row_count) data-as=(encoding) placeholder=[self.placeholder]
                spellcheck="false" {
                // HTML parsers drop a newline that follows `<textarea>`. This one preserves a leading newline.
                "\n" (self.value.as_deref().unwrap_or_default())
            }
        }
    }

    fn render_select(&self, options: SelectOptions, encoding: &str) -> Markup {
        html! {
            select name=(self.name) data-as=(encoding) {
                @for (value, label) in options {
                    option value=(value) selected[self.value.as_deref() == Some(*value)] { (label) }
                }
            }
        }
    }
}

impl Render for Field {
    fn render(&self) -> Markup {
        let is_wide = matches!(self.kind, FieldKind::MultilineText | FieldKind::Json);
        html! {
            label.field.wide[is_wide].flag[matches!(self.kind, FieldKind::Checkbox)] {
                span { (self.label) }
                (self.render_control())
                @if let Some(hint) = self.hint { small { (hint) } }
            }
        }
    }
}

/// Renders `fields`, which are shown and sent only while the field `name` has `value`.
pub fn render_conditional_fields(name: &str, value: &str, fields: Markup) -> Markup {
    html! { fieldset data-when=(name) data-is=(value) { (fields) } }
}

/// Renders the field for the app of a new resource. It is hidden if the principal is restricted to one app.
pub fn render_app_field(request: &PageRequest) -> Markup {
    if let Some(app) = request.principal.get_confined_app() {
        return html! { input type="hidden" name="app" value=(app) data-as="omitted"; };
    }
    let app = request.get_query_parameter("app").unwrap_or(request.principal.get_default_app());
    Field::new(FieldKind::PathParameter, "app", "App").value(app).required().render()
}

/// Builds the field for `body`. It uses base64 if a `textarea` would alter `body`: invalid UTF-8, CR or NUL.
pub fn build_body_field(path_prefix: &str, body: &[u8]) -> Field {
    match std::str::from_utf8(body).ok().filter(|text| !text.contains(['\r', '\0'])) {
        Some(text) => Field::new(FieldKind::MultilineText, &format!("{path_prefix}body"), "Body").value(text),
        None => Field::new(FieldKind::MultilineText, &format!("{path_prefix}body_base64"), "Body, in base64")
            .value(BASE64_STANDARD.encode(body)),
    }
}

/// Renders the fields of `message`, at `path_prefix` in the request body.
pub fn render_message_fields(path_prefix: &str, message: &NewMessage) -> Markup {
    let values = serde_json::json!(message);
    let build_field = |kind, name: &str, label| {
        let field = Field::new(kind, name, label).value_from(&values);
        Field { name: format!("{path_prefix}{name}"), ..field }
    };
    let binary_body = message.body_base64.as_ref().map(|bytes| &bytes.0[..]);
    let body = binary_body.or(message.body.as_deref().map(str::as_bytes)).unwrap_or_default();
    html! {
        (build_body_field(path_prefix, body))
        (build_field(FieldKind::Json, "headers", "Headers, as JSON").placeholder(r#"{"tenant": "acme"}"#))
        (build_field(FieldKind::Number, "priority", "Priority").placeholder("0")
            .hint("0 to 255. Higher priorities are delivered first."))
        (build_field(FieldKind::Number, "delay_seconds", "Delay, in seconds").placeholder("The queue's default"))
        (build_field(FieldKind::Text, "group", "Group")
            .hint("Groups are delivered round-robin, or each in order on an ordered queue."))
        (build_field(FieldKind::Text, "unique_key", "Unique key")
            .hint("The push is a duplicate while a message with this key is in the queue."))
    }
}
