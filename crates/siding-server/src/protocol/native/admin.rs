//! Apps, logins, environment variables, export, import and backup.

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{HeaderValue, StatusCode, header, request::Parts},
    response::Response,
};
use serde::{Deserialize, Serialize};
use siding::internal::wire;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    NativeState,
    extract::{AuthorizedAdmin, AuthorizedAdminApp, AuthorizedApp, JsonBody, Query},
};
use crate::{
    auth::{principal::Principal, session::create_sign_in_link},
    error::Result,
    http::{body, response::build_response},
    net::request::get_base_url,
    service::{
        apps::AppView,
        environment::EnvironmentVariables,
        import::{ImportReport, definitions::RabbitMqDefinitions},
        logins::LoginView,
    },
};

pub fn build_routes() -> OpenApiRouter<Arc<NativeState>> {
    OpenApiRouter::new()
        .routes(routes!(show_caller))
        .routes(routes!(issue_sign_in_link))
        .routes(routes!(list_apps))
        .routes(routes!(create_app, delete_app))
        .routes(routes!(show_env))
        .routes(routes!(list_logins))
        .routes(routes!(set_login, delete_login))
        .routes(routes!(rotate_login_password))
        .routes(routes!(export_data))
        .routes(routes!(import_data))
        .routes(routes!(import_definitions))
        .routes(routes!(download_backup))
}

/// Shows the authenticated principal.
#[utoipa::path(get, path = "/v1/caller", responses((status = 200, description = "The principal", body = wire::Caller)))]
async fn show_caller(principal: Principal) -> Json<wire::Caller> {
    Json(wire::Caller {
        user: principal.get_user().map(str::to_owned),
        app: principal.get_confined_app().map(str::to_owned),
    })
}

#[derive(Serialize, ToSchema)]
struct SignInLink {
    url: String,
}

/// Creates a single-use link that signs the principal in to the console.
#[utoipa::path(post, operation_id = "sign_in_link", path = "/v1/sign-in-links", responses((status = 200, description = "The link", body = SignInLink)))]
async fn issue_sign_in_link(
    State(state): State<Arc<NativeState>>,
    principal: Principal,
    request: Parts,
) -> Result<Json<SignInLink>> {
    principal.authorize_secrets(principal.get_default_app())?;
    let base_url = get_base_url(&state.http.addresses, &request);
    let link_path = create_sign_in_link(&state.http.authenticator, &principal).await?;
    Ok(Json(SignInLink { url: base_url + &link_path }))
}

/// Lists the apps that the principal can access.
#[utoipa::path(get, path = "/v1/apps", responses((status = 200, description = "The apps", body = Vec<AppView>)))]
async fn list_apps(State(state): State<Arc<NativeState>>, principal: Principal) -> Result<Json<Vec<AppView>>> {
    Ok(Json(state.apps.list_apps(&principal).iter().map(|app| AppView::new(app)).collect()))
}

/// Creates an app, unless it exists.
#[utoipa::path(put, path = "/v1/apps/{app}", responses((status = 200, description = "The app", body = AppView)))]
async fn create_app(AuthorizedAdminApp(target): AuthorizedAdminApp) -> Result<Json<AppView>> {
    target.state.apps.create_app(&target.app).await?;
    Ok(Json(AppView::new(&target.app)))
}

/// Deletes an app that has no queues, logins or caches.
#[utoipa::path(delete, path = "/v1/apps/{app}", responses((status = 204, description = "Deleted")))]
async fn delete_app(AuthorizedAdminApp(target): AuthorizedAdminApp) -> Result<StatusCode> {
    target.state.provisioning.delete_app(&target.app).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct EnvironmentParameters {
    /// The prefix of the variable names. The default is `SIDING`.
    prefix: Option<String>,
}

/// Returns the environment variables with an app's endpoints and credentials.
#[utoipa::path(get, path = "/v1/apps/{app}/env", params(EnvironmentParameters), responses((status = 200, description = "The variables", body = std::collections::BTreeMap<String, String>)))]
async fn show_env(
    target: AuthorizedApp,
    Query(EnvironmentParameters { prefix }): Query<EnvironmentParameters>,
    request: Parts,
) -> Result<Json<EnvironmentVariables>> {
    let prefix = prefix.as_deref().unwrap_or("SIDING");
    let base_url = get_base_url(&target.state.http.addresses, &request);
    target.state.environment.build_variables(&target.principal, &target.app, prefix, &base_url).await.map(Json)
}

/// Lists an app's logins, without their passwords.
#[utoipa::path(get, path = "/v1/apps/{app}/logins", responses((status = 200, description = "The logins", body = Vec<LoginView>)))]
async fn list_logins(target: AuthorizedApp) -> Result<Json<Vec<LoginView>>> {
    target.principal.authorize_secrets(&target.app)?;
    target.state.apps.require_app(&target.app)?;
    Ok(Json(target.state.logins.list_logins(&target.app).iter().map(|login| LoginView::new(login)).collect()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Password)]
struct SetLoginRequest {
    /// If omitted, a new login gets a random password.
    password: Option<String>,
}

/// Creates a login, or sets its password.
#[utoipa::path(put, path = "/v1/apps/{app}/logins/{user}", request_body = SetLoginRequest, responses((status = 200, description = "The login", body = LoginView)))]
async fn set_login(
    AuthorizedAdminApp(target): AuthorizedAdminApp,
    JsonBody(SetLoginRequest { password }): JsonBody<SetLoginRequest>,
) -> Result<Json<LoginView>> {
    let login = target.state.logins.set_login(&target.app, &target.resource_name, password.as_deref()).await?;
    Ok(Json(LoginView::with_password(&login)))
}

/// Deletes a login and closes its connections. Its queues are kept.
#[utoipa::path(delete, path = "/v1/apps/{app}/logins/{user}", responses((status = 204, description = "Deleted")))]
async fn delete_login(AuthorizedAdminApp(target): AuthorizedAdminApp) -> Result<StatusCode> {
    target.state.logins.delete_login(&target.app, &target.resource_name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Replaces a login's password with a random one. Open connections stay open.
#[utoipa::path(post, path = "/v1/apps/{app}/logins/{user}/rotate-password", responses((status = 200, description = "The login", body = LoginView)))]
async fn rotate_login_password(AuthorizedAdminApp(target): AuthorizedAdminApp) -> Result<Json<LoginView>> {
    Ok(Json(LoginView::with_password(&target.state.logins.rotate_password(&target.app, &target.resource_name).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ExportParameters {
    /// Only this app. By default, all apps.
    app: Option<String>,
}

/// Streams queues, messages and the catalog, passwords included, as JSON Lines.
#[utoipa::path(get, operation_id = "export", path = "/v1/export", params(ExportParameters), responses((status = 200, description = "The export", content_type = "application/jsonl")))]
async fn export_data(
    AuthorizedAdmin(state): AuthorizedAdmin,
    Query(ExportParameters { app }): Query<ExportParameters>,
) -> Result<Response> {
    let mut chunks = state.export.start_export(app.as_deref()).await?;
    Ok(build_response(
        "application/jsonl",
        Body::from_stream(futures_util::stream::poll_fn(move |context| chunks.poll_recv(context))),
    ))
}

/// Imports an export. It is idempotent, so an interrupted import can be retried.
#[utoipa::path(post, operation_id = "import", path = "/v1/import", request_body(content = String, content_type = "application/jsonl"), responses((status = 200, description = "The import report", body = ImportReport)))]
async fn import_data(AuthorizedAdmin(state): AuthorizedAdmin, mut request_body: Body) -> Result<Json<ImportReport>> {
    let mut importer = state.import.start_import();
    let mut write_result = Ok(());
    // The body is drained after an error; otherwise the client would get a connection reset instead of the error.
    while let Some(chunk) = body::read_chunk(&mut request_body).await? {
        if write_result.is_ok() {
            write_result = importer.write_chunk(&chunk).await;
        }
    }
    write_result?;
    importer.finish_import().await.map(Json)
}

/// Applies a RabbitMQ definitions file, and reports the entries that it skips.
#[utoipa::path(post, path = "/v1/import/rabbitmq", request_body = Object, responses((status = 200, description = "The import report", body = ImportReport)))]
async fn import_definitions(
    AuthorizedAdmin(state): AuthorizedAdmin,
    JsonBody(definitions): JsonBody<RabbitMqDefinitions>,
) -> Result<Json<ImportReport>> {
    state.import.import_definitions(&definitions).await.map(Json)
}

/// Returns a consistent copy of a SQLite store, and of the persistent caches, as a tar file.
#[utoipa::path(get, operation_id = "backup", path = "/v1/backup", responses((status = 200, description = "The backup", content_type = "application/x-tar")))]
async fn download_backup(AuthorizedAdmin(state): AuthorizedAdmin) -> Result<Response> {
    let mut backup = state.backup.start_backup().await?;
    let content_length = HeaderValue::from(backup.size_bytes);
    let chunks = futures_util::stream::poll_fn(move |context| backup.chunks.poll_recv(context));
    let mut response = build_response("application/x-tar", Body::from_stream(chunks));
    response.headers_mut().insert(header::CONTENT_LENGTH, content_length);
    Ok(response)
}
