"""A server with a memory limit promptly returns a clear error for each input that exceeds a limit."""

import json
import struct
import time
from collections.abc import Callable, Iterator

import pytest
from pika import spec

from faults.harness.clients import NativeClient
from faults.harness.history import PushResult
from faults.harness.http_client import build_queue_path
from faults.harness.server import TOKEN, Server
from faults.harness.sockets import (
    build_amqp_handshake,
    build_http_head,
    encode_amqp_methods,
    exchange_amqp_frames,
    open_connection,
)
from faults.harness.system import create_temporary_directory

MB = 1 << 20
QUEUE_PATH = build_queue_path("jobs")
MAX_DURATION_SECONDS = 20


@pytest.fixture(scope="module")
def shared_limited_server() -> Iterator[Server]:
    # By default the allocator reserves 1 GiB arenas, which count in full against RLIMIT_DATA.
    env = {"MIMALLOC_ARENA_RESERVE": "32MiB", "SIDING_MAX_MEMORY": "64MB"}
    with (
        create_temporary_directory() as temporary_directory,
        Server(temporary_directory, env=env, launcher=["prlimit", f"--data={512 * MB}"]) as server,
    ):
        server.wait_until_ready().request_json("PUT", QUEUE_PATH)
        yield server


@pytest.fixture
def limited_server(shared_limited_server: Server) -> Iterator[Server]:
    if shared_limited_server.process.poll() is not None:
        shared_limited_server.launch()
    initial_count = shared_limited_server.wait_until_ready().get_message_count("jobs")
    started_at = time.monotonic()
    yield shared_limited_server
    assert time.monotonic() - started_at < MAX_DURATION_SECONDS
    assert shared_limited_server.get_health_status() == 200
    assert shared_limited_server.get_message_count("jobs") == initial_count


def build_post_request(path: str, body: bytes, extra_headers: str = "") -> bytes:
    return build_http_head("POST", path, len(body), extra_headers) + body


def build_push_request(**fields: object) -> bytes:
    return build_post_request(f"{QUEUE_PATH}/messages", json.dumps({"messages": [{"body": "a", **fields}]}).encode())


def build_sqs_request(action: str, **fields: object) -> bytes:
    return build_post_request(
        "/", json.dumps({"QueueUrl": "jobs", **fields}).encode(), f"X-Amz-Target: AmazonSQS.{action}\r\n"
    )


def build_repeated_json(prefix: bytes, item: bytes, count: int, suffix: bytes) -> bytes:
    return prefix + b",".join([item] * count) + suffix


def build_nested_header_request(depth: int) -> bytes:
    return build_post_request(
        f"{QUEUE_PATH}/messages", b'{"messages":[{"body":"a","headers":{"h":%s}}]}' % (b"[" * depth + b"]" * depth)
    )


def build_tiny_item_import_request() -> bytes:
    prefix = b'{"siding_export":{"version":1}}\n{"document":{"value":['
    return build_post_request(
        "/v1/import", build_repeated_json(prefix, b"[0]", 8 * MB, b"]}}\n"), f"Authorization: Bearer {TOKEN}\r\n"
    )


def build_oversized_chunked_request() -> bytes:
    head = b"POST /send HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head + (b"100000\r\n" + bytes(MB) + b"\r\n") * 49


# By case, the request builder and the text that the response must contain.
HTTP_CASES: dict[str, tuple[Callable[[], bytes], str]] = {
    "declared body size": (lambda: build_http_head("POST", "/send", 1 << 40), " 413 "),
    "chunked body": (build_oversized_chunked_request, " 413 "),
    "message": (lambda: build_push_request(body="x" * (17 * MB)), "too_large"),
    "batch": (
        lambda: build_post_request(
            f"{QUEUE_PATH}/messages", build_repeated_json(b'{"messages":[', b'{"body":""}', 10_001, b"]}")
        ),
        "at most 10000",
    ),
    "batch of tiny items": (
        lambda: build_post_request(
            f"{QUEUE_PATH}/messages", build_repeated_json(b'{"messages":[', b"{}", 4 * MB, b"]}")
        ),
        "at most",
    ),
    "import of tiny items": (build_tiny_item_import_request, "line 2: the JSON may have at most"),
    "receipts": (
        lambda: build_post_request(
            f"{QUEUE_PATH}/settle",
            build_repeated_json(b'{"settlements":[{"action":"delete","receipts":[', b'""', MB, b"]}]}"),
        ),
        "at most 10000",
    ),
    "request head": (lambda: build_http_head("GET", "/stats", extra_headers=f"X-Long: {'x' * (2 * MB)}\r\n"), " 431 "),
    "header count": (lambda: build_http_head("GET", "/stats", extra_headers="X-Many: x\r\n" * 5000), " 431 "),
    "header depth": (lambda: build_nested_header_request(40), "32"),
    "JSON depth": (lambda: build_nested_header_request(200_000), " 400 "),
    "queue name": (lambda: build_http_head("PUT", build_queue_path("x" * 1000)), " 400 "),
    "group": (lambda: build_push_request(group="x" * 1000), "512"),
    "dedupe key": (lambda: build_push_request(dedupe_key="x" * 1000), "512"),
    "delay": (lambda: build_push_request(delay_seconds=1e12), "100 years"),
    "SQS message": (lambda: build_sqs_request("SendMessage", MessageBody="x" * (2 * MB)), "InvalidParameterValue"),
    "SQS batch": (
        lambda: build_sqs_request(
            "SendMessageBatch", Entries=[{"Id": str(index), "MessageBody": "a"} for index in range(11)]
        ),
        "TooManyEntries",
    ),
    "SQS batch of tiny items": (lambda: build_sqs_request("SendMessageBatch", Entries=[{}] * (2 * MB - 100)), " 400 "),
    "SQS name": (lambda: build_sqs_request("CreateQueue", QueueName="x" * 81), "InvalidParameterValue"),
    "SQS Query index": (
        lambda: build_post_request(
            "/000000000000/jobs", b"Action=SendMessageBatch&SendMessageBatchRequestEntry.4000000000.Id=a"
        ),
        "Error",
    ),
}


@pytest.mark.parametrize("case", HTTP_CASES)
def test_http_request_over_limit_returns_error(limited_server: Server, case: str) -> None:
    build_request, expected_text = HTTP_CASES[case]
    with (
        open_connection(limited_server.http_address, build_request()) as connection,
        connection.makefile("rb") as reader,
    ):
        head = list(iter(lambda: reader.readline().decode().strip().lower(), ""))
        assert head, "the server closed the connection without a response"
        content_length = next((int(line.split()[1]) for line in head if line.startswith("content-length")), 0)
        response_text = f"{head[0]} {reader.read(content_length).decode()}"
    assert expected_text in response_text, response_text[:500]


def prefix_with_length(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data


def encode_publish_frames(body_size: int, table: bytes = b"") -> bytes:
    header = struct.pack(">HHQH", 60, 0, body_size, 0x2000) + prefix_with_length(table)
    return (
        encode_amqp_methods(1, spec.Basic.Publish(routing_key="jobs"))
        + b"\2\0\1"
        + prefix_with_length(header)
        + b"\xce"
    )


def encode_nested_table(depth: int) -> bytes:
    table = b""
    for _ in range(depth):
        table = b"\1aF" + prefix_with_length(table)
    return table


# By case, the frames to send and the acceptable reply codes of the close method.
AMQP_CASES = {
    "frame": (b"\1\0\1\xff\xff\xff\xff", {501}),
    "declared body size": (encode_publish_frames(1 << 50), {406}),
    "table depth": (encode_publish_frames(0, encode_nested_table(10_000)), {406, 501, 502}),
    "channel count": (
        b"".join(encode_amqp_methods(channel_id, spec.Channel.Open()) for channel_id in range(2, 2049)),
        {530},
    ),
}


@pytest.mark.parametrize("case", AMQP_CASES)
def test_amqp_frames_over_limit_cause_close(limited_server: Server, case: str) -> None:
    frames, expected_codes = AMQP_CASES[case]
    close_method = exchange_amqp_frames(limited_server.amqp_address, build_amqp_handshake() + frames)[-1]
    assert close_method.reply_code in expected_codes and close_method.reply_text, close_method


def test_memory_store_refuses_pushes_at_max_memory() -> None:
    with (
        create_temporary_directory() as temporary_directory,
        Server(temporary_directory, "memory", {"SIDING_MAX_MEMORY": "8MB"}) as server,
    ):
        server.wait_until_ready().request_json("PUT", QUEUE_PATH)
        client = NativeClient(server)
        results = [result for _ in range(20) for result in client.push("jobs", ["x" * MB])]
        assert 4 <= results.count(PushResult.ACCEPTED) <= 9 and results[-1] is PushResult.REFUSED
        assert client.reserve("jobs", 1)
