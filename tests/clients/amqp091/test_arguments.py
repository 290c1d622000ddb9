"""Arguments and headers are applied or refused."""

import time

import pytest
from pika.exceptions import NackError

from support.amqp import QUORUM_ARGUMENTS, assert_channel_closed, make_dead_letter_arguments, synchronize_channel
from support.common import make_unique_name

pytestmark = pytest.mark.siding_only


def create_delayed_exchange(client):
    return client.declare_exchange("x-delayed-message", arguments={"x-delayed-type": "fanout"})


def test_provisioned_queue_accepts_only_matching_arguments(server, connect_client):
    client = connect_client(server.provision_app("--max-deliveries", "3", "--max-messages", "10").amqp_url)
    for arguments, refused_name in [
        ({"x-dead-letter-exchange": "failures"}, "x-dead-letter-exchange"),
        ({"x-dead-letter-exchange": ""}, "x-dead-letter-routing-key"),
        (make_dead_letter_arguments("elsewhere"), "x-dead-letter-routing-key"),
        ({"x-max-length-bytes": 1000}, "x-max-length-bytes"),
        ({"x-max-length": 10}, "x-overflow"),
        ({"x-overflow": "drop-head"}, "x-overflow"),
        (QUORUM_ARGUMENTS | {"x-delivery-limit": 20}, "x-delivery-limit"),
        ({"x-consumer-timeout": 1000}, "x-consumer-timeout"),
        ({"x-message-ttl": 1000}, "x-message-ttl"),
        ({"x-single-active-consumer": True}, "x-single-active-consumer"),
    ]:
        with assert_channel_closed(406, arguments, expected_text=refused_name):
            client.main_channel.queue_declare("orders", durable=True, arguments=arguments)
    for arguments in [
        make_dead_letter_arguments("orders.dead"),
        QUORUM_ARGUMENTS | {"x-delivery-limit": 3},
        {"x-max-length": 10, "x-overflow": "reject-publish"},
        {"x-single-active-consumer": False, "x-queue-mode": "lazy", "x-ha-policy": "all"},
    ]:
        assert client.main_channel.queue_declare("orders", durable=True, arguments=arguments).method.queue == "orders"


def test_arguments_of_unsupported_features_are_refused(amqp, queue):
    for name, value in [
        ("x-max-age", "7D"),
        ("x-stream-max-segment-size-bytes", 1000),
        ("x-message-deduplication", True),
        ("x-delayed-retry-type", "all"),
        ("x-dead-letter-strategy", "exactly-once"),
    ]:
        with assert_channel_closed(406, name, expected_text=name):
            amqp.declare_queue({name: value})
    with assert_channel_closed(406, expected_text="x-stream-offset"):
        amqp.start_consumer(queue, arguments={"x-stream-offset": "first"})
    assert amqp.has_queue(amqp.declare_queue({"x-message-deduplication": False}))


def test_consumer_timeout_argument_closes_channel(amqp, queue):
    amqp.publish_messages(queue)
    consumer = amqp.start_consumer(queue, arguments={"x-consumer-timeout": 200})
    with assert_channel_closed(406, expected_text="timed out"):
        amqp.wait_until(lambda: synchronize_channel(consumer.channel), 5)
    assert amqp.wait_for_message(queue).method.redelivered


def test_quorum_queue_applies_reject_publish_dlx(amqp, dead_letter_queue):
    queue = amqp.declare_queue(
        QUORUM_ARGUMENTS
        | make_dead_letter_arguments(dead_letter_queue)
        | {"x-max-length": 1, "x-overflow": "reject-publish-dlx"}
    )
    amqp.publish_messages(queue, *"ab")
    with pytest.raises(NackError):
        amqp.publish_messages(queue, "c")
    assert amqp.wait_for_message(dead_letter_queue).text == "c"
    assert amqp.drain_queue(queue) == ["a", "b"]


def test_delay_applies_through_exchange_binding_and_precedes_expiration(amqp):
    source_exchange = amqp.declare_exchange("fanout")
    delayed_exchange = create_delayed_exchange(amqp)
    amqp.main_channel.exchange_bind(delayed_exchange, source_exchange)
    direct_queue = amqp.declare_bound_queue(source_exchange)
    consumer = amqp.start_consumer(amqp.declare_bound_queue(delayed_exchange))
    published_at = time.monotonic()
    amqp.publish_messages("", exchange=source_exchange, headers={"x-delay": 1200}, expiration="1000")
    assert amqp.drain_queue(direct_queue) == ["hello"]
    consumer.wait_for_deliveries(1)
    assert time.monotonic() - published_at >= 1.19


def test_inapplicable_delay_is_refused(amqp):
    exchange = create_delayed_exchange(amqp)
    queue = amqp.declare_bound_queue(exchange, arguments={"x-message-ttl": 60000})
    for delay in ("soon", 60000):
        with assert_channel_closed(406, delay, expected_text="x-delay"):
            amqp.publish_messages("", exchange=exchange, headers={"x-delay": delay})
    amqp.publish_messages("", exchange=exchange, headers={"x-delay": -500})
    assert amqp.drain_queue(queue) == ["hello"]


def test_delete_if_empty_keeps_queue_with_delayed_messages(amqp):
    exchange = create_delayed_exchange(amqp)
    queue = amqp.declare_bound_queue(exchange)
    amqp.publish_messages("", exchange=exchange, headers={"x-delay": 60000})
    with assert_channel_closed(406, expected_text="not empty"):
        amqp.main_channel.queue_delete(queue, if_empty=True)


def test_group_header_accepts_only_string_or_integer(server, amqp):
    queue = make_unique_name()
    server.run_cli("queues", "create", "default", queue, "--ordered")
    for group in (17, 17, 18):
        amqp.publish_messages(queue, str(group), headers={"x-siding-group": group})
    assert amqp.start_consumer(queue).assert_delivery_count(2).texts == ["17", "18"]
    with assert_channel_closed(406, expected_text="x-siding-group"):
        amqp.publish_messages(queue, headers={"x-siding-group": ["a"]})
