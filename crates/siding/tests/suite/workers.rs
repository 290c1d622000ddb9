use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use siding::internal::QueueHandleAccess;
use siding::{
    Attempt, Backoff, DeathReason, Job, Json, Outcome, Queue, RetryAfter, Shutdown, Siding, State, StoredMessage,
    blocking,
    middleware::{Logging, Timeout},
};
use tokio::sync::{Notify, Semaphore, mpsc};
use tower::util::MapRequestLayer;

use crate::support::*;

async fn open_memory_queue() -> (Siding, Queue) {
    let siding = Siding::open("memory").await.unwrap();
    let queue = siding.queue("jobs").max_redeliveries(2).backoff(Backoff::constant(Duration::ZERO)).await.unwrap();
    (siding, queue)
}

/// Drains `queue`, asserts that it has exactly one dead letter, and returns it.
async fn wait_for_single_dead_letter(queue: &Queue) -> StoredMessage {
    await_with_timeout(queue.drain()).await.unwrap();
    let mut dead_letters = queue.dead_letters().list().await.unwrap().messages;
    assert_eq!(dead_letters.len(), 1);
    dead_letters.remove(0)
}

/// Tracks the current and the peak number of running handlers.
#[derive(Clone, Default)]
struct ConcurrencyGauge {
    current: Arc<AtomicUsize>,
    peak: Arc<AtomicUsize>,
}

impl ConcurrencyGauge {
    fn increment(&self) {
        let running_count = self.current.fetch_add(1, SeqCst) + 1;
        self.peak.fetch_max(running_count, SeqCst);
    }

    fn decrement(&self) {
        self.current.fetch_sub(1, SeqCst);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn worker_reaches_and_never_exceeds_concurrency() {
    let (_, queue) = open_memory_queue().await;
    queue.push_all(vec!["x"; 100]).await.unwrap();
    let gauge = ConcurrencyGauge::default();
    let semaphore = Arc::new(Semaphore::new(0));
    let handler = async |State((gauge, semaphore)): State<(ConcurrencyGauge, Arc<Semaphore>)>| {
        gauge.increment();
        semaphore.acquire().await.unwrap().forget();
        gauge.decrement();
    };
    queue.worker(handler).state((gauge.clone(), semaphore.clone())).concurrency(7).start();
    wait_until(async || gauge.current.load(SeqCst) == 7).await;
    assert_eq!(get_counts(&queue).await, [93, 0, 7, 0]);
    semaphore.add_permits(100);
    await_with_timeout(queue.drain()).await.unwrap();
    assert_eq!(gauge.peak.load(SeqCst), 7);
}

#[tokio::test]
async fn panic_in_backoff_function_leaves_no_message_in_flight() {
    let siding = siding::Siding::open("memory").await.unwrap();
    let jobs = siding.queue("jobs").max_redeliveries(0).await.unwrap();
    jobs.push_all((0..200).map(|number| number.to_string())).await.unwrap();
    jobs.worker(async || Err::<(), _>(anyhow::anyhow!("no"))).backoff(|_| panic!("backoff index out of range")).start();
    wait_until(async || jobs.counts().await.unwrap().dead == 200).await;
}

#[tokio::test]
async fn undecodable_payload_is_dead_lettered_without_retry() {
    let (_, queue) = open_memory_queue().await;
    let (sender, mut received) = mpsc::unbounded_channel();
    queue.push_json(&[1, 2]).await.unwrap();
    queue.push("[1, \"two\"]").await.unwrap();
    queue.worker(move |Json(numbers): Json<Vec<u8>>| std::future::ready(sender.send(numbers))).start();
    let dead_letter = wait_for_single_dead_letter(&queue).await;
    assert_eq!(dead_letter.death().unwrap().reason, DeathReason::Rejected);
    assert_eq!(dead_letter.death().unwrap().deliveries, 1);
    assert!(dead_letter.get_last_error().unwrap().contains("expected an integer from 0 to 255"));
    assert_eq!(received.recv().await, Some(vec![1, 2]));
}

#[tokio::test]
async fn handler_errors_and_panics_are_retried_and_store_error_chain() {
    let (siding, queue) = open_memory_queue().await;
    queue.push("x").await.unwrap();
    let handler = async |Attempt(attempt): Attempt, job: Job| -> anyhow::Result<()> {
        assert!(attempt != 1, "first try");
        assert!(attempt != 2 || job.get_last_error() == Some("the handler panicked: first try"));
        Err(anyhow::anyhow!("refused on try {attempt}").context("cannot ship"))
    };
    queue.worker(handler).layer(Logging).start();
    assert_eq!(wait_for_single_dead_letter(&queue).await.get_last_error(), Some("cannot ship: refused on try 3"));

    let metrics = siding.metrics().await.unwrap();
    for (name, value) in
        [("errors_total", 3), ("retries_total", 2), ("dead_total", 1), ("handler_duration_seconds_count", 3)]
    {
        assert!(
            metrics.contains(&format!("siding_{name}{{app=\"default\",queue=\"jobs\"}} {value}\n")),
            "{name}: {metrics}"
        );
    }
}

#[tokio::test]
async fn metrics_escape_queue_name_in_label() {
    let siding = Siding::open("memory").await.unwrap();
    siding.queue("a\"} 1\nforged\\").await.unwrap();
    assert!(siding.metrics().await.unwrap().contains(r#"queue="a\"} 1\nforged\\"}"#));
}

#[tokio::test]
async fn retry_delay_comes_from_outcome_backoff_function_or_retry_after() {
    let context = TestContext::new(Kind::Memory).await;
    let queue = context.open_queue().await.unwrap();
    push_each(&queue, &["defer", "fail", "retry after"]).await;
    let handler = async |body: String| -> Result<Outcome, siding::BoxError> {
        match &*body {
            "defer" => Ok(Outcome::Defer(SECOND * 10)),
            "fail" => Err("no".into()),
            _ => Err(RetryAfter::new(SECOND * 30, "busy").into()),
        }
    };
    queue.worker(handler).backoff(|attempt| SECOND * 20 * attempt).start();
    wait_until(async || get_counts(&queue).await[1] == 3).await;
    let delayed = queue.browse().await.unwrap().messages;
    let delays = delayed.iter().map(|message| {
        (message.due_at.unwrap().duration_since(context.clock.now()).as_secs(), message.delivery_state.failures)
    });
    assert_eq!(delays.collect::<Vec<_>>(), [(10, 0), (20, 1), (30, 1)]);
}

#[tokio::test]
async fn layers_run_in_insertion_order() {
    let (_, queue) = open_memory_queue().await;
    let call_order = Arc::new(Mutex::new(Vec::new()));
    let build_recording_layer = |name| {
        let call_order = call_order.clone();
        MapRequestLayer::new(move |job: Job| {
            call_order.lock().unwrap().push(name);
            job
        })
    };
    queue.push("x").await.unwrap();
    queue.worker(async || {}).layer(build_recording_layer("first")).layer(build_recording_layer("second")).start();
    await_with_timeout(queue.drain()).await.unwrap();
    assert_eq!(*call_order.lock().unwrap(), ["first", "second"]);
}

#[tokio::test]
async fn timed_out_blocking_handler_counts_toward_concurrency_until_it_returns() {
    let (_, queue) = open_memory_queue().await;
    let gauge = ConcurrencyGauge::default();
    let handler = blocking(|State(gauge): State<ConcurrencyGauge>| {
        gauge.increment();
        std::thread::sleep(Duration::from_millis(300));
        gauge.decrement();
    });
    queue.push("x").await.unwrap();
    queue.worker(handler).state(gauge.clone()).concurrency(1).layer(Timeout::new(Duration::from_millis(20))).start();
    assert_eq!(wait_for_single_dead_letter(&queue).await.get_last_error(), Some("the handler ran for more than 20ms"));
    wait_until(async || gauge.peak.load(SeqCst) > 0).await;
    assert_eq!(gauge.peak.load(SeqCst), 1);
}

async fn shutdown_releases_unfinished_messages_without_counting_failure(context: TestContext) {
    let queue = context.open_queue().max_redeliveries(0).await.unwrap();
    push_each(&queue, &["finishes when asked", "never finishes", "never starts"]).await;
    let started = Arc::new(Semaphore::new(0));
    let handler = async |body: String, shutdown: Shutdown, State(started): State<Arc<Semaphore>>| {
        started.add_permits(1);
        shutdown.wait_until_requested().await;
        if body == "never finishes" {
            Notify::new().notified().await;
        }
    };
    let worker = queue.worker(handler).state(started.clone()).concurrency(2).start();
    drop(await_with_timeout(started.acquire_many(2)).await);
    context.advance(SECOND * 3600).await;
    assert_eq!(get_counts(&queue).await, [1, 0, 2, 0], "a running handler must keep its lease");

    await_with_timeout(worker.shutdown(Duration::from_millis(100))).await;
    let remaining = queue.reserve_many(10).await.unwrap();
    assert_eq!(get_bodies(&remaining), ["never finishes", "never starts"]);
    assert_eq!(remaining[0].get_attempt(), 1);
}

mod shutdown_releases_unfinished_messages_without_counting_failure {
    on_every_store!(super::shutdown_releases_unfinished_messages_without_counting_failure);
}

#[test]
fn dropping_runtime_with_running_worker_counts_no_failure() {
    let directory = tempfile::TempDir::new().unwrap();
    let url = format!("sqlite:{}", directory.path().join("queue.db").display());
    let open_queue = async || Siding::open(&url).await.unwrap().queue("jobs").await.unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let queue = open_queue().await;
        let (sender, mut started) = mpsc::unbounded_channel();
        queue.push("x").await.unwrap();
        queue.worker(move || sender.send(()).map(|()| std::future::pending::<()>()).unwrap()).start();
        started.recv().await;
    });
    tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(async { assert_eq!(reserve_one(&open_queue().await).await.get_attempt(), 1) });
}

#[tokio::test]
async fn worker_stops_when_queue_is_deleted() {
    let (_, queue) = open_memory_queue().await;
    let worker = queue.worker(async || {}).start();
    queue.delete().await.unwrap();
    await_with_timeout(worker.wait_until_stopped()).await;
    assert_eq!(queue.get_handle().unwrap().get_activity().consumers, 0);
}
