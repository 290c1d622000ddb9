"""A pipelined AMQP publisher for full-load runs. It does not wait for each confirm before the next publish."""

import socket
from typing import Any

import pika.frame
from pika import spec

from .history import PushResult
from .server import Server

CHANNEL = 1


class PipelinedPublisher:
    """Encodes frames with pika but owns the socket, because pika's blocking channel sends one message at a time."""

    def __init__(self, server: Server) -> None:
        self.socket = socket.create_connection(server.amqp_address, timeout=30)
        self.receive_buffer = b""
        self.published_count = 0
        try:
            self.socket.sendall(pika.frame.ProtocolHeader().marshal())
            self.read_method()
            tune = self.call_method(0, spec.Connection.StartOk({}, "PLAIN", "\0guest\0guest", "en_US"))
            self.socket.sendall(pika.frame.Method(0, spec.Connection.TuneOk(1, tune.frame_max, 0)).marshal())
            self.call_method(0, spec.Connection.Open("/"))
            self.call_method(CHANNEL, spec.Channel.Open())
            self.call_method(CHANNEL, spec.Confirm.Select())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.socket.close()

    def call_method(self, channel: int, method: Any) -> Any:
        self.socket.sendall(pika.frame.Method(channel, method).marshal())
        return self.read_method()

    def read_method(self) -> Any:
        while True:
            frame_bytes, frame = pika.frame.decode_frame(self.receive_buffer)
            if frame:
                break
            chunk = self.socket.recv(4096)
            if not chunk:
                raise ConnectionResetError("the server closed the connection")
            self.receive_buffer += chunk
        self.receive_buffer = self.receive_buffer[frame_bytes:]
        if isinstance(frame.method, spec.Connection.Close | spec.Channel.Close):
            raise ConnectionAbortedError(frame.method.reply_text)
        return frame.method

    def publish_all(self, queue: str, bodies: list[str], results: list[PushResult]) -> None:
        """Updates `results` as each confirm arrives, so that those before a connection error are kept."""
        method = pika.frame.Method(CHANNEL, spec.Basic.Publish(routing_key=queue)).marshal()
        properties = spec.BasicProperties(delivery_mode=2)
        headers = {size: pika.frame.Header(CHANNEL, size, properties).marshal() for size in set(map(len, bodies))}
        frames = (method + headers[len(body)] + pika.frame.Body(CHANNEL, body.encode()).marshal() for body in bodies)
        first_tag = self.published_count + 1
        self.published_count += len(bodies)
        self.socket.sendall(b"".join(frames))

        unconfirmed = set(range(len(bodies)))
        while unconfirmed:
            confirm = self.read_method()
            last_index = confirm.delivery_tag - first_tag
            confirmed = {index for index in unconfirmed if index <= last_index} if confirm.multiple else {last_index}
            unconfirmed -= confirmed
            # A nack does not say whether the message was stored.
            if isinstance(confirm, spec.Basic.Ack):
                for index in confirmed:
                    results[index] = PushResult.ACCEPTED
