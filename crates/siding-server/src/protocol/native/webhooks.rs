//! A queue's webhook.

use std::sync::Arc;

use axum::{Json, http::StatusCode};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    NativeState,
    extract::{AuthorizedAdminApp, AuthorizedApp, JsonBody},
};
use crate::{
    error::Result,
    service::webhooks::{WebhookSpec, build_missing_webhook_error},
};

pub fn build_routes() -> OpenApiRouter<Arc<NativeState>> {
    OpenApiRouter::new().routes(routes!(show_webhook, set_webhook, delete_webhook)).routes(routes!(resume_webhook))
}

/// Shows a queue's webhook, including whether it is paused. Only the admin receives the full URL
/// and the secret.
#[utoipa::path(get, path = "/v1/apps/{app}/queues/{queue}/webhook", responses((status = 200, description = "The webhook", body = WebhookSpec)))]
async fn show_webhook(target: AuthorizedApp) -> Result<Json<WebhookSpec>> {
    target.principal.authorize_secrets(&target.app)?;
    let webhook = target
        .state
        .webhooks
        .find_webhook(&target.app, &target.resource_name)
        .ok_or_else(|| build_missing_webhook_error(&target.app, &target.resource_name))?;
    Ok(Json(webhook.to_view(&target.principal)))
}

/// Creates or replaces the webhook that posts a queue's messages to a URL. It resumes a paused webhook, unless
/// `paused` is true.
#[utoipa::path(put, path = "/v1/apps/{app}/queues/{queue}/webhook", request_body = WebhookSpec, responses((status = 200, description = "The webhook", body = WebhookSpec)))]
async fn set_webhook(
    AuthorizedAdminApp(target): AuthorizedAdminApp,
    JsonBody(mut spec): JsonBody<WebhookSpec>,
) -> Result<Json<WebhookSpec>> {
    spec.paused.get_or_insert(false);
    target.state.webhooks.set_webhook(&target.app, &target.resource_name, &spec).await.map(Json)
}

/// Deletes a queue's webhook.
#[utoipa::path(delete, path = "/v1/apps/{app}/queues/{queue}/webhook", responses((status = 204, description = "Removed")))]
async fn delete_webhook(AuthorizedAdminApp(target): AuthorizedAdminApp) -> Result<StatusCode> {
    target.state.webhooks.remove_webhook(&target.app, &target.resource_name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resumes a webhook that is paused, for example after a 410 response.
#[utoipa::path(post, path = "/v1/apps/{app}/queues/{queue}/webhook/resume", responses((status = 204, description = "Resumed")))]
async fn resume_webhook(AuthorizedAdminApp(target): AuthorizedAdminApp) -> Result<StatusCode> {
    target.state.webhooks.resume_webhook(&target.app, &target.resource_name).await?;
    Ok(StatusCode::NO_CONTENT)
}
