use siding::{Error, Limit, Siding};

use crate::{server::*, support::*};

async fn connect_as_queue_login(server: &Server) -> siding::Result<Siding> {
    let variables = server.get_app_variables("shop");
    server.connect_client(&variables["SIDING_QUEUE_ORDERS_USER"], &variables["SIDING_QUEUE_ORDERS_PASSWORD"]).await
}

on_every_server! {
    async fn create_provisions_dead_letter_queue_login_and_quota(store) {
        let server = Server::start(store).await;
        server.run_cli("queues create shop orders --max-deliveries 1 --storage 1KB");
        let shop = connect_as_queue_login(&server).await.unwrap();
        let orders = shop.queue("orders").await.unwrap();
        let second_queue = shop.queue("more").await.unwrap();
        orders.push(vec![b'x'; 600]).await.unwrap();
        for _ in 0..2 {
            await_with_timeout(orders.reserve().lease(SECOND / 20).wait(LEASE)).await.unwrap().unwrap();
        }
        wait_until(async || get_counts(&orders).await == [0, 0, 0, 1]).await;
        assert_eq!(second_queue.push(vec![b'x'; 600]).await, Err(Error::Full(Limit::Quota)));
        server.run_cli("queues update shop orders --storage 2KB");
        second_queue.push(vec![b'x'; 600]).await.unwrap();
    }

    async fn password_rotation_keeps_messages_and_delete_removes_queues_of_login(store) {
        let server = Server::start(store).await;
        server.run_cli("queues create shop orders");
        server.run_cli("queues create shop emails");
        let old_client = connect_as_queue_login(&server).await.unwrap();
        old_client.queue("scratch").await.unwrap().push("a").await.unwrap();
        server.run_cli("queues rotate-password shop orders");
        assert!(matches!(old_client.queue("scratch").await, Err(Error::Denied(_))));
        let new_client = connect_as_queue_login(&server).await.unwrap();
        assert_eq!(get_counts(&new_client.queue("scratch").await.unwrap()).await[0], 1);

        for command_line in ["queues delete shop orders", "queues delete shop orders --confirm order"] {
            let listing = server.run_cli_expecting_failure(command_line);
            assert!(
                ["orders.dead", "scratch (1 message)", "the login shop-orders", "--confirm orders"]
                    .iter()
                    .all(|part| listing.contains(part)),
                "{listing}"
            );
        }
        server.run_cli("queues delete shop orders --confirm orders");
        assert!(matches!(new_client.queue("orders").await, Err(Error::Denied(_))));
        let remaining_queues = server.run_cli_json("queues list shop");
        assert!(remaining_queues.as_array().unwrap().iter().map(|queue| &queue["name"]).eq(["emails", "emails.dead"]));
    }
}

#[tokio::test]
async fn env_output_is_complete_shell_quoted_and_unambiguous() {
    let mut server = Server::create_unstarted(Store::Memory);
    let password = "it's $HOME `id` \"\\ #";
    let config = format!(
        "\u{feff}[[queues]]\r\napp = 'shop'\r\nname = 'new-orders'\r\nuser = 'clerk'\r\npassword = {password:?}\r\n"
    );
    std::fs::write(server.get_path("siding.toml"), config).unwrap();
    server.start_process(&[("SIDING_CONFIG", &server.get_path("siding.toml").to_string_lossy())]).await;
    server.run_cli("queues create shop second");
    let variables = server.get_app_variables("shop");
    assert_eq!(variables.len(), 22);
    assert_eq!(&variables["RABBITMQ_URL"], &variables["SIDING_QUEUE_NEW_ORDERS_URL"]);
    assert_eq!(variables["SIDING_QUEUE_NEW_ORDERS_DEAD_LETTER_QUEUE"], "new-orders.dead");
    assert_eq!(
        send_request(create_http_client().get(format!("{}/stats", variables["SIDING_QUEUE_NEW_ORDERS_HTTP_URL"])))
            .await
            .0,
        200
    );

    let script = server.run_cli("env shop --prefix APPRAIL") + "printf %s \"$APPRAIL_QUEUE_NEW_ORDERS_PASSWORD\"";
    assert_eq!(std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout, password.as_bytes());
    for name in ["new_orders", "second-http"] {
        assert!(server.run_cli_expecting_failure(&format!("queues create shop {name}")).contains("would both set"));
    }
    server.run_cli("queues create shop third --default");
    assert_eq!(
        server.get_app_variables("shop")["AMQP_URL"],
        server.get_app_variables("shop")["SIDING_QUEUE_THIRD_URL"]
    );
}

#[tokio::test]
async fn config_file_declares_sqs_queues_logins_and_schedules_on_every_start() {
    let mut server = Server::create_unstarted(Store::Sqlite);
    let path = server.get_path("siding.toml").to_string_lossy().into_owned();
    let config = r#"
        logins = [{ app = "ci", user = "runner", password = "hunter2" }]
        schedules = [{ app = "ci", name = "nightly", queue = "builds", cron = "0 3 * * *", message = { body = "go" } }]
        [[queues]]
        app = "ci"
        name = "builds"
        settings = { max_in_flight = 2 }
        sqs = { VisibilityTimeout = 9, RedrivePolicy = { deadLetterTargetArn = "failed", maxReceiveCount = 3 } }
        [[queues]]
        app = "ci"
        name = "failed"
        sqs = {}
    "#;
    std::fs::write(&path, config).unwrap();
    for _ in 0..2 {
        server.start_process(&[("SIDING_CONFIG", &path)]).await;
        let builds = server.connect_client("runner", "hunter2").await.unwrap().queue("builds").await.unwrap();
        let settings = builds.fetch_settings().await.unwrap();
        assert_eq!(settings.lease, SECOND * 9);
        assert_eq!(settings.max_redeliveries, Some(2));
        assert_eq!(settings.max_in_flight, Some(2));
        assert_eq!(settings.retention, Some(SECOND * 345_600));
        assert_eq!(builds.list_schedules().await.unwrap().len(), 1);
        server.stop_process("TERM");
    }
    std::fs::write(&path, "\ntokn = \"hunter2\"").unwrap();
    let startup_log = server.start_process_expecting_failure(&[("SIDING_CONFIG", &path)]);
    assert!(startup_log.contains("line 2: unknown field `tokn`") && !startup_log.contains("hunter2"), "{startup_log}");
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn rotated_password_is_denied_on_other_node() {
    let first_node = Server::start(Store::Postgres).await;
    let mut second_node = Server::create_unstarted(Store::Postgres);
    second_node.store.clone_from(&first_node.store);
    second_node.start_process(&[]).await;
    first_node.run_cli("queues create shop orders");
    let old_client = connect_as_queue_login(&second_node).await.unwrap();
    first_node.run_cli("queues rotate-password shop orders");
    assert!(matches!(old_client.queue("orders").await, Err(Error::Denied(_))));
    connect_as_queue_login(&second_node).await.unwrap();
}
