"""The effect of a wall clock jump on individual leases and delays."""

import time
from datetime import datetime
from pathlib import Path

import pytest

from faults.harness.clients import NativeClient
from faults.harness.http_client import build_queue_path
from faults.harness.postgres import Postgres
from faults.harness.scenarios import start_cluster
from faults.harness.server import Server
from faults.harness.shim import Shim
from faults.harness.system import wait_until


def test_forward_clock_jump_preserves_lease_expiry_and_retention(temporary_directory: Path, store: str) -> None:
    shim = Shim(temporary_directory)
    with start_cluster(temporary_directory, store, shim.env) as (server, *_):
        server.wait_until_ready().request_json(
            "PUT", build_queue_path("jobs"), {"lease_seconds": 1, "retention_seconds": 3900}
        )
        client = NativeClient(server)
        client.push("jobs", ["leased", "waiting"])
        assert client.reserve("jobs", 1)
        shim.configure(clock_offset_seconds=3600)
        delivered_bodies: set[str] = set()

        def has_received_both_messages() -> bool:
            delivered_bodies.update(body for body, _ in client.reserve("jobs", 2))
            return delivered_bodies == {"leased", "waiting"}

        wait_until("the 1 s lease to expire and both messages to be delivered", has_received_both_messages, 10)


def test_abandoned_lease_expires_after_backward_clock_jump_on_sqlite(temporary_directory: Path) -> None:
    shim = Shim(temporary_directory)
    with start_cluster(temporary_directory, "sqlite", shim.env) as (server, *_):
        server.wait_until_ready().request_json("PUT", build_queue_path("jobs"), {"lease_seconds": 1})
        client = NativeClient(server)
        client.push("jobs", ["leased"])
        assert client.reserve("jobs", 1)
        shim.configure(clock_offset_seconds=-3600)
        wait_until("the 1 s lease to expire", lambda: bool(client.reserve("jobs", 1)), 15)


def test_backward_clock_jump_does_not_end_leases_early(temporary_directory: Path, store: str) -> None:
    shim = Shim(temporary_directory)
    path = build_queue_path("jobs")
    with start_cluster(temporary_directory, store, shim.env) as (server, *_):
        server.wait_until_ready().request_json("PUT", path)
        client = NativeClient(server)
        client.push("jobs", ["extended"])
        (old_delivery,) = server.request_json("POST", f"{path}/reserve", {"lease_seconds": 2})["messages"]
        shim.configure(clock_offset_seconds=-3600)
        extension = {"action": "extend", "seconds": 600, "receipts": [old_delivery["receipt"]]}
        server.request_json("POST", f"{path}/settle", {"settlements": [extension]})
        # By its deadline alone, this lease cannot be distinguished from a 1 s lease that started before the jump.
        client.push("jobs", ["reserved after the jump"])
        assert server.request_json("POST", f"{path}/reserve", {"lease_seconds": 3601})["messages"]

        assert server.request_json("POST", f"{path}/reserve", {"wait_seconds": 7})["messages"] == []

        shim.configure(clock_offset_seconds=0)
        messages = server.request_json("POST", f"{path}/reserve", {"max": 2, "wait_seconds": 10})["messages"]
        assert {message["body"] for message in messages} == {"extended", "reserved after the jump"}


@pytest.mark.usefixtures("postgres_installation")
@pytest.mark.parametrize("jump_seconds", [3600, -3600])
def test_node_clock_jump_does_not_affect_postgres_delays_or_leases(
    temporary_directory: Path, jump_seconds: int
) -> None:
    shim = Shim(temporary_directory)
    path = build_queue_path("jobs")
    with Postgres(temporary_directory) as postgres, Server(temporary_directory, postgres.url, shim.env) as server:
        server.wait_until_ready().request_json("PUT", path)
        client = NativeClient(server)
        started_at = time.monotonic()

        def create_lease_and_delay(name: str, duration_seconds: int) -> None:
            messages = [{"body": f"{name} lease"}, {"body": f"{name} delay", "delay_seconds": duration_seconds}]
            server.request_json("POST", f"{path}/messages", {"messages": messages})
            (leased_message,) = server.request_json("POST", f"{path}/reserve", {"lease_seconds": duration_seconds})[
                "messages"
            ]
            assert leased_message["body"] == f"{name} lease"

        # These last as long as the jump, so they expire if the node mistakes it for a jump of the database's clock.
        create_lease_and_delay("long", abs(jump_seconds))
        create_lease_and_delay("earlier", 2)
        shim.configure(clock_offset_seconds=jump_seconds)
        create_lease_and_delay("later", 2)
        delivery_times: dict[str, float] = {}

        def has_received_short_timeout_messages() -> bool:
            delivery_times.update((body, time.monotonic() - started_at) for body, _ in client.reserve("jobs", 10))
            return len(delivery_times) >= 4 and time.monotonic() - started_at > 3.5

        wait_until("the 2 s leases and delays to expire", has_received_short_timeout_messages, 10)
        assert delivery_times.keys() == {"earlier lease", "earlier delay", "later lease", "later delay"}
        assert min(delivery_times.values()) >= 2

        server.stop()
        stopped_at = datetime.fromisoformat(server.log_path.read_text().splitlines()[-1].split()[0])
        assert abs(stopped_at.timestamp() - time.time() - jump_seconds) < 60, "the shim did not move the node's clock"
