"""A raw AMQP connection, for frames that client libraries do not expose or cannot send."""

import socket
import struct
from urllib.parse import urlsplit

from pika import spec
from pika.frame import Method, decode_frame

from support.common import add_length_prefix

METHOD_FRAME = 1
HEADER_FRAME = 2
BODY_FRAME = 3
HEARTBEAT_FRAME = 8


def encode_frame(frame_type, channel, payload, end=b"\xce"):
    return struct.pack(">BHI", frame_type, channel, len(payload)) + payload + end


def encode_method(channel, amqp_method):
    return Method(channel, amqp_method).marshal()


def encode_content_header(channel, body_size, table=None, class_id=60):
    properties = b"\0\0" if table is None else b"\x20\0" + add_length_prefix(table)
    return encode_frame(HEADER_FRAME, channel, struct.pack(">HHQ", class_id, 0, body_size) + properties)


def encode_field(name, tagged_value):
    return bytes([len(name)]) + name + tagged_value


def encode_publish(channel, routing_key, body=b"a", table=None, **options):
    method_frame = encode_method(channel, spec.Basic.Publish(routing_key=routing_key, **options))
    header_frame = encode_content_header(channel, len(body), table)
    return method_frame + header_frame + encode_frame(BODY_FRAME, channel, body)


class RawConnection:
    def __init__(self, url):
        self.socket = socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), timeout=10)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")

    def close(self):
        self.reader.close()
        self.socket.close()

    def send_bytes(self, *data):
        self.socket.sendall(b"".join(data))

    def read_frame(self):
        """Returns the type, channel and payload of the next frame, or None if the server closed the socket."""
        try:
            frame_header = self.reader.read(7)
        except ConnectionResetError:
            return None
        if not frame_header:
            return None
        frame_type, channel, size = struct.unpack(">BHI", frame_header)
        payload_and_end = self.reader.read(size + 1)
        assert payload_and_end[size:] == b"\xce"
        return frame_type, channel, payload_and_end[:size]

    def read_method(self):
        """Returns the next method, skipping content and heartbeat frames, or None if the server closed the socket."""
        while (frame_parts := self.read_frame()) and frame_parts[0] != METHOD_FRAME:
            pass
        return frame_parts and decode_frame(encode_frame(*frame_parts))[1].method

    def expect_method(self, method_class):
        reply = self.read_method()
        assert isinstance(reply, method_class), reply
        return reply

    def call_method(self, amqp_method, reply_class, channel=1):
        self.send_bytes(encode_method(channel, amqp_method))
        return self.expect_method(reply_class)

    def send_protocol_header(self, protocol=b"AMQP\0\0\x09\x01"):
        self.send_bytes(protocol)
        return self.expect_method(spec.Connection.Start)

    def log_in(self, mechanism="PLAIN", response=b"\0guest\0guest", **properties):
        self.send_protocol_header()
        self.send_bytes(encode_method(0, spec.Connection.StartOk(properties, mechanism, response, "en_US")))
        return self.read_method()

    def open_connection(self, channel_max=2047, frame_max=131072, heartbeat=0, vhost="/", **properties):
        assert isinstance(self.log_in(**properties), spec.Connection.Tune)
        tune_ok = spec.Connection.TuneOk(channel_max, frame_max, heartbeat)
        self.send_bytes(encode_method(0, tune_ok), encode_method(0, spec.Connection.Open(vhost)))
        return self.read_method()

    def open_first_channel(self, **options):
        """Completes the handshake and opens channel 1."""
        assert isinstance(self.open_connection(**options), spec.Connection.OpenOk)
        self.call_method(spec.Channel.Open(), spec.Channel.OpenOk)
        return self
