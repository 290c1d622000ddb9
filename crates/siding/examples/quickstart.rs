//! An embedded queue: pushes orders, ships them with a worker, and prints the one that was dead-lettered.
//!
//!     cargo run --release --example quickstart [STORE]

use std::time::Duration;

use serde::{Deserialize, Serialize};
use siding::{Attempt, Backoff, Json, Message, Siding, middleware::Timeout};

#[derive(Serialize, Deserialize)]
struct Order {
    number: u32,
    address: String,
}

async fn ship_order(Json(order): Json<Order>, Attempt(attempt): Attempt) -> anyhow::Result<()> {
    anyhow::ensure!(!order.address.is_empty(), "order {} has no address (attempt {attempt})", order.number);
    println!("shipped order {} to {}", order.number, order.address);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let temporary_directory = tempfile::tempdir()?;
    let store =
        std::env::args().nth(1).unwrap_or(format!("sqlite:{}", temporary_directory.path().join("queue.db").display()));
    let siding = Siding::open(&store).await?;
    let orders =
        siding.queue("orders").max_redeliveries(2).backoff(Backoff::constant(Duration::from_millis(100))).await?;

    orders.push_json(&Order { number: 1, address: "Lisbon".into() }).await?;
    orders.push_json(&Order { number: 2, address: String::new() }).await?;
    orders.push(Message::json(&Order { number: 3, address: "Oslo".into() })?.priority(9).dedupe("order-3")).await?;

    let worker = orders.worker(ship_order).concurrency(8).layer(Timeout::new(Duration::from_secs(30))).start();
    orders.drain().await?;
    worker.shutdown(Duration::from_secs(10)).await;

    for letter in orders.dead_letters().list().await?.messages {
        println!("dead letter: {}", letter.get_last_error().unwrap_or_default());
    }
    Ok(siding.close().await?)
}
