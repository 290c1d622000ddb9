//! Embeds Siding on a SQLite file, and mounts the console at `/siding` in the program's own axum app.
//!
//! ```sh
//! SIDING_TOKEN=a-long-random-token cargo run -p siding-server --example embedded_console
//! curl -d 'someone@example.com' http://127.0.0.1:3000/sign-up
//! SIDING_TOKEN=a-long-random-token SIDING_URL=http://127.0.0.1:3000/siding siding console
//! ```

use anyhow::Context;
use axum::{Router, http::StatusCode, routing::post};
use siding::Siding;
use siding_server::Doors;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let token = std::env::var("SIDING_TOKEN").context("set SIDING_TOKEN to the admin token")?;
    let listen_address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:3000".to_owned());

    let siding = Siding::open("sqlite:embedded.db").await?;
    let welcome_queue = siding.queue("welcomes").await?;
    let _worker = welcome_queue.worker(async |email: String| println!("Welcome, {email}")).start();
    let sign_up = async move |email: String| match welcome_queue.push(email).await {
        Ok(_) => StatusCode::ACCEPTED,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    };

    let doors = Doors::new(&siding, &token)?;
    let app = Router::new().route("/sign-up", post(sign_up)).nest_service("/siding", doors.router());

    let listener = tokio::net::TcpListener::bind(&listen_address).await?;
    println!("The console is at http://{}/siding", listener.local_addr()?);
    let shutdown_signal = async move {
        if let Err(error) = tokio::signal::ctrl_c().await {
            eprintln!("cannot listen for Ctrl-C; shutting down: {error}");
        }
        doors.stop();
    };
    axum::serve(listener, app).with_graceful_shutdown(shutdown_signal).await?;
    Ok(siding.close().await?)
}
