"""Behavior on a real file system that runs out of space."""

import contextlib
import http.client
import shutil
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from faults.harness.audit import audit_queues
from faults.harness.backup import count_restored_messages, start_backup
from faults.harness.checker import assert_no_violations
from faults.harness.clients import CLIENT_CLASSES, CLIENT_ERRORS, NativeClient, ProtocolClient
from faults.harness.history import History, Push, PushResult, Verdict
from faults.harness.http_client import build_queue_path
from faults.harness.load import PLAIN_QUEUE, QUEUE_SETTINGS
from faults.harness.server import TOKEN, Server, get_database_path
from faults.harness.system import wait_until

# Enough for `min-free-disk`, the 32 MB of reserved disk space and a backlog.
DISK_MB = 100
MIN_FREE_DISK_MB = 24


@pytest.fixture
def small_disk(temporary_directory: Path) -> Iterator[Path]:
    path = get_database_path(temporary_directory).parent
    path.mkdir()
    # The server queries free space with a raw system call, so the shim cannot simulate a full disk.
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MB}m", "tmpfs", path], check=False).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield path
    subprocess.run(["umount", path], check=True)


@pytest.fixture
def small_disk_server(temporary_directory: Path, small_disk: Path) -> Iterator[Server]:
    with Server(temporary_directory, env={"SIDING_MIN_FREE_DISK": f"{MIN_FREE_DISK_MB}MB"}) as server:
        server.wait_until_ready().request_json("PUT", build_queue_path(PLAIN_QUEUE), QUEUE_SETTINGS[PLAIN_QUEUE])
        yield server


def push_message(client: ProtocolClient, history: History, body_size: int = 500_000) -> PushResult:
    push = Push(f"{len(history.pushes)}.".ljust(body_size, "x"), client.name, (PLAIN_QUEUE,))
    history.pushes.append(push)
    with contextlib.suppress(*CLIENT_ERRORS):
        (push.result,) = client.push(PLAIN_QUEUE, [push.body])
    return push.result


def drain_and_push_again(server: Server, history: History) -> None:
    audit_queues(server, history, [PLAIN_QUEUE])
    assert_no_violations(history)
    wait_until(
        "pushes to be accepted again", lambda: push_message(NativeClient(server), history) is PushResult.ACCEPTED
    )


def test_every_protocol_refuses_pushes_at_min_free_disk_until_drained(
    small_disk_server: Server, small_disk: Path
) -> None:
    history = History()
    client = NativeClient(small_disk_server)
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - ((MIN_FREE_DISK_MB + 6) << 20)))

    def is_refused_persistently() -> bool:
        if push_message(client, history) is not PushResult.REFUSED:
            return False
        # The server's next disk space check may free space by truncating the WAL.
        time.sleep(2.5)
        return push_message(client, history) is PushResult.REFUSED

    wait_until("pushes to be refused persistently", is_refused_persistently, 90)
    assert small_disk_server.request_json("GET", "/healthz")["refusing_pushes"] == "disk"
    assert 0 < shutil.disk_usage(small_disk).free < MIN_FREE_DISK_MB << 20
    for client_class in CLIENT_CLASSES:
        with contextlib.closing(client_class(small_disk_server)) as other_client:
            assert push_message(other_client, history, 100) is not PushResult.ACCEPTED, other_client.name
    drain_and_push_again(small_disk_server, history)


@pytest.mark.parametrize("state", ["running", "killed", "stopped"])
def test_consumers_drain_disk_filled_by_another_process(
    small_disk_server: Server, small_disk: Path, state: str
) -> None:
    history = History()
    client = NativeClient(small_disk_server)
    assert {push_message(client, history) for _ in range(12)} == {PushResult.ACCEPTED}
    if state == "killed":
        small_disk_server.kill()
    elif state == "stopped":
        small_disk_server.stop()
    filler_file = small_disk / "filler"
    with filler_file.open("wb", buffering=0) as output_file, pytest.raises(OSError, match="No space"):
        for _ in range((DISK_MB << 8) + 1):
            output_file.write(bytes(4096))
    if state != "running":
        small_disk_server.launch()
        small_disk_server.wait_until_ready()
    wait_until("a push to be refused", lambda: push_message(client, history) is PushResult.REFUSED)
    audit_queues(small_disk_server, history, [PLAIN_QUEUE])
    filler_file.unlink()
    drain_and_push_again(small_disk_server, history)


def fill_disk(small_disk: Path, free_bytes: int = 0) -> None:
    with (small_disk / "filler").open("ab", buffering=0) as filler_file:
        filler_file.write(bytes(max(0, shutil.disk_usage(small_disk).free - free_bytes)))


@pytest.mark.parametrize("exit_method", ["kill", "stop"])
def test_every_restart_on_a_full_disk_starts_and_drains(
    small_disk_server: Server, small_disk: Path, exit_method: str
) -> None:
    client = NativeClient(small_disk_server)
    restart_count = 12
    client.push(PLAIN_QUEUE, [str(index) for index in range(restart_count)])
    for _ in range(restart_count):
        getattr(small_disk_server, exit_method)()
        fill_disk(small_disk)
        small_disk_server.launch()
        small_disk_server.wait_until_ready()
        fill_disk(small_disk)
        client.close()
        ((_, receipt),) = client.reserve(PLAIN_QUEUE, 1)
        assert client.settle(PLAIN_QUEUE, receipt, Verdict.DELETE)
    assert small_disk_server.get_message_count(PLAIN_QUEUE) == 0


def test_reader_does_not_block_consumers_on_a_low_disk(small_disk_server: Server, small_disk: Path) -> None:
    client = NativeClient(small_disk_server)
    client.push(PLAIN_QUEUE, [str(index) for index in range(30)])
    with contextlib.closing(sqlite3.connect(small_disk_server.database_path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM page").fetchall()
        fill_disk(small_disk, (MIN_FREE_DISK_MB - 4) << 20)
        for _ in range(25):
            started_at = time.monotonic()
            assert client.reserve(PLAIN_QUEUE, 1)
            assert time.monotonic() - started_at < 2
            time.sleep(0.1)


@pytest.mark.parametrize("free_mb", [MIN_FREE_DISK_MB + 6, 0])
def test_backup_needs_no_free_space(
    small_disk_server: Server, small_disk: Path, temporary_directory: Path, free_mb: int
) -> None:
    history = History()
    client = NativeClient(small_disk_server)
    assert {push_message(client, history) for _ in range(44)} == {PushResult.ACCEPTED}
    fill_disk(small_disk, free_mb << 20)
    with start_backup(small_disk_server) as response:
        if free_mb:
            assert push_message(client, history) is PushResult.ACCEPTED
        archive = response.read()
    assert count_restored_messages(archive, temporary_directory, PLAIN_QUEUE) == 44


def test_stalled_backup_is_aborted_before_a_push_is_refused(small_disk_server: Server, small_disk: Path) -> None:
    history = History()
    client = NativeClient(small_disk_server)
    assert {push_message(client, history) for _ in range(44)} == {PushResult.ACCEPTED}
    with start_backup(small_disk_server) as response:
        # Twice the size of the disk passes through the WAL, while the backlog stays constant.
        for _ in range(4 * DISK_MB):
            assert push_message(client, history) is PushResult.ACCEPTED
            ((_, receipt),) = client.reserve(PLAIN_QUEUE, 1)
            client.settle(PLAIN_QUEUE, receipt, Verdict.DELETE)
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    assert "backup was aborted" in small_disk_server.log_path.read_text()


@pytest.mark.parametrize(("body_size", "padding_size"), [(500_000, 0), (10, 2_000_000)])
def test_import_spool_does_not_cause_refused_pushes(
    temporary_directory: Path, small_disk: Path, body_size: int, padding_size: int
) -> None:
    """The messages fit on the disk, but not together with a copy of the export."""
    message_count = 50
    with Server(temporary_directory, "memory", {"SIDING_DATA_DIR": str(temporary_directory / "source")}) as source:
        source.wait_until_ready().request_json("PUT", build_queue_path("imported"))
        NativeClient(source).push("imported", ["x" * body_size] * message_count)
        export = source.send_request("GET", "/v1/export").text.replace("\n", " " * padding_size + "\n")

    env = {"SIDING_MIN_FREE_DISK": f"{MIN_FREE_DISK_MB}MB", "TMPDIR": str(small_disk)}
    with Server(temporary_directory, env=env) as server, ThreadPoolExecutor() as executor:
        server.wait_until_ready().request_json("PUT", build_queue_path(PLAIN_QUEUE))
        client = NativeClient(server)

        def post_import() -> None:
            with contextlib.closing(http.client.HTTPConnection(*server.http_address, timeout=60)) as connection:
                connection.request("POST", "/v1/import", export, {"Authorization": f"Bearer {TOKEN}"})
                response = connection.getresponse()
                assert response.status == 200, response.read()

        import_future = executor.submit(post_import)
        while not import_future.done():
            assert client.push(PLAIN_QUEUE, ["x"]) == [PushResult.ACCEPTED]
        import_future.result()
        assert server.get_message_count("imported") == message_count
