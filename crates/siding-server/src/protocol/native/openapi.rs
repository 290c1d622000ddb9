//! Builds the OpenAPI document, adding the parameters, errors and security schemes that all operations share.

use serde_json::{Value, json};
use siding::{MessageId, MessageState, QueueSettings, internal::wire::Problem};
use utoipa::OpenApi;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Siding",
        description = "Queues, messages, dead letters, apps, logins, schedules, webhooks and caches."
    ),
    components(schemas(Problem, QueueSettings, MessageState, MessageId))
)]
struct BaseDocument;

const ERROR_RESPONSES: [(&str, &str); 8] = [
    ("400", "The request is invalid; the error states the cause"),
    ("401", "The credentials are missing or invalid"),
    ("403", "The principal is not authorized for this operation"),
    ("404", "The resource does not exist"),
    ("409", "The resource already exists, or its state does not allow this operation"),
    ("413", "The request or the message is too large"),
    ("503", "The store is unavailable; the request can be retried"),
    ("507", "The queue is full"),
];

pub fn build_document(operations: utoipa::openapi::OpenApi) -> Value {
    let mut document = json!(BaseDocument::openapi().merge_from(operations));
    document["components"]["securitySchemes"] =
        json!({ "token": { "type": "http", "scheme": "bearer" }, "login": { "type": "http", "scheme": "basic" } });
    document["security"] = json!([{ "token": [] }, { "login": [] }, {}]);
    for (path, path_item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (_, operation) in path_item.as_object_mut().into_iter().flatten() {
            add_path_parameters(operation, path);
            add_error_responses(operation);
        }
    }
    document
}

/// Declares the parameters in `path`. utoipa cannot infer them, because handlers use custom extractors.
fn add_path_parameters(operation: &mut Value, path: &str) {
    let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let path_parameters = names.map(|name| {
        let schema = if name == "id" {
            json!({ "type": "string", "format": "uuid" })
        } else {
            json!({ "type": "string", "minLength": 1 })
        };
        json!({ "name": name, "in": "path", "required": true, "schema": schema })
    });
    let query_parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
    operation["parameters"] = path_parameters.chain(query_parameters).collect();
}

fn add_error_responses(operation: &mut Value) {
    for (status, description) in ERROR_RESPONSES {
        let content = json!({ "application/json": { "schema": { "$ref": "#/components/schemas/Problem" } } });
        operation["responses"][status] = json!({ "description": description, "content": content });
    }
}
