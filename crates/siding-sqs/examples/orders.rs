//! Pushes 25 orders to SQS, and processes them with a worker. To run it against `siding serve`:
//!
//! ```sh
//! AWS_ENDPOINT_URL=http://127.0.0.1:8080 AWS_REGION=us-east-1 AWS_ACCESS_KEY_ID=any AWS_SECRET_ACCESS_KEY=any \
//!     AWS_EC2_METADATA_DISABLED=true cargo run -p siding-sqs --example orders
//! ```

use std::time::Duration;

use serde::{Deserialize, Serialize};
use siding_sqs::{Client, Json, Message, Result};

#[derive(Serialize, Deserialize)]
struct Order {
    number: u32,
}

async fn ship_order(Json(order): Json<Order>) {
    println!("shipped order {}", order.number);
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = Client::from_env().await?;
    let orders = client.queue("orders");

    let messages = (1..=25).map(|number| Message::json(&Order { number })).collect::<Result<Vec<_>>>()?;
    for result in orders.push_all(messages).await? {
        result?;
    }

    let worker = orders.worker(ship_order).concurrency(8).start();
    while orders.approximate_number_of_messages().await? > 0 {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    worker.shutdown(Duration::from_secs(10)).await;
    Ok(())
}
