//! Deserializing JSON request bodies.

use axum::body::Body;
use serde::de::DeserializeOwned;
use siding_core::format_serde_error;

use super::{HttpContext, body::read_bytes};
use crate::{
    config::MAX_REQUEST_BYTES,
    error::{Result, ServiceError},
    util::json::{MAX_JSON_OBJECTS, check_json_complexity},
};

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Reads `body` as a JSON object, regardless of the content type. An empty body is an empty object.
pub async fn read_json<T: DeserializeOwned>(context: &HttpContext, body: Body) -> Result<T> {
    let bytes = read_bytes(context, body, MAX_REQUEST_BYTES).await?;
    let text = match bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(&bytes).trim_ascii() {
        [] => b"{}",
        text @ [b'{', ..] => text,
        _ => return Err(ServiceError::invalid("the body must be a JSON object")),
    };
    check_json_complexity(text, MAX_JSON_OBJECTS).map_err(ServiceError::invalid)?;
    deserialize_json(text).map_err(ServiceError::invalid)
}

/// Deserializes `text`. The error is a message for the client that names the invalid field.
pub fn deserialize_json<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    // Path tracking is slow, so it runs only in a second pass after an error.
    serde_json::from_slice(text).map_err(|error| {
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(text)) {
            Err(error_with_path) if error.is_data() => format_serde_error(&error_with_path),
            _ => format!("the body is not valid JSON: {error}"),
        }
    })
}
