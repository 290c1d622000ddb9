//! Webhooks and trace context, tested with an HTTP receiver on loopback.

use aws_lc_rs::hmac;
use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
    response::IntoResponse,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::Method;
use siding::webhook::Webhook;
use tokio::sync::mpsc;

use crate::{server::*, support::*};

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

struct ReceivedRequest {
    path: String,
    headers: HeaderMap,
    body: siding::Bytes,
}

/// Starts an HTTP server whose response is selected by the request body. Returns its URL and a channel of its requests.
async fn start_receiver() -> (String, mpsc::UnboundedReceiver<ReceivedRequest>) {
    let (sender, requests) = mpsc::unbounded_channel();
    let handle_request = async move |uri: Uri, headers: HeaderMap, body: siding::Bytes| {
        sender.send(ReceivedRequest { path: uri.path().to_owned(), headers, body: body.clone() }).unwrap();
        match &*body {
            b"redirect" => (StatusCode::TEMPORARY_REDIRECT, [("location", "/elsewhere")]).into_response(),
            b"busy" => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1000")]).into_response(),
            b"gone" => StatusCode::GONE.into_response(),
            b"slow" => std::future::pending().await,
            _ => StatusCode::OK.into_response(),
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(handle_request)).into_future());
    (url, requests)
}

on_every_server! {
    async fn webhook_signs_requests_and_retries_until_dead_lettered(store) {
        let server = Server::start(store).await;
        let (url, mut requests) = start_receiver().await;
        let queue = server.open_queue("default", "hooks").await;
        queue
            .update_settings(|settings| {
                settings.max_redeliveries = Some(1);
                settings.backoff = siding::Backoff::constant(SECOND / 100);
            })
            .await
            .unwrap();
        let webhook: serde_json::Value =
            serde_json::from_str(&server.run_cli(&format!("webhooks set default hooks {url}/hook --timeout 1s")))
                .unwrap();
        let key = BASE64_STANDARD.decode(&webhook["secret"].as_str().unwrap()["whsec_".len()..]).unwrap();

        let sent = send_request(
            server
                .build_request(Method::POST, "/queues/hooks/send")
                .header("traceparent", TRACEPARENT)
                .body(r#"{"message": "[1]"}"#),
        )
        .await
        .1;
        let ReceivedRequest { headers, body, .. } = await_with_timeout(requests.recv()).await.unwrap();
        let get_header = |name| headers[name].to_str().unwrap();
        let signed_content = format!("{}.{}.[1]", sent["id"].as_str().unwrap(), get_header("webhook-timestamp"));
        let signature =
            BASE64_STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), signed_content.as_bytes()));
        assert_eq!(&*body, &b"[1]"[..]);
        assert_eq!(get_header("webhook-signature"), &*format!("v1,{signature}"));
        assert_eq!(get_header("content-type"), "application/json");
        assert_eq!(get_header("traceparent"), TRACEPARENT);

        push_each(&queue, &["redirect", "busy", "slow"]).await;
        wait_until(async || get_counts(&queue).await == [0, 1, 0, 2]).await;
        let busy = &queue.browse().await.unwrap().messages[0];
        assert!(busy.due_at.unwrap().duration_since(busy.enqueued_at) >= SECOND * 1000);
        let dead_letters = queue.dead_letters().list().await.unwrap().messages;
        assert!(
            dead_letters[0].get_last_error().unwrap().contains("307")
                && dead_letters[1].get_last_error().unwrap().contains("timed out"),
            "{dead_letters:?}"
        );
        assert!(std::iter::from_fn(|| requests.try_recv().ok()).map(|request| request.path).eq(["/hook"; 5]));
    }
}

on_every_server! {
    async fn library_webhook_keeps_the_longer_delay_and_stops_after_status_410(store) {
        let server = Server::start(store).await;
        let (url, _requests) = start_receiver().await;
        let queue = server.open_queue("default", "hooks").await;
        let backoff = SECOND * 2000;
        queue.update_settings(|settings| settings.backoff = siding::Backoff::constant(backoff)).await.unwrap();
        push_each(&queue, &["busy", "gone", "unsent"]).await;

        let webhook = Webhook::new(&url, &Webhook::generate_secret()).unwrap();
        await_with_timeout(queue.worker(webhook).concurrency(1).start().wait_until_stopped()).await;

        let messages = queue.browse().await.unwrap().messages;
        assert_eq!(messages.iter().map(|message| message.delivery_state.failures).collect::<Vec<_>>(), [1, 0, 0]);
        assert_eq!(messages[1].delivery_state.deliveries, 0);
        assert!(messages[0].due_at.unwrap().duration_since(messages[0].enqueued_at) >= backoff);
    }
}

#[cfg(feature = "opentelemetry")]
#[tokio::test]
async fn server_exports_request_span_to_collector() {
    let mut server = Server::create_unstarted(Store::Memory);
    let (url, mut requests) = start_receiver().await;
    server.start_process(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &url), ("OTEL_BSP_SCHEDULE_DELAY", "50")]).await;
    send_request(server.build_request(Method::GET, "/stats").header("traceparent", TRACEPARENT)).await;
    let ReceivedRequest { path, body: spans, .. } = await_with_timeout(requests.recv()).await.unwrap();
    assert!(path == "/v1/traces" && memchr::memmem::find(&spans, &hex::decode(&TRACEPARENT[3..35]).unwrap()).is_some());
}

#[cfg(feature = "opentelemetry")]
#[tokio::test]
async fn handler_span_has_trace_id_of_push() {
    use opentelemetry::trace::{TraceContextExt, TracerProvider};
    use tracing_opentelemetry::OpenTelemetrySpanExt;
    use tracing_subscriber::layer::SubscriberExt;

    let tracer = opentelemetry_sdk::trace::SdkTracerProvider::builder().build().tracer("test");
    let _subscriber = tracing::subscriber::set_default(
        tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer)),
    );
    let get_trace_id = || tracing::Span::current().context().span().span_context().trace_id();
    let context = create_remote_context().await;
    let (sender, mut handled) = mpsc::unbounded_channel();
    let queue = context.open_queue().await.unwrap();
    let (pending_push, push_trace_id) = tracing::info_span!("checkout").in_scope(|| (queue.push("a"), get_trace_id()));
    pending_push.await.unwrap();
    queue.worker(move || std::future::ready(sender.send(get_trace_id()))).start();
    assert_ne!(push_trace_id, opentelemetry::TraceId::INVALID);
    assert_eq!(await_with_timeout(handled.recv()).await, Some(push_trace_id));
}
