"""Many connections, and clients that stall or never read. Memory stays bounded, and other clients are still served."""

import contextlib
import resource
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from pika import spec

from faults.harness.clients import CLIENT_CLASSES, NativeClient
from faults.harness.history import PushResult, Verdict
from faults.harness.http_client import build_queue_path
from faults.harness.server import Server
from faults.harness.sockets import (
    AMQP_PROTOCOL_HEADER,
    build_amqp_handshake,
    build_http_head,
    encode_amqp_methods,
    open_connection,
)
from faults.harness.system import wait_until

CONNECTION_COUNT = 10_000
MB = 1 << 20


@pytest.fixture
def open_connections() -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as stack:
        yield stack


def assert_every_protocol_works(server: Server) -> None:
    server.request_json("PUT", build_queue_path("unaffected"))
    for client_class in CLIENT_CLASSES:
        with contextlib.closing(client_class(server)) as client:
            assert client.push("unaffected", [client.name]) == [PushResult.ACCEPTED]
            ((body, receipt),) = client.reserve("unaffected", 1)
            assert body == client.name
            client.settle("unaffected", receipt, Verdict.DELETE)


def test_ten_thousand_connections_use_bounded_memory(server: Server, open_connections: contextlib.ExitStack) -> None:
    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if descriptor_limit < CONNECTION_COUNT + 500:
        pytest.skip(f"the hard RLIMIT_NOFILE of {descriptor_limit} is too low for {CONNECTION_COUNT} connections")
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptor_limit, descriptor_limit))
    server.request_json("PUT", build_queue_path("empty"))
    long_poll_body = b'{"wait_seconds": 60}'
    connection_cases = [
        (server.http_address, b""),
        (server.http_address, build_http_head("POST", "/send")[:30]),
        (server.http_address, build_http_head("POST", "/send", 40 * MB) + b'{"message": "'),
        (
            server.http_address,
            build_http_head("POST", f"{build_queue_path('empty')}/reserve", len(long_poll_body)) + long_poll_body,
        ),
        (server.amqp_address, build_amqp_handshake() + encode_amqp_methods(1, spec.Basic.Consume(queue="empty"))),
    ]
    initial_memory_bytes = server.get_memory_bytes()
    for index in range(CONNECTION_COUNT):
        open_connections.enter_context(open_connection(*connection_cases[index % len(connection_cases)]))
    wait_until("all connections to be accepted", lambda: server.count_file_descriptors() > CONNECTION_COUNT)
    assert_every_protocol_works(server)
    bytes_per_connection = (server.get_memory_bytes("VmHWM") - initial_memory_bytes) // CONNECTION_COUNT
    print(f"{bytes_per_connection} bytes per connection")
    assert bytes_per_connection < 64 << 10
    open_connections.close()
    wait_until("the descriptors to be closed", lambda: server.count_file_descriptors() < 100)


def test_stalled_amqp_handshake_is_disconnected(server: Server) -> None:
    with open_connection(server.amqp_address, AMQP_PROTOCOL_HEADER) as connection, connection.makefile("rb") as reader:
        # Reading to EOF times out unless the server closes the connection.
        assert b"PLAIN" in reader.read()


def test_clients_that_never_read_use_bounded_memory(
    temporary_directory: Path, open_connections: contextlib.ExitStack
) -> None:
    with Server(temporary_directory, env={"SIDING_BODY_CACHE": "1MB"}) as server:
        server.wait_until_ready().request_json("PUT", build_queue_path("big"))
        client = NativeClient(server)
        for _ in range(20):
            client.push("big", ["x" * 100_000] * 40)
        server.restart()
        initial_memory_bytes = server.get_memory_bytes()
        # Each of these clients requests at least the full 80 MB backlog.
        open_connections.enter_context(
            open_connection(
                server.http_address, build_http_head("GET", f"{build_queue_path('big')}/messages?limit=10") * 500
            )
        )
        export_request = build_http_head(
            "GET", "/v1/export", extra_headers=f"Authorization: Bearer {server.env['SIDING_TOKEN']}\r\n"
        )
        open_connections.enter_context(open_connection(server.http_address, export_request))
        open_connections.enter_context(
            open_connection(
                server.amqp_address, build_amqp_handshake() + encode_amqp_methods(1, spec.Basic.Consume(queue="big"))
            )
        )
        wait_until("deliveries", lambda: server.request_json("GET", build_queue_path("big"))["counts"]["in_flight"])
        time.sleep(3)
        assert_every_protocol_works(server)
        assert server.request_json("GET", build_queue_path("big"))["counts"]["ready"] > 400

        def is_memory_stable() -> bool:
            previous_memory_bytes = server.get_memory_bytes()
            time.sleep(2)
            return server.get_memory_bytes() < previous_memory_bytes + 4 * MB

        wait_until("memory to stop growing", is_memory_stable)
        assert server.get_memory_bytes() - initial_memory_bytes < 3 * 80 * MB
        open_connections.close()
        wait_until(
            "the messages to be requeued",
            lambda: server.request_json("GET", build_queue_path("big"))["counts"]["ready"] == 800,
        )


def test_server_survives_file_descriptor_exhaustion(
    temporary_directory: Path, open_connections: contextlib.ExitStack
) -> None:
    with Server(temporary_directory, launcher=["prlimit", "--nofile=64"]) as server:
        server.wait_until_ready().request_json("PUT", build_queue_path("jobs"))
        existing_client = NativeClient(server)
        existing_client.push("jobs", ["before"])
        for address in [server.http_address, server.amqp_address] * 100:
            open_connections.enter_context(open_connection(address))
        wait_until("the file descriptor limit to be reached", lambda: server.count_file_descriptors() == 64)
        # Enough data to trigger a SQLite checkpoint.
        for _ in range(6):
            assert existing_client.push("jobs", ["x" * MB]) == [PushResult.ACCEPTED]
        assert existing_client.reserve("jobs", 1)[0][0] == "before"
        open_connections.close()
        assert_every_protocol_works(server)
