//! Extractors for handlers. The `Authorized` types perform authorization, so a handler cannot omit it.

use std::{error::Error, iter::successors, sync::Arc};

use axum::{
    extract::{FromRequest, FromRequestParts, RawPathParams, Request, rejection::QueryRejection},
    http::request::Parts,
};
use serde::de::DeserializeOwned;
use siding_core::{engine::QueueHandle, format_serde_error};

use super::NativeState;
use crate::{
    auth::principal::Principal,
    error::{Result, ServiceError},
    http::json::read_json,
};

/// A principal that is authorized for the app in the path.
pub struct AuthorizedApp {
    pub state: Arc<NativeState>,
    pub principal: Principal,
    pub app: String,
    /// The path parameter after `app`: a queue, schedule, cache or user name. Empty if the route has none.
    pub resource_name: String,
    /// The path parameter after `resource_name`. Empty if the route has none.
    message_id: String,
}

impl FromRequestParts<Arc<NativeState>> for AuthorizedApp {
    type Rejection = ServiceError;

    async fn from_request_parts(request: &mut Parts, state: &Arc<NativeState>) -> Result<Self> {
        let principal = Principal::from_request_parts(request, state).await?;
        let parameters = RawPathParams::from_request_parts(request, state).await.map_err(ServiceError::invalid)?;
        // An embedding program can nest these routes under its own path parameters.
        let mut values = parameters.iter().skip_while(|(name, _)| *name != "app").map(|(_, value)| value.to_owned());
        let app = values.next().unwrap_or_default();
        let resource_name = values.next().unwrap_or_default();
        let message_id = values.next().unwrap_or_default();
        principal.authorize_app(&app)?;
        Ok(Self { state: state.clone(), principal, app, resource_name, message_id })
    }
}

/// The admin, with the app in the path.
pub struct AuthorizedAdminApp(pub AuthorizedApp);

impl FromRequestParts<Arc<NativeState>> for AuthorizedAdminApp {
    type Rejection = ServiceError;

    async fn from_request_parts(request: &mut Parts, state: &Arc<NativeState>) -> Result<Self> {
        let target = AuthorizedApp::from_request_parts(request, state).await?;
        target.principal.authorize_admin()?;
        Ok(Self(target))
    }
}

pub struct AuthorizedAdmin(pub Arc<NativeState>);

impl FromRequestParts<Arc<NativeState>> for AuthorizedAdmin {
    type Rejection = ServiceError;

    async fn from_request_parts(request: &mut Parts, state: &Arc<NativeState>) -> Result<Self> {
        let principal = Principal::from_request_parts(request, state).await?;
        principal.authorize_admin()?;
        Ok(Self(state.clone()))
    }
}

/// The existing queue in the path, with a principal that is authorized for its app.
pub struct AuthorizedQueue {
    pub state: Arc<NativeState>,
    pub principal: Principal,
    pub queue: QueueHandle,
    message_id: String,
}

impl AuthorizedQueue {
    pub fn parse_message_id(&self) -> Result<siding::MessageId> {
        Ok(self.message_id.parse()?)
    }
}

impl FromRequestParts<Arc<NativeState>> for AuthorizedQueue {
    type Rejection = ServiceError;

    async fn from_request_parts(request: &mut Parts, state: &Arc<NativeState>) -> Result<Self> {
        let AuthorizedApp { state, principal, app, resource_name, message_id } =
            AuthorizedApp::from_request_parts(request, state).await?;
        let queue = state.engine.find_queue(&app, &resource_name).await?;
        Ok(Self { state, principal, queue, message_id })
    }
}

/// The parameters in the query string.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<Arc<NativeState>> for Query<T> {
    type Rejection = ServiceError;

    async fn from_request_parts(request: &mut Parts, _: &Arc<NativeState>) -> Result<Self> {
        axum::extract::Query::try_from_uri(&request.uri)
            .map(|query| Self(query.0))
            .map_err(|error| convert_query_rejection(&error, request.uri.query().unwrap_or_default()))
    }
}

fn convert_query_rejection(rejection: &QueryRejection, query: &str) -> ServiceError {
    // axum exposes the deserialization error only as a source.
    let cause = successors(rejection.source(), |error| (*error).source())
        .find_map(|error| error.downcast_ref::<serde_path_to_error::Error<serde::de::value::Error>>())
        .map_or_else(|| rejection.body_text(), format_serde_error);
    ServiceError::invalid(format_args!("invalid query string `{query:.200}`: {cause}"))
}

/// A JSON body.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<NativeState>> for JsonBody<T> {
    type Rejection = ServiceError;

    async fn from_request(request: Request, state: &Arc<NativeState>) -> Result<Self> {
        read_json(&state.http, request.into_body()).await.map(Self)
    }
}
