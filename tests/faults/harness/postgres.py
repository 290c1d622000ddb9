"""A dedicated Postgres instance, which tests can stop, crash and disconnect."""

import os
import pwd
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from .system import CLEAN_ENV, find_free_address, wait_until

FAST_SHUTDOWN = signal.SIGINT
IMMEDIATE_SHUTDOWN = signal.SIGQUIT


def find_postgres_bin_directory() -> Path | None:
    configured_directory = os.environ.get("SIDING_TEST_POSTGRES_BIN")
    return (
        Path(configured_directory)
        if configured_directory
        else max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    )


class Postgres:
    def __init__(self, directory: Path, env: Mapping[str, str] | None = None) -> None:
        bin_directory = find_postgres_bin_directory()
        assert bin_directory, "set SIDING_TEST_POSTGRES_BIN to the directory that contains initdb"
        self.bin_directory = bin_directory
        self.data_directory = directory / "postgres"
        self.log_path = directory / "postgres.log"
        self.env = CLEAN_ENV | dict(env or {})
        self.host, self.port = find_free_address()
        self.url = f"postgres://siding@{self.host}:{self.port}/postgres"
        self.data_directory.mkdir(mode=0o700)
        self.unprivileged_prefix: list[str] = []
        # Postgres refuses to run as root.
        if os.geteuid() == 0:
            nobody_user = pwd.getpwnam("nobody")
            os.chown(self.data_directory, nobody_user.pw_uid, nobody_user.pw_gid)
            self.unprivileged_prefix = [
                "setpriv",
                f"--reuid={nobody_user.pw_uid}",
                f"--regid={nobody_user.pw_gid}",
                "--clear-groups",
            ]
        assert (
            self._spawn_program(
                "initdb", "-U", "siding", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"
            ).wait()
            == 0
        )
        (self.data_directory / "pg_hba.conf").write_text("host all siding 127.0.0.0/8 trust\n")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(IMMEDIATE_SHUTDOWN)

    def _spawn_program(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        command = [
            *self.unprivileged_prefix,
            str(self.bin_directory / program),
            "-D",
            str(self.data_directory),
            *arguments,
        ]
        with self.log_path.open("a") as log:
            return subprocess.Popen(command, env=self.env, cwd="/", stdout=log, stderr=log)

    def start(self) -> None:
        # By default, crash recovery calls fsync on every file; one syncfs call is faster.
        options = "-k", "", "-c", "max_connections=200", "-c", "recovery_init_sync_method=syncfs"
        self.process = self._spawn_program("postgres", "-h", self.host, "-p", str(self.port), *options)
        try:
            wait_until("Postgres to start", lambda: self.run_query("SELECT 1"), 90)
        except BaseException:
            self.stop(IMMEDIATE_SHUTDOWN)
            raise

    def stop(self, mode: signal.Signals) -> None:
        """`IMMEDIATE_SHUTDOWN` simulates a crash: there is no checkpoint, and the next start replays the WAL."""
        self.process.send_signal(mode)
        self.process.wait(60)

    def run_query(self, sql: str) -> str:
        """Returns the output of `sql`, or an empty string on an error."""
        command = [str(self.bin_directory / "psql"), "-XAtc", sql, self.url]
        return subprocess.run(command, env=CLEAN_ENV, capture_output=True, text=True, timeout=30).stdout.strip()

    def terminate_connections(self) -> int:
        other_clients_filter = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        return int(
            self.run_query(
                f"SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE {other_clients_filter}"
            )
        )
