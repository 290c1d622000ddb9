//! Building responses.

use axum::{
    body::Body,
    http::{HeaderValue, header},
    response::Response,
};

pub fn build_response(content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
