"""Stored messages whose properties do not fit a consumer's frame_max."""

import contextlib

import pytest
import requests
from pika.spec import Basic

from support.amqp import QUORUM_ARGUMENTS, make_dead_letter_arguments, synchronize_channel
from support.common import add_length_prefix, make_unique_name, wait_until
from support.frames import BODY_FRAME, HEADER_FRAME, RawConnection, encode_field, encode_publish

pytestmark = pytest.mark.siding_only

FRAME_MAX = 4096
SERVER_FRAME_MAX = 131072
LARGE_HEADERS = {"trace": "x" * 5000}


@pytest.fixture
def raw_connection(server):
    with contextlib.closing(RawConnection(server.amqp_url)) as raw_connection:
        yield raw_connection.open_first_channel(frame_max=FRAME_MAX)


def read_body(raw_connection):
    frame_type, _, payload = raw_connection.read_frame()
    assert frame_type == HEADER_FRAME and len(payload) + 8 <= FRAME_MAX, len(payload)
    frame_type, _, payload = raw_connection.read_frame()
    assert frame_type == BODY_FRAME
    return payload


def consume_first_body(raw_connection, queue):
    raw_connection.call_method(Basic.Qos(prefetch_count=1), Basic.QosOk)
    raw_connection.call_method(Basic.Consume(queue=queue), Basic.ConsumeOk)
    raw_connection.expect_method(Basic.Deliver)
    return read_body(raw_connection)


def wait_for_recorded_cause(server, queue, frame_max=FRAME_MAX):
    url = f"{server.url}/v1/apps/default/queues/{queue}/messages"
    wait_until(lambda: f"frame_max is {frame_max}" in requests.get(url).text)


@pytest.fixture
def provisioned_queue(server):
    """A queue with a dead-letter queue."""
    name = make_unique_name()
    server.run_cli("queues", "create", "default", name)
    return name


def test_message_above_server_frame_max_is_dead_lettered_with_cause(server, amqp, provisioned_queue):
    # The first delivery fits a frame, and the x-delivery-count header of the second does not.
    amqp.publish_messages(provisioned_queue, "large", headers={"trace": "x" * (SERVER_FRAME_MAX - 40)})
    amqp.publish_messages(provisioned_queue, "small")
    amqp.main_channel.basic_nack(amqp.wait_for_message(provisioned_queue).tag)
    assert amqp.drain_queue(provisioned_queue) == ["small"]
    wait_for_recorded_cause(server, f"{provisioned_queue}.dead", SERVER_FRAME_MAX)


def test_small_frame_max_does_not_dead_letter_message(server, amqp, provisioned_queue, raw_connection):
    amqp.publish_messages(provisioned_queue, "large", headers=LARGE_HEADERS)
    amqp.publish_messages(provisioned_queue, "small")
    assert consume_first_body(raw_connection, provisioned_queue) == b"small"
    wait_for_recorded_cause(server, provisioned_queue)
    assert amqp.count_messages(f"{provisioned_queue}.dead") == 0


def test_oversized_messages_go_to_consumer_with_larger_frame_max(amqp, provisioned_queue, raw_connection):
    # With the higher priority, the consumer with the small frame_max is chosen first at every attempt.
    raw_connection.call_method(Basic.Qos(prefetch_count=1), Basic.QosOk)
    raw_connection.call_method(Basic.Consume(queue=provisioned_queue, arguments={"x-priority": 1}), Basic.ConsumeOk)
    consumer = amqp.start_consumer(provisioned_queue)
    bodies = [f"{index:02}" for index in range(20)]
    amqp.publish_messages(provisioned_queue, *bodies, headers=LARGE_HEADERS)
    assert sorted(consumer.assert_delivery_count(len(bodies)).texts) == bodies
    assert not any(delivery.method.redelivered for delivery in consumer)

    amqp.publish_messages(provisioned_queue, "small")
    raw_connection.expect_method(Basic.Deliver)
    assert read_body(raw_connection) == b"small"


def test_oversized_message_without_dead_letter_queue_waits_for_larger_frame_max(server, amqp, raw_connection):
    # One counted delivery would drop the message.
    queue = amqp.declare_queue(QUORUM_ARGUMENTS | {"x-delivery-limit": 0})
    amqp.publish_messages(queue, "large", headers=LARGE_HEADERS)
    amqp.publish_messages(queue, "small")
    assert consume_first_body(raw_connection, queue) == b"small"
    wait_for_recorded_cause(server, queue)
    delivery = amqp.wait_for_message(queue)
    assert (delivery.text, delivery.headers, delivery.method.redelivered) == ("large", LARGE_HEADERS, False)


def test_get_skips_message_that_x_death_made_oversized(server, amqp, dead_letter_queue, raw_connection):
    queue = amqp.declare_queue(make_dead_letter_arguments(dead_letter_queue))
    amqp.publish_messages(queue, "grown", headers={"trace": "x" * 4000})
    amqp.main_channel.basic_reject(amqp.wait_for_message(queue).tag, requeue=False)
    synchronize_channel(amqp.main_channel)
    amqp.publish_messages(dead_letter_queue, "small")
    raw_connection.call_method(Basic.Get(queue=dead_letter_queue), Basic.GetOk)
    assert read_body(raw_connection) == b"small"
    raw_connection.call_method(Basic.Get(queue=dead_letter_queue), Basic.GetEmpty)
    wait_for_recorded_cause(server, dead_letter_queue)


def test_return_exceeding_frame_max_closes_channel(raw_connection):
    # The server accepts frames that are up to 8 bytes over the limit.
    table = encode_field(b"k", b"S" + add_length_prefix(b"x" * (FRAME_MAX - 28)))
    raw_connection.send_bytes(encode_publish(1, make_unique_name(), table=table, mandatory=True))
    reply = raw_connection.read_method()
    assert reply.reply_code == 406
    assert "frame_max" in reply.reply_text
