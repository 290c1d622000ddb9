//! The extractor for page requests: principal, parameters and URL construction.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    extract::{FromRequestParts, Path, Query},
    http::{Method, StatusCode, request::Parts},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use siding_core::engine::QueueHandle;

use super::{
    ConsoleState,
    layout::{Page, render_document},
};
use crate::{
    auth::{principal::Principal, request::check_same_origin},
    error::{ErrorKind, Result, ServiceError},
    http::error::get_http_status,
    net::request::{get_base_url, get_header_text, get_mount_path},
    util::url::escape_url_component,
};

#[derive(Clone)]
pub struct PageRequest {
    pub state: Arc<ConsoleState>,
    pub principal: Principal,
    /// Whether the request has valid credentials or anonymous access. Otherwise it gets the sign-in page.
    pub is_authenticated: bool,
    /// Set if the catalog cache may be stale. Only the overview is shown then, to report the health of the store.
    pub catalog_error: Option<ServiceError>,
    /// The URL that clients use to reach the server.
    pub base_url: String,
    /// The request path, relative to `mount_path`.
    pub path: String,
    /// The path prefix of an embedded console.
    mount_path: String,
    path_parameters: BTreeMap<String, String>,
    query_parameters: BTreeMap<String, String>,
}

/// A value that a page handler can return.
pub trait IntoPageResponse: Send {
    fn into_page_response(self, request: &PageRequest) -> Response;
}

impl IntoPageResponse for Page {
    fn into_page_response(self, request: &PageRequest) -> Response {
        render_document(request, self).into_response()
    }
}

impl IntoPageResponse for Response {
    fn into_page_response(self, _: &PageRequest) -> Response {
        self
    }
}

/// Builds a GET route that calls `handler` only for authenticated requests.
pub fn build_page_route<F: Future<Output = Result<impl IntoPageResponse>> + Send + 'static>(
    handler: fn(PageRequest) -> F,
) -> MethodRouter<Arc<ConsoleState>> {
    get(async move |request: PageRequest| {
        if !request.is_authenticated {
            return request.build_sign_in_response(None);
        }
        if let Some(error) = &request.catalog_error
            && request.path != "/"
        {
            return request.build_error_response(error);
        }
        match handler(request.clone()).await {
            Ok(page) => page.into_page_response(&request),
            Err(error) => request.build_error_response(&error),
        }
    })
}

/// Such a request may be cross-site: the other site cannot read the response, and pages have no side effects.
fn is_top_level_navigation(parts: &Parts) -> bool {
    parts.method == Method::GET
        && get_header_text(&parts.headers, "sec-fetch-mode") == Some("navigate")
        && get_header_text(&parts.headers, "sec-fetch-dest") == Some("document")
}

impl FromRequestParts<Arc<ConsoleState>> for PageRequest {
    type Rejection = ServiceError;

    async fn from_request_parts(parts: &mut Parts, state: &Arc<ConsoleState>) -> Result<Self> {
        if !is_top_level_navigation(parts) {
            check_same_origin(parts)?;
        }
        let Path(path_parameters) = Path::from_request_parts(parts, state).await.map_err(ServiceError::invalid)?;
        let Query(query_parameters) = Query::try_from_uri(&parts.uri).map_err(ServiceError::invalid)?;
        let catalog_error = state.engine.ensure_catalog_current().await.err().map(ServiceError::from);
        // The error is not needed: every authentication failure results in the sign-in page.
        let principal = state.http.authenticator.authenticate_request(parts).ok();
        Ok(Self {
            catalog_error,
            is_authenticated: principal.is_some(),
            principal: principal.unwrap_or(Principal::Anonymous),
            base_url: get_base_url(&state.http.addresses, parts),
            path: parts.uri.path().to_owned(),
            mount_path: get_mount_path(parts).to_owned(),
            path_parameters,
            query_parameters,
            state: state.clone(),
        })
    }
}

impl PageRequest {
    pub fn build_error_response(&self, error: &ServiceError) -> Response {
        if error.kind == ErrorKind::Unauthenticated {
            return self.build_sign_in_response(None);
        }
        (get_http_status(error.kind), Page::from_error(self, error).into_page_response(self)).into_response()
    }

    /// Builds a 401 response with the sign-in form, which shows `error_message`.
    pub fn build_sign_in_response(&self, error_message: Option<&str>) -> Response {
        let page = super::pages::sign_in::build_sign_in_page(self, error_message);
        (StatusCode::UNAUTHORIZED, [("www-authenticate", "Bearer")], page.into_page_response(self)).into_response()
    }

    pub fn is_admin(&self) -> bool {
        self.principal.authorize_admin().is_ok()
    }

    /// Returns the path parameter `name`, or an empty string if the route has none.
    pub fn get_path_parameter(&self, name: &str) -> &str {
        self.path_parameters.get(name).map_or("", String::as_str)
    }

    pub fn get_query_parameter(&self, name: &str) -> Option<&str> {
        self.query_parameters.get(name).map(String::as_str)
    }

    /// Authorizes access to the path parameter `app`, and returns its queue named by the path parameter `queue`.
    pub async fn find_queue(&self) -> Result<QueueHandle> {
        let app = self.get_path_parameter("app");
        self.principal.authorize_app(app)?;
        Ok(self.state.engine.find_queue(app, self.get_path_parameter("queue")).await?)
    }

    /// Prepends the mount path to `path`.
    pub fn build_url(&self, path: &str) -> String {
        format!("{}{path}", self.mount_path)
    }

    /// Prepends the mount path and the native API's prefix to `path`.
    pub fn build_api_url(&self, path: &str) -> String {
        self.build_url(&format!("/v1{path}"))
    }

    /// Returns the request's path and query, with each parameter in `overrides` set, or removed if it is `None`.
    pub fn build_path_and_query(&self, overrides: &[(&str, Option<&str>)]) -> String {
        let mut parameters: BTreeMap<_, _> =
            self.query_parameters.iter().map(|(name, value)| (name.as_str(), Some(value.as_str()))).collect();
        parameters.extend(overrides.iter().copied());
        let pairs: Vec<_> = parameters
            .into_iter()
            .filter_map(|(name, value)| {
                Some(format!("{}={}", escape_url_component(name), escape_url_component(value?)))
            })
            .collect();
        if pairs.is_empty() { self.path.clone() } else { format!("{}?{}", self.path, pairs.join("&")) }
    }

    /// Returns the current URL with pagination reset, and the query parameter `name` set to `value` or removed.
    pub fn build_list_url(&self, name: &str, value: Option<&str>) -> String {
        self.build_url(&self.build_path_and_query(&[("page", None), ("after", None), (name, value)]))
    }
}

/// Returns the path of the resource `name` in `collection`. It is the same in the console and under `/v1`.
pub fn format_resource_path(app: &str, collection: &str, name: &str) -> String {
    format!("/apps/{}/{collection}/{}", escape_url_component(app), escape_url_component(name))
}

pub fn format_queue_path(queue: &QueueHandle, subpath: &str) -> String {
    format_resource_path(queue.get_app(), "queues", queue.get_name()) + subpath
}
