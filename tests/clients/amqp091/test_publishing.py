"""Message properties, publisher confirms, transactions and direct reply-to."""

import datetime
import decimal
import random

import pika
import pytest
from pika.exceptions import NackError, UnroutableError

from support.amqp import REPLY_TO, assert_channel_closed, synchronize_channel


@pytest.mark.parametrize("delivery_mode", [1, 2])
def test_properties_and_headers_round_trip(amqp, queue, delivery_mode):
    properties = {
        "content_type": "text/plain",
        "content_encoding": "gzip",
        "delivery_mode": delivery_mode,
        "priority": 7,
        "correlation_id": "é",
        "reply_to": "answers",
        "expiration": "600000",
        "message_id": "",
        "timestamp": 1700000000,
        "type": "order.placed",
        "user_id": "guest",
        "app_id": "a" * 255,
        "headers": {
            "text": "é😀\0",
            "bytes": b"\0\xff",
            "yes": True,
            "long": -(2**63),
            "decimal": decimal.Decimal("1.25"),
            "time": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
            "void": None,
            "nested": {"list": [1, "two", {"three": []}], "empty": {}},
        },
    }
    amqp.publish_messages(queue, b"\0\xff\xce", **properties)
    delivery = amqp.get_message(queue)
    assert delivery.body == b"\0\xff\xce"
    assert vars(delivery.properties) == properties | {"cluster_id": None}


def test_absent_properties_and_empty_header_table_are_preserved(amqp, queue):
    amqp.publish_messages(queue, b"")
    amqp.publish_messages(queue, headers={})
    without_headers = amqp.get_message(queue)
    with_empty_headers = amqp.get_message(queue)
    assert without_headers.body == b""
    assert set(vars(without_headers.properties).values()) == {None}
    assert with_empty_headers.properties.headers == {}


def test_body_size_limit_is_16_mebibytes(amqp, queue):
    body = random.Random(1).randbytes(16 << 20)
    amqp.publish_messages(queue, body, delivery_mode=2)
    # A named result stops pytest from printing a 16 MiB diff.
    is_body_equal = amqp.get_message(queue, auto_ack=True).body == body
    assert is_body_equal
    with assert_channel_closed(406):
        amqp.publish_messages(queue, body + b"x")


def test_invalid_properties_close_channel(amqp, queue):
    expirations = [{"expiration": value} for value in ("soon", "-1", "1.5", "", "315360000001")]
    for properties in [{"user_id": "someone-else"}, {"headers": {"CC": "not an array"}}, *expirations]:
        with assert_channel_closed(406, properties):
            amqp.publish_messages(queue, **properties)
    assert amqp.count_messages(queue) == 0


def test_unroutable_message_is_confirmed_and_returned_if_mandatory(amqp):
    amqp.publish_messages("nowhere")
    with pytest.raises(UnroutableError) as error:
        amqp.publish_messages("nowhere", "whole", exchange="amq.direct", mandatory=True, message_id="m1")
    (returned_message,) = error.value.messages
    method = returned_message.method
    assert (method.reply_code, method.exchange, method.routing_key) == (312, "amq.direct", "nowhere")
    assert (returned_message.body, returned_message.properties.message_id) == (b"whole", "m1")


def test_publish_refused_by_one_queue_is_nacked_and_stored_in_others(amqp):
    exchange = amqp.declare_exchange("fanout")
    limited_queue = amqp.declare_bound_queue(exchange, arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    unlimited_queue = amqp.declare_bound_queue(exchange)
    amqp.publish_messages("", "a", exchange=exchange)
    with pytest.raises(NackError):
        amqp.publish_messages("", "b", exchange=exchange)
    assert amqp.drain_queue(limited_queue) == ["a"]
    assert amqp.drain_queue(unlimited_queue) == ["a", "b"]


def test_unconfirmed_publish_is_visible_to_next_method_and_survives_close(amqp, other_client, queue):
    channel = other_client.open_channel()
    channel.basic_publish("", queue, "a", pika.BasicProperties(delivery_mode=2))
    assert other_client.get_message(queue, channel, auto_ack=True).text == "a"
    for index in range(50):
        channel.basic_publish("", queue, str(index), pika.BasicProperties(delivery_mode=2))
    other_client.close()
    assert amqp.start_consumer(queue).wait_for_deliveries(50).texts == [str(index) for index in range(50)]


def test_transaction_buffers_publishes_until_commit(amqp, queue):
    channel = amqp.open_channel()
    returned_bodies = []
    channel.add_on_return_callback(lambda *parts: returned_bodies.append(parts[-1]))
    channel.tx_select()
    channel.basic_publish("", queue, "dropped")
    channel.tx_rollback()
    channel.basic_publish("", queue, "kept")
    channel.basic_publish("", "nowhere", "returned", mandatory=True)
    synchronize_channel(channel)
    amqp.process_events()
    assert amqp.count_messages(queue) == 0
    assert returned_bodies == []
    channel.tx_commit()
    channel.basic_publish("", queue, "never committed")
    assert amqp.wait_until(lambda: returned_bodies) == [b"returned"]
    channel.close()
    assert amqp.drain_queue(queue) == ["kept"]


def test_rollback_leaves_acked_messages_unacked(amqp, queue):
    amqp.publish_messages(queue, *"ab")
    channel = amqp.open_channel()
    channel.tx_select()
    for _ in "ab":
        channel.basic_ack(amqp.get_message(queue, channel).tag)
    channel.tx_rollback()
    assert amqp.count_messages(queue) == 0
    channel.basic_ack(1)
    channel.tx_commit()
    channel.basic_ack(2)
    channel.close()
    assert amqp.wait_for_message(queue).text == "b"
    assert amqp.drain_queue(queue) == []


def test_transaction_fails_on_missing_exchange_or_full_queue(amqp):
    channel = amqp.open_channel()
    channel.tx_select()
    with assert_channel_closed(404):
        channel.basic_publish("missing", "", "a")
        synchronize_channel(channel)
    queue = amqp.declare_queue({"x-max-length": 0, "x-overflow": "reject-publish"})
    channel = amqp.open_channel()
    channel.tx_select()
    channel.basic_publish("", queue, "a")
    with assert_channel_closed(406):
        channel.tx_commit()


def test_transaction_and_confirm_modes_are_mutually_exclusive(amqp):
    for method_names in [
        ["confirm_delivery", "tx_select"],
        ["tx_select", "confirm_delivery"],
        ["tx_commit"],
        ["tx_rollback"],
    ]:
        channel = amqp.open_channel()
        with assert_channel_closed(406, method_names):
            for method_name in method_names:
                getattr(channel, method_name)()


def test_direct_reply_to_delivers_while_requester_channel_is_open(amqp, other_client, queue):
    reply_consumer = amqp.start_consumer(REPLY_TO, amqp.main_channel, auto_ack=True)
    amqp.publish_messages(queue, "ping", reply_to=REPLY_TO)
    reply_address = other_client.get_message(queue).properties.reply_to
    assert reply_address.startswith(REPLY_TO + ".")
    other_client.publish_messages(reply_address, "pong", correlation_id="7")
    (reply,) = reply_consumer.wait_for_deliveries(1)
    assert (reply.text, reply.properties.correlation_id) == ("pong", "7")
    assert other_client.has_queue(reply_address)
    reply_consumer.channel.close()
    assert other_client.wait_until(lambda: not other_client.has_queue(reply_address))
    other_client.publish_messages(reply_address, "too late", mandatory=True)


def test_direct_reply_to_requires_one_no_ack_consumer_before_publish(amqp, queue):
    method = amqp.main_channel.queue_declare(REPLY_TO, passive=True).method
    assert (method.message_count, method.consumer_count) == (0, 1)
    with assert_channel_closed(406):
        amqp.publish_messages(queue, reply_to=REPLY_TO)
    with assert_channel_closed(406):
        amqp.start_consumer(REPLY_TO)
    channel = amqp.start_consumer(REPLY_TO, auto_ack=True).channel
    with assert_channel_closed(406):
        amqp.start_consumer(REPLY_TO, channel, auto_ack=True)
