//! An axum server without a queue: it reads each request, and returns a constant response of a realistic size.

use std::net::SocketAddr;

use anyhow::Result;
use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::post,
    serve::ListenerExt,
};
use bytes::Bytes;
use serde_json::json;

use crate::{
    child::ChildTask,
    load::{LoadSize, generate_text, http_protocol::HttpProtocol, requests::HttpLoad},
    process::{HttpServerProcess, find_free_address},
    runner::Runner,
};

pub const BASELINE_NAME: &str = "no-op axum server";

pub async fn serve_requests(address: SocketAddr, body_bytes: usize) -> Result<()> {
    let message = json!({
        "id": generate_text(36),
        "body": generate_text(body_bytes),
        "receiptHandle": generate_text(80),
        "createdAt": jiff::Timestamp::now().to_string(),
    });
    let build_handler = |json: String| {
        // Cloning static `Bytes` needs no reference counting.
        let json = Bytes::from_static(json.leak().as_bytes());
        post(move |_: Bytes| std::future::ready(([(CONTENT_TYPE, "application/json")], json.clone())))
    };
    let router = Router::new()
        .route("/queues/{name}/send", build_handler(message.to_string()))
        .route("/queues/{name}/receive", build_handler(format!("[{message}]")))
        .route("/queues/{name}/delete", post(async |_: Bytes| StatusCode::NO_CONTENT))
        .layer(DefaultBodyLimit::disable());
    let listener = tokio::net::TcpListener::bind(address).await?.tap_io(|stream| {
        if let Err(error) = stream.set_nodelay(true) {
            eprintln!("failed to set TCP_NODELAY: {error}");
        }
    });
    Ok(axum::serve(listener, router).await?)
}

/// Returns cycles per second, with three requests per cycle.
pub async fn measure_rate(runner: &Runner, size: LoadSize) -> Result<f64> {
    let address = find_free_address()?;
    let mut command = ChildTask::ServeNoop { address, body_bytes: size.body_bytes }.build_command()?;
    let _server = HttpServerProcess::spawn_server(&mut command, address).await?;
    let load = HttpLoad { size, ..HttpLoad::new(HttpProtocol::Rest, 1) };
    load.measure_on_addresses(vec![address], runner.get_load_duration()).await
}
