//! Amazon Web Services protocols. The modules at this level (Signature Version 4, the JSON and Query codecs, and errors)
//! are independent of any service, and take a [`ServiceMetadata`] where services differ.

mod error;
mod json;
mod output;
mod query;
mod signature;
pub mod sqs;
mod xml;

use axum::http::HeaderMap;

use self::error::AwsError;

/// The header that selects the action of a JSON request.
const TARGET_HEADER: &str = "x-amz-target";

/// The constants that distinguish one service's requests and responses from another's.
struct ServiceMetadata {
    /// The service name in a credential scope.
    signing_name: &'static str,
    xml_namespace: &'static str,
    /// The namespace of the service's own error shapes in JSON.
    json_namespace: &'static str,
    /// The actions whose Query response has no `Result` element.
    actions_without_result: &'static [&'static str],
    /// Builds the error for a Query parameter that is not UTF-8.
    build_encoding_error: fn(String) -> AwsError,
}

/// The encoding of a request and its response.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Json,
    Query,
}

impl Protocol {
    fn from_headers(headers: &HeaderMap) -> Self {
        if headers.contains_key(TARGET_HEADER) { Self::Json } else { Self::Query }
    }

    fn get_content_type(self) -> &'static str {
        match self {
            Self::Json => "application/x-amz-json-1.0",
            Self::Query => "text/xml",
        }
    }
}
