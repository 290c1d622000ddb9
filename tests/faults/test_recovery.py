"""SQLite recovery at crash points that random fault injection rarely hits."""

import contextlib
import errno
import shutil
import sqlite3
import time
from pathlib import Path

from faults.harness.http_client import build_queue_path
from faults.harness.server import Server, get_database_path
from faults.harness.shim import Shim
from faults.harness.system import wait_until


def test_database_opens_after_kill_at_any_write_of_first_start(temporary_directory: Path) -> None:
    database_path = get_database_path(temporary_directory)
    shim = Shim(temporary_directory, database_path)
    with Server(temporary_directory, env=shim.env) as server:
        server.wait_until_ready()
    # The WAL is used only after the database file has been initialized.
    crash_states = {tuple(files.items()) for files in shim.iter_crash_states() if "-wal" not in files}
    assert len(crash_states) > 10
    for files in crash_states:
        shutil.rmtree(database_path.parent)
        database_path.parent.mkdir()
        for suffix, contents in files:
            Path(f"{database_path}{suffix}").write_bytes(contents)
        with Server(temporary_directory) as server:
            server.wait_until_ready()


def test_push_fails_after_sync_error_until_wal_is_reset(temporary_directory: Path) -> None:
    shim = Shim(temporary_directory, get_database_path(temporary_directory))
    with Server(temporary_directory, env=shim.env) as server:
        server.wait_until_ready().request_json("PUT", build_queue_path("jobs"), {})

        def push_and_get_status() -> int:
            return server.send_request(
                "POST", build_queue_path("jobs") + "/messages", {"messages": [{"body": "x"}]}
            ).status

        with contextlib.closing(sqlite3.connect(server.database_path)) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM sequence").fetchall()
            shim.configure(sync_errno=errno.EIO)
            assert push_and_get_status() == 503
            shim.configure()
            # SQLite waits 5 s for a reader to finish.
            time.sleep(6)
            assert push_and_get_status() == 503
        wait_until("the store to recover", lambda: push_and_get_status() == 200)
