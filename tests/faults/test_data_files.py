"""The server reports an unusable database file with its path and the cause, and does not modify it."""

import contextlib
import random
import sqlite3
from collections.abc import Callable
from pathlib import Path

import pytest

from faults.harness.clients import NativeClient
from faults.harness.http_client import build_queue_path
from faults.harness.server import Server


def run_sql(path: Path, sql: str) -> None:
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)


def truncate_file(path: Path) -> None:
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 100])


def randomize_pages(path: Path) -> None:
    contents = path.read_bytes()
    path.write_bytes(contents[:4096] + random.Random(1).randbytes(len(contents) - 4096))


def replace_with_foreign_database(path: Path) -> None:
    path.unlink()
    run_sql(path, "CREATE TABLE customer (name); INSERT INTO customer VALUES ('Ada')")


CORRUPTION_CASES: dict[str, tuple[Callable[[Path], object], str]] = {
    "truncated": (truncate_file, "damaged|malformed|corrupt"),
    "scrambled": (randomize_pages, "damaged|malformed|corrupt"),
    "bad row": (lambda path: run_sql(path, "UPDATE page SET slots = x'ffffff'"), "damaged|malformed|corrupt"),
    "newer": (lambda path: run_sql(path, "PRAGMA user_version = 99"), "format version 99"),
    "foreign": (replace_with_foreign_database, "another program's database"),
    "text": (lambda path: path.write_text("name,price\n" * 100), "not a SQLite database"),
}


@pytest.mark.parametrize("case", CORRUPTION_CASES)
def test_startup_reports_unusable_file_without_modifying_it(server: Server, case: str) -> None:
    server.request_json("PUT", build_queue_path("jobs"))
    NativeClient(server).push("jobs", [f"{index:01000}" for index in range(500)])
    server.stop()
    corrupt_file, expected_causes = CORRUPTION_CASES[case]
    corrupt_file(server.database_path)
    original_contents = server.database_path.read_bytes()

    server.launch()
    assert server.process.wait(30) == 1
    message = server.log_path.read_text().splitlines()[-1]
    assert str(server.database_path) in message and any(cause in message for cause in expected_causes.split("|")), (
        message
    )
    assert server.database_path.read_bytes() == original_contents
