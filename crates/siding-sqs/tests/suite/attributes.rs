use std::time::{Duration, SystemTime};

use anyhow::Result;
use siding_sqs::{Message, RedrivePolicy, Timestamp, sdk::types::QueueAttributeName};

use crate::support::{TestContext, declare_tests, reserve_one};

declare_tests!(accessors_return_configured_attributes, new_queue_has_no_policies);

async fn accessors_return_configured_attributes(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders");
    let delayed = Message::new("delayed").delay(Duration::from_secs(900));
    orders.push_all(["a".into(), "b".into(), "c".into(), delayed.clone(), delayed.clone(), delayed]).await?;
    orders.reserve().lease(Duration::from_secs(600)).await?;
    let dead_letter_target_arn = context.add_dead_letter_queue(&orders, 4).await?.queue_arn().await?;
    let statement = r#"{"Effect":"Allow","Principal":"*","Action":"SQS:SendMessage"}"#;
    for (name, value) in [
        (QueueAttributeName::VisibilityTimeout, "45"),
        (QueueAttributeName::MaximumMessageSize, "2048"),
        (QueueAttributeName::MessageRetentionPeriod, "3600"),
        (QueueAttributeName::DelaySeconds, "7"),
        (QueueAttributeName::ReceiveMessageWaitTimeSeconds, "3"),
        // Set last, because moto clears the policy when any other attribute is set.
        (QueueAttributeName::Policy, &format!(r#"{{"Version":"2012-10-17","Statement":[{statement}]}}"#)),
    ] {
        context.set_attribute(&orders, name, value).await?;
    }

    let previous_request_count = context.count_requests("GetQueueAttributes");
    let attributes = orders.fetch_attributes().await?;
    assert_eq!(context.count_requests("GetQueueAttributes"), previous_request_count + 1);
    macro_rules! assert_attributes {
        ($($name:ident: $expected:expr,)*) => {$(
            assert_eq!(orders.$name().await?, attributes.$name);
            assert_eq!(attributes.$name, $expected);
        )*};
    }
    assert_attributes! {
        approximate_number_of_messages: 2,
        approximate_number_of_messages_not_visible: 1,
        approximate_number_of_messages_delayed: 3,
        visibility_timeout: Duration::from_secs(45),
        maximum_message_size: 2048,
        message_retention_period: Duration::from_secs(3600),
        delay_seconds: Duration::from_secs(7),
        receive_message_wait_time_seconds: Duration::from_secs(3),
        redrive_policy: Some(RedrivePolicy { dead_letter_target_arn, max_receive_count: 4 }),
    }
    assert!(attributes.policy.is_some_and(|policy| policy.contains("SQS:SendMessage")));
    assert!(attributes.queue_arn.starts_with("arn:aws:sqs:eu-west-1:"));
    assert!(attributes.queue_arn.ends_with(orders.get_name()));

    let now = Timestamp::from(SystemTime::now());
    let enqueued_at = reserve_one(&orders).await?.enqueued_at;
    for time in [orders.created_timestamp().await?, orders.last_modified_timestamp().await?, enqueued_at] {
        assert!(time.as_secs().abs_diff(now.as_secs()) < 3600, "timestamp {time} is more than an hour from {now}");
    }
    Ok(())
}

async fn new_queue_has_no_policies(context: &TestContext) -> Result<()> {
    let orders = context.open_queue("orders");
    assert_eq!(orders.policy().await?, None);
    assert_eq!(orders.redrive_policy().await?, None);
    Ok(())
}
