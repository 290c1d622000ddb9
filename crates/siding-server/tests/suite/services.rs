//! Tests of `siding run`.

use std::{fs, process::Child};

use crate::{server::*, support::*};

/// Spawns `siding run` for the app `shop`, with `script` as its shell command.
fn spawn_service(server: &Server, options: &str, script: &str) -> Child {
    let arguments: Vec<_> =
        ["run", "shop"].into_iter().chain(options.split_whitespace()).chain(["--", "sh", "-c", script]).collect();
    server.build_command(&arguments).env("SIDING", env!("CARGO_BIN_EXE_siding")).spawn().unwrap()
}

fn read_lines(server: &Server, file_name: &str) -> Vec<String> {
    fs::read_to_string(server.get_path(file_name)).unwrap_or_default().lines().map(str::to_owned).collect()
}

fn is_running(pid: &str) -> bool {
    let state = std::process::Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
    state.trim_ascii().first().is_some_and(|state| *state != b'Z')
}

#[tokio::test]
async fn run_sets_variables_returns_exit_code_and_leaves_no_orphan() {
    let server = Server::start(Store::Memory).await;
    server.run_cli("queues create shop orders");
    let script = "echo $APP_QUEUE_ORDERS_QUEUE > seen; sleep 60 & echo $! > orphan; exit 7";
    assert_eq!(spawn_service(&server, "--prefix APP", script).wait().unwrap().code(), Some(7));
    assert_eq!(read_lines(&server, "seen"), ["orders"]);
    wait_until(async || !is_running(&read_lines(&server, "orphan")[0])).await;
}

#[tokio::test]
async fn run_restarts_command_after_password_rotation_and_survives_server_crash() {
    let mut server = Server::start(Store::Memory).await;
    server.run_cli("queues create shop orders");
    let script =
        "trap 'echo stopped >> events; exit 3' TERM; echo $SIDING_QUEUE_ORDERS_PASSWORD >> events; sleep 60 & wait";
    let mut service = spawn_service(&server, "", script);
    wait_until(async || read_lines(&server, "events").len() == 1).await;
    server.run_cli("queues rotate-password shop orders");
    wait_until(async || read_lines(&server, "events").len() == 3).await;
    assert_eq!(
        read_lines(&server, "events")[1..],
        ["stopped", &server.get_app_variables("shop")["SIDING_QUEUE_ORDERS_PASSWORD"]]
    );

    server.stop_process("KILL");
    tokio::time::sleep(SECOND).await;
    assert_eq!(read_lines(&server, "events").len(), 3);
    send_signal(&service, "TERM");
    assert_eq!(service.wait().unwrap().code(), Some(3));
}

#[tokio::test]
async fn run_scales_from_zero_to_max_workers_and_back() {
    let server = Server::start(Store::Memory).await;
    server.run_cli("queues create shop orders");
    let script = r#"trap 'echo $$ >> stopped; exit' TERM; echo $$ >> started
        while [ ! -e go ]; do sleep 0.05; done
        while :; do "$SIDING" reserve shop orders --max 3 --wait 0.2 --delete --json >> handled-$$; done"#;
    let mut service = spawn_service(&server, "--scale-on orders --min 0 --max 3 --per-worker 5 --cooldown 1s", script);
    tokio::time::sleep(SECOND).await;
    assert!(read_lines(&server, "started").is_empty());

    let orders = server.open_queue("shop", "orders").await;
    orders.push_all((0..40).map(|index| format!("job {index}"))).await.unwrap();
    wait_until(async || read_lines(&server, "started").len() == 3).await;
    fs::write(server.get_path("go"), "").unwrap();
    wait_until(async || read_lines(&server, "stopped").len() == 3).await;
    let handled =
        read_lines(&server, "started").into_iter().flat_map(|pid| read_lines(&server, &format!("handled-{pid}")));
    assert_eq!(handled.filter(|line| line.contains("\"job ")).count(), 40);
    assert_eq!(get_counts(&orders).await, [0; 4]);
    send_signal(&service, "TERM");
    assert!(service.wait().unwrap().success());
}
