use std::{collections::BTreeSet, future::pending, time::Duration};

use anyhow::{Result, ensure};
use siding_sqs::{Attempt, Client, Job, Json, Message, Outcome, Queue, State, Worker, middleware::Timeout};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::sleep,
};

use crate::support::{TEST_TIMEOUT, TestContext, count_ready_and_in_flight, declare_tests, reserve_one};

declare_tests!(
    worker_handles_all_messages_and_batches_deletes,
    idle_worker_uses_one_long_poll,
    worker_redelivers_after_failure_timeout_and_defer,
    worker_extends_visibility_timeout_while_handler_runs,
    worker_dead_letters_undecodable_payload,
    reject_without_redrive_policy_keeps_message,
    worker_handles_fifo_group_sequentially,
    shutdown_timeout_releases_message,
);

/// Handler state: the channel on which a handler sends events to its test.
type EventSender<T> = State<UnboundedSender<T>>;

async fn receive_events<T>(receiver: &mut UnboundedReceiver<T>, event_count: usize) -> Vec<T> {
    let mut events = Vec::new();
    while events.len() < event_count {
        events.push(receiver.recv().await.expect("the worker is running"));
    }
    events
}

async fn worker_handles_all_messages_and_batches_deletes(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders");
    let (sender, mut receiver) = unbounded_channel();
    orders.push_all((0..100).map(|number| number.to_string())).await?;
    let handler = async |Json(number): Json<u32>, State(sender): EventSender<u32>| sender.send(number);
    let worker = orders.worker(handler).state(sender).concurrency(40).start();
    let mut numbers = BTreeSet::new();
    let mut duplicate_count = 0;
    while numbers.len() < 100 {
        let number = receive_events(&mut receiver, 1).await[0];
        if !numbers.insert(number) {
            duplicate_count += 1;
        }
    }
    worker.shutdown(TEST_TIMEOUT).await;

    assert_eq!(numbers, BTreeSet::from_iter(0..100));
    // moto does not lock its queues, so concurrent receives occasionally return the same messages.
    assert!(duplicate_count < 25, "{duplicate_count} messages were delivered twice");
    assert_eq!(count_ready_and_in_flight(&orders).await?, [0, 0]);
    assert_eq!(context.count_requests("DeleteMessage"), 0);
    assert!(context.count_requests("DeleteMessageBatch") <= 50);
    Ok(())
}

async fn idle_worker_uses_one_long_poll(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders");
    let (sender, mut receiver) = unbounded_channel();
    let handler = async |body: String, State(sender): EventSender<String>| sender.send(body);
    let worker = orders.worker(handler).state(sender).concurrency(100).start();
    sleep(Duration::from_millis(500)).await;
    orders.push("hello").await?;
    assert_eq!(receive_events(&mut receiver, 1).await, ["hello"]);
    worker.shutdown(TEST_TIMEOUT).await;
    assert!(context.count_requests("ReceiveMessage") <= 2);
    Ok(())
}

async fn worker_redelivers_after_failure_timeout_and_defer(context: &TestContext) -> Result<()> {
    let orders = context.open_queue_with("orders", Client::builder().worker_lease(Duration::from_secs(3600)));
    let (sender, mut receiver) = unbounded_channel();
    orders.push("hello").await?;
    let handler = async |Attempt(attempt), State(sender): EventSender<u32>| {
        sender.send(attempt)?;
        ensure!(attempt != 1, "the first attempt fails");
        Ok(match attempt {
            2 => pending().await,
            3 => Outcome::Defer(Duration::ZERO),
            _ => Outcome::Done,
        })
    };
    let worker = orders.worker(handler).state(sender).backoff(|_| Duration::ZERO);
    let worker = worker.layer(Timeout::new(Duration::from_millis(50))).concurrency(1).start();
    assert_eq!(receive_events(&mut receiver, 4).await, [1, 2, 3, 4]);
    worker.shutdown(TEST_TIMEOUT).await;
    assert_eq!(count_ready_and_in_flight(&orders).await?, [0, 0]);
    Ok(())
}

async fn worker_extends_visibility_timeout_while_handler_runs(context: &TestContext) -> Result<()> {
    const LEASE: Duration = Duration::from_secs(3);
    let orders = context.open_queue_with("orders", Client::builder().worker_lease(LEASE));
    let worker = start_blocked_worker(&orders).await?;
    assert!(orders.reserve().wait(LEASE * 2).await?.is_none());
    worker.shutdown(Duration::ZERO).await;
    Ok(())
}

async fn worker_dead_letters_undecodable_payload(context: &TestContext) -> Result<()> {
    for name in ["orders", "orders.fifo"] {
        let orders = context.open_queue(name);
        let dead_letter_queue = context.add_dead_letter_queue(&orders, 1000).await?;
        orders.push(Message::new("not JSON").header("tenant", 7)).await?;
        let worker = orders.worker(async |_: Json<u32>| {}).start();
        let dead_letter = reserve_one(&dead_letter_queue).await?;
        worker.shutdown(TEST_TIMEOUT).await;
        assert_eq!(dead_letter.body(), "not JSON");
        assert_eq!(dead_letter.get_header("tenant"), Some(&7.into()));
        assert_eq!(count_ready_and_in_flight(&orders).await?, [0, 0]);
    }
    Ok(())
}

async fn reject_without_redrive_policy_keeps_message(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders");
    let (sender, mut receiver) = unbounded_channel();
    orders.push("hello").await?;
    let handler = async |State(sender): EventSender<()>| sender.send(()).map(|()| Outcome::reject("invalid order"));
    let worker = orders.worker(handler).state(sender).start();
    receive_events(&mut receiver, 1).await;
    worker.shutdown(TEST_TIMEOUT).await;
    assert_eq!(count_ready_and_in_flight(&orders).await?.iter().sum::<u64>(), 1);
    Ok(())
}

async fn worker_handles_fifo_group_sequentially(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders.fifo");
    let (sender, mut receiver) = unbounded_channel();
    orders.push_all((0..10).map(|number| Message::new(number.to_string()).group(["even", "odd"][number % 2]))).await?;
    // Earlier messages drain_messages longer, so concurrent handlers within a group would finish out of order.
    let handler = async |job: Job, State(sender): EventSender<u64>| {
        let number = job.json()?;
        sleep(Duration::from_millis(10 * (10 - number))).await;
        anyhow::Ok(sender.send(number)?)
    };
    let worker = orders.worker(handler).state(sender).start();
    let mut numbers = receive_events(&mut receiver, 10).await;
    worker.shutdown(TEST_TIMEOUT).await;
    numbers.sort_by_key(|number| number % 2);
    assert_eq!(numbers, [0, 2, 4, 6, 8, 1, 3, 5, 7, 9]);
    Ok(())
}

async fn shutdown_timeout_releases_message(context: &TestContext) -> Result<()> {
    let orders = context.open_queue_with("orders", Client::builder().worker_lease(Duration::from_secs(3600)));
    let worker = start_blocked_worker(&orders).await?;
    worker.shutdown(Duration::ZERO).await;
    assert_eq!(reserve_one(&orders).await?.body(), "hello");
    Ok(())
}

/// Starts a worker with one handler, and waits until that handler is blocked indefinitely on a message.
async fn start_blocked_worker(orders: &Queue) -> Result<Worker> {
    let (sender, mut receiver) = unbounded_channel();
    orders.push("hello").await?;
    let handler = async |State(sender): EventSender<()>| match sender.send(()) {
        Ok(()) => pending::<Result<(), _>>().await,
        Err(error) => Err(error),
    };
    let worker = orders.worker(handler).state(sender).concurrency(1).start();
    receive_events(&mut receiver, 1).await;
    Ok(worker)
}
