"""`siding run`: signals, restarts and the command's environment."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
from celery import Celery

from support.common import CLIENT_TESTS_DIRECTORY, is_process_running, wait_until
from support.server import ADMIN_TOKEN

pytestmark = [pytest.mark.siding_only, pytest.mark.stores("sqlite")]

# Stops its child on a signal, as a process pool does. The child has the default handlers.
POOL_PROGRAM = """
import signal, subprocess, sys, time
child = subprocess.Popen(["sleep", "60"])
def log(line):
    with open("events", "a") as events:
        print(line, file=events)
def handle_signal(number, _):
    time.sleep(0.3)
    log(f"{signal.Signals(number).name}, child {'running' if child.poll() is None else 'exited'}")
    if number != signal.SIGHUP:
        child.kill()
        sys.exit(0)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, handle_signal)
log("started")
time.sleep(60)
"""
POOL_COMMAND = [sys.executable, "-c", POOL_PROGRAM]
WRAPPED_POOL_COMMAND = ["sh", "-c", '"$@"; exit $?', "sh", *POOL_COMMAND]


@pytest.fixture
def provisioned(server):
    return server.provision_app()


@pytest.fixture
def start_run(server, provisioned, tmp_path):
    processes = []

    def start_process(options, command, env=None, launcher=(), **popen_options):
        environment = os.environ | {"SIDING_URL": server.url, "SIDING_TOKEN": ADMIN_TOKEN} | (env or {})
        arguments = [*launcher, os.environ["SIDING_BIN"], "run", provisioned.app, *options.split(), "--", *command]
        popen_options.setdefault("stdin", subprocess.DEVNULL)
        popen_options.setdefault("stderr", subprocess.STDOUT)
        processes.append(subprocess.Popen(arguments, env=environment, cwd=tmp_path, **popen_options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()
        process.wait()


@pytest.fixture
def read_events(tmp_path):
    (tmp_path / "events").touch()
    return lambda: (tmp_path / "events").read_text().splitlines()


@pytest.mark.parametrize("command", [POOL_COMMAND, WRAPPED_POOL_COMMAND], ids=["direct", "wrapped"])
def test_sigterm_reaches_only_main_process(start_run, read_events, command):
    run_process = start_run("", command)
    wait_until(read_events)
    run_process.terminate()
    run_process.wait(5)
    assert read_events() == ["started", "SIGTERM, child running"]


def test_sighup_reaches_only_main_process_and_stops_nothing(start_run, read_events):
    run_process = start_run("", POOL_COMMAND)
    wait_until(read_events)
    run_process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(read_events()) == 2)
    assert read_events()[1] == "SIGHUP, child running"
    assert run_process.poll() is None


def test_restart_and_scale_down_signal_only_main_process(server, provisioned, start_run, read_events):
    server.run_cli("push", provisioned.app, "orders", "job")
    start_run("--scale-on orders --max 1 --cooldown 0", WRAPPED_POOL_COMMAND)
    wait_until(read_events)
    server.run_cli("queues", "rotate-password", provisioned.app, "orders")
    wait_until(lambda: len(read_events()) == 3)
    server.run_cli("queues", "purge", provisioned.app, "orders")
    wait_until(lambda: len(read_events()) == 4)
    assert read_events() == ["started", "SIGTERM, child running"] * 2


@pytest.mark.parametrize("main_action", ["wait", "exit"])
def test_process_group_is_killed_after_grace_period(start_run, read_events, main_action):
    started_at = time.monotonic()
    run_process = start_run("--grace 1s", ["sh", "-c", f"trap '' TERM; sleep 60 & echo $! > events; {main_action}"])
    (child_process_id,) = wait_until(read_events)
    run_process.terminate()
    run_process.wait(10)
    assert time.monotonic() - started_at >= 1
    wait_until(lambda: not is_process_running(child_process_id))


@pytest.mark.parametrize("action", ["ctrl-c", "hangup"])
def test_terminal_signal_stops_wrapped_command(start_run, read_events, action):
    controller, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    run_process = start_run("--scale-on orders --min 1", WRAPPED_POOL_COMMAND, launcher=["setsid", "--ctty"], **streams)
    os.close(terminal)
    with open(controller, "wb", buffering=0) as controller_file:
        wait_until(read_events)
        if action == "ctrl-c":
            controller_file.write(b"\x03")
            run_process.wait(5)
    assert run_process.wait(5) == 0
    assert read_events()[1:] == ["SIGINT, child exited" if action == "ctrl-c" else "SIGTERM, child running"]


def test_only_changed_or_removed_variable_restarts_command(server, provisioned, start_run, read_events):
    start_run("", ["sh", "-c", "echo ${SIDING_QUEUE_EMAILS_QUEUE:-none} >> events; exec sleep 60"])
    wait_until(read_events)
    server.run_cli("queues", "create", provisioned.app, "emails")
    time.sleep(0.8)
    server.run_cli("queues", "rotate-password", provisioned.app, "emails")
    time.sleep(0.8)
    assert read_events() == ["none"]
    server.run_cli("queues", "rotate-password", provisioned.app, "orders")
    wait_until(lambda: read_events() == ["none", "emails"])
    server.run_cli("queues", "delete", provisioned.app, "emails", "--confirm", "emails")
    wait_until(lambda: read_events() == ["none", "emails", "none"])


def test_no_restart_runs_command_once(server, provisioned, start_run, read_events):
    run_process = start_run(
        "--no-restart", ["sh", "-c", "echo started >> events; read line; exit 7"], stdin=subprocess.PIPE
    )
    wait_until(read_events)
    server.run_cli("queues", "rotate-password", provisioned.app, "orders")
    time.sleep(1.2)
    run_process.communicate(b"\n", 5)
    assert run_process.returncode == 7
    assert read_events() == ["started"]


@pytest.mark.parametrize("options", ["--cooldown 1s", "--no-restart --scale-on orders", "--no-restart --min 2"])
def test_ineffective_option_is_refused(start_run, options):
    assert start_run(options, ["true"]).wait(5) == 2


def test_command_inherits_no_server_or_admin_secret(server, start_run):
    env = {
        "SIDING_URL": server.url.replace("://", f"://admin:{ADMIN_TOKEN}@"),
        "SIDING_STORE": f"postgres://siding:{ADMIN_TOKEN}@127.0.0.1/siding",
        "SIDING_METRICS_TOKEN": ADMIN_TOKEN,
        "SIDING_WEBHOOK_SECRET": ADMIN_TOKEN,
        "PGPASSWORD": "the user's own",
    }
    lines = start_run("", ["env"], env, stdout=subprocess.PIPE, text=True).communicate(timeout=5)[0].splitlines()
    assert [line for line in lines if ADMIN_TOKEN in line] == []
    assert {f"SIDING_URL={server.url}", "PGPASSWORD=the user's own"} <= set(lines)


@pytest.mark.parametrize("store_source", ["variable", "settings_file"])
@pytest.mark.parametrize(
    ("store_url", "is_inherited"),
    [
        ("postgres://siding@127.0.0.1:1/siding", False),
        ("postgresql://127.0.0.1:1/siding?user=name@domain", False),
        ("postgres://siding:pass%20word@127.0.0.1:1/siding", False),
        ("postgres://siding:other@127.0.0.1:1,127.0.0.1:2/siding", True),
        ("postgres://127.0.0.1:1/siding?password=other", True),
        ("memory", True),
    ],
)
def test_command_inherits_pgpassword_unless_it_is_store_password(
    start_run, tmp_path, store_source, store_url, is_inherited
):
    settings_path = tmp_path / "siding.toml"
    settings_path.write_text(f'store = "{store_url}"')
    env = {"SIDING_STORE": store_url} if store_source == "variable" else {"SIDING_CONFIG": str(settings_path)}
    process = start_run("", ["env"], env | {"PGPASSWORD": "pass word"}, stdout=subprocess.PIPE, text=True)
    lines = process.communicate(timeout=5)[0].splitlines()
    assert process.returncode == 0
    assert ("PGPASSWORD=pass word" in lines) == is_inherited


def test_celery_prefork_worker_finishes_every_task_across_ten_deploys(
    server, provisioned, start_run, read_events, tmp_path
):
    command = [sys.executable, "-m", "celery", "-A", "support.deploy_app:app", "worker", "--pool=prefork"]
    command += ["--concurrency=2", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    env = {"PYTHONPATH": str(CLIENT_TESTS_DIRECTORY), "TASK_LOG": str(tmp_path / "events"), "C_FORCE_ROOT": "1"}

    def list_tasks(event):
        return sorted(int(line.split()[1]) for line in read_events() if line.startswith(event))

    def get_counts():
        counts = json.loads(server.run_cli("queues", "show", provisioned.app, "orders", "--json").stdout)["counts"]
        return {state: counts[state] for state in ("ready", "delayed", "in_flight", "dead")}

    task_count = 0
    with Celery(broker=provisioned.amqp_url, set_as_current=False) as producer:
        producer.conf.task_default_queue = "orders"
        # Every worker keeps this task unacked, and releases it on shutdown.
        producer.send_task("run_task", [-1], countdown=3600)
        for _ in range(10):
            started_count = len(list_tasks("started"))
            # Keeps a backlog, whose tasks are prefetched and released by several workers before one runs them.
            while task_count < started_count + 8:
                producer.send_task("run_task", [task_count])
                task_count += 1
            run_process = start_run("--grace 30s", command, env)
            wait_until(lambda: len(list_tasks("started")) >= started_count + 2, 60)  # noqa: B023
            run_process.terminate()
            assert run_process.wait(30) == 0
            assert list_tasks("finished") == list_tasks("started")
            assert get_counts()["dead"] == 0

    start_run("", command, env)
    wait_until(lambda: get_counts() == {"ready": 0, "delayed": 0, "in_flight": 1, "dead": 0}, 60)
    assert list_tasks("finished") == list(range(task_count))
