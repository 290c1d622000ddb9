"""Consumers, acknowledgements and prefetch."""

import pytest

from support.amqp import QUORUM_ARGUMENTS, assert_channel_closed, assert_connection_closed, synchronize_channel


def test_consume_delivers_in_order_with_increasing_tags(amqp, queue):
    amqp.publish_messages(queue, *"ab")
    consumer = amqp.start_consumer(queue)
    amqp.publish_messages(queue, "c")
    assert [
        (delivery.text, delivery.tag, delivery.method.redelivered) for delivery in consumer.wait_for_deliveries(3)
    ] == [
        ("a", 1, False),
        ("b", 2, False),
        ("c", 3, False),
    ]
    method = consumer[0].method
    assert (method.consumer_tag, method.exchange, method.routing_key) == (consumer.tag, "", queue)


def test_get_reports_remaining_message_count(amqp, queue):
    amqp.publish_messages(queue, *"ab")
    assert [amqp.get_message(queue).method.message_count for _ in "ab"] == [1, 0]
    assert amqp.get_message(queue) is None


def test_multiple_ack_covers_gets_consumers_and_queues(amqp):
    first_queue = amqp.declare_queue()
    second_queue = amqp.declare_queue()
    channel = amqp.open_channel()
    amqp.publish_messages(first_queue, *"ab")
    amqp.publish_messages(second_queue, "c")
    tags = [
        amqp.get_message(first_queue, channel).tag,
        amqp.start_consumer(second_queue, channel).wait_for_deliveries(1)[0].tag,
        amqp.get_message(first_queue, channel).tag,
    ]
    assert tags == [1, 2, 3]
    channel.basic_ack(2, multiple=True)
    channel.close()
    assert amqp.wait_for_message(first_queue).text == "b"
    assert amqp.drain_queue(first_queue) == []
    assert amqp.drain_queue(second_queue) == []


def test_multiple_with_tag_zero_settles_all_unacked_messages(amqp, queue):
    channel = amqp.open_channel()
    channel.basic_ack(0, multiple=True)
    amqp.publish_messages(queue, *"ab")
    for settle_method in (channel.basic_nack, channel.basic_ack):
        assert [amqp.wait_for_message(queue, channel).text for _ in "ab"] == ["a", "b"]
        settle_method(0, multiple=True)
    channel.close()
    assert amqp.drain_queue(queue) == []


def test_unknown_or_settled_tag_closes_channel(amqp, queue):
    for settle_method, tag, options in [
        ("basic_ack", 1, {}),
        ("basic_ack", 1, {"multiple": True}),
        ("basic_ack", 9, {"multiple": True}),
        ("basic_nack", 9, {}),
        ("basic_reject", 1, {}),
    ]:
        amqp.publish_messages(queue)
        channel = amqp.open_channel()
        channel.basic_ack(amqp.get_message(queue, channel).tag)
        with assert_channel_closed(406, (settle_method, tag, options)):
            getattr(channel, settle_method)(tag, **options)
            synchronize_channel(channel)


@pytest.mark.parametrize(
    "requeue_method", ["reject", "nack", "recover", "channel close", "channel error", "connection close"]
)
def test_requeued_messages_keep_original_order(amqp, other_client, queue, requeue_method):
    amqp.publish_messages(queue, *"abc")
    channel = other_client.open_channel()
    assert [other_client.get_message(queue, channel).text for _ in "ab"] == ["a", "b"]
    match requeue_method:
        case "reject":
            channel.basic_reject(2)
            channel.basic_reject(1)
        case "nack":
            channel.basic_nack(2, multiple=True)
        case "recover":
            channel.basic_recover(requeue=True)
        case "channel close":
            channel.close()
        case "channel error":
            with assert_channel_closed(403):
                channel.exchange_delete("amq.direct")
        case "connection close":
            other_client.close()
    amqp.wait_until(lambda: amqp.count_messages(queue) == 3)
    deliveries = [amqp.get_message(queue) for _ in "abc"]
    assert [(delivery.text, delivery.method.redelivered) for delivery in deliveries] == [
        ("a", True),
        ("b", True),
        ("c", False),
    ]


def test_classic_queue_redelivers_without_limit(amqp, queue):
    amqp.publish_messages(queue)
    consumer = amqp.start_consumer(queue)
    for delivery_count in range(1, 26):
        consumer.channel.basic_reject(consumer.wait_for_deliveries(delivery_count)[-1].tag)
    assert consumer.wait_for_deliveries(26)[-1].headers == {}


def test_reject_without_requeue_or_dead_letter_exchange_drops_message(amqp, queue):
    amqp.publish_messages(queue)
    channel = amqp.open_channel()
    channel.basic_reject(amqp.get_message(queue, channel).tag, requeue=False)
    channel.close()
    assert amqp.drain_queue(queue) == []
    assert amqp.has_queue(queue + ".dead") is False


def test_no_ack_deliveries_are_settled_and_ignore_prefetch(amqp, queue):
    amqp.publish_messages(queue, *"abc")
    amqp.start_consumer(queue, prefetch=1, auto_ack=True).wait_for_deliveries(3).channel.close()
    amqp.process_events()
    assert amqp.drain_queue(queue) == []


def test_cancel_stops_deliveries_and_leaves_delivered_messages_unacked(amqp, queue):
    amqp.publish_messages(queue, *"ab")
    consumer = amqp.start_consumer(queue).wait_for_deliveries(2)
    consumer.channel.basic_cancel(consumer.tag)
    amqp.publish_messages(queue, "c")
    assert amqp.drain_queue(queue) == ["c"]
    consumer.channel.basic_ack(1)
    consumer.channel.close()
    assert amqp.wait_for_message(queue).text == "b"
    assert amqp.drain_queue(queue) == []


def test_queue_delete_cancels_consumers(amqp, other_client, queue):
    consumer = other_client.start_consumer(queue)
    cancelled_tags = []
    consumer.channel.add_on_cancel_callback(lambda frame: cancelled_tags.append(frame.method.consumer_tag))
    amqp.main_channel.queue_delete(queue)
    assert other_client.wait_until(lambda: cancelled_tags) == [consumer.tag]
    synchronize_channel(consumer.channel)


def test_prefetch_limits_consumer_but_not_get(amqp, queue):
    amqp.publish_messages(queue, *"abcdef")
    consumer = amqp.start_consumer(queue, prefetch=2).assert_delivery_count(2)
    consumer.channel.basic_ack(1)
    assert consumer.assert_delivery_count(3).texts == list("abc")
    assert amqp.get_message(queue, consumer.channel).text == "d"


def test_consumer_keeps_initial_prefetch(amqp):
    first_queue = amqp.declare_queue()
    second_queue = amqp.declare_queue()
    channel = amqp.open_channel()
    for queue in (first_queue, second_queue):
        amqp.publish_messages(queue, *"abcde")
    first_consumer = amqp.start_consumer(first_queue, channel, prefetch=1)
    second_consumer = amqp.start_consumer(second_queue, channel, prefetch=3)
    assert len(second_consumer.assert_delivery_count(3)) == 3
    assert len(first_consumer.wait_for_deliveries(1)) == 1


def test_global_prefetch_covers_all_queues_and_applies_immediately(amqp):
    first_queue = amqp.declare_queue()
    second_queue = amqp.declare_queue()
    channel = amqp.open_channel()
    for queue in (first_queue, second_queue):
        amqp.publish_messages(queue, *"abc")
    channel.basic_qos(prefetch_count=2, global_qos=True)
    consumers = [amqp.start_consumer(first_queue, channel), amqp.start_consumer(second_queue, channel)]
    for prefetch_count in (2, 5):
        channel.basic_qos(prefetch_count=prefetch_count, global_qos=True)
        amqp.wait_until(lambda prefetch_count=prefetch_count: sum(map(len, consumers)) >= prefetch_count)
        amqp.process_events()
        assert sum(map(len, consumers)) == prefetch_count


def test_methods_unimplemented_in_rabbitmq_close_connection(server, connect_client):
    def consume_quorum_queue_with_global_prefetch(client):
        client.main_channel.basic_qos(prefetch_count=1, global_qos=True)
        client.start_consumer(client.declare_queue(QUORUM_ARGUMENTS), client.main_channel)

    for index, operation in enumerate(
        [
            lambda client: client.main_channel.basic_qos(prefetch_size=1),
            lambda client: client.main_channel.basic_recover(requeue=False),
            lambda client: client.main_channel.flow(False),
            consume_quorum_queue_with_global_prefetch,
        ]
    ):
        with assert_connection_closed(540, index):
            operation(connect_client(server.amqp_url))


def test_idle_consumers_receive_round_robin(amqp, queue):
    consumers = [amqp.start_consumer(queue) for _ in range(3)]
    for delivery_count in range(1, 10):
        amqp.publish_messages(queue)
        amqp.wait_until(lambda delivery_count=delivery_count: sum(map(len, consumers)) == delivery_count)
    assert list(map(len, consumers)) == [3, 3, 3]


def test_higher_priority_consumer_receives_first(amqp, queue):
    low_priority_consumer = amqp.start_consumer(queue)
    high_priority_consumer = amqp.start_consumer(queue, prefetch=2, arguments={"x-priority": 5})
    amqp.publish_messages(queue, *"abcd")
    assert high_priority_consumer.wait_for_deliveries(2).texts == ["a", "b"]
    assert low_priority_consumer.wait_for_deliveries(2).texts == ["c", "d"]
    with assert_channel_closed(406):
        amqp.start_consumer(queue, arguments={"x-priority": "high"})


def test_exclusive_consumer_conflicts_with_earlier_and_later_consumers(amqp, queue):
    for is_first_exclusive, is_second_exclusive in [(True, False), (False, True)]:
        consumer = amqp.start_consumer(queue, exclusive=is_first_exclusive)
        # Spring AMQP matches on "exclusive" in the reply text.
        with assert_channel_closed(403, expected_text="exclusive"):
            amqp.start_consumer(queue, exclusive=is_second_exclusive)
        consumer.channel.basic_cancel(consumer.tag)


def test_quorum_queue_ignores_exclusive_flag(amqp):
    queue = amqp.declare_queue(QUORUM_ARGUMENTS)
    consumers = [amqp.start_consumer(queue, prefetch=1, exclusive=True) for _ in range(2)]
    amqp.publish_messages(queue, *"ab")
    assert sorted(consumer.wait_for_deliveries(1)[0].text for consumer in consumers) == ["a", "b"]


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_single_active_consumer_receives_all_messages_until_it_closes(amqp, queue_type):
    queue = amqp.declare_queue({"x-queue-type": queue_type, "x-single-active-consumer": True})
    first_consumer = amqp.start_consumer(queue, prefetch=2)
    second_consumer = amqp.start_consumer(queue)
    amqp.publish_messages(queue, *"abc")
    assert first_consumer.assert_delivery_count(2).texts == ["a", "b"]
    assert second_consumer == []
    first_consumer.channel.basic_ack(1)
    first_consumer.wait_for_deliveries(3).channel.close()
    assert sorted(second_consumer.wait_for_deliveries(2).texts) == ["b", "c"]
    if queue_type == "classic":
        with assert_channel_closed(403):
            amqp.start_consumer(queue, exclusive=True)
    else:
        with assert_channel_closed(405):
            amqp.get_message(queue)


def test_order_is_kept_while_standby_consumers_join_and_leave(amqp, other_client):
    queue = amqp.declare_queue({"x-single-active-consumer": True})
    bodies = [str(index) for index in range(200)]
    amqp.publish_messages(queue, *bodies)
    active_consumer = amqp.start_consumer(queue, prefetch=1)
    for delivery_count in range(1, len(bodies)):
        active_consumer.wait_for_deliveries(delivery_count)
        # The cancel reaches the dispatcher while the reserve that follows the ack is in progress.
        standby_consumer = other_client.start_consumer(queue, channel=other_client.main_channel)
        active_consumer.channel.basic_ack(delivery_count)
        other_client.main_channel.basic_cancel(standby_consumer.tag)
    assert active_consumer.wait_for_deliveries(len(bodies)).texts == bodies


@pytest.mark.siding_only
def test_queue_consumer_timeout_closes_channel(amqp):
    queue = amqp.declare_queue({"x-consumer-timeout": 300})
    amqp.publish_messages(queue)
    consumer = amqp.start_consumer(queue)
    with assert_channel_closed(406):
        amqp.wait_until(lambda: synchronize_channel(consumer.channel))
    assert amqp.wait_for_message(queue).method.redelivered


def test_thousands_of_messages_arrive_once_and_in_order(amqp, other_client, queue):
    channel = amqp.open_channel()
    consumer = other_client.start_consumer(queue, prefetch=100)
    for index in range(2000):
        channel.basic_publish("", queue, str(index))
    for delivery_count in range(100, 2001, 100):
        consumer.wait_for_deliveries(delivery_count).channel.basic_ack(delivery_count, multiple=True)
    consumer.channel.close()
    assert consumer.texts == [str(index) for index in range(2000)]
    assert amqp.count_messages(queue) == 0
