//! Error handling, mostly against a scripted server, because a healthy server never returns these errors.

use std::sync::Arc;

use anyhow::Result;
use axum::{Json, Router, body::Bytes, http::StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use siding_sqs::{Client, Error, Message, Queue};

use crate::support::{ADMIN_TOKEN, TestContext, declare_tests};

declare_tests!(
    siding: push_all_retries_only_retryable_entries,
    push_all_does_not_retry_entry_that_would_reorder_fifo_group,
    push_all_stops_sending_after_access_denied,
    builder_options_override_environment,
);

/// The message bodies that the scripted server received, in order.
type ReceivedBodies = Arc<Mutex<Vec<String>>>;

/// The prefix of each message body selects its result. Any request without entries gets a `GetQueueUrl` response.
fn build_response(request: &Value, received_bodies: &mut Vec<String>) -> (StatusCode, Value) {
    let Some(entries) = request["Entries"].as_array() else {
        return (StatusCode::OK, json!({"QueueUrl": "orders"}));
    };
    let mut successful = Vec::new();
    let mut failed = Vec::new();
    for entry in entries {
        let id = &entry["Id"];
        let body = entry["MessageBody"].as_str().unwrap_or_default().to_owned();
        let is_first_attempt = !received_bodies.contains(&body);
        received_bodies.push(body.clone());
        match body.split('-').next().unwrap_or_default() {
            "denied" => return (StatusCode::FORBIDDEN, json!({"__type": "AccessDenied"})),
            "invalid" => failed.push(json!({"Id": id, "Code": "InvalidMessageContents", "SenderFault": true})),
            "throttled" if is_first_attempt => {
                failed.push(json!({"Id": id, "Code": "RequestThrottled", "SenderFault": true}));
            }
            "internal" => failed.push(json!({"Id": id, "Code": "InternalError", "SenderFault": false})),
            _ => successful.push(json!({"Id": id, "MessageId": body, "MD5OfMessageBody": ""})),
        }
    }
    (StatusCode::OK, json!({"Successful": successful, "Failed": failed}))
}

async fn start_scripted_server(queue_name: &str) -> Result<(Queue, ReceivedBodies)> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let client = Client::builder().endpoint(format!("http://{}", listener.local_addr()?)).build().await?;
    let received_bodies = ReceivedBodies::default();
    let server_bodies = received_bodies.clone();
    let router = Router::new().fallback(async move |body: Bytes| {
        let request = serde_json::from_slice(&body).unwrap_or_default();
        let (status, response) = build_response(&request, &mut server_bodies.lock());
        (status, Json(response))
    });
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok((client.queue(queue_name), received_bodies))
}

async fn push_all_retries_only_retryable_entries(_: &TestContext) -> Result<()> {
    let (queue, received_bodies) = start_scripted_server("orders").await?;
    let results = queue.push_all(["throttled", "invalid", "internal", "valid"]).await?;
    assert!(matches!(results[..], [Ok(_), Err(Error::Invalid(_)), Err(Error::Unavailable(_)), Ok(_)]), "{results:?}");
    assert_eq!(received_bodies.lock()[4..], ["throttled", "internal", "internal", "internal"]);
    Ok(())
}

async fn push_all_does_not_retry_entry_that_would_reorder_fifo_group(_: &TestContext) -> Result<()> {
    let (queue, received_bodies) = start_scripted_server("orders.fifo").await?;
    let bodies = ["throttled-0", "1", "2", "3", "4", "5", "6", "7", "throttled-8", "throttled-9", "10"];
    let results = queue.push_all(bodies.map(|body| Message::new(body).group("one"))).await?;
    assert!(matches!(results[0], Err(Error::Unavailable(_))), "{results:?}");
    assert!(results[1..].iter().all(|result| result.is_ok()), "{results:?}");
    assert_eq!(received_bodies.lock()[10..], ["throttled-8", "throttled-9", "10"]);
    Ok(())
}

async fn push_all_stops_sending_after_access_denied(_: &TestContext) -> Result<()> {
    let (queue, received_bodies) = start_scripted_server("orders").await?;
    let results = queue.push_all(vec!["denied"; 5000]).await?;
    assert_eq!(results.iter().filter(|result| matches!(result, Err(Error::Denied(_)))).count(), 5000);
    assert!(received_bodies.lock().len() < 100);
    Ok(())
}

async fn builder_options_override_environment(_: &TestContext) -> Result<()> {
    let unauthorized_client = Client::builder().keys("admin", "not the token").build().await?;
    assert!(matches!(unauthorized_client.push("orders", "hello").await, Err(Error::Denied(_))));
    let other_region_client = Client::builder().keys("admin", ADMIN_TOKEN).region("sa-east-1").build().await?;
    assert!(other_region_client.queue("orders").queue_arn().await?.contains(":sa-east-1:"));
    Ok(())
}
