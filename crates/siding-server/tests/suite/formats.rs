//! Stores of format version 1, which every later version must open without data loss.

use std::{fs, path::PathBuf, process::Command};

use crate::{server::*, support::*};

fn get_fixture_path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests", "fixtures", name].iter().collect()
}

async fn assert_store_matches_export(mut server: Server, export_file_name: &str) {
    server.start_process(&[]).await;
    // The fixture is an export of format version 1, whose end record counts only messages.
    let expected = fs::read_to_string(get_fixture_path(export_file_name)).unwrap();
    let expected = expected.replace(r#"{"messages":6}"#, r#"{"messages":6,"queues":4,"documents":6}"#);
    let expected = expected.replace(r#"{"siding_export":{"version":1}}"#, r#"{"siding_export":{"version":2}}"#);
    // Format 2 adds this setting.
    let expected =
        expected.replace(r#""retention_seconds":"#, r#""discard_unroutable_dead_letters":false,"retention_seconds":"#);
    assert_eq!(server.run_cli("export"), expected);
    let orders = server.open_queue("shop", "orders").await;
    for keyed_message in [siding::Message::new("x").dedupe("for ever"), siding::Message::new("x").unique("u")] {
        assert!(orders.push(keyed_message).await.unwrap().duplicate);
    }
    assert_eq!(orders.dead_letters().replay_all().await, Ok(1));
    assert_eq!(get_counts(&orders).await, [3, 2, 1, 0]);
}

#[tokio::test]
async fn sqlite_format_1_opens_without_data_loss() {
    let server = Server::create_unstarted(Store::Sqlite);
    fs::create_dir(server.get_path("data")).unwrap();
    fs::copy(get_fixture_path("sqlite-1.sqlite"), server.get_path("data/siding.db")).unwrap();
    assert_store_matches_export(server, "sqlite-1.jsonl").await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn postgres_format_1_opens_without_data_loss() {
    let [url, tool_directory] =
        ["SIDING_TEST_POSTGRES", "SIDING_TEST_POSTGRES_BIN"].map(|name| std::env::var(name).unwrap());
    let run_tool = |tool: &str, arguments: &[&str]| {
        let output = Command::new(PathBuf::from(&tool_directory).join(tool))
            .args(arguments)
            .args(["--dbname", &url])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let mut server = Server::create_unstarted(Store::Memory);
    server.store = Some(format!("{url}?siding_schema=version_1"));
    run_tool("psql", &["--command", "DROP SCHEMA IF EXISTS version_1 CASCADE"]);
    run_tool("psql", &["--set=ON_ERROR_STOP=1", "--file", &get_fixture_path("postgres-1.sql").to_string_lossy()]);
    assert_store_matches_export(server, "postgres-1.jsonl").await;
}
