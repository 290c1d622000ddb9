//! Queues and their schedules.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use serde::Deserialize;
use siding::{
    QueueSettings,
    internal::wire::{Affected, QueueList, QueueView},
    schedule::{Plan, Schedule},
};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    NativeState,
    extract::{AuthorizedAdminApp, AuthorizedApp, AuthorizedQueue, JsonBody, Query},
};
use crate::{
    auth::principal::Principal,
    error::{Result, ServiceError},
    service::{
        logins::LoginView,
        provisioning::{
            ProvisionRequest, QuotaLimits, RemovalReport, SettingsPatch, build_full_queue_view, update_queue_settings,
        },
    },
};

pub fn build_routes() -> OpenApiRouter<Arc<NativeState>> {
    OpenApiRouter::new()
        .routes(routes!(list_queues))
        .routes(routes!(provision_queue))
        .routes(routes!(show_queue, declare_queue, update_queue, delete_queue))
        .routes(routes!(remove_queue))
        .routes(routes!(set_quota_limits))
        .routes(routes!(rotate_queue_password))
        .routes(routes!(purge_queue))
        .routes(routes!(list_schedules))
        .routes(routes!(set_schedule, delete_schedule))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListQueuesParameters {
    /// Only the queues of this app. By default, all queues that the principal can access.
    app: Option<String>,
    /// The `next` value of the previous page.
    after: Option<String>,
    /// The page size: 1,000 by default, and 10,000 at most.
    limit: Option<u32>,
}

/// Lists queues with their counts.
#[utoipa::path(get, path = "/v1/queues", params(ListQueuesParameters), responses((status = 200, description = "A page of queues", body = QueueList)))]
async fn list_queues(
    State(state): State<Arc<NativeState>>,
    principal: Principal,
    Query(parameters): Query<ListQueuesParameters>,
) -> Result<Json<QueueList>> {
    let app = parameters.app.as_deref().or(principal.get_confined_app());
    if let Some(app) = app {
        principal.authorize_app(app)?;
    }
    state.apps.require_app(app.unwrap_or(principal.get_default_app()))?;
    // The cursor is the JSON array `[app, name]` of the last queue on the previous page.
    let (previous_app, previous_name): (String, String) = match parameters.after.as_deref() {
        Some(cursor) => serde_json::from_str(cursor).map_err(|_| {
            ServiceError::invalid(format_args!(
                "`after` must be the `next` value of the previous page, and is `{cursor:.200}`"
            ))
        })?,
        None => Default::default(),
    };
    let queues = state.engine.list_queues(app);
    let start_index =
        queues.partition_point(|queue| (queue.get_app(), queue.get_name()) <= (&previous_app, &previous_name));
    let remaining_queues = &queues[start_index..];
    let page_size = parameters.limit.unwrap_or(1000).clamp(1, 10_000) as usize;
    let page = &remaining_queues[..remaining_queues.len().min(page_size)];
    let next = page
        .last()
        .filter(|_| page.len() < remaining_queues.len())
        .map(|last| serde_json::json!([last.get_app(), last.get_name()]).to_string());
    Ok(Json(QueueList { queues: state.provisioning.list_queue_views(page).await?, next }))
}

/// Creates a queue, its dead-letter queue and a login, and the app if it is new.
#[utoipa::path(post, path = "/v1/apps/{app}/queues", request_body = ProvisionRequest, responses((status = 201, description = "The login", body = LoginView)))]
async fn provision_queue(
    AuthorizedAdminApp(target): AuthorizedAdminApp,
    JsonBody(request): JsonBody<ProvisionRequest>,
) -> Result<(StatusCode, Json<LoginView>)> {
    let login = target.state.provisioning.provision_queue(&target.app, &request, None).await?;
    Ok((StatusCode::CREATED, Json(LoginView::with_password(&login))))
}

/// Shows a queue's counts and settings.
#[utoipa::path(get, path = "/v1/apps/{app}/queues/{queue}", responses((status = 200, description = "The queue", body = QueueView)))]
async fn show_queue(target: AuthorizedQueue) -> Result<Json<QueueView>> {
    build_full_queue_view(&target.queue).await.map(Json)
}

/// Creates a queue with these settings, or applies them to the existing queue.
#[utoipa::path(put, path = "/v1/apps/{app}/queues/{queue}", request_body = QueueSettings, responses((status = 200, description = "The queue", body = QueueView)))]
async fn declare_queue(target: AuthorizedApp, JsonBody(patch): JsonBody<SettingsPatch>) -> Result<Json<QueueView>> {
    let queue =
        target.state.provisioning.declare_queue(&target.principal, &target.app, &target.resource_name, &patch).await?;
    build_full_queue_view(&queue).await.map(Json)
}

/// Updates only the settings in the request. `paused` pauses or resumes the queue.
#[utoipa::path(patch, path = "/v1/apps/{app}/queues/{queue}", request_body = QueueSettings, responses((status = 200, description = "The queue", body = QueueView)))]
async fn update_queue(target: AuthorizedQueue, JsonBody(patch): JsonBody<SettingsPatch>) -> Result<Json<QueueView>> {
    update_queue_settings(&target.principal, &target.queue, &patch).await?;
    build_full_queue_view(&target.queue).await.map(Json)
}

/// Deletes one queue and its messages. Its dead-letter queue and its login are kept. Only the admin may delete a
/// provisioned queue or its dead-letter queue.
#[utoipa::path(delete, path = "/v1/apps/{app}/queues/{queue}", responses((status = 204, description = "Deleted")))]
async fn delete_queue(target: AuthorizedQueue) -> Result<StatusCode> {
    target.state.topology.delete_queue(&target.principal, &target.queue).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Confirmation)]
pub struct RemovalRequest {
    /// The name of the queue to remove. With any other value, nothing is changed.
    pub confirm: Option<String>,
}

/// Removes a queue, its dead letters, its login and the queues created with that login.
#[utoipa::path(post, path = "/v1/apps/{app}/queues/{queue}/remove", request_body = RemovalRequest, responses((status = 200, description = "The resources that were removed or, without confirmation, would be removed", body = RemovalReport)))]
async fn remove_queue(
    target: AuthorizedApp,
    JsonBody(request): JsonBody<RemovalRequest>,
) -> Result<Json<RemovalReport>> {
    target
        .state
        .provisioning
        .remove_queue(&target.principal, &target.app, &target.resource_name, request.confirm.as_deref())
        .await
        .map(Json)
}

/// Changes the quota limits that a provisioned queue shares with its login's other queues.
#[utoipa::path(patch, operation_id = "set_caps", path = "/v1/apps/{app}/queues/{queue}/caps", request_body = QuotaLimits, responses((status = 204, description = "Changed")))]
async fn set_quota_limits(
    AuthorizedAdminApp(target): AuthorizedAdminApp,
    JsonBody(limits): JsonBody<QuotaLimits>,
) -> Result<StatusCode> {
    target.state.provisioning.set_quota_limits(&target.app, &target.resource_name, &limits).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Replaces the password of a provisioned queue's login. Open connections stay open.
#[utoipa::path(post, path = "/v1/apps/{app}/queues/{queue}/rotate-password", responses((status = 200, description = "The login", body = LoginView)))]
async fn rotate_queue_password(AuthorizedAdminApp(target): AuthorizedAdminApp) -> Result<Json<LoginView>> {
    target.state.apps.require_app(&target.app)?;
    let user = &target.state.logins.get_queue_login(&target.app, &target.resource_name)?.user;
    Ok(Json(LoginView::with_password(&target.state.logins.rotate_password(&target.app, user).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct PurgeParameters {
    /// Whether to delete in-flight messages too.
    in_flight: Option<bool>,
}

/// Deletes a queue's messages, by default except those in flight.
#[utoipa::path(post, path = "/v1/apps/{app}/queues/{queue}/purge", params(PurgeParameters), responses((status = 200, description = "The number of deleted messages", body = Affected)))]
async fn purge_queue(target: AuthorizedQueue, Query(parameters): Query<PurgeParameters>) -> Result<Json<Affected>> {
    Ok(Json(Affected { count: target.queue.purge_messages(parameters.in_flight == Some(true)).await? }))
}

/// Lists an app's schedules.
#[utoipa::path(get, path = "/v1/apps/{app}/schedules", responses((status = 200, description = "The schedules", body = Vec<Schedule>)))]
async fn list_schedules(target: AuthorizedApp) -> Result<Json<Vec<Schedule>>> {
    Ok(Json(target.state.engine.list_schedules(&target.app).await?))
}

/// Creates or replaces a schedule. If its timing is unchanged, so is its next run time.
#[utoipa::path(put, path = "/v1/apps/{app}/schedules/{schedule}", request_body = Plan, responses((status = 200, description = "The schedule", body = Schedule)))]
async fn set_schedule(target: AuthorizedApp, JsonBody(plan): JsonBody<Plan>) -> Result<Json<Schedule>> {
    Ok(Json(target.state.engine.set_schedule(&target.app, &target.resource_name, plan).await?))
}

/// Removes a schedule.
#[utoipa::path(delete, path = "/v1/apps/{app}/schedules/{schedule}", responses((status = 200, description = "1, or 0 if the schedule did not exist", body = Affected)))]
async fn delete_schedule(target: AuthorizedApp) -> Result<Json<Affected>> {
    Ok(Json(Affected { count: target.state.engine.remove_schedule(&target.app, &target.resource_name).await?.into() }))
}
