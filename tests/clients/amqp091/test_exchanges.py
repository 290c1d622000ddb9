"""Exchanges, bindings and routing."""

import time

import pytest
from pika.exceptions import UnroutableError

from support.amqp import assert_channel_closed
from support.common import make_unique_name


def test_standard_exchanges_exist_and_cannot_be_deleted(amqp):
    exchange_types = {
        "direct": "direct",
        "fanout": "fanout",
        "topic": "topic",
        "headers": "headers",
        "match": "headers",
    }
    for name, exchange_type in exchange_types.items():
        amqp.main_channel.exchange_declare(f"amq.{name}", exchange_type, durable=True)
        with assert_channel_closed(403, name):
            amqp.main_channel.exchange_delete(f"amq.{name}")


def test_reserved_names_are_refused(amqp, queue):
    for index, operation in enumerate(
        [
            lambda: amqp.main_channel.exchange_declare("amq.mine", "direct"),
            lambda: amqp.main_channel.exchange_declare("", "direct"),
            lambda: amqp.main_channel.exchange_declare("", passive=True),
            lambda: amqp.main_channel.exchange_delete(""),
            lambda: amqp.main_channel.queue_bind(queue, "", "key"),
            lambda: amqp.main_channel.queue_unbind(queue, "", queue),
            lambda: amqp.main_channel.exchange_bind("amq.direct", ""),
            lambda: amqp.main_channel.exchange_bind("", "amq.direct"),
        ]
    ):
        with assert_channel_closed(403, index):
            operation()


def test_redeclare_must_match_unless_passive(amqp):
    name = amqp.declare_exchange("direct")
    amqp.main_channel.exchange_declare(name, "direct", arguments={"unknown": 1})
    amqp.main_channel.exchange_declare(name, "topic", passive=True, durable=True)
    for changed_options in [
        {"exchange_type": "topic"},
        {"durable": True},
        {"auto_delete": True},
        {"internal": True},
        {"arguments": {"alternate-exchange": "other"}},
    ]:
        with assert_channel_closed(406, changed_options):
            amqp.main_channel.exchange_declare(name, **{"exchange_type": "direct"} | changed_options)


def test_unknown_exchange_type_closes_only_channel(amqp):
    with assert_channel_closed(406):
        amqp.declare_exchange("x-consistent-hash")


def test_missing_entity_returns_404_except_on_delete_and_unbind(amqp, queue):
    missing_name = make_unique_name()
    for index, operation in enumerate(
        [
            lambda: amqp.main_channel.exchange_declare(missing_name, passive=True),
            lambda: amqp.main_channel.queue_bind(queue, missing_name),
            lambda: amqp.main_channel.queue_bind(missing_name, "amq.direct"),
            lambda: amqp.main_channel.exchange_bind(missing_name, "amq.direct"),
            lambda: amqp.main_channel.exchange_bind("amq.direct", missing_name),
            lambda: amqp.publish_messages("key", exchange=missing_name),
        ]
    ):
        with assert_channel_closed(404, index):
            operation()
    amqp.main_channel.exchange_delete(missing_name)
    amqp.main_channel.queue_unbind(queue, "amq.direct", missing_name)
    amqp.main_channel.queue_unbind(queue, missing_name)
    amqp.main_channel.queue_unbind(missing_name, "amq.direct")
    amqp.main_channel.exchange_unbind(missing_name, "amq.direct")


def test_exchange_delete_removes_bindings_and_fails_with_if_unused(amqp):
    exchange = amqp.declare_exchange("fanout")
    queue = amqp.declare_bound_queue(exchange)
    with assert_channel_closed(406):
        amqp.main_channel.exchange_delete(exchange, if_unused=True)
    amqp.main_channel.exchange_delete(exchange)
    amqp.main_channel.exchange_declare(exchange, "fanout")
    amqp.publish_messages("", exchange=exchange)
    assert amqp.count_messages(queue) == 0


def test_direct_exchange_matches_exact_key_and_bind_is_idempotent(amqp):
    exchange = amqp.declare_exchange("direct")
    long_key = "k" * 255
    red_queue = amqp.declare_bound_queue(exchange, "red")
    second_red_queue = amqp.declare_bound_queue(exchange, "red")
    long_key_queue = amqp.declare_bound_queue(exchange, long_key)
    amqp.main_channel.queue_bind(red_queue, exchange, "red")
    for key in ("red", "Red", long_key):
        amqp.publish_messages(key, key, exchange=exchange)
    amqp.main_channel.queue_unbind(red_queue, exchange, "red")
    amqp.publish_messages("red", "after", exchange=exchange)
    assert amqp.drain_queue(red_queue) == ["red"]
    assert amqp.drain_queue(second_red_queue) == ["red", "after"]
    assert amqp.drain_queue(long_key_queue) == [long_key]


def test_topic_exchange_routes_by_pattern(amqp):
    keys = ["", "a", "b", "a.b", "a..b", "a.x.b", "a.b.b", "a.b.c.b.d", "a*", "ab", "."]
    expected = {
        "": [""],
        "#": keys,
        "#.#": keys,
        "*": ["a", "b", "a*", "ab"],
        "*.*": ["a.b", "."],
        "a*": ["a*"],
        "a.#": ["a", "a.b", "a..b", "a.x.b", "a.b.b", "a.b.c.b.d"],
        "#.b": ["b", "a.b", "a..b", "a.x.b", "a.b.b"],
        "a.*.b": ["a..b", "a.x.b", "a.b.b"],
        "a.#.b.*": ["a.b.b", "a.b.c.b.d"],
        "#.*.#": keys[1:],
    }
    exchange = amqp.declare_exchange("topic")
    queues = {pattern: amqp.declare_bound_queue(exchange, pattern) for pattern in expected}
    for key in keys:
        amqp.publish_messages(key, key, exchange=exchange)
    assert {pattern: amqp.drain_queue(queue) for pattern, queue in queues.items()} == expected


def test_pattern_with_many_hash_wildcards_matches_without_timeout(amqp):
    exchange = amqp.declare_exchange("topic")
    queue = amqp.declare_bound_queue(exchange, "#.a." * 5 + "#.z")
    amqp.publish_messages("a." * 20 + "y", "miss", exchange=exchange)
    amqp.publish_messages("a." * 20 + "z", "hit", exchange=exchange)
    assert amqp.drain_queue(queue) == ["hit"]


def test_headers_exchange_routes_by_x_match(amqp):
    messages = {
        "none": None,
        "a": {"a": 1},
        "ab": {"a": 1, "b": "two"},
        "bytes": {"b": b"two"},
        "text": {"a": "1"},
        "x": {"x-tag": "t"},
        "nested": {"t": {"k": [1, "v"]}},
    }
    cases = [
        ({"a": 1, "b": "two"}, ["ab"]),
        ({"x-match": "any", "a": 1, "b": "two"}, ["a", "ab", "bytes"]),
        ({"x-match": "all", "x-tag": "t"}, list(messages)),
        ({"x-match": "any", "x-tag": "t"}, []),
        ({"x-match": "all-with-x", "x-tag": "t"}, ["x"]),
        ({"x-match": "any-with-x", "x-tag": "t", "a": 1}, ["a", "ab", "x"]),
        ({"a": None}, ["a", "ab", "text"]),
        ({"t": {"k": [1, "v"]}}, ["nested"]),
    ]
    exchange = amqp.declare_exchange("headers")
    queues = [amqp.declare_bound_queue(exchange, binding_arguments=binding_arguments) for binding_arguments, _ in cases]
    for body, headers in messages.items():
        amqp.publish_messages("ignored", body, exchange=exchange, headers=headers)
    assert [amqp.drain_queue(queue) for queue in queues] == [expected for _, expected in cases]
    with assert_channel_closed(406):
        amqp.declare_bound_queue(exchange, binding_arguments={"x-match": "some"})


def test_publish_through_binding_cycle_delivers_once_with_original_exchange(amqp):
    first_exchange = amqp.declare_exchange("topic")
    second_exchange = amqp.declare_exchange("fanout", internal=True)
    for destination, source in [
        (second_exchange, first_exchange),
        (first_exchange, second_exchange),
        (first_exchange, first_exchange),
    ]:
        amqp.main_channel.exchange_bind(destination, source, "#")
    multiply_bound_queue = amqp.declare_bound_queue(first_exchange, "a.*")
    downstream_queue = amqp.declare_bound_queue(second_exchange)
    amqp.main_channel.queue_bind(multiply_bound_queue, first_exchange, "*.b")
    amqp.main_channel.queue_bind(multiply_bound_queue, second_exchange)
    amqp.publish_messages("a.b", exchange=first_exchange)
    method = amqp.get_message(downstream_queue).method
    assert method.exchange == first_exchange
    assert method.routing_key == "a.b"
    assert amqp.drain_queue(multiply_bound_queue) == ["hello"]
    amqp.main_channel.exchange_unbind(second_exchange, first_exchange, "#")
    amqp.publish_messages("a.b", exchange=first_exchange)
    assert amqp.count_messages(downstream_queue) == 0
    with assert_channel_closed(403):
        amqp.publish_messages("", exchange=second_exchange)


def test_alternate_exchange_receives_unmatched_messages(amqp):
    alternate_exchange = amqp.declare_exchange("direct")
    exchange = amqp.declare_exchange("direct", arguments={"alternate-exchange": alternate_exchange})
    matched_queue = amqp.declare_bound_queue(exchange, "known")
    alternate_queue = amqp.declare_bound_queue(alternate_exchange, "unknown")
    amqp.main_channel.queue_bind(alternate_queue, alternate_exchange, "known")
    for key in ("known", "unknown"):
        amqp.publish_messages(key, key, exchange=exchange, mandatory=True)
    with pytest.raises(UnroutableError):
        amqp.publish_messages("lost", exchange=exchange, mandatory=True)
    unmatched_delivery = amqp.get_message(alternate_queue)
    assert unmatched_delivery.text == "unknown"
    assert unmatched_delivery.method.exchange == exchange
    assert unmatched_delivery.method.message_count == 0
    assert amqp.drain_queue(matched_queue) == ["known"]


def test_auto_delete_exchange_is_deleted_with_last_binding(amqp):
    exchange = amqp.declare_exchange("fanout", auto_delete=True)
    first_queue = amqp.declare_bound_queue(exchange, "k")
    second_queue = amqp.declare_bound_queue(exchange, "k")
    amqp.main_channel.queue_unbind(first_queue, exchange, "k")
    assert amqp.has_exchange(exchange)
    amqp.main_channel.queue_delete(second_queue)
    assert amqp.wait_until(lambda: not amqp.has_exchange(exchange))


def test_cc_and_bcc_add_routing_keys_and_bcc_header_is_removed(amqp):
    queues = [amqp.declare_queue() for _ in range(3)]
    primary_queue, cc_queue, bcc_queue = queues
    amqp.publish_messages(primary_queue, headers={"CC": [cc_queue, primary_queue], "BCC": [bcc_queue]})
    for queue in queues:
        delivery = amqp.get_message(queue)
        assert delivery.headers == {"CC": [cc_queue, primary_queue]}
        assert delivery.method.routing_key == primary_queue
        assert amqp.count_messages(queue) == 0


@pytest.mark.siding_only
def test_delayed_exchange_delays_message_by_x_delay(amqp):
    exchange = amqp.declare_exchange("x-delayed-message", arguments={"x-delayed-type": "topic"})
    consumer = amqp.start_consumer(amqp.declare_bound_queue(exchange, "a.*"))
    started_at = time.monotonic()
    amqp.publish_messages("a.b", "later", exchange=exchange, headers={"x-delay": 800})
    amqp.publish_messages("b.b", "never", exchange=exchange)
    amqp.publish_messages("a.b", "now", exchange=exchange)
    assert consumer.wait_for_deliveries(2).texts == ["now", "later"]
    assert time.monotonic() - started_at >= 0.79
    with assert_channel_closed(406):
        amqp.declare_exchange("x-delayed-message")
