//! The native API, under `/v1`. Its OpenAPI document is generated from its handlers.

mod admin;
mod caches;
mod extract;
mod messages;
mod openapi;
mod queues;
mod validation;
mod webhooks;

use std::sync::{Arc, LazyLock};

use axum::{Router, middleware::from_fn_with_state, routing::get};
use bytes::Bytes;
use siding_core::engine::Engine;
use utoipa_axum::router::OpenApiRouter;

use crate::{
    auth::principal::Principal,
    http::{HttpContext, response::build_response},
    service::{
        apps::AppService, backup::BackupService, caches::CacheService, environment::EnvironmentService,
        export::ExportService, import::ImportService, logins::LoginService, provisioning::ProvisioningService,
        topology::TopologyService, webhooks::WebhookService,
    },
    util::json::to_json,
};

/// The state of the native API.
pub struct NativeState {
    pub engine: Engine,
    pub http: Arc<HttpContext>,
    pub apps: Arc<AppService>,
    pub logins: Arc<LoginService>,
    pub topology: Arc<TopologyService>,
    pub webhooks: Arc<WebhookService>,
    pub caches: Arc<CacheService>,
    pub provisioning: Arc<ProvisioningService>,
    pub environment: EnvironmentService,
    pub export: ExportService,
    pub import: ImportService,
    pub backup: BackupService,
}

impl AsRef<HttpContext> for NativeState {
    fn as_ref(&self) -> &HttpContext {
        &self.http
    }
}

pub fn build_routes() -> Router<Arc<NativeState>> {
    let (router, operations) = OpenApiRouter::new()
        .merge(queues::build_routes())
        .merge(messages::build_routes())
        .merge(webhooks::build_routes())
        .merge(admin::build_routes())
        .merge(caches::build_routes())
        .split_for_parts();
    let route_inputs = validation::list_route_inputs(&operations);
    let router = router.route_layer(from_fn_with_state(route_inputs, validation::refuse_undeclared_input));
    // Built on first use, to keep startup fast.
    let document = Arc::new(LazyLock::new(move || Bytes::from(to_json(&openapi::build_document(operations)))));
    router.route(
        "/v1/openapi.json",
        get(async move |_: Principal| build_response("application/json", Bytes::clone(&document))),
    )
}
