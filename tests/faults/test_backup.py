"""Backups of a server under load, with slow, concurrent and interrupted downloads."""

from pathlib import Path

import pytest

from faults.harness.backup import count_restored_messages, run_restore, start_backup
from faults.harness.clients import NativeClient
from faults.harness.history import PushResult, Verdict
from faults.harness.http_client import build_queue_path
from faults.harness.server import Server

BODY = "x" * 500_000
# Larger than the socket buffers, so that an unread response stalls the server's stream.
BACKLOG_COUNT = 40


@pytest.fixture
def client(server: Server) -> NativeClient:
    server.request_json("PUT", build_queue_path("jobs"))
    client = NativeClient(server)
    for _ in range(BACKLOG_COUNT):
        assert client.push("jobs", [BODY]) == [PushResult.ACCEPTED]
    return client


def test_stalled_backup_bounds_the_wal_and_stays_consistent(
    server: Server, client: NativeClient, temporary_directory: Path
) -> None:
    with start_backup(server) as response:
        for _ in range(300):
            assert client.push("jobs", [BODY]) == [PushResult.ACCEPTED]
            ((_, receipt),) = client.reserve("jobs", 1)
            client.settle("jobs", receipt, Verdict.DELETE)
            assert Path(f"{server.database_path}-wal").stat().st_size < 100 << 20
        client.push("jobs", ["after the snapshot"])
        archive = response.read()
    assert count_restored_messages(archive, temporary_directory, "jobs") == BACKLOG_COUNT


def test_stalled_or_abandoned_backup_does_not_block_another(
    server: Server, client: NativeClient, temporary_directory: Path
) -> None:
    with start_backup(server):
        pass
    with start_backup(server) as first_response:
        client.push("jobs", ["between the snapshots"])
        with start_backup(server) as second_response:
            assert count_restored_messages(second_response.read(), temporary_directory, "jobs") == BACKLOG_COUNT + 1
        assert count_restored_messages(first_response.read(), temporary_directory, "jobs") == BACKLOG_COUNT


@pytest.mark.parametrize("missing_bytes", [512, 1024, 1025, 20_000])
def test_restore_refuses_truncated_backup(server: Server, temporary_directory: Path, missing_bytes: int) -> None:
    with start_backup(server) as response:
        archive = response.read()
    result = run_restore(archive[:-missing_bytes], temporary_directory / "restored")
    assert result.returncode == 1 and b"not a complete Siding backup" in result.stderr, result
    assert not list((temporary_directory / "restored").iterdir())
