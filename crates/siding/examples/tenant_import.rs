//! A multi-tenant import: one tenant's huge file does not delay another's small one.
//!
//!     cargo run --example tenant_import

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use siding::{Job, Json, Message, Queue, Siding, State, blocking};

async fn upload_rows(rows: &Queue, tenant: &str, row_count: u32) -> anyhow::Result<()> {
    // Groups are served round-robin. The unique key makes a repeated upload skip the rows that are still queued.
    let build_row =
        |number| Ok(Message::json(&(number, row_count))?.group(tenant).unique(format!("{tenant} {number}")));
    let messages = (1..=row_count).map(build_row).collect::<siding::Result<Vec<_>>>()?;
    let mut added_count = 0;
    for result in rows.push_all(messages).await? {
        added_count += u32::from(!result?.duplicate);
    }
    println!("{tenant} uploaded {row_count} rows, of which {added_count} were new");
    Ok(())
}

/// Simulates a call to a synchronous database driver, so it runs on a blocking thread.
fn import_row(job: Job, Json((number, row_count)): Json<(u32, u32)>, State(imported_count): State<Arc<AtomicU32>>) {
    std::thread::sleep(Duration::from_micros(500));
    let total_count = imported_count.fetch_add(1, Ordering::Relaxed) + 1;
    if number == row_count {
        println!("{} is done, after {total_count} rows of all tenants", job.get_group().unwrap_or_default());
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let siding = Siding::open("memory").await?;
    // No tenant's database gets more than four writers at once.
    let rows = siding.queue("rows").max_in_flight_per_group(4).await?;
    upload_rows(&rows, "wholesaler", 5000).await?;
    upload_rows(&rows, "bakery", 20).await?;
    upload_rows(&rows, "bakery", 20).await?;

    rows.worker(blocking(import_row)).state(Arc::new(AtomicU32::new(0))).concurrency(16).start();
    rows.drain().await?;
    Ok(siding.close().await?)
}
