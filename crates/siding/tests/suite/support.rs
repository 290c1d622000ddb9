//! The test context and helpers that the library's and the server's tests share.

use std::time::Duration;

use siding::internal::EngineAccess;
use siding::{Clock, Delivery, Queue, QueueRequest, Siding, SidingBuilder, Timestamp};
use tempfile::TempDir;

pub const SECOND: Duration = Duration::from_secs(1);
/// The default lease.
pub const LEASE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Memory,
    Sqlite,
    /// SQLite with no cache, so that every body comes from the file.
    ColdSqlite,
    #[allow(dead_code)]
    Postgres,
    /// A client of a server in this process. Only the server's tests create it.
    #[allow(dead_code)]
    Remote,
}

/// A store of one kind on a manual clock.
pub struct TestContext {
    pub kind: Kind,
    pub siding: Siding,
    /// The instance that owns the engine. It equals `siding`, except for `Kind::Remote`.
    pub host: Siding,
    pub clock: Clock,
    pub url: String,
    pub _directory: Option<TempDir>,
}

/// Returns the URL of a new schema on the server that `SIDING_TEST_POSTGRES` names.
pub fn create_postgres_url() -> String {
    let server_url = std::env::var("SIDING_TEST_POSTGRES").expect("SIDING_TEST_POSTGRES is not set");
    format!("{server_url}?siding_pool_size=3&siding_schema=test_{:x}", fastrand::u64(..))
}

impl TestContext {
    pub async fn new(kind: Kind) -> Self {
        let directory = TempDir::new().unwrap();
        let url = match kind {
            Kind::Memory | Kind::Remote => "memory".to_owned(),
            Kind::Sqlite | Kind::ColdSqlite => format!("sqlite:{}", directory.path().join("queue.db").display()),
            Kind::Postgres => create_postgres_url(),
        };
        let clock = Clock::manual("2030-01-01T00:00:00Z".parse::<Timestamp>().unwrap());
        let siding = Self::create_builder(kind, &clock).open(&url).await.unwrap();
        Self { kind, host: siding.clone(), siding, clock, url, _directory: Some(directory) }
    }

    fn create_builder(kind: Kind, clock: &Clock) -> SidingBuilder {
        let builder = Siding::builder().clock(clock.clone());
        if kind == Kind::ColdSqlite { builder.cache_bytes(0) } else { builder }
    }

    /// Closes and reopens the store if it is persistent. The caller must reopen its queues.
    pub async fn restart(&mut self) {
        if !matches!(self.kind, Kind::Memory | Kind::Remote) {
            self.siding.close().await.unwrap();
            self.siding = Self::create_builder(self.kind, &self.clock).open(&self.url).await.unwrap();
            self.host = self.siding.clone();
        }
    }

    /// Opens the queue `jobs`.
    pub fn open_queue(&self) -> QueueRequest {
        self.siding.queue("jobs")
    }

    /// Advances the clock by `duration` and runs the maintenance tasks that are then due.
    pub async fn advance(&self, duration: Duration) {
        self.clock.advance(duration);
        self.host.get_engine().unwrap().run_due_maintenance().await.unwrap();
    }
}

pub async fn push_each(queue: &Queue, bodies: &[&str]) {
    for result in queue.push_all(bodies.iter().copied()).await.unwrap() {
        result.unwrap();
    }
}

pub async fn reserve_one(queue: &Queue) -> Delivery {
    queue.reserve().await.unwrap().expect("no message is ready")
}

pub fn get_bodies(messages: &[impl HasContent]) -> Vec<String> {
    messages.iter().map(|message| message.get_content().text().unwrap().to_owned()).collect()
}

pub trait HasContent {
    fn get_content(&self) -> &siding::Content;
}

impl HasContent for Delivery {
    fn get_content(&self) -> &siding::Content {
        self
    }
}

impl HasContent for siding::StoredMessage {
    fn get_content(&self) -> &siding::Content {
        self
    }
}

/// Reserves up to 10,000 ready messages and returns their bodies. The messages stay leased.
pub async fn reserve_all_bodies(queue: &Queue) -> Vec<String> {
    get_bodies(&queue.reserve_many(10_000).await.unwrap())
}

/// Returns the counts `[ready, delayed, in_flight, dead]`.
pub async fn get_counts(queue: &Queue) -> [u64; 4] {
    let counts = queue.counts().await.unwrap();
    [counts.ready, counts.delayed, counts.in_flight, counts.dead]
}

/// Awaits `future`, and panics after 30 seconds.
pub async fn await_with_timeout<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(SECOND * 30, future).await.expect("the future did not complete within 30 seconds")
}

/// Polls `condition` until it returns true, and panics after 30 seconds.
pub async fn wait_until(mut condition: impl AsyncFnMut() -> bool) {
    await_with_timeout(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}
