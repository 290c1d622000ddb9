use serde_json::{Value, json};
use siding::{Message, Timing};

use crate::{server::*, support::*};

/// Creates the app `shop` with every kind of export record.
pub async fn populate_app(server: &Server) {
    server.run_cli("queues create shop orders --max-deliveries 3 --storage 1");
    let definitions = json!({
        "exchanges": [{ "vhost": "shop", "name": "events", "type": "topic", "durable": true }],
        "bindings": [{
            "vhost": "shop",
            "source": "events",
            "destination": "orders",
            "destination_type": "queue",
            "routing_key": "order.#",
        }],
    });
    std::fs::write(server.get_path("definitions.json"), definitions.to_string()).unwrap();
    server.run_cli("import definitions.json");
    let orders = server.open_queue("shop", "orders").await;
    let ninety_years = SECOND * 3600 * 24 * 365 * 90;
    push_each(&orders, &["dead", "failed", "in flight"]).await;
    reserve_one(&orders).await.reject("bad card").await.unwrap();
    let failure = siding::Verdict::Fail { error: "timeout".into(), delay: Some(ninety_years) };
    orders.settle(&reserve_one(&orders).await.receipt(), failure).await.unwrap();
    orders.reserve().lease(ninety_years).await.unwrap();
    orders
        .push(Message::new(vec![0, 255]).priority(7).group("g").unique("u").header("n", 1.5).expire_after(ninety_years))
        .await
        .unwrap();
    orders.push(Message::new("later").delay(ninety_years).dedupe("k")).await.unwrap();
    orders.schedule("rare", Timing::every(ninety_years), "tick").await.unwrap();
    server.open_queue("shop", "hooked").await.pause().await.unwrap();
    server.run_cli("webhooks set shop hooked http://127.0.0.1:9/");
}

/// Returns the sorted lines of `export`, without the fields that differ between two stores with equal contents.
pub fn normalize_export(export: &str) -> Vec<String> {
    let normalize_line = |line| {
        let mut record: Value = serde_json::from_str(line).unwrap();
        let is_binding = record["document"]["key"]["kind"] == "binding";
        let fields = record.as_object_mut().unwrap().values_mut().next().unwrap().as_object_mut().unwrap();
        fields.retain(|name, _| !["id", "enqueued_at", "first_delivered_at", "state"].contains(&name.as_str()));
        if is_binding { fields["value"]["key"].to_string() } else { record.to_string() }
    };
    let mut lines: Vec<_> = export.lines().map(normalize_line).collect();
    lines.sort();
    lines
}

async fn post_import(server: &Server, export: String) -> (u16, Value) {
    send_request(
        server.build_request(reqwest::Method::POST, "/v1/import").bearer_auth(server.read_token()).body(export),
    )
    .await
}

/// Returns the bodies in the queue `jobs` of the app `shop`, in order.
fn list_bodies(server: &Server) -> Vec<String> {
    let messages = server.run_cli_json("peek shop jobs --limit 10000");
    messages.as_array().unwrap().iter().map(|message| message["body"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn import_error_names_field_and_cause() {
    let server = Server::start(Store::Memory).await;
    for (line, expected_error) in [
        (r#"{"siding_export":{"version":"1"}}"#, r#"version: expected an integer from 0 to 4294967295, got "1""#),
        ("{\"siding_export\":{\"version\":1}}\r{}", "carriage return"),
        ("# a comment", "not a JSON object"),
    ] {
        let (_, error_body) = post_import(&server, line.to_owned()).await;
        assert!(error_body["error"].as_str().unwrap().contains(expected_error), "{error_body}");
    }
}

#[tokio::test]
async fn import_of_keyed_messages_survives_repeated_kills() {
    let source = Server::start(Store::Memory).await;
    let mut target = Server::start(Store::Sqlite).await;
    let messages = (0..15_000).map(|index| Message::new(index.to_string()).unique(index.to_string()));
    source.open_queue("shop", "jobs").await.push_all(messages).await.unwrap();
    source.run_cli("queues update shop jobs --max-messages 200");
    std::fs::write(target.get_path("export"), source.run_cli("export")).unwrap();
    // An import commits 5,000 messages at a time.
    for kill_index in 1..=2 {
        let jobs = target.open_queue("shop", "jobs").await;
        target.run_cli("queues update shop jobs --max-messages 200");
        let mut import =
            target.build_command(&["import", "export"]).stderr(std::process::Stdio::null()).spawn().unwrap();
        wait_until(async || get_counts(&jobs).await[0] >= kill_index * 5000).await;
        target.stop_process("KILL");
        import.wait().unwrap();
        target.start_process(&[]).await;
    }
    target.run_cli("import export");
    assert_eq!(get_counts(&target.open_queue("shop", "jobs").await).await[0], 15_000);
    assert_eq!(list_bodies(&target), list_bodies(&source));
}

#[tokio::test]
async fn import_requires_end_record_counts_from_format_2() {
    let server = Server::start(Store::Memory).await;
    for (version, expected_status) in [(1, 200), (2, 400)] {
        let export =
            format!("{}\n{}", json!({ "siding_export": { "version": version } }), json!({ "end": { "messages": 0 } }));
        let (status, response) = post_import(&server, export).await;
        assert_eq!(status, expected_status, "{response}");
    }
}

#[tokio::test]
async fn import_accepts_headers_over_limit() {
    let source = Server::start(Store::Memory).await;
    let target = Server::start(Store::Memory).await;
    source.open_queue("shop", "jobs").await.push(Message::new("job").header("note", "PLACEHOLDER")).await.unwrap();
    let large_value = "x".repeat(siding::limits::MAX_HEADER_BYTES + 1);
    let (status, response) = post_import(&target, source.run_cli("export").replace("PLACEHOLDER", &large_value)).await;
    assert_eq!(status, 200, "{response}");
    assert!(target.run_cli("export").contains(&large_value));
}

#[tokio::test]
async fn update_keeps_unknown_fields_of_webhook_and_login() {
    let source = Server::start(Store::Memory).await;
    let target = Server::start(Store::Memory).await;
    populate_app(&source).await;
    let add_unknown_field = |line: &str| {
        let mut record: Value = serde_json::from_str(line).unwrap();
        if ["webhook", "login"].iter().any(|kind| record["document"]["key"]["kind"] == *kind) {
            record["document"]["value"]["future_field"] = json!(1);
        }
        record.to_string()
    };
    let lines: Vec<_> = source.run_cli("export").lines().map(add_unknown_field).collect();
    assert_eq!(post_import(&target, lines.join("\n")).await.0, 200);
    target.run_cli("webhooks set shop hooked http://127.0.0.1:9/updated");
    let rotation = target.build_request(reqwest::Method::POST, "/v1/apps/shop/queues/orders/rotate-password");
    assert_eq!(send_request(rotation.bearer_auth(target.read_token())).await.0, 200);
    let export = target.run_cli("export");
    assert!(export.contains("/updated"));
    assert_eq!(export.matches("future_field").count(), 2, "{export}");
}

on_every_server! {
    async fn import_is_complete_and_idempotent_after_failed_attempts(store) {
        let source = Server::start(Store::Sqlite).await;
        let target = Server::start(store).await;
        populate_app(&source).await;
        source.open_queue("shop", "bulk").await.push_all((0..6000).map(|index| index.to_string())).await.unwrap();
        source.run_cli("queues create other app");
        let export = source.run_cli("export shop");
        assert!(!export.contains("other"));

        let lines: Vec<_> = export.lines().collect();
        std::fs::write(target.get_path("truncated"), lines[..5500].join("\n")).unwrap();
        assert!(target.run_cli_expecting_failure("import truncated").contains("truncated"));
        std::fs::write(target.get_path("broken"), lines[..5600].join("\n") + "\n{\"message\": 3}\n").unwrap();
        assert!(target.run_cli_expecting_failure("import broken").contains("line 5601"));
        std::fs::write(target.get_path("complete"), format!("\u{feff}{}\r\n", lines.join("\r\n\r\n"))).unwrap();
        assert_eq!(target.run_cli_json("import complete")["not_applied"], json!([]));
        assert_eq!(target.run_cli_json("import complete")["messages"], 0);
        assert!(normalize_export(&target.run_cli("export shop")) == normalize_export(&export));
    }

    async fn import_with_missing_duplicated_or_truncated_line_changes_nothing(store) {
        let source = Server::start(Store::Memory).await;
        let target = Server::start(store).await;
        populate_app(&source).await;
        let export = source.run_cli("export");
        let lines: Vec<_> = export.lines().collect();
        let export_before = target.run_cli("export");
        for (index, line) in lines.iter().copied().enumerate() {
            let missing_cause = if index == lines.len() - 1 { "truncated" } else { "missing" };
            let mutations = [
                (vec![], missing_cause),
                (vec![line, line], "duplicated"),
                (vec![&line[..line.len() - 3]], "truncated"),
            ];
            for (replacement, expected_cause) in mutations {
                let damaged = [&lines[..index], &replacement, &lines[index + 1..]].concat().join("\n");
                let (status, error_body) = post_import(&target, damaged).await;
                assert!(status == 400 && error_body.to_string().contains(expected_cause), "{line}: {error_body}");
            }
        }
        assert_eq!(target.run_cli("export"), export_before);
        assert_eq!(post_import(&target, export.clone()).await.1["skipped"], 0);
        assert_eq!(normalize_export(&target.run_cli("export")), normalize_export(&export));
    }

    async fn resumed_import_fails_with_damaged_file_and_completes_with_corrected_file(store) {
        let source = Server::start(Store::Memory).await;
        let target = Server::start(store).await;
        let jobs = source.open_queue("shop", "jobs").await;
        push_each(&jobs, &["job 1", "job 2"]).await;
        assert_eq!(post_import(&target, source.run_cli("export")).await.1["messages"], 2);
        push_each(&jobs, &["job 3", "job 4"]).await;
        let export = source.run_cli("export");
        for missing_body in ["job 1", "job 3"] {
            let damaged: Vec<_> = export.lines().filter(|line| !line.contains(missing_body)).collect();
            let error_body = post_import(&target, damaged.join("\n")).await.1.to_string();
            assert!(error_body.contains("message count is 4, but the export has 3 (1 missing)"), "{error_body}");
        }
        assert_eq!(post_import(&target, export).await.1["skipped"], 2);
        assert_eq!(list_bodies(&target), ["job 1", "job 2", "job 3", "job 4"]);
    }

    async fn import_of_format_1_export_restores_keys(store) {
        let target = Server::start(store).await;
        let (_, imported) = post_import(&target, include_str!("../fixtures/sqlite-1.jsonl").to_owned()).await;
        assert_eq!(&imported["messages"], &json!(6));
        assert_eq!(&imported["not_applied"], &json!([]));
        let orders = target.open_queue("shop", "orders").await;
        for keyed_message in [Message::new("x").dedupe("for ever"), Message::new("x").unique("u")] {
            assert!(orders.push(keyed_message).await.unwrap().duplicate);
        }
    }

    async fn import_preserves_keys_and_message_order(store) {
        let source = Server::start(Store::Memory).await;
        let target = Server::start(store).await;
        let build_message = |index: usize| match index % 3 {
            0 => Message::new(index.to_string()).unique(index.to_string()),
            1 => Message::new(index.to_string()).dedupe(index.to_string()),
            _ => Message::new(index.to_string()),
        };
        source.open_queue("shop", "jobs").await.push_all((0..6000).map(build_message)).await.unwrap();
        assert_eq!(post_import(&target, source.run_cli("export")).await.1["not_applied"], json!([]));
        assert!(list_bodies(&target) == list_bodies(&source));

        let jobs = target.open_queue("shop", "jobs").await;
        for index in [0, 1, 5997, 5998] {
            assert!(jobs.push(build_message(index)).await.unwrap().duplicate, "message {index}");
        }
        reserve_one(&jobs).await.delete().await.unwrap();
        assert!(!jobs.push(build_message(0)).await.unwrap().duplicate);
    }

    async fn import_preserves_order_when_limit_is_exceeded_or_key_is_in_use(store) {
        let source = Server::start(Store::Memory).await;
        let target = Server::start(store).await;
        let messages = [Message::new("a").unique("a"), Message::new("b").unique("b"), Message::new("c")];
        let messages = messages.into_iter().chain([Message::new("d").unique("d"), Message::new("e")]);
        source.open_queue("shop", "jobs").await.push_all(messages).await.unwrap();
        let jobs = target.open_queue("shop", "jobs").await;
        jobs.push(Message::new("existing").unique("a")).await.unwrap();
        target.run_cli("queues update shop jobs --max-messages 3");

        let (_, imported) = post_import(&target, source.run_cli("export")).await;
        assert!(imported["not_applied"].to_string().contains("keys of 1 of the messages"), "{imported}");
        assert_eq!(post_import(&target, source.run_cli("export")).await.1["skipped"], 5);
        assert_eq!(list_bodies(&target), ["existing", "a", "b", "c", "d", "e"]);
        for key in ["b", "d"] {
            assert!(jobs.push(Message::new("x").unique(key)).await.unwrap().duplicate);
        }
    }
}

#[tokio::test]
async fn restore_preserves_data_and_credentials() {
    let source = Server::start(Store::Sqlite).await;
    let mut target = Server::create_unstarted(Store::Sqlite);
    populate_app(&source).await;
    source.run_cli(&format!("backup {}", target.get_path("backup.tar").display()));
    let backup_bytes = std::fs::read(target.get_path("backup.tar")).unwrap();
    std::fs::write(target.get_path("half.tar"), &backup_bytes[..backup_bytes.len() / 2]).unwrap();
    target.run_cli_expecting_failure("restore half.tar");
    target.run_cli("restore backup.tar");
    assert!(target.run_cli_expecting_failure("restore backup.tar").contains("not empty"));

    target.start_process(&[]).await;
    assert_eq!(target.read_token(), source.read_token());
    assert_eq!(target.run_cli("export"), source.run_cli("export"));
}

#[tokio::test]
async fn import_applies_rabbitmq_definitions_and_reports_unsupported_items() {
    let server = Server::start(Store::Memory).await;
    let definitions = json!({
        "rabbit_version": "4.2.5",
        "users": [{ "name": "deploy", "password_hash": "x" }],
        "vhosts": [{ "name": "/" }, { "name": "billing" }],
        "policies": [{
            "vhost": "billing",
            "name": "brief",
            "pattern": "^inv",
            "apply-to": "queues",
            "definition": { "message-ttl": 60000, "ha-mode": "all" },
        }],
        "queues": [
            {
                "vhost": "billing",
                "name": "invoices",
                "durable": true,
                "arguments": { "x-queue-type": "quorum", "x-delivery-limit": 3 },
            },
            { "vhost": "billing", "name": "audit", "durable": true, "arguments": { "x-queue-type": "stream" } },
        ],
        "exchanges": [{ "vhost": "/", "name": "shards", "type": "x-consistent-hash", "durable": true }],
    });
    std::fs::write(server.get_path("definitions.json"), format!("\u{feff}{definitions:#}")).unwrap();
    let report = server.run_cli("import definitions.json");
    assert!(
        ["Imported 1 queue,", "deploy", "ha-mode", "audit", "shards"].iter().all(|part| report.contains(part)),
        "{report}"
    );
    let settings = server.open_queue("billing", "invoices").await.fetch_settings().await.unwrap();
    assert_eq!(settings.retention, Some(SECOND * 60));
    assert_eq!(settings.max_redeliveries, Some(3));
}
