"""Raw socket helpers, for requests that client libraries cannot send."""

import contextlib
import socket
from typing import Any

from pika import frame, spec

from .system import Address

AMQP_PROTOCOL_HEADER = b"AMQP\0\0\x09\x01"


def open_connection(address: Address, data: bytes = b"") -> socket.socket:
    """Connects to `address` and sends `data`. The server may close the connection before it has read all of it."""
    connection = socket.create_connection(address, timeout=30)
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return connection


def build_http_head(method: str, path: str, content_length: int = 0, extra_headers: str = "") -> bytes:
    headers = f"Host: localhost\r\nContent-Length: {content_length}\r\n{extra_headers}"
    return f"{method} {path} HTTP/1.1\r\n{headers}\r\n".encode()


def encode_amqp_methods(channel: int, *methods: Any) -> bytes:
    return b"".join(frame.Method(channel, method).marshal() for method in methods)


def build_amqp_handshake(user: str = "guest", password: str = "guest", vhost: str = "/") -> bytes:
    """Encodes a complete pipelined handshake, followed by `Channel.Open` for channel 1."""
    start_ok = spec.Connection.StartOk({}, "PLAIN", f"\0{user}\0{password}", "en_US")
    handshake = encode_amqp_methods(0, start_ok, spec.Connection.TuneOk(2047, 131072, 0), spec.Connection.Open(vhost))
    return AMQP_PROTOCOL_HEADER + handshake + encode_amqp_methods(1, spec.Channel.Open())


def exchange_amqp_frames(address: Address, data: bytes) -> list[Any]:
    """Sends `data` and returns the methods received, up to the first close method or the end of the stream."""
    replies: list[Any] = []
    with (
        open_connection(address, data) as connection,
        connection.makefile("rb") as reader,
        contextlib.suppress(ConnectionError),
    ):
        while frame_header := reader.read(7):
            _, decoded = frame.decode_frame(frame_header + reader.read(int.from_bytes(frame_header[3:]) + 1))
            if isinstance(decoded, frame.Method):
                replies.append(decoded.method)
                if ".Close" in decoded.method.NAME:
                    break
    return replies
