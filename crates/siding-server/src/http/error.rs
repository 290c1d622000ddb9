//! The HTTP status and body of a [`ServiceError`].

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use siding::internal::wire::Problem;

use crate::error::{ErrorKind, ServiceError};

pub fn get_http_status(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::Invalid | ErrorKind::Unsupported => StatusCode::BAD_REQUEST,
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::Forbidden => StatusCode::FORBIDDEN,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::AlreadyExists | ErrorKind::Conflict | ErrorKind::Locked => StatusCode::CONFLICT,
        ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::Full => StatusCode::INSUFFICIENT_STORAGE,
        ErrorKind::RequestTimeout => StatusCode::REQUEST_TIMEOUT,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// Returns the `code` of an error that does not come from the engine.
fn get_error_code(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Invalid | ErrorKind::Unsupported | ErrorKind::RequestTimeout => "invalid",
        ErrorKind::Unauthenticated | ErrorKind::Forbidden => "denied",
        ErrorKind::NotFound => "not_found",
        ErrorKind::AlreadyExists => "exists",
        ErrorKind::Conflict | ErrorKind::Locked => "conflict",
        ErrorKind::TooLarge => "too_large",
        ErrorKind::Full => "full",
        ErrorKind::Unavailable => "unavailable",
    }
}

fn build_error_response(status: StatusCode, body: impl serde::Serialize) -> Response {
    let mut response = (status, Json(body)).into_response();
    if status == StatusCode::UNAUTHORIZED {
        // Not `Basic`, which would make a browser prompt for a password over the console.
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    } else if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(1));
    }
    response
}

/// Builds a response whose body has only the field `error`, as the simple routes return it.
pub fn build_plain_error_response(status: StatusCode, message: &str) -> Response {
    build_error_response(status, serde_json::json!({ "error": message }))
}

impl IntoResponse for ServiceError {
    fn into_response(self) -> Response {
        let mut problem = match self.engine_error {
            Some(error) => Problem::from(*error),
            None => Problem { code: get_error_code(self.kind).to_owned(), ..Problem::default() },
        };
        problem.error = self.message;
        // A client rebuilds the message of most other codes from the code alone, which would lose the location.
        if self.has_location && self.kind != ErrorKind::Unavailable {
            problem.code = "invalid".to_owned();
        }
        build_error_response(get_http_status(self.kind), problem)
    }
}
