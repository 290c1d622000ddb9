"""Dead-letter exchanges, message expiry, and length and delivery limits."""

import datetime
import time

import pytest
from pika.exceptions import NackError

from support.amqp import QUORUM_ARGUMENTS, make_dead_letter_arguments, synchronize_channel
from support.common import make_unique_name


def get_death_history(delivery):
    return [(death["queue"], death["reason"], death["count"]) for death in delivery.headers["x-death"]]


def reject_next_message(amqp, queue):
    amqp.main_channel.basic_reject(amqp.wait_for_message(queue).tag, requeue=False)


def test_rejected_message_is_republished_with_x_death(amqp):
    source_exchange = amqp.declare_exchange("direct")
    dead_letter_exchange = amqp.declare_exchange("direct")
    queue = amqp.declare_bound_queue(source_exchange, "key", arguments={"x-dead-letter-exchange": dead_letter_exchange})
    dead_letter_queue = amqp.declare_bound_queue(dead_letter_exchange, "key")
    headers = {"mine": 1, "CC": ["cc"]}
    amqp.publish_messages(
        "key", exchange=source_exchange, expiration="60000", message_id="m", headers=headers | {"BCC": ["bcc"]}
    )
    reject_next_message(amqp, queue)
    method, properties, body = amqp.wait_for_message(dead_letter_queue)
    assert method.exchange == dead_letter_exchange
    assert method.routing_key == "key"
    assert method.redelivered is False
    assert body == b"hello"
    assert (properties.expiration, properties.message_id) == (None, "m")
    dead_lettered_at = properties.headers["x-death"][0].pop("time")
    assert abs(dead_lettered_at.replace(tzinfo=datetime.UTC).timestamp() - time.time()) < 30
    death = {"queue": queue, "reason": "rejected", "exchange": source_exchange}
    assert properties.headers == headers | {
        "x-death": [death | {"count": 1, "routing-keys": ["key", "cc"], "original-expiration": "60000"}],
        **{f"x-{position}-death-{name}": value for position in ("first", "last") for name, value in death.items()},
    }


def test_retry_loop_increments_x_death_count(amqp):
    retry_queue = make_unique_name()
    work_queue = amqp.declare_queue(make_dead_letter_arguments(retry_queue))
    amqp.main_channel.queue_declare(
        retry_queue, durable=True, arguments=make_dead_letter_arguments(work_queue) | {"x-message-ttl": 20}
    )
    amqp.publish_messages(work_queue)
    for _ in range(3):
        reject_next_message(amqp, work_queue)
    delivery = amqp.wait_for_message(work_queue)
    assert get_death_history(delivery) == [(retry_queue, "expired", 3), (work_queue, "rejected", 3)]
    assert delivery.headers["x-first-death-queue"] == work_queue
    assert delivery.headers["x-last-death-queue"] == retry_queue
    assert delivery.method.routing_key == work_queue


def test_republished_x_death_header_is_reset(amqp, dead_letter_queue):
    queue = amqp.declare_queue(make_dead_letter_arguments(dead_letter_queue))
    headers = None
    for _ in range(2):
        amqp.publish_messages(queue, headers=headers)
        reject_next_message(amqp, queue)
        delivery = amqp.wait_for_message(dead_letter_queue)
        headers = delivery.headers
        assert get_death_history(delivery) == [(queue, "rejected", 1)]
    amqp.publish_messages(queue, headers={"x-death": "nonsense"})
    reject_next_message(amqp, queue)
    assert get_death_history(amqp.wait_for_message(dead_letter_queue)) == [(queue, "rejected", 1)]


def test_dead_letter_cycle_without_reject_drops_only_looping_copy(amqp):
    exchange = amqp.declare_exchange("fanout")
    looping_queue = amqp.declare_bound_queue(
        exchange, arguments={"x-dead-letter-exchange": exchange, "x-message-ttl": 10}
    )
    observer = amqp.start_consumer(amqp.declare_bound_queue(exchange))
    amqp.publish_messages(looping_queue)
    assert get_death_history(observer.assert_delivery_count(1)[0]) == [(looping_queue, "expired", 1)]
    assert amqp.count_messages(looping_queue) == 0


def test_dead_letter_exchange_is_resolved_when_message_is_dead_lettered(amqp):
    exchange = make_unique_name("x")
    queue = amqp.declare_queue({"x-dead-letter-exchange": exchange})
    amqp.publish_messages(queue, "dropped", "kept")
    reject_next_message(amqp, queue)
    amqp.process_events()
    amqp.main_channel.exchange_declare(exchange, "fanout")
    first_queue = amqp.declare_bound_queue(exchange)
    second_queue = amqp.declare_bound_queue(exchange)
    reject_next_message(amqp, queue)
    assert amqp.wait_for_message(first_queue).text == "kept"
    assert amqp.wait_for_message(second_queue).text == "kept"
    assert amqp.drain_queue(queue) == []


def test_smaller_of_ttl_and_expiration_applies(amqp, dead_letter_queue):
    short_ttl_queue = amqp.declare_queue(make_dead_letter_arguments(dead_letter_queue) | {"x-message-ttl": 300})
    long_ttl_queue = amqp.declare_queue(make_dead_letter_arguments(dead_letter_queue) | {"x-message-ttl": 60000})
    consumer = amqp.start_consumer(dead_letter_queue)
    started_at = time.monotonic()
    amqp.publish_messages(short_ttl_queue, "by ttl", expiration="60000")
    amqp.publish_messages(long_ttl_queue, "by expiration", expiration="300")
    amqp.publish_messages(long_ttl_queue, "unexpired")
    consumer.wait_for_deliveries(1)
    assert time.monotonic() - started_at >= 0.29
    assert {delivery.text: get_death_history(delivery) for delivery in consumer.wait_for_deliveries(2)} == {
        "by ttl": [(short_ttl_queue, "expired", 1)],
        "by expiration": [(long_ttl_queue, "expired", 1)],
    }
    assert amqp.drain_queue(long_ttl_queue) == ["unexpired"]


def test_message_expires_after_non_expiring_head_is_consumed(amqp, dead_letter_queue):
    queue = amqp.declare_queue(make_dead_letter_arguments(dead_letter_queue))
    amqp.publish_messages(queue, "no expiration")
    amqp.publish_messages(queue, "short expiration", expiration="200")
    assert amqp.get_message(queue, auto_ack=True).text == "no expiration"
    assert amqp.wait_for_message(dead_letter_queue).text == "short expiration"


def test_zero_ttl_delivers_only_to_waiting_consumer(amqp, dead_letter_queue):
    queue = amqp.declare_queue(make_dead_letter_arguments(dead_letter_queue) | {"x-message-ttl": 0})
    amqp.publish_messages(queue, "without consumer")
    assert amqp.wait_for_message(dead_letter_queue).text == "without consumer"
    consumer = amqp.start_consumer(queue)
    amqp.process_events()
    amqp.publish_messages(queue, "with consumer")
    assert consumer.wait_for_deliveries(1).texts == ["with consumer"]


def test_unacked_message_does_not_expire_and_requeue_keeps_expiry_time(amqp, dead_letter_queue):
    queue = amqp.declare_queue(make_dead_letter_arguments(dead_letter_queue) | {"x-message-ttl": 1000})
    amqp.publish_messages(queue)
    unacked_delivery = amqp.get_message(queue)
    amqp.process_events(1.2)
    assert amqp.count_messages(dead_letter_queue) == 0
    amqp.main_channel.basic_reject(unacked_delivery.tag)
    assert amqp.get_message(queue) is None
    assert get_death_history(amqp.wait_for_message(dead_letter_queue)) == [(queue, "expired", 1)]


@pytest.mark.parametrize("limit_arguments", [{"x-max-length": 2}, {"x-max-length-bytes": 8}], ids=["count", "bytes"])
def test_length_limit_drops_oldest_and_counts_only_ready_bodies(amqp, dead_letter_queue, limit_arguments):
    queue = amqp.declare_queue(make_dead_letter_arguments(dead_letter_queue) | limit_arguments)
    amqp.publish_messages(queue, "unacked")
    amqp.get_message(queue)
    amqp.publish_messages(queue, "aaaa", "bbbb", "cccc", headers={"not counted": "x" * 100})
    dropped_delivery = amqp.wait_for_message(dead_letter_queue)
    assert dropped_delivery.text == "aaaa"
    assert get_death_history(dropped_delivery) == [(queue, "maxlen", 1)]
    assert amqp.drain_queue(queue) == ["bbbb", "cccc"]
    assert amqp.drain_queue(dead_letter_queue) == []


@pytest.mark.parametrize(("overflow", "expected_dead_letters"), [("reject-publish", []), ("reject-publish-dlx", ["b"])])
def test_full_queue_with_reject_publish_nacks_new_message(amqp, dead_letter_queue, overflow, expected_dead_letters):
    queue = amqp.declare_queue(
        make_dead_letter_arguments(dead_letter_queue) | {"x-max-length": 1, "x-overflow": overflow}
    )
    amqp.publish_messages(queue, "a")
    with pytest.raises(NackError):
        amqp.publish_messages(queue, "b")
    dead_letter_consumer = amqp.start_consumer(dead_letter_queue)
    dead_letter_consumer.assert_delivery_count(len(expected_dead_letters))
    assert dead_letter_consumer.texts == expected_dead_letters
    assert amqp.drain_queue(queue) == ["a"]
    amqp.publish_messages(queue, "c")


def test_full_quorum_queue_accepts_one_message_over_limit(amqp):
    queue = amqp.declare_queue(QUORUM_ARGUMENTS | {"x-max-length": 1, "x-overflow": "reject-publish"})
    amqp.publish_messages(queue, *"ab")
    amqp.process_events()
    with pytest.raises(NackError):
        amqp.publish_messages(queue, "c")


def test_delivery_limit_counts_reject_close_and_nack(amqp, dead_letter_queue):
    queue = amqp.declare_queue(
        QUORUM_ARGUMENTS | make_dead_letter_arguments(dead_letter_queue) | {"x-delivery-limit": 2}
    )
    amqp.publish_messages(queue)
    delivery_counts = []
    for requeue_method in ("basic_reject", "close", "basic_nack"):
        channel = amqp.open_channel()
        delivery = amqp.wait_for_message(queue, channel)
        delivery_counts.append(delivery.headers.get("x-delivery-count"))
        if requeue_method == "close":
            channel.close()
        else:
            getattr(channel, requeue_method)(delivery.tag)
    dead_letter = amqp.wait_for_message(dead_letter_queue)
    assert delivery_counts == [None, 1, 2]
    assert get_death_history(dead_letter) == [(queue, "delivery_limit", 1)]
    assert "x-delivery-count" not in dead_letter.headers


@pytest.mark.parametrize(
    ("arguments", "reject_count", "dead_letter_count"), [({}, 21, 1), ({"x-delivery-limit": -1}, 25, 0)]
)
def test_quorum_queue_allows_21_deliveries_by_default(
    amqp, dead_letter_queue, arguments, reject_count, dead_letter_count
):
    queue = amqp.declare_queue(QUORUM_ARGUMENTS | make_dead_letter_arguments(dead_letter_queue) | arguments)
    amqp.publish_messages(queue)
    consumer = amqp.start_consumer(queue)
    for delivery_count in range(1, reject_count + 1):
        consumer.channel.basic_reject(consumer.wait_for_deliveries(delivery_count)[-1].tag)
    synchronize_channel(consumer.channel)
    dead_letter_consumer = amqp.start_consumer(dead_letter_queue)
    dead_letter_consumer.assert_delivery_count(dead_letter_count)
    consumer.wait_for_deliveries(reject_count + 1 - dead_letter_count)
    assert len(dead_letter_consumer) + len(consumer) == reject_count + 1
