//! Tests of the Siding server with the official SDK alone.

use anyhow::{Context, Result};
use aws_sdk_sqs::{
    Client,
    error::ProvideErrorMetadata,
    types::{
        DeleteMessageBatchRequestEntry, MessageAttributeValue, MessageSystemAttributeName, QueueAttributeName,
        SendMessageBatchRequestEntry,
    },
};

use crate::support::{TestContext, declare_tests};

declare_tests!(siding: sdk_completes_queue_lifecycle, sdk_parses_error_responses);

async fn create_sdk_client() -> Client {
    Client::new(&aws_config::load_defaults(aws_config::BehaviorVersion::latest()).await)
}

async fn sdk_completes_queue_lifecycle(_: &TestContext) -> Result<()> {
    let client = create_sdk_client().await;
    let created = client.create_queue().queue_name("orders").tags("team", "shop").send().await?;
    let url = created.queue_url().context("the response has no QueueUrl")?;
    assert_eq!(client.list_queues().queue_name_prefix("ord").send().await?.queue_urls(), [url]);
    assert_eq!(
        client.list_queue_tags().queue_url(url).send().await?.tags,
        Some([("team".into(), "shop".into())].into())
    );

    let attribute = MessageAttributeValue::builder().data_type("String").string_value("Bar").build()?;
    let send_response = client
        .send_message()
        .queue_url(url)
        .message_body("hello")
        .message_attributes("Foo", attribute.clone())
        .send()
        .await?;
    assert_eq!(send_response.md5_of_message_body(), Some("5d41402abc4b2a76b9719d911017c592"));
    assert_eq!(send_response.md5_of_message_attributes(), Some("ae7155c6026991b6d54b11589678bf9c"));
    let build_entry = |id, body| SendMessageBatchRequestEntry::builder().id(id).message_body(body).build();
    let batch = client
        .send_message_batch()
        .queue_url(url)
        .entries(build_entry("valid", "world")?)
        .entries(build_entry("invalid", "\0")?);
    let batch = batch.send().await?;
    assert_eq!(batch.successful()[0].id(), "valid");
    assert_eq!(batch.failed()[0].id(), "invalid");

    let receive = client.receive_message().queue_url(url).max_number_of_messages(10).message_attribute_names("All");
    let receive = receive.message_system_attribute_names(MessageSystemAttributeName::ApproximateReceiveCount);
    let messages = receive.clone().send().await?.messages.context("the response has no Messages")?;
    assert_eq!(messages.iter().flat_map(|message| message.body()).collect::<Vec<_>>(), ["hello", "world"]);
    assert_eq!(messages[0].message_attributes, Some([("Foo".into(), attribute)].into()));

    let release =
        client.change_message_visibility().queue_url(url).set_receipt_handle(messages[0].receipt_handle.clone());
    release.visibility_timeout(0).send().await?;
    let redeliveries = receive.send().await?.messages.context("the response has no Messages")?;
    assert_eq!(
        redeliveries[0].attributes,
        Some([(MessageSystemAttributeName::ApproximateReceiveCount, "2".into())].into())
    );

    let mut delete = client.delete_message_batch().queue_url(url);
    for (id, message) in [("a", &redeliveries[0]), ("b", &messages[1])] {
        let entry = DeleteMessageBatchRequestEntry::builder().id(id).set_receipt_handle(message.receipt_handle.clone());
        delete = delete.entries(entry.build()?);
    }
    assert_eq!(delete.send().await?.successful().len(), 2);
    let attribute_name = QueueAttributeName::ApproximateNumberOfMessagesNotVisible;
    let response = client.get_queue_attributes().queue_url(url).attribute_names(attribute_name.clone()).send().await?;
    assert_eq!(response.attributes, Some([(attribute_name, "0".into())].into()));

    client.delete_queue().queue_url(url).send().await?;
    assert_eq!(client.list_queues().queue_name_prefix("ord").send().await?.queue_urls, None);
    Ok(())
}

async fn sdk_parses_error_responses(_: &TestContext) -> Result<()> {
    let client = create_sdk_client().await;
    let error = client.get_queue_url().queue_name("absent").send().await.unwrap_err().into_service_error();
    assert!(error.is_queue_does_not_exist());
    assert_eq!(error.code(), Some("AWS.SimpleQueueService.NonExistentQueue"));

    let create_queue =
        |delay| client.create_queue().queue_name("orders").attributes(QueueAttributeName::DelaySeconds, delay).send();
    let url = create_queue("1").await?.queue_url;
    assert!(create_queue("2").await.unwrap_err().into_service_error().is_queue_name_exists());

    let delete = client.delete_message().set_queue_url(url).receipt_handle("malformed").send().await;
    assert!(delete.unwrap_err().into_service_error().is_receipt_handle_is_invalid());
    Ok(())
}
