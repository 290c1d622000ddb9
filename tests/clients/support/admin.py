"""Helpers that administer a server: API calls, restarts and settings reloads."""

import os
import signal
import subprocess
from pathlib import Path

import requests

from support.common import run_command, wait_until
from support.server import ADMIN_CREDENTIALS, Server

REQUEST_TIMEOUT_SECONDS = 10


def get_login_status(url: str, user: str, password: str) -> int:
    return requests.get(f"{url}/v1/caller", auth=(user, password), timeout=REQUEST_TIMEOUT_SECONDS).status_code


def call_api(server: Server, method: str, path: str, body: object = None) -> requests.Response:
    """Sends a request to `/v1<path>` as the admin, and asserts that it succeeds."""
    response = requests.request(
        method, f"{server.url}/v1{path}", json=body, auth=ADMIN_CREDENTIALS, timeout=REQUEST_TIMEOUT_SECONDS
    )
    assert response.ok, response.text
    return response


def restart_server(server: Server) -> None:
    server.stop()
    server.start()


def send_sighup(server: Server, expected_text: str) -> str:
    """Sends SIGHUP, waits until the server logs `expected_text`, and returns the new part of the log."""
    offset = len(server.log_path.read_text())
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: expected_text in server.log_path.read_text()[offset:] or not server.is_running)
    assert server.is_running, "SIGHUP terminated the server"
    return server.log_path.read_text()[offset:]


def run_failing_server(directory: Path, *flags: str, env: dict[str, str] | None = None) -> str:
    """Returns the standard error of a server that is expected to fail at startup."""
    command = [os.environ["SIDING_BIN"], "--data-dir", str(directory), "--http", "127.0.0.1:0", "--amqp", "off", *flags]
    try:
        result = run_command(*command, env=env, check=False, timeout_seconds=5)
    except subprocess.TimeoutExpired:
        raise AssertionError(f"the server started with {flags}") from None
    assert result.returncode == 1
    return result.stderr
