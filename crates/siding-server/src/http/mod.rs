//! Code shared by the HTTP adapters and the console: body limits, long polling, authentication and error responses.

pub mod body;
pub mod delivery;
pub mod error;
pub mod json;
pub mod response;

use std::sync::{Arc, atomic::AtomicUsize};

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, request::Parts},
};
use siding::{Message, internal::trace};
use siding_core::engine::Engine;

use crate::{
    auth::{Authenticator, principal::Principal, request::check_same_origin},
    config::ServerAddresses,
    error::{Result, ServiceError},
    util::shutdown::ShutdownHandle,
};

/// The state that every HTTP request needs, whichever adapter serves it.
pub struct HttpContext {
    engine: Engine,
    pub authenticator: Arc<Authenticator>,
    pub addresses: Arc<ServerAddresses>,
    shutdown: ShutdownHandle,
    /// The total size of the request bodies that are being read.
    buffered_bytes: AtomicUsize,
}

impl HttpContext {
    pub fn new(
        engine: Engine,
        authenticator: Arc<Authenticator>,
        addresses: Arc<ServerAddresses>,
        shutdown: ShutdownHandle,
    ) -> Self {
        Self { engine, authenticator, addresses, shutdown, buffered_bytes: AtomicUsize::new(0) }
    }
}

/// Refuses a cross-site request, updates the catalog cache, then authenticates. Extract it only once per request.
impl<S: AsRef<HttpContext> + Send + Sync> FromRequestParts<Arc<S>> for Principal {
    type Rejection = ServiceError;

    async fn from_request_parts(request: &mut Parts, state: &Arc<S>) -> Result<Self> {
        let context: &HttpContext = S::as_ref(state);
        check_same_origin(request)?;
        context.engine.ensure_catalog_current().await?;
        context.authenticator.authenticate_request(request)
    }
}

/// Copies the trace context in the request `headers` to `message`, unless `message` already has one.
pub fn add_trace_context(mut message: Message, headers: &HeaderMap) -> Message {
    let parent_header = trace::HEADERS[0];
    if !headers.contains_key(parent_header) || message.content.get_header(parent_header).is_some() {
        return message;
    }
    for name in trace::HEADERS {
        if let Some(value) = headers.get(name).and_then(|value| value.to_str().ok()) {
            message = message.header(name, value);
        }
    }
    message
}
