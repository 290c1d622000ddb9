//! Dispatches each request on the HTTP port to its adapter.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use axum::{
    Router,
    body::{Body, HttpBody},
    http::{Request, StatusCode},
    response::Response,
    routing::future::RouteFuture,
};
use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use tracing::{Instrument, instrument::Instrumented};

use super::{
    monitoring::{self, MonitoringState},
    services::Services,
};
use crate::{
    console::{self, ConsoleState},
    http::{HttpContext, error::build_plain_error_response},
    net::request::get_header_text,
    protocol::{
        aws::sqs::{self, SqsState},
        native::{self, NativeState},
        simple::{self, SimpleDefaults, SimpleState},
    },
    service::{
        backup::BackupService, environment::EnvironmentService, export::ExportService, import::ImportService,
        metrics_history::MetricsHistory,
    },
};

#[derive(Clone)]
pub struct HttpRouter {
    /// SQS requests are recognized by their headers and query, not only by their path.
    sqs: Arc<SqsState>,
    routes: Router,
}

impl HttpRouter {
    /// Builds each adapter's state, and starts sampling the metrics history for the console.
    pub fn new(services: &Services, simple_defaults: SimpleDefaults) -> Self {
        let Services { engine, shutdown, addresses, apps, logins, topology, caches, .. } = services;
        let http = Arc::new(HttpContext::new(
            engine.clone(),
            services.authenticator.clone(),
            addresses.clone(),
            shutdown.clone(),
        ));
        let monitoring = MonitoringState {
            engine: engine.clone(),
            authenticator: services.authenticator.clone(),
            caches: caches.clone(),
            shutdown: shutdown.clone(),
        };
        let simple = SimpleState { engine: engine.clone(), http: http.clone(), defaults: simple_defaults };
        let native = NativeState {
            engine: engine.clone(),
            http: http.clone(),
            apps: apps.clone(),
            logins: logins.clone(),
            topology: topology.clone(),
            caches: caches.clone(),
            webhooks: services.webhooks.clone(),
            provisioning: services.provisioning.clone(),
            environment: EnvironmentService::new(
                engine.clone(),
                apps.clone(),
                logins.clone(),
                caches.clone(),
                addresses.clone(),
            ),
            export: ExportService::new(engine.clone(), apps.clone()),
            import: ImportService::new(engine.clone(), apps.clone(), topology.clone()),
            backup: BackupService::new(engine.clone(), caches.clone(), services.data_directory.clone()),
        };
        let console = ConsoleState {
            engine: engine.clone(),
            http: http.clone(),
            apps: apps.clone(),
            logins: logins.clone(),
            caches: caches.clone(),
            consumers: services.consumers.clone(),
            webhooks: services.webhooks.clone(),
            provisioning: services.provisioning.clone(),
            history: MetricsHistory::start_sampling(engine.clone(), shutdown),
        };
        let sqs = SqsState {
            http,
            engine: engine.clone(),
            apps: apps.clone(),
            topology: topology.clone(),
            redrive: services.redrive.clone(),
            attempts: Default::default(),
        };

        let routes = Router::new()
            .merge(monitoring::build_routes().with_state(Arc::new(monitoring)))
            .merge(simple::build_routes().with_state(Arc::new(simple)))
            .merge(native::build_routes().with_state(Arc::new(native)))
            .merge(console::build_routes().with_state(Arc::new(console)))
            .fallback(async || build_plain_error_response(StatusCode::NOT_FOUND, "there is no such route"))
            .method_not_allowed_fallback(async || {
                build_plain_error_response(StatusCode::METHOD_NOT_ALLOWED, "this route does not support this method")
            })
            // Converts the handlers to services now, instead of for each request.
            .with_state(());
        Self { sqs: Arc::new(sqs), routes }
    }
}

impl<B: HttpBody<Data = Bytes, Error: Into<axum::BoxError>> + Send + 'static> tower::Service<Request<B>>
    for HttpRouter
{
    type Response = Response;
    type Error = Infallible;
    type Future = Instrumented<Either<BoxFuture<'static, Result<Response, Infallible>>, RouteFuture<Infallible>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let span = build_request_span(&request);
        let response = if sqs::is_sqs_request(&request) {
            Either::Left(sqs::handle_request(self.sqs.clone(), request.map(Body::new)).map(Ok).boxed())
        } else {
            Either::Right(self.routes.call(request))
        };
        response.instrument(span)
    }
}

fn build_request_span<B>(request: &Request<B>) -> tracing::Span {
    let [parent, state] = siding::internal::trace::HEADERS.map(|name| get_header_text(request.headers(), name));
    let Some(parent) = parent else { return tracing::Span::none() };
    // The last segment of a sign-in link is a credential.
    let path = if request.uri().path().starts_with("/sign-in/") { "/sign-in/REDACTED" } else { request.uri().path() };
    let span =
        tracing::info_span!("request", otel.kind = "server", http.request.method = %request.method(), url.path = path);
    siding::internal::trace::set_parent_context(&span, parent, state);
    span
}
