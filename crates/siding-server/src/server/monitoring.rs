//! `/healthz` and `/metrics`. Both respond while the store is down.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use siding::Siding;
use siding_core::engine::Engine;

use crate::{
    auth::{
        Authenticator,
        principal::Principal,
        request::{check_same_origin, get_bearer_credentials},
    },
    error::Result,
    http::error::build_plain_error_response,
    service::caches::CacheService,
    util::shutdown::ShutdownHandle,
};

/// How long a scrape waits for the catalog cache before it uses a stale one.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(1);

/// The state of the monitoring routes.
pub struct MonitoringState {
    pub engine: Engine,
    pub authenticator: Arc<Authenticator>,
    pub caches: Arc<CacheService>,
    pub shutdown: ShutdownHandle,
}

pub fn build_routes() -> Router<Arc<MonitoringState>> {
    Router::new().route("/healthz", get(get_health)).route("/metrics", get(get_metrics))
}

async fn get_health(State(state): State<Arc<MonitoringState>>) -> Response {
    let health = state.engine.get_health();
    // The cause can name hosts and files, and this route needs no credentials.
    let message = match health.error {
        _ if state.shutdown.token.is_cancelled() => "the server is shutting down",
        Some(_) => "the store is unavailable; a retry may work, and the server's log gives the cause",
        None => {
            return Json(serde_json::json!({ "status": "ok", "refusing_pushes": health.reached_limit }))
                .into_response();
        }
    };
    build_plain_error_response(StatusCode::SERVICE_UNAVAILABLE, message)
}

async fn get_metrics(State(state): State<Arc<MonitoringState>>, request: Parts) -> Result<Response> {
    let catalog_result = tokio::time::timeout(CATALOG_TIMEOUT, state.engine.ensure_catalog_current()).await;
    if !matches!(catalog_result, Ok(Ok(()))) {
        tracing::debug!("serving /metrics from a catalog cache that may be stale");
    }
    let principal = match get_bearer_credentials(&request) {
        Some(bearer) if state.authenticator.is_metrics_token(bearer.token()) => Principal::Admin,
        _ => {
            check_same_origin(&request)?;
            state.authenticator.authenticate_request(&request)?
        }
    };
    let app = principal.get_confined_app();
    let includes_store_metrics = !matches!(principal, Principal::Login(_));
    let mut registry = Registry::default();
    registry.register_collector(
        state.engine.build_metrics_collector(state.engine.list_queues(app), includes_store_metrics).await,
    );
    if principal.get_user().is_some() {
        state.caches.register_cache_metrics(app, &mut registry).await;
    }
    let mut output = String::new();
    encode(&mut output, &registry).expect("writing to a string cannot fail");
    Ok(([(header::CONTENT_TYPE, Siding::METRICS_CONTENT_TYPE)], output).into_response())
}
