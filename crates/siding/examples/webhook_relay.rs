//! A webhook relay: posts signed events to a receiver that is temporarily unavailable.
//!
//!     cargo run --example webhook_relay --features siding/webhooks

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use axum::{
    Router,
    http::{HeaderMap, StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::json;
use siding::{Message, Siding, webhook::Webhook};

/// A fake customer server, which responds 503 to the first event.
async fn receive_event(headers: HeaderMap, event: String) -> Response {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    if !IS_UP.swap(true, Ordering::Relaxed) {
        println!("the receiver responds 503 with Retry-After: 1");
        return (StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, "1")]).into_response();
    }
    println!("received {event}, signed {:?}", headers["webhook-signature"]);
    StatusCode::NO_CONTENT.into_response()
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/events", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().route("/events", post(receive_event))).into_future());

    let siding = Siding::open("memory").await?;
    // Each invoice's events arrive in order, and a failure for one invoice does not delay the others.
    let events = siding.queue("events").ordered().await?;
    for (invoice, kind) in [("17", "invoice.created"), ("17", "invoice.paid"), ("18", "invoice.created")] {
        events.push(Message::json(&json!({ "type": kind, "invoice": invoice }))?.group(invoice)).await?;
    }

    // The receiver checks signatures with the same secret, and any Standard Webhooks library.
    let webhook = Webhook::new(&url, &Webhook::generate_secret())?;
    // `Retry-After` can lengthen this backoff, but not shorten it.
    events.worker(webhook).backoff(|attempt| Duration::from_millis(200) * attempt).start();
    events.drain().await?;
    Ok(siding.close().await?)
}
