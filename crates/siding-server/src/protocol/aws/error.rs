//! AWS errors. Each has a JSON shape name and a Query code, and clients read both.

use std::fmt::Display;

use axum::{
    http::{HeaderValue, StatusCode},
    response::Response,
};

use super::{Protocol, ServiceMetadata, xml::escape_xml};
use crate::{
    error::{ErrorKind, ServiceError},
    http::response::build_response,
    util::json::to_json,
};

pub type Result<T, E = AwsError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct AwsError {
    pub status: StatusCode,
    /// The name in the `__type` field of a JSON response.
    pub shape: &'static str,
    /// The Query code.
    pub code: &'static str,
    pub message: String,
}

/// Defines a constructor of [`AwsError`] for each `name: STATUS "shape" "code";`.
macro_rules! define_error_constructors {
    ($($name:ident: $status:ident $shape:literal $code:literal;)*) => {
        impl AwsError {$(
            pub fn $name(message: impl std::fmt::Display) -> Self {
                let status = axum::http::StatusCode::$status;
                Self { status, shape: $shape, code: $code, message: message.to_string() }
            }
        )*}
    };
}
pub(super) use define_error_constructors;

define_error_constructors! {
    invalid_value: BAD_REQUEST "InvalidParameterValueException" "InvalidParameterValue";
    missing_parameter: BAD_REQUEST "MissingRequiredParameterException" "MissingParameter";
    malformed_input: BAD_REQUEST "SerializationException" "MalformedInput";
    invalid_action: BAD_REQUEST "InvalidAction" "InvalidAction";
    missing_action: BAD_REQUEST "MissingAction" "MissingAction";
    access_denied: FORBIDDEN "AccessDeniedException" "AccessDenied";
    missing_authentication_token: FORBIDDEN "MissingAuthenticationTokenException" "MissingAuthenticationToken";
    unrecognized_client: FORBIDDEN "UnrecognizedClientException" "InvalidClientTokenId";
    invalid_signature: FORBIDDEN "InvalidSignatureException" "SignatureDoesNotMatch";
    incomplete_signature: BAD_REQUEST "IncompleteSignatureException" "IncompleteSignature";
    service_unavailable: SERVICE_UNAVAILABLE "ServiceUnavailable" "ServiceUnavailable";
}

impl AwsError {
    pub fn from_missing_parameter(name: &str) -> Self {
        Self::missing_parameter(format_args!("The request must contain the parameter {name}."))
    }

    pub fn from_invalid_parameter(name: &str, reason: impl Display) -> Self {
        Self::invalid_value(format_args!("The value for parameter {name} is invalid. Reason: {reason}."))
    }

    pub fn from_invalid_action(action: &str) -> Self {
        Self::invalid_action(format_args!("The action {action:.80} is not valid for this endpoint."))
    }

    /// Converts `error` by its kind only. Each service has its own codes for engine errors.
    pub fn from_error_kind(error: ServiceError) -> Self {
        match error.kind {
            ErrorKind::Unauthenticated => Self::missing_authentication_token(error),
            ErrorKind::Forbidden => Self::access_denied(error),
            ErrorKind::Unavailable => Self::service_unavailable(error),
            _ => Self::invalid_value(error),
        }
    }

    pub fn is_sender_fault(&self) -> bool {
        !self.status.is_server_error()
    }

    pub(super) fn into_response(self, service: &ServiceMetadata, protocol: Protocol, request_id: &str) -> Response {
        let fault_type = if self.is_sender_fault() { "Sender" } else { "Receiver" };
        let body = match protocol {
            Protocol::Json => self.encode_json(service),
            Protocol::Query => self.encode_xml(service, fault_type, request_id),
        };
        let mut response = build_response(protocol.get_content_type(), body);
        *response.status_mut() = self.status;
        let query_error = HeaderValue::try_from(format!("{};{fault_type}", self.code)).expect("error codes are ASCII");
        response.headers_mut().insert("x-amzn-query-error", query_error);
        response
    }

    fn encode_json(&self, service: &ServiceMetadata) -> Vec<u8> {
        // Amazon's service framework raises these errors, so their shapes are not in the service's namespace.
        let is_framework_error = self.shape.ends_with("Exception") && self.shape != "ResourceNotFoundException";
        let namespace = if is_framework_error { "com.amazon.coral.service" } else { service.json_namespace };
        to_json(&serde_json::json!({ "__type": format!("{namespace}#{}", self.shape), "message": self.message }))
    }

    fn encode_xml(&self, service: &ServiceMetadata, fault_type: &str, request_id: &str) -> Vec<u8> {
        let mut xml = format!(
            "<?xml version=\"1.0\"?><ErrorResponse xmlns=\"{}\"><Error><Type>{fault_type}</Type><Code>{}</Code><Message>",
            service.xml_namespace, self.code
        )
        .into_bytes();
        escape_xml(&self.message, &mut xml);
        xml.extend(format!("</Message><Detail/></Error><RequestId>{request_id}</RequestId></ErrorResponse>").bytes());
        xml
    }
}
