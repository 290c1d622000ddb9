//! Converts SDK errors to [`siding::Error`].

use aws_sdk_sqs::{
    error::{ProvideErrorMetadata, SdkError},
    types::BatchResultErrorEntry,
};
use siding::Error;

/// The `expect` message for SDK builders, which fail only if a required field is unset.
pub const REQUIRED_FIELDS_ARE_SET: &str = "every required field is set";

/// Error codes that SQS reports as sender faults although a retry can succeed. Throttling codes are retryable too.
const RETRYABLE_ERROR_CODES: [&str; 5] =
    ["OverLimit", "QueueDeletedRecently", "PurgeQueueInProgress", "ExpiredToken", "RequestExpired"];

/// Maps an SQS error code to an error. `default_variant` wraps the codes that have no specific mapping.
fn convert_error_code(code: &str, message: Option<&str>, default_variant: fn(String) -> Error) -> Error {
    let description = format!("{code}: {}", message.unwrap_or("the SQS response has no error message"));
    match code.trim_start_matches("AWS.SimpleQueueService.") {
        "NonExistentQueue" | "QueueDoesNotExist" => Error::NoSuchQueue(None),
        "ReceiptHandleIsInvalid" => Error::InvalidReceipt,
        "MessageNotInflight" => Error::LeaseEnded,
        code if code.contains("Throttl") || RETRYABLE_ERROR_CODES.contains(&code) => Error::Unavailable(description),
        code if code.contains("AccessDenied") => Error::Denied(description),
        _ => default_variant(description),
    }
}

/// Converts the failure of a whole request, by its error code if it has one and otherwise by its HTTP status.
pub fn convert_sdk_error<E: ProvideErrorMetadata + std::error::Error + 'static>(error: SdkError<E>) -> Error {
    let default_variant = match error.raw_response().map(|response| response.status().as_u16()) {
        Some(401 | 403) => Error::Denied,
        Some(400..500) => Error::Invalid,
        _ => Error::Unavailable,
    };
    match error.code() {
        Some(code) => convert_error_code(code, error.message(), default_variant),
        None => default_variant(format_error_chain(&error)),
    }
}

/// The SDK's top-level message is generic ("dispatch failure"), so the cause is in the sources.
fn format_error_chain(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Converts the failure of one entry of a batch request.
pub fn convert_entry_error(entry: &BatchResultErrorEntry) -> Error {
    let default_variant = if entry.sender_fault { Error::Invalid } else { Error::Unavailable };
    convert_error_code(entry.code(), entry.message(), default_variant)
}

pub fn build_missing_field_error(field_name: &str) -> Error {
    Error::Invalid(format!("the SQS response has no {field_name}"))
}
