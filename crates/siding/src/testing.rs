//! A memory store with a manual clock, for testing code that uses Siding without sleeping.
//!
//! ```
//! use siding::testing::TestKit;
//! use std::time::Duration;
//!
//! # #[tokio::main] async fn main() -> siding::Result<()> {
//! let kit = TestKit::new().await;
//! let emails = kit.siding().queue("emails").max_redeliveries(1).await?;
//! let send = async |address: String| Err::<(), _>(format!("{address} is unreachable"));
//!
//! emails.push("a@example.com").await?;
//! assert_eq!(kit.messages(&emails).await[0].text()?, "a@example.com");
//! assert_eq!(kit.run_due(&emails, send).await.retried.len(), 1);
//! assert!(kit.run_due(&emails, send).await.is_empty());
//!
//! kit.advance(Duration::from_secs(10)).await;
//! assert_eq!(kit.run_due(&emails, send).await.dead.len(), 1);
//! assert_eq!(kit.dead_letters(&emails).await[0].get_last_error(), Some("a@example.com is unreachable"));
//! # Ok(()) }
//! ```

use std::{collections::HashSet, time::Duration};

use siding_core::{LeaseKind, engine::Reserve};
use tower::{Layer, ServiceExt};

use crate::{
    BrowseRequest, Clock, Job, Queue, Siding, StoredMessage, Timestamp, Verdict,
    middleware::CatchPanic,
    worker::{self, Handler, HandlerService},
};

const STORE_ERROR: &str = "the test kit's store failed, or the queue belongs to another store";

/// A memory store whose time changes only through [`advance`](Self::advance). Its methods panic on failure.
#[derive(Clone, Debug)]
pub struct TestKit {
    siding: Siding,
    clock: Clock,
}

/// The messages that [`TestKit::run_due`] handled, by outcome.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RunReport {
    /// Those that were deleted.
    pub done: Vec<StoredMessage>,
    /// Those that failed and wait for a retry, with their errors and due times.
    pub retried: Vec<StoredMessage>,
    /// Those that the handler deferred.
    pub deferred: Vec<StoredMessage>,
    /// Those that were dead-lettered.
    pub dead: Vec<StoredMessage>,
}

impl RunReport {
    /// Whether nothing was due.
    pub fn is_empty(&self) -> bool {
        [&self.done, &self.retried, &self.deferred, &self.dead].iter().all(|messages| messages.is_empty())
    }
}

impl TestKit {
    /// Creates an empty store whose time is midnight UTC on 1 January 2030.
    pub async fn new() -> Self {
        Self::at("2030-01-01T00:00:00Z".parse().expect("a valid time")).await
    }

    /// Creates an empty store whose time is `start`.
    pub async fn at(start: Timestamp) -> Self {
        let clock = Clock::manual(start);
        Self { siding: Siding::builder().clock(clock.clone()).open("memory").await.expect(STORE_ERROR), clock }
    }

    /// Returns the store, to pass to the code under test.
    pub fn siding(&self) -> &Siding {
        &self.siding
    }

    /// The store's time.
    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// Advances the clock by `duration`, and applies every delay, lease expiry, expiry and schedule that became due.
    pub async fn advance(&self, duration: Duration) {
        self.clock.advance(duration);
        self.siding.backend.as_local().expect(STORE_ERROR).run_due_maintenance().await.expect(STORE_ERROR);
    }

    /// Runs `handler` once on each message that is due, one at a time and in order, as a worker would.
    pub async fn run_due<H: Handler<Arguments, ()>, Arguments>(&self, queue: &Queue, handler: H) -> RunReport {
        self.run_due_with(queue, handler, ()).await
    }

    /// As [`run_due`](Self::run_due), for a handler that takes [`State`](crate::State).
    pub async fn run_due_with<H: Handler<Arguments, S>, Arguments, S>(
        &self,
        queue: &Queue,
        handler: H,
        state: S,
    ) -> RunReport {
        let queue = queue.get_backend().as_local().expect(STORE_ERROR);
        let service = CatchPanic.layer(HandlerService::new(handler, state));
        let request = Reserve { wait_timeout: Duration::ZERO, ..Reserve::with_process_lease(1, LeaseKind::Worker) };
        let mut report = RunReport::default();
        let mut handled_ids = HashSet::new();
        let mut repeated_deliveries = Vec::new();
        while let Some((receipt, message)) =
            queue.reserve_messages(request).await.expect(STORE_ERROR).into_deliveries().next()
        {
            // A message that is retried without a delay stays leased until the end, so that the loop terminates.
            if !handled_ids.insert(message.id) {
                repeated_deliveries.push((receipt, Verdict::HandBack));
                continue;
            }
            let result = service.clone().oneshot(Job::new_detached(queue.get_name(), message.clone())).await;
            let verdict = worker::convert_to_verdict(result, || None);
            queue.settle_message(receipt, verdict.clone()).await.expect(STORE_ERROR);
            match (verdict, queue.get_message(message.id).await.expect(STORE_ERROR)) {
                (Verdict::Delete, _) => report.done.push(message),
                (_, None) => report.dead.push(message),
                (Verdict::Defer(_), Some(waiting)) => report.deferred.push(waiting),
                (_, Some(waiting)) => report.retried.push(waiting),
            }
        }
        for result in queue.settle_messages(repeated_deliveries).await.expect(STORE_ERROR) {
            result.expect(STORE_ERROR);
        }
        report
    }

    /// Returns every message in `queue`, in push order.
    pub async fn messages(&self, queue: &Queue) -> Vec<StoredMessage> {
        read_all_pages(|| queue.browse()).await
    }

    /// Returns every dead letter of `queue`.
    pub async fn dead_letters(&self, queue: &Queue) -> Vec<StoredMessage> {
        read_all_pages(|| queue.dead_letters().list()).await
    }
}

async fn read_all_pages<'a>(build_request: impl Fn() -> BrowseRequest<'a>) -> Vec<StoredMessage> {
    let mut messages = Vec::new();
    let mut cursor = None;
    loop {
        let page = build_request().after(cursor).await.expect(STORE_ERROR);
        messages.extend(page.messages);
        cursor = page.next;
        if cursor.is_none() {
            return messages;
        }
    }
}
