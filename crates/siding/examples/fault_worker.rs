//! The library client of the fault tests. It pushes, handles and reserves messages until it is killed, and prints
//! each confirmed operation. Errors are expected during a fault, so a failed operation is only left unconfirmed.
//!
//!     fault_worker STORE QUEUE

use std::time::Duration;

use siding::{Clock, Queue, Siding};

const INTERVAL: Duration = Duration::from_millis(10);

async fn run_push_loop(queue: &Queue, task_index: u32) {
    let body_prefix = format!("{}-{}-{task_index}", std::process::id(), Clock::default().now().as_micros());
    for body in (0u64..).map(|number| format!("{body_prefix}-{number}")) {
        if queue.push(&body).await.is_ok() {
            println!("pushed {body}");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn run_reserve_loop(queue: &Queue) {
    loop {
        if let Ok(Some(delivery)) = queue.reserve().wait(INTERVAL * 100).lease(INTERVAL * 200).await {
            let body = delivery.text().unwrap_or_default();
            println!("handling {body}");
            if delivery.delete().await.is_ok() {
                println!("deleted {body}");
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, store, name] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: fault_worker STORE QUEUE")
    };
    let queue = Siding::open(store).await?.queue(name).await?;
    let handler = async |body: String| {
        println!("handling {body}");
        tokio::time::sleep(INTERVAL).await;
    };
    queue.worker(handler).concurrency(2).start();
    tokio::join!(
        run_push_loop(&queue, 0),
        run_push_loop(&queue, 1),
        run_push_loop(&queue, 2),
        run_reserve_loop(&queue)
    );
    Ok(())
}
