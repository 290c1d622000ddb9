//! A web app with background jobs, metrics and a graceful shutdown.
//!
//!     cargo run --example axum_jobs [ADDRESS]
//!     curl -d 'January' http://127.0.0.1:3000/reports

use std::time::Duration;

use axum::{
    Router, extract,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::{get, post},
};
use siding::{Outcome, Queue, Shutdown, Siding, middleware::Logging};
use tokio::signal::unix::{SignalKind, signal};

/// The job is durable before the client receives the response.
async fn request_report(extract::State(reports): extract::State<Queue>, title: String) -> (StatusCode, String) {
    match reports.push(title).await {
        Ok(pushed) => (StatusCode::ACCEPTED, format!("{}\n", pushed.id)),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
    }
}

async fn build_report(title: String, shutdown: Shutdown) -> Outcome {
    tokio::select! {
        () = tokio::time::sleep(Duration::from_millis(500)) => {
            tracing::info!(title, "the report is ready");
            Outcome::Done
        }
        // The job is released without counting a failure, and runs first after the restart.
        () = shutdown.wait_until_requested() => Outcome::Defer(Duration::ZERO),
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let siding = Siding::open("sqlite:reports.db").await?;
    let reports = siding.queue("reports").await?;
    let worker = reports.worker(build_report).concurrency(4).layer(Logging).start();

    let metrics_store = siding.clone();
    let metrics = async move || match metrics_store.metrics().await {
        Ok(text) => Ok(([(CONTENT_TYPE, Siding::METRICS_CONTENT_TYPE)], text)),
        Err(error) => Err((StatusCode::SERVICE_UNAVAILABLE, error.to_string())),
    };
    let app = Router::new().route("/reports", post(request_report)).route("/metrics", get(metrics)).with_state(reports);

    let mut terminate = signal(SignalKind::terminate())?;
    let shutdown_signal = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    };
    let listener = tokio::net::TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into())).await?;
    tracing::info!(address = %listener.local_addr()?, "listening");

    // The shutdown order is the HTTP server, then the worker, then the store.
    axum::serve(listener, app).with_graceful_shutdown(shutdown_signal).await?;
    worker.shutdown(Duration::from_secs(20)).await;
    Ok(siding.close().await?)
}
