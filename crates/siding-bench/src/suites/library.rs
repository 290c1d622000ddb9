//! Library throughput on the memory and SQLite stores.

use crate::{
    baselines::{honker, machine},
    load::{DEFAULT_BODY_BYTES, LoadSize, library::LibraryLoad},
    runner::Runner,
    store::StoreKind,
};

pub const SQLITE_CASE_NAME: &str = "Library, SQLite, 1,000 tasks";
pub const SQLITE_COMMITS_BASELINE_NAME: &str = "raw SQLite commits with fsync";

pub async fn run_cases(runner: &Runner) {
    let single_task_load = LibraryLoad::new(LoadSize::from_client_count(1));
    runner
        .define_rate_case("Library, memory, one task")
        .target_value(2e6)
        .baseline("a Tokio channel", machine::measure_channel_rate(runner, DEFAULT_BODY_BYTES))
        .run_once(single_task_load.measure_on_store(runner, StoreKind::Memory))
        .await;
    runner
        .define_rate_case(SQLITE_CASE_NAME)
        .target_ratio(10.0)
        .baseline("honker, synced batches of 1,000", honker::measure_rate(runner))
        .run_once(LibraryLoad::DEFAULT.measure_on_store(runner, StoreKind::Sqlite))
        .await;
    runner
        .define_rate_case("Library, SQLite, one task")
        .target_ratio(0.7)
        .baseline(SQLITE_COMMITS_BASELINE_NAME, machine::measure_sqlite_commit_rate(runner))
        .run_once(single_task_load.measure_on_store(runner, StoreKind::Sqlite))
        .await;
}
