//! Caches.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    NativeState,
    extract::{AuthorizedAdminApp, AuthorizedApp, JsonBody},
};
use crate::{
    auth::principal::Principal,
    error::{Result, ServiceError},
    service::caches::{CacheView, NewCache},
};

pub fn build_routes() -> OpenApiRouter<Arc<NativeState>> {
    OpenApiRouter::new()
        .routes(routes!(list_all_caches))
        .routes(routes!(list_caches, create_cache))
        .routes(routes!(show_cache, delete_cache))
        .routes(routes!(rotate_cache_password))
}

/// Lists the caches that the principal can access.
#[utoipa::path(get, path = "/v1/caches", responses((status = 200, description = "The caches", body = Vec<CacheView>)))]
async fn list_all_caches(State(state): State<Arc<NativeState>>, principal: Principal) -> Result<Json<Vec<CacheView>>> {
    principal.authorize_secrets(principal.get_default_app())?;
    Ok(Json(state.caches.list_cache_views(principal.get_confined_app()).await))
}

/// Lists an app's caches.
#[utoipa::path(get, path = "/v1/apps/{app}/caches", responses((status = 200, description = "The caches", body = Vec<CacheView>)))]
async fn list_caches(target: AuthorizedApp) -> Result<Json<Vec<CacheView>>> {
    target.principal.authorize_secrets(&target.app)?;
    target.state.apps.require_app(&target.app)?;
    Ok(Json(target.state.caches.list_cache_views(Some(&target.app)).await))
}

/// Creates a cache on the node that receives the request, and responds once the cache is ready.
#[utoipa::path(post, path = "/v1/apps/{app}/caches", request_body = NewCache, responses((status = 201, description = "The cache", body = CacheView)))]
async fn create_cache(
    AuthorizedAdminApp(target): AuthorizedAdminApp,
    JsonBody(request): JsonBody<NewCache>,
) -> Result<(StatusCode, Json<CacheView>)> {
    // Runs in a separate task, so that a client disconnect cannot cancel it and leave a partially created cache.
    let creation_task = tokio::spawn(async move { target.state.caches.create_cache(&target.app, &request).await });
    let cache = creation_task.await.map_err(ServiceError::unavailable)??;
    Ok((StatusCode::CREATED, Json(cache)))
}

/// Shows a cache's state and resource usage.
#[utoipa::path(get, path = "/v1/apps/{app}/caches/{cache}", responses((status = 200, description = "The cache", body = CacheView)))]
async fn show_cache(target: AuthorizedApp) -> Result<Json<CacheView>> {
    target.principal.authorize_secrets(&target.app)?;
    target.state.caches.get_cache_view(&target.app, &target.resource_name).await.map(Json)
}

/// Stops a cache, and removes its files and its password.
#[utoipa::path(delete, path = "/v1/apps/{app}/caches/{cache}", responses((status = 204, description = "Deleted")))]
async fn delete_cache(AuthorizedAdminApp(target): AuthorizedAdminApp) -> Result<StatusCode> {
    target.state.caches.delete_cache(&target.app, &target.resource_name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Replaces a cache's password. Its contents and open connections are kept.
#[utoipa::path(post, path = "/v1/apps/{app}/caches/{cache}/rotate-password", responses((status = 204, description = "Rotated")))]
async fn rotate_cache_password(AuthorizedAdminApp(target): AuthorizedAdminApp) -> Result<StatusCode> {
    target.state.caches.rotate_cache_password(&target.app, &target.resource_name).await?;
    Ok(StatusCode::NO_CONTENT)
}
