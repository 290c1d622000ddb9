"""One `siding serve` process."""

import contextlib
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from .http_client import CONNECTION_ERRORS, HttpClient, Response, build_bearer_headers, build_queue_path
from .system import BINARY, CLEAN_ENV, find_free_address, wait_until

TOKEN = "token-for-the-fault-tests"


class Server:
    """On exit from its `with` block, kills the process and fails if the log contains a panic."""

    def __init__(
        self,
        directory: Path,
        store: str = "sqlite",
        env: Mapping[str, str] | None = None,
        launcher: Sequence[str | Path] = (),
        program: Path = BINARY,
    ) -> None:
        self.http_address = find_free_address()
        self.amqp_address = find_free_address()
        self.url = "http://{}:{}".format(*self.http_address)
        self.database_path = get_database_path(directory)
        self.store = f"sqlite:{self.database_path}" if store == "sqlite" else store
        self.log_path = directory / f"{self.http_address[0]}.log"
        self.command = [*launcher, program, "serve"]
        self.env = CLEAN_ENV | {
            "SIDING_STORE": self.store,
            "SIDING_DATA_DIR": str(self.database_path.parent),
            "SIDING_HTTP": "{}:{}".format(*self.http_address),
            "SIDING_AMQP": "{}:{}".format(*self.amqp_address),
            "SIDING_TOKEN": TOKEN,
            **(env or {}),
        }
        self.startup_seconds = 0.05
        self.launch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        log = self.log_path.read_text(errors="replace")
        if exception_type:
            print(*[line for line in log.splitlines() if " INFO " not in line][-8:], sep="\n")
        assert "panicked at" not in log, log[log.find("panicked at") :][:2000]

    def launch(self) -> None:
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.launched_at = time.monotonic()

    def wait_until_ready(self) -> Self:
        wait_until("the server to be healthy", lambda: self.get_health_status() == 200, 60)
        self.startup_seconds = time.monotonic() - self.launched_at
        return self

    def get_health_status(self) -> int | None:
        self.assert_alive()
        with contextlib.suppress(*CONNECTION_ERRORS):
            return self.send_request("GET", "/healthz").status
        return None

    def assert_alive(self) -> None:
        assert self.process.poll() is None, f"the server exited unexpectedly with status {self.process.returncode}"

    def kill(self) -> None:
        self.assert_alive()
        self.process.kill()
        self.process.wait()

    def restart(self) -> None:
        self.kill()
        self.launch()
        self.wait_until_ready()

    def stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(30) == 0

    def send_request(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Response:
        """Uses a new connection. Authenticates with the admin token if `headers` is None."""
        with contextlib.closing(
            HttpClient(self.http_address, build_bearer_headers(TOKEN) if headers is None else headers)
        ) as client:
            return client.send_request(method, path, body)

    def request_json(self, method: str, path: str, body: object = None) -> Any:
        return self.send_request(method, path, body).parse_json()

    def get_message_count(self, queue: str) -> int:
        counts = self.request_json("GET", build_queue_path(queue))["counts"]
        return int(counts["ready"] + counts["delayed"] + counts["in_flight"])

    def get_memory_bytes(self, field: str = "VmRSS") -> int:
        """Reads `field` of /proc/PID/status: `VmRSS` is the resident set size, and `VmHWM` is its peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024

    def count_file_descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))


def get_database_path(directory: Path) -> Path:
    return directory / "data" / "queue.db"
