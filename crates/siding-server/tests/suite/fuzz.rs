//! Sends random mutations of valid input. Each must get a response before the timeout, and no 5xx status except 507.

use reqwest::Method;

use crate::{server::*, support::*, transfer::populate_app};

const EDGE_CASE_VALUES: [&str; 14] = [
    "-1",
    "0",
    "1e308",
    "18446744073709551615",
    "99999999999999999999",
    "null",
    "[]",
    "{}",
    "\"\"",
    "%",
    "%ff",
    "&",
    ".",
    "é",
];

fn mutate_input(random: &mut fastrand::Rng, valid_input: &str) -> Vec<u8> {
    let mut bytes = valid_input.as_bytes().to_vec();
    for _ in 0..random.usize(1..3) {
        let mut start = random.usize(..bytes.len());
        let mut end = (start + random.usize(..4)).min(bytes.len() - 1);
        // Replacing an entire number keeps the syntax valid, so the input reaches the code after the parser.
        if let Some(offset) = bytes[start..].iter().position(u8::is_ascii_digit).filter(|_| random.bool()) {
            start += offset;
            end = start + bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        }
        match random.u8(..4) {
            0 => drop(bytes.splice(start..end, [random.u8(..)])),
            _ => drop(bytes.splice(start..end, random.choice(EDGE_CASE_VALUES).unwrap().bytes())),
        }
    }
    bytes
}

async fn fuzz_endpoint(server: &Server, path: &str, content_type: &str, valid_input: &str, iteration_count: usize) {
    let mut random = fastrand::Rng::with_seed(7);
    let client = create_http_client();
    let token = server.read_token();
    let send_body = async |body: Vec<u8>| {
        let request = client.post(format!("{}{path}", server.url)).header("content-type", content_type);
        let request = if path.starts_with("/v1") { request.bearer_auth(&token) } else { request };
        request.body(body).timeout(SECOND * 30).send().await.map(|response| response.status())
    };
    assert!(send_body(valid_input.into()).await.unwrap().is_success());
    for _ in 0..iteration_count {
        let body = mutate_input(&mut random, valid_input);
        let status = send_body(body.clone()).await;
        let is_acceptable = status.as_ref().is_ok_and(|status| !status.is_server_error() || status.as_u16() == 507);
        assert!(is_acceptable, "{status:?} for {}\n{}", String::from_utf8_lossy(&body), server.read_log());
    }
    assert!(server.build_request(Method::GET, "/healthz").send().await.unwrap().status().is_success());
    assert!(!server.read_log().contains("panicked"), "{}", server.read_log());
}

#[tokio::test]
async fn mutated_import_causes_no_server_error() {
    let source = Server::start(Store::Memory).await;
    let target = Server::start(Store::Memory).await;
    populate_app(&source).await;
    // A mutated webhook URL would make the server send requests to an arbitrary address.
    source.run_cli("webhooks delete shop hooked");
    fuzz_endpoint(&target, "/v1/import", "application/jsonl", &source.run_cli("export shop"), 600).await;
}

#[tokio::test]
async fn mutated_sqs_query_causes_no_server_error() {
    let server = Server::start(Store::Memory).await;
    let entry = "SendMessageBatchRequestEntry.1";
    let attribute = format!("{entry}.MessageAttribute.1");
    for query in [
        "Action=CreateQueue&QueueName=q&Attribute.1.Name=DelaySeconds&Attribute.1.Value=0&Tag.1.Key=k&Tag.1.Value=1"
            .into(),
        format!(
            "Action=SendMessageBatch&QueueUrl=/000000000000/q&{entry}.Id=a&{entry}.MessageBody=b%20c\
             &{entry}.DelaySeconds=0\
             &{attribute}.Name=n&{attribute}.Value.DataType=Number&{attribute}.Value.StringValue=1.5"
        ),
        "Action=ReceiveMessage&QueueUrl=/000000000000/q&MaxNumberOfMessages=2&VisibilityTimeout=0&AttributeName.1=All"
            .into(),
    ] {
        fuzz_endpoint(&server, "/", "application/x-www-form-urlencoded", &query, 400).await;
    }
}

#[tokio::test]
async fn delete_fails_with_mutated_receipt() {
    let server = Server::start(Store::Memory).await;
    server.post_body("/send", r#"{"message": "held"}"#).await;
    let handle = server.post_body("/receive", "").await.1[0]["receiptHandle"].as_str().unwrap().to_owned();
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..200 {
        let mutated_handle = String::from_utf8_lossy(&mutate_input(&mut random, &handle)).into_owned();
        if mutated_handle != handle {
            assert_eq!(
                server.post_body("/delete", serde_json::json!({ "receiptHandle": mutated_handle })).await.0,
                404,
                "{mutated_handle}"
            );
        }
    }
    assert_eq!(server.get("/stats").await.1["messagesInFlight"], 1);
}
