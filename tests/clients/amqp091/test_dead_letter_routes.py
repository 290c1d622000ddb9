"""Dead letters that an exchange cannot route, routes in a cycle, or delays."""

import time

import pytest

from support.admin import call_api
from support.amqp import QUORUM_ARGUMENTS, assert_channel_closed, synchronize_channel
from support.common import make_unique_name, wait_until_equal

pytestmark = pytest.mark.siding_only

AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once"}


def call_queue_api(server, method, path, body=None):
    return call_api(server, method, f"/apps/default/queues/{path}", body).json()


def list_messages(server, queue):
    return call_queue_api(server, "GET", f"{queue}/messages")["messages"]


def reject_new_message(amqp, queue, body="hello", **properties):
    amqp.publish_messages(queue, body, **properties)
    amqp.main_channel.basic_reject(amqp.wait_for_message(queue).tag, requeue=False)
    synchronize_channel(amqp.main_channel)


def test_unroutable_dead_letter_waits_for_route_unless_declared_at_most_once(server, amqp):
    exchange = make_unique_name("x")
    arguments = QUORUM_ARGUMENTS | {"x-dead-letter-exchange": exchange, "x-overflow": "reject-publish"}
    native_queue = make_unique_name()
    call_queue_api(server, "PUT", native_queue, {"dead_letters": {"to": "exchange", "name": exchange}})
    waiting_queues = {
        "native": native_queue,
        "at-least-once": amqp.declare_queue(arguments | AT_LEAST_ONCE),
    }
    for body, queue in waiting_queues.items():
        reject_new_message(amqp, queue, body)
    amqp.publish_messages(amqp.declare_queue(arguments | AT_LEAST_ONCE | {"x-message-ttl": 1}), "expired")
    discarding_queue = amqp.declare_queue(arguments)
    reject_new_message(amqp, discarding_queue, "at-most-once")
    wait_until_equal([], lambda: list_messages(server, discarding_queue))
    amqp.process_events()
    for body, queue in waiting_queues.items():
        assert [message["body"] for message in list_messages(server, queue)] == [body]
        assert amqp.get_message(queue) is None

    amqp.main_channel.exchange_declare(exchange, "fanout")
    consumer = amqp.start_consumer(amqp.declare_bound_queue(exchange)).assert_delivery_count(3)
    assert sorted(consumer.texts) == ["at-least-once", "expired", "native"]
    assert [list_messages(server, queue) for queue in waiting_queues.values()] == [[], []]


def test_redeclaration_with_another_dead_letter_strategy_is_refused(amqp):
    for first, second in [({}, AT_LEAST_ONCE), (AT_LEAST_ONCE, {})]:
        queue = amqp.declare_queue(QUORUM_ARGUMENTS | first)
        with assert_channel_closed(406, expected_text="x-dead-letter-strategy"):
            amqp.open_channel().queue_declare(queue, durable=True, arguments=QUORUM_ARGUMENTS | second)


def test_dead_letter_cycle_is_dropped_with_at_least_once(server, amqp):
    exchange = amqp.declare_exchange("fanout")
    arguments = QUORUM_ARGUMENTS | AT_LEAST_ONCE | {"x-dead-letter-exchange": exchange, "x-message-ttl": 10}
    queue = amqp.declare_bound_queue(exchange, arguments=arguments)
    amqp.publish_messages(queue)
    wait_until_equal([], lambda: list_messages(server, queue))


def test_delayed_exchange_delays_dead_letter(server, amqp):
    delayed_exchange = amqp.declare_exchange("x-delayed-message", arguments={"x-delayed-type": "fanout"})
    exchange = amqp.declare_exchange("fanout")
    amqp.main_channel.exchange_bind(delayed_exchange, exchange)
    delayed_queue = amqp.declare_bound_queue(delayed_exchange)
    short_ttl_queue = amqp.declare_bound_queue(delayed_exchange, arguments={"x-message-ttl": 30_000})
    direct_queue = amqp.declare_bound_queue(exchange)
    reject_new_message(amqp, amqp.declare_queue({"x-dead-letter-exchange": exchange}), headers={"x-delay": 60_000})
    assert amqp.wait_for_message(direct_queue).text == "hello"
    assert amqp.wait_for_message(short_ttl_queue).text == "hello"
    assert [message["state"] for message in list_messages(server, delayed_queue)] == ["delayed"]


@pytest.mark.parametrize("arguments", [{}, QUORUM_ARGUMENTS], ids=["classic", "quorum"])
def test_native_failure_has_backoff_but_requeue_and_lease_expiry_do_not(server, amqp, arguments):
    queue = amqp.declare_queue(arguments)
    amqp.publish_messages(queue)
    started_at = time.monotonic()
    amqp.main_channel.basic_nack(amqp.wait_for_message(queue).tag)
    synchronize_channel(amqp.main_channel)
    assert call_queue_api(server, "POST", f"{queue}/reserve", {"wait_seconds": 3, "lease_seconds": 0.1})["messages"]
    (message,) = call_queue_api(server, "POST", f"{queue}/reserve", {"wait_seconds": 3})["messages"]
    assert time.monotonic() - started_at < 4
    settlement = {"action": "fail", "receipts": [message["receipt"]]}
    call_queue_api(server, "POST", f"{queue}/settle", {"settlements": [settlement]})
    assert [message["state"] for message in list_messages(server, queue)] == ["delayed"]
