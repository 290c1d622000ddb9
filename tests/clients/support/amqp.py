"""Helpers for the AMQP tests, built on pika."""

import contextlib
import time
from typing import NamedTuple

import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker

from support.common import make_unique_name

QUORUM_ARGUMENTS = {"x-queue-type": "quorum"}
REPLY_TO = "amq.rabbitmq.reply-to"


class Delivery(NamedTuple):
    method: pika.spec.Basic.Deliver
    properties: pika.BasicProperties
    body: bytes

    @property
    def tag(self):
        return self.method.delivery_tag

    @property
    def text(self):
        return self.body.decode()

    @property
    def headers(self):
        return self.properties.headers or {}


class AmqpClient:
    """An AMQP connection. Its methods use a channel in confirm mode, which is reopened after the broker closes it."""

    def __init__(self, url):
        self.connection = pika.BlockingConnection(pika.URLParameters(url))
        self._main_channel = None

    def open_channel(self):
        return self.connection.channel()

    @property
    def main_channel(self):
        if self._main_channel is None or not self._main_channel.is_open:
            self._main_channel = self.open_channel()
            self._main_channel.confirm_delivery()
        return self._main_channel

    def close(self):
        if self.connection.is_open:
            self.connection.close()

    def declare_queue(self, arguments=None, **flags):
        options = {"durable": True} | flags
        return self.main_channel.queue_declare(make_unique_name(), arguments=arguments, **options).method.queue

    def declare_exchange(self, exchange_type, **options):
        name = make_unique_name("x")
        self.main_channel.exchange_declare(name, exchange_type, **options)
        return name

    def declare_bound_queue(self, exchange, routing_key="", binding_arguments=None, arguments=None):
        queue = self.declare_queue(arguments)
        self.main_channel.queue_bind(queue, exchange, routing_key, binding_arguments)
        return queue

    def publish_messages(self, routing_key, *bodies, exchange="", mandatory=False, **properties):
        for body in bodies or ["hello"]:
            self.main_channel.basic_publish(exchange, routing_key, body, pika.BasicProperties(**properties), mandatory)

    def get_message(self, queue, channel=None, auto_ack=False):
        delivery = Delivery(*(channel or self.main_channel).basic_get(queue, auto_ack))
        return delivery if delivery.method else None

    def wait_for_message(self, queue, channel=None, auto_ack=False):
        """Polls `get_message` until `queue` returns a message."""
        return self.wait_until(lambda: self.get_message(queue, channel, auto_ack))

    def drain_queue(self, queue):
        return [delivery.text for delivery in iter(lambda: self.get_message(queue, auto_ack=True), None)]

    def count_messages(self, queue):
        return self.main_channel.queue_declare(queue, passive=True).method.message_count

    def has_queue(self, queue):
        return self._check_exists(lambda: self.main_channel.queue_declare(queue, passive=True))

    def has_exchange(self, exchange):
        return self._check_exists(lambda: self.main_channel.exchange_declare(exchange, passive=True))

    def _check_exists(self, declare_passively):
        try:
            declare_passively()
        except ChannelClosedByBroker as error:
            error.is_expected = True
            # 405 (RESOURCE_LOCKED) means that the queue exists and is exclusive to another connection.
            assert error.reply_code in (404, 405)
            return error.reply_code == 405
        return True

    def start_consumer(self, queue, channel=None, prefetch=None, **options):
        consumer = RecordingConsumer(self, channel or self.open_channel())
        if prefetch is not None:
            consumer.channel.basic_qos(prefetch_count=prefetch)
        consumer.tag = consumer.channel.basic_consume(
            queue, lambda _, *parts: consumer.append(Delivery(*parts)), **options
        )
        return consumer

    def wait_until(self, condition, timeout_seconds=10):
        deadline = time.monotonic() + timeout_seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s; last result: {result!r}"
            self.poll_events(0.02)
        return result

    def poll_events(self, timeout_seconds):
        try:
            self.connection.process_data_events(timeout_seconds)
        except ChannelClosedByBroker as error:
            # pika raises every channel close here too, even if an earlier call has already raised it.
            if not hasattr(error, "is_expected"):
                raise

    def process_events(self, duration_seconds=0.15):
        """Processes events for `duration_seconds`, so that an unexpected delivery has time to arrive."""
        deadline = time.monotonic() + duration_seconds
        self.wait_until(lambda: time.monotonic() >= deadline)


class RecordingConsumer(list):
    """A consumer, as the list of the deliveries that it has received."""

    def __init__(self, client, channel):
        self.client = client
        self.channel = channel
        self.tag = None

    def wait_for_deliveries(self, delivery_count):
        self.client.wait_until(lambda: len(self) >= delivery_count)
        return self

    def assert_delivery_count(self, delivery_count):
        self.wait_for_deliveries(delivery_count)
        self.client.process_events()
        assert len(self) == delivery_count
        return self

    @property
    def texts(self):
        return [delivery.text for delivery in self]


def make_dead_letter_arguments(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def synchronize_channel(channel):
    """Makes a round trip, after which the broker has received every earlier frame on `channel`."""
    channel.exchange_declare("amq.direct", passive=True)


@contextlib.contextmanager
def _assert_closed(error_type, reply_code, case, expected_text=""):
    try:
        yield
    except error_type as error:
        error.is_expected = True
        assert error.reply_code == reply_code and expected_text in error.reply_text, f"{case!r}: {error}"
    else:
        pytest.fail(f"expected a close with reply code {reply_code}, but the operation succeeded: {case!r}")


def assert_channel_closed(reply_code, case=None, expected_text=""):
    return _assert_closed(ChannelClosedByBroker, reply_code, case, expected_text)


def assert_connection_closed(reply_code, case=None):
    return _assert_closed(ConnectionClosedByBroker, reply_code, case)
