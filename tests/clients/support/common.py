"""Helpers for unique names, free ports, polling and subprocesses."""

import itertools
import json
import os
import random
import secrets
import socket
import struct
import subprocess
import time
from pathlib import Path

CLIENT_TESTS_DIRECTORY = Path(__file__).parent.parent

# Each pytest worker has its own 500 ports, below the ephemeral port range.
_first_port = 20000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 24)
_ports = itertools.cycle(random.sample(range(_first_port, _first_port + 500), 500))


def find_free_port():
    for port in itertools.islice(_ports, 500):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
    raise RuntimeError(f"no free port in {_first_port}..{_first_port + 499}")


def make_unique_name(prefix="q"):
    return prefix + secrets.token_hex(6)


def add_length_prefix(data):
    """Prefixes `data` with its length as a big-endian 32-bit integer."""
    return struct.pack(">I", len(data)) + data


def wait_until(condition, timeout_seconds=10):
    """Polls `condition` and returns its first truthy result. Fails after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s; last result: {result!r}"
        time.sleep(0.03)
    return result


def wait_until_equal(expected, get_actual, timeout_seconds=10):
    deadline = time.monotonic() + timeout_seconds
    while (actual := get_actual()) != expected and time.monotonic() < deadline:
        time.sleep(0.03)
    assert actual == expected


def run_command(*command, env=None, check=True, timeout_seconds=90, cwd=None):
    result = subprocess.run(
        command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=timeout_seconds
    )
    if check and result.returncode != 0:
        raise AssertionError(f"{command[:4]} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result


def is_process_running(process_id):
    """Returns False if the process does not exist or is a zombie."""
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def run_node_script(script, *arguments, **env):
    """Runs `node/<script>` and returns its standard output, parsed as JSON."""
    result = run_command("node", CLIENT_TESTS_DIRECTORY / "node" / script, *arguments, env=env, timeout_seconds=60)
    return json.loads(result.stdout)
