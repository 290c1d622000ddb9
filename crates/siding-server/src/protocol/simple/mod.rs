//! The simple REST routes. Their request and response formats are fixed, for compatibility with an existing service.

mod defaults;

use std::{borrow::Cow, sync::Arc};

use axum::{
    Json, Router,
    body::Body,
    extract::{FromRequestParts, Path, Request, State},
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
    routing::{MethodFilter, on},
};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::json;
use siding::{Error, Message, MessageId, Timestamp, Verdict, internal::wire::Seconds};
use siding_core::{
    Receipt,
    engine::{Engine, QueueHandle, Reserve},
    store::Lifetime,
};

use crate::{
    auth::principal::Principal,
    error::{Result, ServiceError},
    http::{
        HttpContext, add_trace_context,
        delivery::{build_delivery_body, reserve_messages},
        error::{build_plain_error_response, get_http_status},
        json::read_json,
        response::build_response,
    },
    util::json::to_json,
};

pub use self::defaults::SimpleDefaults;

/// The state of the simple routes.
pub struct SimpleState {
    pub engine: Engine,
    pub http: Arc<HttpContext>,
    pub defaults: SimpleDefaults,
}

impl AsRef<HttpContext> for SimpleState {
    fn as_ref(&self) -> &HttpContext {
        &self.http
    }
}

#[derive(Clone, Copy)]
enum Route {
    Send,
    Receive,
    Delete,
    Extend,
    Purge,
    Stats,
    Config,
}

pub fn build_routes() -> Router<Arc<SimpleState>> {
    let routes = [
        ("send", MethodFilter::POST, Route::Send),
        ("receive", MethodFilter::POST, Route::Receive),
        ("delete", MethodFilter::POST, Route::Delete),
        ("extend", MethodFilter::POST, Route::Extend),
        ("purge", MethodFilter::POST, Route::Purge),
        ("stats", MethodFilter::GET, Route::Stats),
        ("config", MethodFilter::GET, Route::Config),
    ];
    let mut router = Router::new();
    for (path, method, route) in routes {
        let build_handler = |has_queue_name| {
            on(method, async move |State(state): State<Arc<SimpleState>>, request: Request| {
                handle_request(state, request, route, has_queue_name)
                    .await
                    .unwrap_or_else(|error| build_plain_error_response(get_http_status(error.kind), &error.message))
            })
        };
        router = router.route(&format!("/{path}"), build_handler(false));
        router = router.route(&format!("/queues/{{name}}/{path}"), build_handler(true));
    }
    router
}

/// The context of one authenticated request.
struct RouteContext<'a> {
    state: &'a SimpleState,
    principal: Principal,
    queue_name: Cow<'static, str>,
    request: Parts,
}

async fn handle_request(
    state: Arc<SimpleState>,
    request: Request,
    route: Route,
    has_queue_name: bool,
) -> Result<Response> {
    let (mut request, body) = request.into_parts();
    let principal = Principal::from_request_parts(&mut request, &state).await?;
    let queue_name = if has_queue_name {
        let Path(name) =
            Path::<String>::from_request_parts(&mut request, &state).await.map_err(ServiceError::invalid)?;
        name.into()
    } else {
        "default".into()
    };
    if let Some(query) = request.uri.query().filter(|query| !query.is_empty()) {
        let parameter = query.split(['=', '&']).next().unwrap_or_default();
        return Err(ServiceError::invalid(format_args!(
            "unknown query parameter `{parameter:.80}`; put fields in the JSON body, and a queue's name in the path /queues/NAME/…"
        )));
    }
    let context = RouteContext { state: &state, principal, queue_name, request };
    match route {
        Route::Send => context.send_message(body).await,
        Route::Receive => context.receive_messages(body).await,
        Route::Delete => {
            let DeleteRequest { receipt_handle } = read_json(&state.http, body).await?;
            context.settle_message(&receipt_handle, Verdict::Delete).await
        }
        Route::Extend => {
            let ExtendRequest { receipt_handle, seconds } = read_json(&state.http, body).await?;
            context.settle_message(&receipt_handle, Verdict::ExtendRunning(seconds.0)).await
        }
        Route::Purge => {
            let PurgeRequest {} = read_json(&state.http, body).await?;
            Box::pin(context.purge_queue()).await
        }
        Route::Stats => Box::pin(context.get_stats()).await,
        Route::Config => Box::pin(context.get_config()).await,
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct SendRequest {
    message: String,
    delay_seconds: Option<Seconds>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PurgeRequest {}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ReceiveRequest {
    max_messages: Option<usize>,
    wait_seconds: Option<Seconds>,
}

/// Like [`ExtendRequest`], it allows unknown fields: it has no optional field to misspell, and a client may send back the whole
/// message that it received.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeleteRequest {
    receipt_handle: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExtendRequest {
    receipt_handle: String,
    seconds: Seconds,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MessageView<'a> {
    id: MessageId,
    body: Cow<'a, str>,
    /// Set for a body that is not UTF-8, which only another protocol can push.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_encoding: Option<&'static str>,
    receipt_handle: String,
    created_at: Timestamp,
}

impl<'a> MessageView<'a> {
    fn new(queue: &QueueHandle, receipt: Receipt, body: &'a [u8], created_at: Timestamp) -> Self {
        let (body, body_encoding) = match std::str::from_utf8(body) {
            Ok(text) => (text.into(), None),
            Err(_) => (BASE64_STANDARD.encode(body).into(), Some("base64")),
        };
        Self { id: receipt.id, body, body_encoding, receipt_handle: queue.sign_receipt(&receipt), created_at }
    }
}

impl RouteContext<'_> {
    async fn get_or_create_queue(&self) -> Result<QueueHandle> {
        let engine = &self.state.engine;
        let app = self.principal.get_default_app();
        if let Some(queue) = engine.get_queue(app, &self.queue_name) {
            return Ok(queue);
        }
        let build_settings = || self.principal.apply_login_quota(self.state.defaults.build_settings());
        let (queue, _) =
            Box::pin(engine.declare_queue(app, &self.queue_name, Lifetime::Durable, build_settings)).await?;
        Ok(queue)
    }

    /// Returns `None` for a missing queue. Only sending and receiving create a queue.
    async fn find_queue(&self) -> Result<Option<QueueHandle>> {
        match self.state.engine.find_queue(self.principal.get_default_app(), &self.queue_name).await {
            Err(Error::NoSuchQueue(_)) => Ok(None),
            result => Ok(Some(result?)),
        }
    }

    async fn send_message(&self, body: Body) -> Result<Response> {
        let request: SendRequest = read_json(&self.state.http, body).await?;
        let mut message = Message::from(request.message);
        if let Some(Seconds(delay)) = request.delay_seconds {
            message = message.delay(delay);
        }
        let queue = self.get_or_create_queue().await?;
        let message_body = message.content.body.clone();
        let pushed = queue.push_message(add_trace_context(message, &self.request.headers)).await?;
        let view = MessageView::new(&queue, Receipt::for_undelivered_message(pushed.id), &message_body, pushed.at);
        Ok(build_response("application/json", to_json(&view)))
    }

    async fn receive_messages(&self, body: Body) -> Result<Response> {
        let ReceiveRequest { max_messages, wait_seconds } = read_json(&self.state.http, body).await?;
        if max_messages == Some(0) {
            return Err(ServiceError::invalid("maxMessages: expected an integer of at least 1, got 0"));
        }
        let request = Reserve {
            wait_timeout: wait_seconds.unwrap_or_default().0,
            ..Reserve::with_timed_lease(max_messages.unwrap_or(1))
        };
        let queue = self.get_or_create_queue().await?;
        let reserved = reserve_messages(&self.state.http, &queue, request).await?;
        let deliveries = reserved.iter_receipts().zip(&reserved.messages);
        let views: Vec<_> = deliveries
            .map(|(receipt, message)| MessageView::new(&queue, receipt, message.body(), message.enqueued_at))
            .collect();
        Ok(build_response("application/json", build_delivery_body(to_json(&views), queue, reserved)))
    }

    async fn settle_message(&self, receipt_handle: &str, verdict: Verdict) -> Result<Response> {
        let Some(queue) = self.find_queue().await? else {
            let error = Error::from_missing_queue(self.principal.get_default_app(), &self.queue_name);
            return Err(ServiceError::not_found(format_args!("message not found: {error}")));
        };
        let result = match queue.verify_receipt(receipt_handle) {
            Ok(receipt) => queue.settle_message(receipt, verdict).await,
            Err(error) => Err(error),
        };
        match result {
            Ok(()) => Ok(StatusCode::NO_CONTENT.into_response()),
            Err(Error::LeaseEnded) => Err(ServiceError::not_found("the message is not locked")),
            Err(error @ (Error::InvalidReceipt | Error::NoSuchMessage(_) | Error::LeaseLost)) => {
                Err(ServiceError::not_found(format_args!("message not found: {error}")))
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn purge_queue(&self) -> Result<Response> {
        if let Some(queue) = self.find_queue().await? {
            queue.purge_messages(true).await?;
        }
        Ok(StatusCode::NO_CONTENT.into_response())
    }

    async fn get_stats(&self) -> Result<Response> {
        let counts = match self.find_queue().await? {
            Some(queue) => queue.count_messages().await?,
            None => siding::Counts::default(),
        };
        Ok(Json(json!({ "messagesAvailable": counts.ready, "messagesInFlight": counts.in_flight })).into_response())
    }

    /// Reports unlimited retention as 0.
    async fn get_config(&self) -> Result<Response> {
        let queue = self.find_queue().await?;
        let settings =
            queue.map_or_else(|| self.state.defaults.build_settings(), |queue| queue.get_record().settings.clone());
        let lease_seconds = settings.lease.as_secs();
        let retention_seconds = settings.retention.unwrap_or_default().as_secs();
        Ok(Json(json!({ "visibilityTimeoutSeconds": lease_seconds, "retentionPeriodSeconds": retention_seconds }))
            .into_response())
    }
}
