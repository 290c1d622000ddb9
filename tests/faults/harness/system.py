"""Loopback addresses, temporary directories and polling."""

import contextlib
import os
import random
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Address = tuple[str, int]

REPOSITORY = Path(__file__).resolve().parents[3]
BINARY = Path(os.environ.get("SIDING_BIN", REPOSITORY / "target/debug/siding")).resolve()
# Processes under test inherit no other variable from the developer's environment.
CLEAN_ENV = {"PATH": os.environ["PATH"]}


def find_free_address() -> Address:
    """Uses a random loopback IP address, so that no other process binds the port while its server is down."""
    randrange = random.SystemRandom().randrange
    for _ in range(100):
        address = f"127.{randrange(1, 255)}.{randrange(256)}.{randrange(1, 255)}", randrange(10000, 20000)
        with contextlib.suppress(OSError), socket.create_server(address):
            return address
    raise RuntimeError("found no free loopback address in 100 attempts")


@contextlib.contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """The mode is 0755, so that the unprivileged user that runs Postgres can access it."""
    with tempfile.TemporaryDirectory(prefix="siding-faults-") as name:
        os.chmod(name, 0o755)
        yield Path(name).resolve()


def wait_until(description: str, probe: Callable[[], T | None], timeout_seconds: float = 30) -> T:
    """Polls `probe` and returns its first truthy result. Fails after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(0.02)
    return result
