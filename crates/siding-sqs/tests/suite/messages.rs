use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use siding_sqs::{Client, Error, Header, Message, sdk::types::QueueAttributeName};

use crate::support::{TestContext, count_ready_and_in_flight, declare_tests, drain_messages, reserve_one};

declare_tests!(
    push_reserve_and_delete_message,
    concurrent_pushes_create_queue_once_and_cache_url,
    push_to_missing_queue_fails_when_creation_is_disabled,
    url_cache_is_invalidated_after_external_deletion,
    defer_applies_configured_visibility_timeout,
    defer_clamps_visibility_timeout_to_twelve_hours,
    headers_round_trip_with_their_types,
    push_refuses_unsupported_messages,
    fifo_queue_deduplicates_only_by_key_or_content_setting,
);

async fn push_reserve_and_delete_message(context: &TestContext) -> Result<()> {
    let pushed = context.client.push(&context.format_queue_name("orders"), "héllo").await?;
    let message = context.client.reserve(&context.format_queue_name("orders")).await?.expect("a message is ready");
    assert_eq!(message.body(), "héllo");
    assert_eq!(message.get_id(), pushed.id);
    assert_eq!(message.get_attempt(), 1);

    let orders = context.open_queue("orders");
    assert!(orders.reserve().await?.is_none());
    assert_eq!(count_ready_and_in_flight(&orders).await?, [0, 1]);
    message.delete().await?;
    assert_eq!(count_ready_and_in_flight(&orders).await?, [0, 0]);
    Ok(())
}

async fn concurrent_pushes_create_queue_once_and_cache_url(context: &TestContext) -> Result<()> {
    let name = context.format_queue_name("orders");
    try_join_all((0..5).map(|_| context.client.push(&name, "hello"))).await?;
    assert_eq!(context.open_queue("orders").approximate_number_of_messages().await?, 5);
    assert_eq!(context.count_requests("GetQueueUrl"), 1);
    assert_eq!(context.count_requests("CreateQueue"), 1);
    Ok(())
}

async fn push_to_missing_queue_fails_when_creation_is_disabled(context: &TestContext) -> Result<()> {
    let non_creating_queue = context.open_queue_with("orders", Client::builder().create_queues(false));
    assert!(matches!(non_creating_queue.push("hello").await, Err(Error::NoSuchQueue(_))));
    context.open_queue("orders").fetch_url().await?;
    non_creating_queue.push("hello").await?;
    Ok(())
}

async fn url_cache_is_invalidated_after_external_deletion(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders");
    orders.push("first").await?;
    context.open_queue_with("orders", Client::builder()).delete().await?;
    assert!(matches!(orders.push("lost").await, Err(Error::NoSuchQueue(_))));
    orders.push("second").await?;
    assert_eq!(drain_messages(&orders, 1).await?, ["second"]);
    Ok(())
}

async fn defer_applies_configured_visibility_timeout(context: &TestContext) -> Result<()> {
    let zero_deferral_queue = context.open_queue_with("orders", Client::builder().deferral(Duration::ZERO));
    zero_deferral_queue.push("hello").await?;
    let delivery = zero_deferral_queue.reserve().lease(Duration::from_secs(3600)).await?.expect("a message is ready");
    delivery.defer().await?;

    let orders = context.open_queue("orders");
    let redelivery = orders
        .reserve()
        .lease(Duration::from_secs(2))
        .wait(Duration::from_secs(5))
        .await?
        .expect("the deferred message is ready");
    assert_eq!(redelivery.get_attempt(), 2);
    redelivery.defer().await?;
    assert!(orders.reserve().wait(Duration::from_secs(3)).await?.is_none());
    Ok(())
}

async fn defer_clamps_visibility_timeout_to_twelve_hours(context: &TestContext) -> Result<()> {
    let orders = context.open_queue_with("orders", Client::builder().deferral(Duration::MAX));
    orders.push("hello").await?;
    reserve_one(&orders).await?.defer().await?;
    assert_eq!(count_ready_and_in_flight(&orders).await?, [0, 1]);
    Ok(())
}

async fn headers_round_trip_with_their_types(context: &TestContext) -> Result<()> {
    let message = Message::json(&[1, 2])?
        .header("text", "a")
        .header("count", -7)
        .header("raw", vec![0_u8, 255])
        .header("price", Header::Decimal("1.5".into()))
        .header("flag", true)
        .header("empty", "");
    let orders = context.open_queue("orders");
    orders.push(message.clone()).await?;
    let delivery = reserve_one(&orders).await?;
    assert_eq!(delivery.get_headers(), message.content.get_headers());
    assert_eq!(delivery.json::<[u8; 2]>()?, [1, 2]);
    Ok(())
}

async fn push_refuses_unsupported_messages(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders");
    let unsupported_messages = [
        Message::new(vec![255]),
        Message::new("hello").priority(1),
        Message::new("hello").unique("key"),
        Message::new("hello").expire_after(Duration::MAX),
    ];
    for message in unsupported_messages {
        assert!(matches!(orders.push(message).await, Err(Error::Invalid(_))));
    }
    assert_eq!(count_ready_and_in_flight(&orders).await?, [0, 0]);
    Ok(())
}

async fn fifo_queue_deduplicates_only_by_key_or_content_setting(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders.fifo");
    for message in
        ["same".into(), "same".into(), Message::new("keyed").dedupe("17"), Message::new("again").dedupe("17")]
    {
        orders.push(message).await?;
    }
    assert_eq!(drain_messages(&orders, 3).await?, ["same", "same", "keyed"]);

    let content_based_queue = context.open_queue("content.fifo");
    context.set_attribute(&content_based_queue, QueueAttributeName::ContentBasedDeduplication, "true").await?;
    content_based_queue.push_all(["same", "same", "other"]).await?;
    assert_eq!(drain_messages(&content_based_queue, 2).await?, ["same", "other"]);
    Ok(())
}
