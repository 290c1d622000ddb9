//! A transactional outbox: an order and its confirmation job are committed together, or neither is.
//!
//!     cargo run --example outbox --features siding/postgres -- postgres://user@localhost/database

use anyhow::Context;
use siding::{Json, Message, Queue, Siding};
use tokio_postgres::{Client, NoTls};

async fn place_order(database: &mut Client, confirmations: &Queue, item: &str, quantity: i32) -> anyhow::Result<()> {
    let transaction = database.transaction().await?;
    confirmations.push_in(&transaction, Message::json(&(item, quantity))?).await?;
    // If this fails, the transaction is rolled back, and the message with it.
    transaction.execute("INSERT INTO orders (item, quantity) VALUES ($1, $2)", &[&item, &quantity]).await?;
    Ok(transaction.commit().await?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::args().nth(1).context("give the URL of a Postgres database")?;
    let (mut database, connection) = tokio_postgres::connect(&url, NoTls).await?;
    tokio::spawn(connection);
    database.batch_execute("CREATE TEMPORARY TABLE orders (item text, quantity int CHECK (quantity > 0))").await?;

    let siding = Siding::open(&url).await?;
    let confirmations = siding.queue("confirmations").await?;
    confirmations
        .worker(async |Json((item, quantity)): Json<(String, i32)>| println!("confirmed {quantity} × {item}"))
        .start();

    for (item, quantity) in [("lamp", 2), ("chair", 0), ("desk", 1)] {
        if let Err(error) = place_order(&mut database, &confirmations, item, quantity).await {
            println!("the order for {item} was refused, so nothing is sent: {error}");
        }
    }
    confirmations.drain().await?;
    Ok(siding.close().await?)
}
