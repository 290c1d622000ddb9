//! A rolling upgrade to a release that exists only here: it has other functions, and one additive migration.

use std::{cell::Cell, collections::HashSet, time::Duration};

use futures_util::future::join;
use tokio::time::{sleep, timeout};

use super::*;
use crate::{
    Clock, Message, QueueSettings,
    engine::{DEFAULT_APP, Engine, QueueHandle, Reserve, Verdict},
    store::{Lifetime, PostgresStore, StoreOptions, postgres::connect::ConnectionSettings},
};

const NEXT_MIGRATION: Migration = Migration {
    min_reader_version: 2,
    sql: "
        ALTER TABLE siding.queue ADD test_column int4 NOT NULL DEFAULT 1;
        LOCK TABLE siding.part, siding.key, siding.tally, siding.node, siding.document NOWAIT;
        ALTER TABLE siding.part ADD test_column int4 NOT NULL DEFAULT 1;
        ALTER TABLE siding.key ADD test_column int4 NOT NULL DEFAULT 1;
        ALTER TABLE siding.tally ADD test_column int4 NOT NULL DEFAULT 1;
        ALTER TABLE siding.node ADD test_column int4 NOT NULL DEFAULT 1;
        ALTER TABLE siding.document ADD test_column int4 NOT NULL DEFAULT 1;",
};

fn build_url() -> String {
    let server = std::env::var("SIDING_TEST_POSTGRES").unwrap();
    format!("{server}?siding_pool_size=3&siding_schema=upgrade_{:x}", fastrand::u64(..))
}

fn connect_as_next_release(url: &str) -> Database {
    let settings = ConnectionSettings::from_url(url).unwrap();
    let functions = format!("{FUNCTIONS}\n-- The next release.").leak();
    let schema = Schema::from_sources(&settings.schema, [&MIGRATIONS[..], &[NEXT_MIGRATION]].concat(), functions);
    Database::new(settings, schema).unwrap()
}

async fn start_engine(store: PostgresStore) -> Engine {
    Engine::start(Box::new(store), Clock::default(), ".dead".to_owned()).await.unwrap()
}

async fn open_current_release(url: &str) -> Engine {
    start_engine(PostgresStore::open(url, &StoreOptions::default()).await.unwrap()).await
}

async fn open_queue(engine: &Engine, name: &str) -> QueueHandle {
    let build_settings = || QueueSettings { max_messages: Some(1_000_000), ..QueueSettings::default() };
    let (queue, _) = engine.declare_queue(DEFAULT_APP, name, Lifetime::Durable, build_settings).await.unwrap();
    queue
}

async fn open_next_release(url: &str) -> Engine {
    let store = PostgresStore::open_database(connect_as_next_release(url), &StoreOptions::default()).await.unwrap();
    start_engine(store).await
}

async fn run_sql(database: &Database, sql: &str) -> Vec<tokio_postgres::Row> {
    database.query(sql, &[]).await.map_err(Error::from).unwrap()
}

/// Runs the cleanup as if the minute that it waits had passed, and returns how many function versions exist.
async fn drop_unused_and_count_versions(database: &Database) -> usize {
    drop_unused_functions(database).await.unwrap();
    run_sql(database, "UPDATE siding.function_version SET unused_since = unused_since - interval '1 hour'").await;
    drop_unused_functions(database).await.unwrap();
    let sql = "SELECT DISTINCT left(proname, 13) FROM pg_proc WHERE proname ~ '^v[0-9a-f]{12}_'
        AND pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'siding.part'::regclass)";
    run_sql(database, sql).await.len()
}

/// Pushes two messages and deletes one that is ready, and returns the body of that one.
async fn run_cycle(queue: &QueueHandle, name: &str) -> String {
    let messages = ["a", "b"].map(|suffix| format!("{name}{suffix}"));
    let messages = messages.map(|body| Message::new(body.clone()).unique(body).group(name));
    assert!(queue.push_messages(messages).await.unwrap().iter().all(Result::is_ok));
    let request = Reserve { wait_timeout: Duration::from_secs(10), ..Reserve::with_timed_lease(1) };
    let (receipt, message) = queue.reserve_messages(request).await.unwrap().into_deliveries().next().unwrap();
    queue.settle_message(receipt, Verdict::Delete).await.unwrap();
    message.text().unwrap().to_owned()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn two_releases_run_side_by_side_under_load() {
    let url = build_url();
    let old_node = open_current_release(&url).await;
    let old_queue = open_queue(&old_node, "jobs").await;
    let is_upgraded = Cell::new(false);
    let run_old_load = async |task_index| {
        let mut bodies = Vec::new();
        while !is_upgraded.get() {
            bodies.push(run_cycle(&old_queue, &format!("old-{task_index}-{}", bodies.len())).await);
        }
        bodies
    };
    let upgrade = async {
        // The old node's backends cache their plans first.
        sleep(Duration::from_millis(200)).await;
        let new_node = open_next_release(&url).await;
        let new_queue = open_queue(&new_node, "jobs").await;
        let mut bodies = Vec::new();
        for index in 0..20 {
            bodies.push(run_cycle(&new_queue, &format!("new-{index}")).await);
        }
        is_upgraded.set(true);
        (new_queue, bodies)
    };
    let old_load = futures_util::future::join_all((0..8).map(run_old_load));
    let (old_bodies, (new_queue, new_bodies)) = join(old_load, upgrade).await;

    let mut bodies = [old_bodies.concat(), new_bodies].concat();
    let pushed_count = 2 * bodies.len();
    let remaining = new_queue.reserve_messages(Reserve::with_timed_lease(10_000)).await.unwrap().messages;
    bodies.extend(remaining.iter().map(|message| message.text().unwrap().to_owned()));
    assert_eq!(bodies.len(), pushed_count);
    assert_eq!(bodies.iter().collect::<HashSet<_>>().len(), pushed_count);

    // The old release still creates queues, and keeps the value of a column that it does not know.
    let database = connect_as_next_release(&url);
    run_sql(&database, "UPDATE siding.queue SET test_column = 5").await;
    open_queue(&old_node, "created by the old release").await;
    old_queue.update_settings(|settings| settings.paused = true).await.unwrap();
    assert_eq!(run_sql(&database, "SELECT id FROM siding.queue WHERE paused AND test_column = 5").await.len(), 1);

    assert_eq!(drop_unused_and_count_versions(&database).await, 2);
    old_node.close().await.unwrap();
    assert_eq!(drop_unused_and_count_versions(&database).await, 1);
    run_sql(&database, "SELECT siding.push('jobs', 'x')").await;

    // A rollback installs the old functions again.
    open_queue(&open_current_release(&url).await, "jobs").await.push_message("x".into()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn node_reinstalls_its_functions_after_they_are_dropped() {
    let url = build_url();
    let queue = open_queue(&open_current_release(&url).await, "jobs").await;
    let database = connect_as_next_release(&url);
    ensure_migrated(&database).await.unwrap();
    // As if the node had been frozen for an hour.
    let drop_functions = "DO $$ BEGIN
        LOCK siding.node;
        DELETE FROM siding.node;
        UPDATE siding.function_version SET unused_since = now() - interval '1 hour';
        PERFORM versioned.drop_unused_function_versions();
        ASSERT (SELECT count(*) FROM siding.function_version) = 1;
    END $$";
    run_sql(&database, drop_functions).await;
    let push_until_success = async {
        while queue.push_message("x".into()).await.is_err() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(20), push_until_success).await.unwrap();
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn migrate_restores_entry_points_after_a_rollback() {
    let url = build_url();
    PostgresStore::migrate(&url).await.unwrap();
    let settings = ConnectionSettings::from_url(&url).unwrap();
    let current_version = Schema::new(&settings.schema).function_version;
    let functions = format!("{FUNCTIONS}\n-- A release with the same format.").leak();
    let schema = Schema::from_sources(&settings.schema, MIGRATIONS.to_vec(), functions);
    let database = Database::new(settings, schema).unwrap();
    let get_entry_point_version = async || {
        run_sql(&database, "SELECT entry_point_version FROM siding.siding_format").await[0].get::<_, String>(0)
    };

    ensure_migrated(&database).await.unwrap();
    assert_ne!(get_entry_point_version().await, current_version);
    PostgresStore::migrate(&url).await.unwrap();
    assert_eq!(get_entry_point_version().await, current_version);
}
