use anyhow::Result;
use siding_sqs::{Error, Message};

use crate::support::{TestContext, declare_tests, drain_messages};

declare_tests!(
    batches_are_full_and_results_in_order,
    push_all_splits_batches_at_size_limit,
    push_all_fails_only_invalid_entries,
    push_all_preserves_fifo_group_order,
);

async fn batches_are_full_and_results_in_order(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders");
    // Spawning the future checks that it is `Send`.
    let producer = orders.clone();
    let results =
        tokio::spawn(async move { producer.push_all((0..45).map(|number| number.to_string())).await }).await??;
    assert_eq!(context.count_requests("SendMessageBatch"), 5);
    let mut received_count = 0;
    while received_count < 45 {
        for delivery in orders.reserve_many(10).await? {
            assert_eq!(results[delivery.body().parse::<usize>()?].clone()?.id, delivery.get_id());
            received_count += 1;
        }
    }
    Ok(())
}

async fn push_all_splits_batches_at_size_limit(context: &TestContext) -> Result<()> {
    // Two bodies fit in one batch, but two bodies and their attributes do not.
    let large_message = Message::new("b".repeat(500_000)).header("padding", "h".repeat(30_000));
    let results = context.open_queue("orders").push_all([large_message.clone(), large_message, "small".into()]).await?;
    assert!(results.iter().all(|result| result.is_ok()), "{results:?}");
    assert_eq!(context.count_requests("SendMessageBatch"), 2);
    assert_eq!(context.count_requests("SendMessage"), 0);
    Ok(())
}

async fn push_all_fails_only_invalid_entries(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders.fifo");
    // A FIFO queue refuses per-message delays. Only the server checks that, and it may fail the whole batch.
    let delayed = Message::new("delayed").delay(std::time::Duration::from_secs(5));
    let results = orders.push_all(["first".into(), "x".repeat(2 << 20).into(), delayed, "last".into()]).await?;
    assert!(matches!(results[..], [Ok(_), Err(Error::TooLarge { .. }), Err(Error::Invalid(_)), Ok(_)]), "{results:?}");
    assert_eq!(drain_messages(&orders, 2).await?, ["first", "last"]);
    Ok(())
}

async fn push_all_preserves_fifo_group_order(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders.fifo");
    let bodies: Vec<_> = (0..90).map(|number| format!("{}-{number}", number % 3)).collect();
    orders.push_all(bodies.iter().map(|body| Message::from(body).group(&body[..1]))).await?;
    let sort_by_group = |mut bodies: Vec<String>| {
        bodies.sort_by_key(|body| body.as_bytes()[0]);
        bodies
    };
    assert_eq!(sort_by_group(drain_messages(&orders, 90).await?), sort_by_group(bodies));
    Ok(())
}
