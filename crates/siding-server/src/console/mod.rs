//! The web console. Pages are read-only; their buttons and forms call the native API.

mod api_call;
mod assets;
mod body;
mod chart;
mod fields;
mod format;
mod layout;
mod pages;
mod queue_status;
mod request;
mod snippets;
mod widgets;

use std::sync::Arc;

use axum::{
    Router,
    http::{HeaderValue, header},
    middleware::map_response,
    response::Response,
};
use siding_core::engine::Engine;

use crate::{
    http::HttpContext,
    service::{
        apps::AppService, caches::CacheService, consumer_registry::ConsumerRegistry, logins::LoginService,
        metrics_history::MetricsHistory, provisioning::ProvisioningService, webhooks::WebhookService,
    },
};

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

/// The services that the pages read.
pub struct ConsoleState {
    pub engine: Engine,
    pub http: Arc<HttpContext>,
    pub apps: Arc<AppService>,
    pub logins: Arc<LoginService>,
    pub consumers: Arc<ConsumerRegistry>,
    pub webhooks: Arc<WebhookService>,
    pub caches: Arc<CacheService>,
    pub history: Arc<MetricsHistory>,
    pub provisioning: Arc<ProvisioningService>,
}

pub fn build_routes() -> Router<Arc<ConsoleState>> {
    pages::build_routes().merge(assets::build_routes()).route_layer(map_response(add_security_headers))
}

/// Adds each security and caching header that `response` does not already have.
async fn add_security_headers(mut response: Response) -> Response {
    let default_headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    for (name, value) in default_headers {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
