"""Downloads and restores backups."""

import contextlib
import http.client
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .audit import count_messages
from .http_client import build_bearer_headers
from .server import TOKEN, Server
from .system import BINARY, CLEAN_ENV


@contextlib.contextmanager
def start_backup(server: Server) -> Iterator[http.client.HTTPResponse]:
    """Yields the response with its body unread, so that the caller controls the download speed."""
    with contextlib.closing(http.client.HTTPConnection(*server.http_address, timeout=30)) as connection:
        connection.request("GET", "/v1/backup", headers=build_bearer_headers(TOKEN))
        response = connection.getresponse()
        assert response.status == 200, response.read()
        yield response


def run_restore(archive: bytes, data_directory: Path) -> subprocess.CompletedProcess[bytes]:
    command: list[str | Path] = [BINARY, "restore", "-", "--data-dir", data_directory]
    return subprocess.run(command, input=archive, env=CLEAN_ENV, capture_output=True, check=False)


def count_restored_messages(archive: bytes, parent_directory: Path, queue: str) -> int:
    """Restores `archive` under `parent_directory`, starts a server on it and reads every message of `queue`."""
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    result = run_restore(archive, directory / "data")
    assert result.returncode == 0, result.stderr
    with Server(directory, store=f"sqlite:{directory}/data/siding.db") as server:
        counts = count_messages(server.wait_until_ready(), queue)
    assert counts is not None and counts[0] == counts[1], counts
    return counts[0]
