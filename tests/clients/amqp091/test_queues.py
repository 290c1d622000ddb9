"""Queue declaration, arguments, purge and deletion."""

import re

import pytest

from support.amqp import QUORUM_ARGUMENTS, assert_channel_closed, assert_connection_closed, synchronize_channel
from support.common import make_unique_name


def test_declare_counts_ready_messages_and_consumers(amqp, queue):
    amqp.publish_messages(queue, *"abc")
    amqp.start_consumer(queue, prefetch=1).wait_for_deliveries(1)
    method = amqp.main_channel.queue_declare(queue, durable=True).method
    assert (method.queue, method.message_count, method.consumer_count) == (queue, 2, 1)


def test_empty_queue_name_generates_name_and_then_refers_to_it(amqp):
    with assert_channel_closed(404):
        amqp.open_channel().queue_purge("")
    exchange = amqp.declare_exchange("direct")
    name = amqp.main_channel.queue_declare("", exclusive=True).method.queue
    assert re.fullmatch(r"amq\.gen-[\w-]{22}", name)
    amqp.main_channel.queue_bind("", exchange, "")
    amqp.publish_messages(name, exchange=exchange)
    assert amqp.drain_queue("") == ["hello"]
    with assert_channel_closed(403):
        amqp.main_channel.queue_declare("amq.mine", durable=True)


def test_queue_names_accept_utf8_and_are_separate_from_exchange_names(amqp):
    base_name = make_unique_name()
    names = [
        base_name,
        base_name.upper(),
        f"{base_name} /*#\0é😀",
        f"{base_name}.dead",
        f"{base_name}.fifo",
        base_name.ljust(255, "x"),
    ]
    amqp.main_channel.exchange_declare(base_name, "fanout")
    for index, name in enumerate(names):
        amqp.main_channel.queue_declare(name, durable=True)
        amqp.publish_messages(name, str(index), delivery_mode=2)
    assert [amqp.drain_queue(name) for name in names] == [[str(index)] for index in range(len(names))]


def test_missing_queue_returns_404_except_on_delete(amqp):
    missing_name = make_unique_name()
    for operation in (
        amqp.count_messages,
        amqp.get_message,
        amqp.start_consumer,
        lambda name: amqp.main_channel.queue_purge(name),
    ):
        with assert_channel_closed(404, operation):
            operation(missing_name)
    assert amqp.main_channel.queue_delete(missing_name).method.message_count == 0


def test_redeclare_must_match_flags_and_known_arguments(amqp):
    arguments = {"x-message-ttl": 60000}
    name = amqp.declare_queue(arguments)
    for compatible_arguments in [{"x-ha-policy": "all"}, {"x-queue-type": "classic"}, {"x-consumer-timeout": 600000}]:
        amqp.main_channel.queue_declare(name, durable=True, arguments=arguments | compatible_arguments)
    for changed_options in [
        {"durable": False},
        {"auto_delete": True},
        {"arguments": {}},
        {"arguments": {"x-message-ttl": 60001}},
        {"arguments": arguments | {"x-overflow": "drop-head"}},
        {"arguments": arguments | {"x-dead-letter-exchange": ""}},
        {"arguments": arguments | QUORUM_ARGUMENTS},
    ]:
        with assert_channel_closed(406, changed_options):
            amqp.main_channel.queue_declare(name, **{"durable": True, "arguments": arguments} | changed_options)
    with assert_channel_closed(405):
        amqp.main_channel.queue_declare(name, durable=True, exclusive=True, arguments=arguments)


def test_invalid_arguments_are_refused(amqp):
    for arguments in [
        {"x-message-ttl": -1},
        {"x-message-ttl": 315360000001},
        {"x-message-ttl": "1000"},
        {"x-expires": 0},
        {"x-max-length": -1},
        {"x-max-length-bytes": "many"},
        {"x-overflow": "explode"},
        {"x-dead-letter-exchange": 1},
        {"x-dead-letter-routing-key": "needs-an-exchange"},
        {"x-max-priority": 256},
        {"x-single-active-consumer": "yes"},
        {"x-delivery-limit": 3},
        QUORUM_ARGUMENTS | {"x-max-priority": 5},
    ]:
        with assert_channel_closed(406, arguments):
            amqp.declare_queue(arguments)


def test_framework_arguments_are_accepted(amqp):
    for arguments in [
        {"x-queue-mode": "lazy", "x-queue-version": 2, "x-queue-master-locator": "client-local"},
        {"x-queue-leader-locator": "client-local", "x-message-ttl": 315360000000},
        QUORUM_ARGUMENTS
        | {"x-quorum-initial-group-size": 3, "x-dead-letter-strategy": "at-least-once", "x-message-ttl": 2**27 * 1000}
        | {"x-overflow": "reject-publish", "x-dead-letter-exchange": "later"},
    ]:
        queue = amqp.declare_queue(arguments)
        amqp.publish_messages(queue)
        assert amqp.drain_queue(queue) == ["hello"]


@pytest.mark.siding_only
def test_stream_and_unknown_queue_types_are_refused_with_cause(amqp):
    for queue_type, expected_text in [("stream", "stream"), ("magic", "x-queue-type")]:
        with assert_channel_closed(406, expected_text=expected_text):
            amqp.declare_queue({"x-queue-type": queue_type})


def test_purge_removes_only_ready_messages(amqp, queue):
    amqp.publish_messages(queue, *"abc")
    unacked_delivery = amqp.get_message(queue)
    assert amqp.main_channel.queue_purge(queue).method.message_count == 2
    amqp.main_channel.basic_reject(unacked_delivery.tag)
    assert amqp.drain_queue(queue) == ["a"]


def test_delete_checks_conditions_and_later_ack_is_ignored(amqp, queue):
    amqp.publish_messages(queue, *"abc")
    consumer = amqp.start_consumer(queue, prefetch=1).wait_for_deliveries(1)
    for condition in ("if_unused", "if_empty"):
        with assert_channel_closed(406, condition):
            amqp.main_channel.queue_delete(queue, **{condition: True})
    assert amqp.main_channel.queue_delete(queue).method.message_count == 2
    consumer.channel.basic_ack(consumer[0].tag)
    synchronize_channel(consumer.channel)
    assert not amqp.has_queue(queue)


def test_recreated_queue_inherits_no_messages_or_bindings(amqp):
    exchange = amqp.declare_exchange("fanout")
    queue = amqp.declare_bound_queue(exchange)
    amqp.publish_messages(queue, "unacked", "ready")
    unacked_delivery = amqp.get_message(queue)
    amqp.main_channel.queue_delete(queue)
    amqp.main_channel.queue_declare(queue, durable=True)
    amqp.main_channel.basic_reject(unacked_delivery.tag)
    amqp.publish_messages("", exchange=exchange)
    assert amqp.drain_queue(queue) == []


def test_exclusive_queue_is_restricted_to_its_connection(amqp, other_client):
    channel = amqp.open_channel()
    queue = channel.queue_declare(make_unique_name(), durable=True, exclusive=True).method.queue
    channel.close()
    for index, operation in enumerate(
        [
            lambda: other_client.main_channel.queue_declare(queue, durable=True, exclusive=True),
            lambda: other_client.count_messages(queue),
            lambda: other_client.main_channel.queue_bind(queue, "amq.fanout"),
            lambda: other_client.main_channel.queue_purge(queue),
            lambda: other_client.main_channel.queue_delete(queue),
            lambda: other_client.get_message(queue),
            lambda: other_client.start_consumer(queue),
        ]
    ):
        with assert_channel_closed(405, index):
            operation()
    other_client.publish_messages(queue)
    assert amqp.drain_queue(queue) == ["hello"]
    amqp.close()
    assert other_client.wait_until(lambda: not other_client.has_queue(queue))


def test_auto_delete_queue_is_deleted_with_last_consumer(amqp):
    queue = amqp.declare_queue(durable=False, auto_delete=True)
    assert amqp.get_message(queue) is None
    first_consumer = amqp.start_consumer(queue)
    second_consumer = amqp.start_consumer(queue)
    first_consumer.channel.basic_cancel(first_consumer.tag)
    amqp.process_events()
    assert amqp.has_queue(queue)
    second_consumer.channel.close()
    assert amqp.wait_until(lambda: not amqp.has_queue(queue))


def test_queue_expiry_is_reset_by_consume_and_get_but_not_publish(amqp, dead_letter_queue):
    arguments = {"x-expires": 1500, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead_letter_queue}
    consumed_queue = amqp.declare_queue(arguments)
    consumer = amqp.start_consumer(consumed_queue)
    polled_queue = amqp.declare_queue(arguments)
    published_queue = amqp.declare_queue(arguments)
    for _ in range(12):
        amqp.get_message(polled_queue)
        amqp.publish_messages(published_queue)
        amqp.process_events(0.25)
    assert [amqp.has_queue(queue) for queue in (polled_queue, published_queue)] == [True, False]
    consumer.channel.close()
    amqp.process_events()
    assert amqp.has_queue(consumed_queue) is True
    assert amqp.count_messages(dead_letter_queue) == 0


def test_priorities_require_x_max_priority_and_are_capped(amqp):
    priority_queue = amqp.declare_queue({"x-max-priority": 5})
    plain_queue = amqp.declare_queue()
    for queue in (priority_queue, plain_queue):
        for body, priority in [("none", None), ("1", 1), ("5", 5), ("9", 9), ("0", 0)]:
            amqp.publish_messages(queue, body, priority=priority)
    assert amqp.get_message(priority_queue).text == "5"
    assert amqp.get_message(priority_queue).properties.priority == 9
    assert amqp.drain_queue(priority_queue) == ["1", "none", "0"]
    assert amqp.drain_queue(plain_queue) == ["none", "1", "5", "9", "0"]


def test_persistent_and_transient_messages_share_one_order(amqp, queue):
    for index in range(6):
        amqp.publish_messages(queue, str(index), delivery_mode=1 + index % 2)
    assert amqp.drain_queue(queue) == list("012345")


def test_quorum_queue_must_be_durable_named_and_non_exclusive(amqp):
    for flags in [{"durable": False}, {"exclusive": True}, {"auto_delete": True}]:
        with assert_channel_closed(406, flags):
            amqp.declare_queue(QUORUM_ARGUMENTS, **flags)
    with assert_channel_closed(406):
        amqp.main_channel.queue_declare("", durable=True, arguments=QUORUM_ARGUMENTS)


def test_quorum_queue_delete_with_if_empty_closes_connection(amqp):
    queue = amqp.declare_queue(QUORUM_ARGUMENTS)
    with assert_connection_closed(540):
        amqp.main_channel.queue_delete(queue, if_empty=True)


def test_quorum_queue_delivers_high_priorities_first(amqp):
    queue = amqp.declare_queue(QUORUM_ARGUMENTS)
    for body, priority in [("0", 0), ("4", 4), ("5", 5), ("9", 9)]:
        amqp.publish_messages(queue, body, priority=priority)
    assert amqp.drain_queue(queue) == ["5", "9", "0", "4"]
