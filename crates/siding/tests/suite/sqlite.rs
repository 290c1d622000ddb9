//! Behaviour that is specific to the SQLite file and to the in-memory index.

use std::{fs, path::PathBuf, time::SystemTime};

use siding::internal::EngineAccess;
use siding::{Clock, Error, Limit, Message, MessageId, Queue, Quota, Siding};
use tempfile::TempDir;

use crate::support::*;

const CURRENT_FORMAT_VERSION: u32 = 2;
const FORMAT_1_FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../siding-server/tests/fixtures/sqlite-1.sqlite");

struct TestDatabase {
    path: PathBuf,
    url: String,
    _directory: TempDir,
}

impl TestDatabase {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("queue.db");
        Self { url: format!("sqlite:{}", path.display()), path, _directory: directory }
    }

    async fn create_with_messages() -> Self {
        let database = Self::new();
        let siding = database.open_store().await;
        let bodies = (0..2000).map(|index| format!("message {index:0100}"));
        siding.queue("jobs").await.unwrap().push_all(bodies).await.unwrap();
        siding.close().await.unwrap();
        database
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        let database = Self::new();
        fs::write(&database.path, bytes).unwrap();
        database
    }

    fn from_format_1_fixture() -> Self {
        Self::from_bytes(&fs::read(FORMAT_1_FIXTURE).unwrap())
    }

    async fn open_store(&self) -> Siding {
        Siding::open(&self.url).await.unwrap()
    }

    async fn open_jobs_queue(&self) -> Queue {
        self.open_store().await.queue("jobs").await.unwrap()
    }

    /// Opens the store, pushes one message and closes the store.
    async fn push_in_new_session(&self) -> MessageId {
        let siding = self.open_store().await;
        let message_id = siding.queue("jobs").await.unwrap().push("body").await.unwrap().id;
        siding.close().await.unwrap();
        message_id
    }

    fn execute_sql(&self, sql: &str) {
        rusqlite::Connection::open(&self.path).unwrap().execute_batch(sql).unwrap();
    }

    fn query_number(&self, sql: &str) -> u32 {
        rusqlite::Connection::open(&self.path).unwrap().query_row(sql, [], |row| row.get(0)).unwrap()
    }

    fn get_file_size(&self) -> u64 {
        fs::metadata(&self.path).unwrap().len()
    }

    async fn assert_refused_unchanged(&self, expected_cause: &str) {
        let original_bytes = fs::read(&self.path).unwrap();
        let error = Siding::open(&self.url).await.unwrap_err().to_string();
        assert!(error.contains(expected_cause) && error.contains("queue.db"), "{error}");
        assert!(fs::read(&self.path).unwrap() == original_bytes, "the file was modified");
    }
}

#[tokio::test]
async fn ready_message_stays_ready_after_clock_is_set_back() {
    let database = TestDatabase::new();
    let now = SystemTime::now();
    let open_at = async |time| Siding::builder().clock(Clock::manual(time)).open(&database.url).await.unwrap();
    let siding = open_at(now).await;
    siding.queue("jobs").await.unwrap().push("ready").await.unwrap();
    siding.close().await.unwrap();

    let jobs = open_at(now - SECOND * 3600).await.queue("jobs").await.unwrap();
    jobs.push(Message::new("delayed").delay(SECOND)).await.unwrap();
    assert_eq!(reserve_all_bodies(&jobs).await, ["ready"]);
}

#[tokio::test]
async fn open_refuses_foreign_newer_or_damaged_file_unchanged() {
    TestDatabase::from_bytes(b"my shopping list").assert_refused_unchanged("not a SQLite database").await;

    let foreign = TestDatabase::new();
    foreign.execute_sql("CREATE TABLE customers (name)");
    foreign.assert_refused_unchanged("another program's database").await;

    let newer = TestDatabase::create_with_messages().await;
    newer.execute_sql("PRAGMA user_version = 99");
    newer.assert_refused_unchanged("format version 99").await;
    newer.assert_refused_unchanged(&format!("up to {CURRENT_FORMAT_VERSION}")).await;

    let truncated = TestDatabase::create_with_messages().await;
    fs::File::options().write(true).open(&truncated.path).unwrap().set_len(truncated.get_file_size() / 2).unwrap();
    truncated.assert_refused_unchanged("damaged").await;

    let corrupt = TestDatabase::create_with_messages().await;
    corrupt.execute_sql("UPDATE page SET slots = CAST(x'00' || substr(slots, 2) AS BLOB) WHERE id = 3");
    corrupt.assert_refused_unchanged("damaged").await;
}

#[tokio::test]
async fn open_migrates_format_1_file() {
    let database = TestDatabase::from_format_1_fixture();
    let body_row_count = database.query_number("SELECT count(*) FROM body");
    database.open_store().await.close().await.unwrap();
    assert_eq!(database.query_number("PRAGMA user_version"), CURRENT_FORMAT_VERSION);
    assert_eq!(database.query_number("SELECT count(*) FROM body"), body_row_count);
}

#[tokio::test]
async fn interrupted_migration_rolls_back_and_resumes() {
    let database = TestDatabase::from_format_1_fixture();
    // A damaged row stops the open after the migration's statements have run, but before their commit.
    database.execute_sql("INSERT INTO page VALUES (999999, 0, 0, 0, x'00')");
    database.assert_refused_unchanged("damaged").await;
    assert_eq!(database.query_number("PRAGMA user_version"), 1);

    database.execute_sql("DELETE FROM page WHERE id = 999999");
    database.open_store().await.close().await.unwrap();
    assert_eq!(database.query_number("PRAGMA user_version"), CURRENT_FORMAT_VERSION);
}

#[tokio::test]
async fn migration_is_refused_while_another_process_holds_the_lock() {
    let database = TestDatabase::from_format_1_fixture();
    let lock_path = database.path.with_extension("db.lock");
    fs::write(&lock_path, "process 42 (siding)").unwrap();
    let lock_file = fs::File::open(&lock_path).unwrap();
    lock_file.lock().unwrap();
    database.assert_refused_unchanged("in use by process 42 (siding)").await;
    database.assert_refused_unchanged("migrat").await;
}

#[tokio::test]
async fn damaged_body_returns_error_and_does_not_block_other_messages() {
    let database = TestDatabase::create_with_messages().await;
    let mut bytes = fs::read(&database.path).unwrap();
    let first_body = format!("message {:0100}", 0);
    // Unused space in the file can hold stale copies of the body.
    while let Some(offset) = bytes.windows(first_body.len()).position(|window| window == first_body.as_bytes()) {
        bytes[offset] ^= 1;
    }
    fs::write(&database.path, bytes).unwrap();

    let queue = database.open_jobs_queue().await;
    assert!(queue.reserve_many(128).await.unwrap_err().to_string().contains("damaged"));
    assert_eq!(reserve_all_bodies(&queue).await.len(), 2000 - 128);
}

#[tokio::test]
async fn file_shrinks_after_drain_despite_long_lived_messages() {
    let database = TestDatabase::new();
    let siding = database.open_store().await;
    let drained = siding.queue("drained").await.unwrap();
    let purged = siding.queue("purged").await.unwrap();
    let build_message = |index: u32| Message::from(format!("{index:0250}"));
    let delay_every_100th = |index| build_message(index).delay(SECOND * 3600 * u32::from(index % 100 == 0));
    drained.push_all((0..100_000).map(delay_every_100th)).await.unwrap();
    purged.push_all((0..50_000).map(build_message)).await.unwrap();
    assert!(database.get_file_size() > 20 << 20);

    purged.purge().await.unwrap();
    drained.worker(async || {}).concurrency(1000).start();
    // The drain is not part of the compaction's timeout.
    while drained.counts().await.unwrap().ready > 0 {
        tokio::time::sleep(SECOND / 10).await;
    }
    wait_until(async || database.get_file_size() < 10 << 20).await;
    siding.close().await.unwrap();
    let drained = database.open_store().await.queue("drained").await.unwrap();
    let remaining = drained.browse().limit(10_000).await.unwrap().messages;
    assert!(get_bodies(&remaining).into_iter().eq((0..1000).map(|index| format!("{:0250}", index * 100))));
}

#[tokio::test]
async fn transient_bodies_over_cache_or_quota_are_evicted_to_disk() {
    let database = TestDatabase::new();
    let siding = Siding::builder().cache_bytes(4 << 20).open(&database.url).await.unwrap();
    let quota = Quota { name: "small".into(), max_bytes: None, max_memory_bytes: Some(1 << 20) };
    let capped = siding.queue("capped").with(move |settings| settings.quota = Some(quota.clone())).await.unwrap();
    let uncapped = siding.queue("uncapped").await.unwrap();
    for (queue, max_memory_bytes) in [(capped, 2 << 20), (uncapped, 5 << 20)] {
        for _ in 0..100 {
            queue.push(Message::new(vec![1; 100_000]).transient()).await.unwrap();
        }
        assert!(siding.get_engine().unwrap().get_health().memory_bytes < max_memory_bytes);
        assert!(reserve_all_bodies(&queue).await.iter().map(String::len).eq([100_000; 100]));
    }
}

#[tokio::test]
async fn transient_messages_keep_order_and_are_not_written() {
    let database = TestDatabase::new();
    let siding = database.open_store().await;
    let queue = siding.queue("jobs").await.unwrap();
    let get_wal_size = || fs::metadata(database.path.with_extension("db-wal")).unwrap().len();
    let initial_wal_size = get_wal_size();
    queue.push(Message::new("transient").transient()).await.unwrap();
    reserve_one(&queue).await.delete().await.unwrap();
    assert_eq!(get_wal_size(), initial_wal_size);

    queue.push_all([Message::new("1"), Message::new("2").transient(), Message::new("3")]).await.unwrap();
    assert_eq!(get_bodies(&queue.browse().await.unwrap().messages), ["1", "2", "3"]);
    siding.close().await.unwrap();
    assert_eq!(reserve_all_bodies(&database.open_jobs_queue().await).await, ["1", "3"]);
}

#[tokio::test]
async fn low_disk_refuses_pushes_and_allows_settlements() {
    let database = TestDatabase::create_with_messages().await;
    let siding = Siding::builder().min_free_disk_bytes(u64::MAX).open(&database.url).await.unwrap();
    let queue = siding.queue("jobs").await.unwrap();
    assert_eq!(queue.push("x").await, Err(Error::Full(Limit::Disk)));
    reserve_one(&queue).await.reject("invalid").await.unwrap();
    reserve_one(&queue).await.delete().await.unwrap();
    assert_eq!(get_counts(&queue).await, [1998, 0, 0, 1]);
}

#[tokio::test]
async fn memory_limit_refuses_pushes_until_memory_is_freed() {
    let queue = Siding::builder().max_memory_bytes(10_000).open("memory").await.unwrap().queue("jobs").await.unwrap();
    queue.push(vec![0; 6000]).await.unwrap();
    assert_eq!(queue.push(vec![0; 6000]).await, Err(Error::Full(Limit::Memory)));
    reserve_one(&queue).await.delete().await.unwrap();
    queue.push(vec![0; 6000]).await.unwrap();
}

#[tokio::test]
async fn message_id_is_not_reused_after_restart() {
    let mut context = TestContext::new(Kind::Sqlite).await;
    let first = context.open_queue().await.unwrap().push(Message::new("never written").transient()).await.unwrap();
    context.restart().await;
    assert!(context.open_queue().await.unwrap().push("next").await.unwrap().id > first.id);
}

#[tokio::test]
async fn message_id_is_not_reused_after_restoring_a_copy() {
    let original = TestDatabase::new();
    let mut message_ids = vec![original.push_in_new_session().await];
    let copied_bytes = fs::read(&original.path).unwrap();
    for _ in 0..2 {
        message_ids.push(original.push_in_new_session().await);
    }
    for _ in 0..2 {
        message_ids.push(TestDatabase::from_bytes(&copied_bytes).push_in_new_session().await);
    }
    assert!(message_ids.is_sorted_by(|earlier, later| earlier < later), "{message_ids:?}");
}

#[tokio::test]
async fn restored_copies_issue_distinct_ids_when_clock_is_behind_the_file() {
    let original = TestDatabase::create_with_messages().await;
    let stored_limit: u64 = 1 << 62;
    original.execute_sql(&format!("UPDATE sequence SET ceiling = {stored_limit}"));
    let restored = TestDatabase::from_bytes(&fs::read(&original.path).unwrap());

    let original_id = original.push_in_new_session().await;
    let restored_id = restored.push_in_new_session().await;
    assert_ne!(original_id, restored_id);
    assert!(original_id.sequence.min(restored_id.sequence) >= stored_limit);
    assert_eq!(reserve_all_bodies(&restored.open_jobs_queue().await).await.len(), 2001);
}

#[tokio::test]
async fn rate_limit_window_survives_restart() {
    let mut context = TestContext::new(Kind::Sqlite).await;
    let queue = context.open_queue().rate(3, SECOND * 60).await.unwrap();
    push_each(&queue, &["1", "2", "3", "4", "5", "6", "7", "8"]).await;
    reserve_one(&queue).await.delete().await.unwrap();
    reserve_one(&queue).await.delete().await.unwrap();
    context.advance(SECOND * 50).await;

    context.restart().await;
    assert_eq!(reserve_all_bodies(&context.open_queue().await.unwrap()).await, ["3"]);
    context.restart().await;
    let queue = context.open_queue().await.unwrap();
    assert!(reserve_all_bodies(&queue).await.is_empty());
    context.advance(SECOND * 10).await;
    assert_eq!(reserve_all_bodies(&queue).await, ["4", "5"]);
}

#[tokio::test]
async fn expired_rate_limit_rows_are_deleted() {
    let database = TestDatabase::new();
    let clock = Clock::manual(SystemTime::now());
    let siding = Siding::builder().clock(clock.clone()).open(&database.url).await.unwrap();
    for queue in [siding.queue("limited").rate(3, SECOND).await.unwrap(), siding.queue("unlimited").await.unwrap()] {
        queue.push("body").await.unwrap();
        reserve_one(&queue).await.delete().await.unwrap();
    }
    let count_rows = || database.query_number("SELECT count(*) FROM rate_window");
    assert_eq!(count_rows(), 1);
    clock.advance(SECOND);
    wait_until(async || count_rows() == 0).await;
}
