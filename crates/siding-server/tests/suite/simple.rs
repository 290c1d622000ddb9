use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};

use crate::{server::*, support::*};

fn assert_error_response((status, body): (u16, Value), expected_status: u16, expected_cause: &str) {
    let fields = body.as_object().unwrap();
    assert_eq!(status, expected_status, "{body}");
    assert_eq!(fields.len(), 1, "{body}");
    assert!(fields["error"].as_str().unwrap().contains(expected_cause), "{body}");
}

fn build_stats_response(available: u64, in_flight: u64) -> (u16, Value) {
    (200, json!({ "messagesAvailable": available, "messagesInFlight": in_flight }))
}

on_every_server! {
    async fn routes_return_documented_statuses_and_fields(store) {
        let server = Server::start(store).await;
        assert_eq!(
            server.get("/config").await,
            (200, json!({ "visibilityTimeoutSeconds": 30, "retentionPeriodSeconds": 604_800 }))
        );
        assert_eq!(server.post_body("/receive", "").await, (200, json!([])));
        let (status, sent) = server.post_body("/send", json!({ "message": "héllo" })).await;
        assert_eq!(status, 200);
        assert_eq!(&sent["body"], &json!("héllo"));
        assert!(sent.as_object().unwrap().keys().eq(["body", "createdAt", "id", "receiptHandle"]));
        sent["createdAt"].as_str().unwrap().parse::<siding::Timestamp>().unwrap();
        let build_receipt_body = |message: &Value| json!({ "receiptHandle": message["receiptHandle"], "seconds": 60 });
        assert_error_response(server.post_body("/extend", build_receipt_body(&sent)).await, 404, "not locked");

        let unreceived = server.post_body("/send", json!({ "message": "gone" })).await.1;
        assert_eq!(server.post_body("/delete", build_receipt_body(&unreceived)).await, (204, Value::Null));
        let received = server.post_body("/receive", json!({ "maxMessages": 5 })).await.1;
        let [received] = &received.as_array().unwrap()[..] else { panic!("{received}") };
        assert_eq!(&received["id"], &sent["id"]);
        assert_eq!(&received["createdAt"], &sent["createdAt"]);
        assert_eq!(server.get("/stats").await, build_stats_response(0, 1));
        assert_error_response(server.post_body("/delete", build_receipt_body(&sent)).await, 404, "not found");
        assert_eq!(server.post_body("/extend", build_receipt_body(received)).await.0, 204);
        assert_eq!(server.post_body("/delete", build_receipt_body(received)).await.0, 204);
        assert_error_response(server.post_body("/delete", build_receipt_body(received)).await, 404, "not found");

        for _ in 0..2 {
            server.post_body("/queues/other/send", json!({ "message": "" })).await;
        }
        server.post_body("/queues/other/receive", "{}").await;
        assert_eq!(server.get("/stats").await, build_stats_response(0, 0));
        assert_eq!(server.get("/queues/other/stats").await, build_stats_response(1, 1));
        assert_eq!(server.post_body("/queues/other/purge", "").await.0, 204);
        assert_eq!(server.get("/queues/other/stats").await, build_stats_response(0, 0));
    }
}

#[tokio::test]
async fn invalid_request_returns_cause_and_stores_nothing() {
    let server = Server::start(Store::Memory).await;
    for (path, body, expected_cause) in [
        ("/send", "{\"message\": ", "not valid JSON"),
        ("/send", "{}", "missing field `message`"),
        ("/send", "{\"message\": 7}", "message: expected a string, got 7"),
        ("/send", "[\"a\"]", "JSON object"),
        ("/receive", "{\"maxMessages\": \"1\"}", "maxMessages"),
        ("/extend", "{\"receiptHandle\": \"x\", \"seconds\": -1}", "seconds"),
        ("/delete", "", "receiptHandle"),
    ] {
        assert_error_response(server.post_body(path, body).await, 400, expected_cause);
    }
    assert_error_response(
        server.post_body("/send", json!({ "message": "x".repeat(17 << 20) })).await,
        413,
        "at most 16777216",
    );
    assert_error_response(server.post_body("/delete", json!({ "receiptHandle": "x" })).await, 404, "not found");
    assert_error_response(server.get("/nowhere").await, 404, "no such route");
    assert_error_response(server.get("/send").await, 405, "method");
    server.run_cli("queues update default default --max-messages 0");
    assert_error_response(server.post_body("/send", json!({ "message": "x" })).await, 507, "limit of messages");
    assert_eq!(server.get("/stats").await, build_stats_response(0, 0));
}

#[tokio::test]
async fn queue_variables_apply_only_to_queues_created_by_simple_api() {
    let mut server = Server::create_unstarted(Store::Sqlite);
    for (name, value) in [("QUEUE_RETENTION_PERIOD", "7"), ("QUEUE_VISIBILITY_TIMEOUT", "soon"), ("PORT", "eighty")] {
        assert!(server.start_process_expecting_failure(&[(name, value)]).contains(name));
    }
    let build_config_response = |lease: u64, retention: u64| {
        (200, json!({ "visibilityTimeoutSeconds": lease, "retentionPeriodSeconds": retention }))
    };
    server.start_process(&[("QUEUE_VISIBILITY_TIMEOUT", "5"), ("QUEUE_RETENTION_PERIOD", "4mo")]).await;
    server.post_body("/send", json!({ "message": "kept" })).await;
    server.run_cli("queues create default provisioned");
    assert_eq!(server.get("/config").await, build_config_response(5, 10_368_000));
    server.stop_process("KILL");

    server.start_process(&[("QUEUE_RETENTION_PERIOD", "2h")]).await;
    assert_eq!(server.get("/config").await, build_config_response(5, 7200));
    assert_eq!(server.get("/queues/provisioned/config").await, build_config_response(30, 0));
    assert_eq!(server.post_body("/receive", "").await.1[0]["body"], "kept");
}

#[tokio::test]
async fn long_poll_ends_on_message_disconnect_or_shutdown() {
    let mut server = Server::start(Store::Sqlite).await;
    let queue = server.open_queue("default", "default").await;
    let wait_for_consumer_count = async |count| {
        wait_until(async || server.run_cli_json("queues show default default")["activity"]["consumers"] == count).await
    };
    let build_long_poll = || server.build_request(Method::POST, "/receive").body(r#"{"waitSeconds": 60}"#);

    assert!(build_long_poll().timeout(Duration::from_millis(200)).send().await.is_err());
    wait_for_consumer_count(0).await;
    let completed_poll = tokio::spawn(send_request(build_long_poll()));
    wait_for_consumer_count(1).await;
    queue.push("a").await.unwrap();
    assert_eq!(await_with_timeout(completed_poll).await.unwrap().1[0]["body"], "a");

    let interrupted_poll = tokio::spawn(send_request(build_long_poll()));
    wait_for_consumer_count(1).await;
    assert!(server.stop_process("TERM").success());
    assert_eq!(await_with_timeout(interrupted_poll).await.unwrap(), (200, json!([])));
}
