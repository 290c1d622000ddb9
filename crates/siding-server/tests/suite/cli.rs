use serde_json::json;

use crate::{server::*, support::*};

#[tokio::test]
async fn commands_push_peek_reserve_settle_and_replay_message() {
    let server = Server::start(Store::Memory).await;
    assert!(server.run_cli_expecting_failure("push shop orders hello").contains("siding queues create"));
    server.run_cli("queues create shop orders");
    let id = server.run_cli("push shop orders \u{1b}]0;title\u{7}\u{9b}31m\u{202e} --header kind=escape --priority 3");
    for output in [
        server.run_cli("peek shop orders"),
        server.run_cli("peek shop orders --json"),
        server.run_cli("reserve shop orders --lease 1ms"),
    ] {
        assert!(output.contains(id.trim()) && !output.contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{202e}']), "{output}");
    }
    let delivery = &server.run_cli_json("reserve shop orders --wait 5")[0];
    assert_eq!(&delivery["headers"]["kind"], &json!("escape"));
    assert_eq!(&delivery["deliveries"], &json!(2));
    server.run_cli(&format!("settle shop orders reject {} --error malformed", delivery["receipt"].as_str().unwrap()));

    assert!(server.run_cli("dead list shop orders").contains("malformed"));
    assert!(server.run_cli_expecting_failure("dead replay shop orders").contains("--all"));
    assert_eq!(server.run_cli("dead replay shop orders --error malformed"), "Replayed 1 dead letter.\n");
    server.run_cli("queues pause shop orders");
    assert_eq!(server.run_cli("reserve shop orders"), "No message is ready.\n");
    server.run_cli("queues resume shop orders");
    server.run_cli("reserve shop orders --delete");
    assert_eq!(get_counts(&server.open_queue("shop", "orders").await).await, [0; 4]);
}

#[tokio::test]
async fn push_file_accepts_bom_crlf_and_utf16_and_reports_invalid_line() {
    let server = Server::start(Store::Memory).await;
    let queue = server.open_queue("shop", "orders").await;
    let utf16: Vec<u8> = "\u{feff}un café\r\n two \r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file_bytes in ["un café\n two ".as_bytes(), "\u{feff}un café\r\n\r\n \t\r\n two \r\n\r\n".as_bytes(), &utf16]
    {
        std::fs::write(server.get_path("lines"), file_bytes).unwrap();
        assert_eq!(server.run_cli("push shop orders --file lines"), "Pushed 2 messages.\n");
        assert_eq!(reserve_all_bodies(&queue).await, ["un café", " two "]);
    }
    std::fs::write(server.get_path("lines"), b"good\n\ncaf\xe9\n").unwrap();
    assert!(
        server
            .run_cli_expecting_failure("push shop orders --file lines")
            .contains("nothing was pushed: line 3 is not UTF-8")
    );
    assert!(reserve_all_bodies(&queue).await.is_empty());

    let stdin_push_output = server
        .build_command(&["push", "shop", "orders"])
        .stdin(std::fs::File::open(server.get_path("lines")).unwrap())
        .output()
        .unwrap();
    assert!(stdin_push_output.status.success() && reserve_one(&queue).await.body() == &b"good\n\ncaf\xe9\n"[..]);
}

#[tokio::test]
async fn errors_include_corrective_hint() {
    let mut server = Server::start(Store::Memory).await;
    let wrong_token_output = server.build_command(&["queues", "list"]).env("SIDING_TOKEN", "wrong").output().unwrap();
    assert!(String::from_utf8_lossy(&wrong_token_output.stderr).contains("Set SIDING_TOKEN"));
    assert!(server.run_cli_expecting_failure("queues create shop orders --max-deliveries 21").contains("1..=20"));
    assert!(
        server
            .run_cli_expecting_failure("queues create shop orders --set colour=red")
            .contains("unknown field `colour`")
    );
    assert!(server.run_cli("completions bash").contains("rotate-password"));
    server.stop_process("TERM");
    assert!(server.run_cli_expecting_failure("queues list").contains("siding serve"));
}
