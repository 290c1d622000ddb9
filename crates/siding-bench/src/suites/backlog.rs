//! Memory usage, reopen time, throughput and console latency with a large backlog on SQLite.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use siding::Siding;

use crate::{
    child::ChildTask,
    load::library::{LibraryLoad, QUEUE_NAME, check_message_count},
    process::run_command,
    report::{Unit, format_count},
    runner::{LazyResult, Runner},
    server::{ConsolePage, Server},
    statistics::{compute_rate, to_millis},
    store::{StoreKind, TemporaryStore},
};

#[derive(Clone)]
struct FilledStore {
    store: Rc<TemporaryStore>,
    /// The memory growth of the process that filled the store, excluding the body cache.
    memory_bytes: f64,
}

pub async fn run_cases(runner: &Runner) {
    let message_count = runner.select_scale(10_000_000, 2_000_000);
    let format_name = |label: &str| format!("SQLite, backlog of {}: {label}", format_count(message_count));
    let filled_store = LazyResult::new(fill_store(runner, message_count));
    let get_store = async || anyhow::Ok(filled_store.get_value().await?.store);

    runner
        .define_case(format_name("memory per message, excluding the cache"), Unit::Bytes)
        .target_value(64.0)
        .run_once(filled_store.select_field(|filled| filled.memory_bytes / message_count as f64))
        .await;
    runner
        .define_case(format_name("reopen, cold page cache"), Unit::Millis)
        .target_value(5000.0)
        .run_once(async { measure_reopen_duration(&*get_store().await?, message_count).await.map(to_millis) })
        .await;
    runner
        .define_rate_case(format_name("cycles, cold page cache"))
        .target_ratio(0.8)
        .baseline("SQLite, empty", LibraryLoad::ALTERNATING.measure_on_store(runner, StoreKind::Sqlite))
        .run_once(async { measure_cold_rate(runner, &*get_store().await?).await })
        .await;

    let server = LazyResult::new(async { Server::start_with_store(runner, get_store().await?).await.map(Rc::new) });
    for page in ConsolePage::ALL {
        runner
            .define_case(format_name(page.get_label()), Unit::Millis)
            .target_value(100.0)
            .run_once(async { server.get_value().await?.measure_console_page_millis(page, QUEUE_NAME).await })
            .await;
    }
    runner
        .define_rate_case(format_name("search"))
        .target_value(500e3)
        .run_once(async { measure_search_rate(runner, &*server.get_value().await?).await })
        .await;
}

/// A child process fills the store, so that earlier cases do not affect the memory measurement.
async fn fill_store(runner: &Runner, message_count: u64) -> Result<FilledStore> {
    let store = TemporaryStore::new(runner, StoreKind::Sqlite)?;
    let task = ChildTask::FillQueue { store_url: store.url.clone(), queue_name: QUEUE_NAME.to_owned(), message_count };
    let memory_bytes = run_command(&mut task.build_command()?).await?.parse()?;
    Ok(FilledStore { store: Rc::new(store), memory_bytes })
}

/// Returns the time to open `store` with a cold page cache and count its messages. Closing it is not included.
pub async fn measure_reopen_duration(store: &TemporaryStore, message_count: u64) -> Result<Duration> {
    store.drop_page_cache()?;
    let started_at = Instant::now();
    let measure = async |siding: &Siding| {
        let queue = siding.queue(QUEUE_NAME).await?;
        check_message_count(&queue, message_count).await?;
        Ok(started_at.elapsed())
    };
    store.open_and_run(measure).await
}

async fn measure_cold_rate(runner: &Runner, store: &TemporaryStore) -> Result<f64> {
    let measure = async |siding: &Siding| {
        store.drop_page_cache()?;
        LibraryLoad::ALTERNATING.measure_rate(siding, runner.get_load_duration()).await
    };
    store.open_and_run(measure).await
}

/// Returns messages scanned per second by a search that has no matches.
async fn measure_search_rate(runner: &Runner, server: &Server) -> Result<f64> {
    let queue = server.connect_library().await?.queue(QUEUE_NAME).await?;
    let mut scanned_count = 0;
    let mut cursor = None;
    let started_at = Instant::now();
    while started_at.elapsed() < runner.get_load_duration() {
        let page = queue.browse().containing("order 17").after(cursor).await?;
        ensure!(page.messages.is_empty(), "the search returned {} messages, expected 0", page.messages.len());
        scanned_count += page.scanned;
        cursor = page.next;
    }
    Ok(compute_rate(scanned_count, started_at))
}
