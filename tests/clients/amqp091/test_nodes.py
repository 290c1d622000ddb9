"""Restarts, and two nodes on one Postgres."""

import contextlib

import pytest
from pika.exceptions import ConnectionClosedByBroker
from pika.frame import Header
from pika.spec import Basic, BasicProperties, Confirm

from support.amqp import (
    QUORUM_ARGUMENTS,
    REPLY_TO,
    assert_channel_closed,
    make_dead_letter_arguments,
    synchronize_channel,
)
from support.frames import BODY_FRAME, RawConnection, encode_frame, encode_method
from support.server import start_nodes

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture
def nodes(start_server, store):
    return start_nodes(start_server, store)


@pytest.fixture
def first_client(nodes, connect_client):
    return connect_client(nodes[0].amqp_url)


@pytest.fixture
def second_client(nodes, connect_client):
    return connect_client(nodes[1].amqp_url)


def test_exchanges_bindings_and_messages_are_shared_across_nodes(first_client, second_client):
    exchange = first_client.declare_exchange("topic")
    first_client.publish_messages("a.b", "too early", exchange=exchange)
    consumer = second_client.start_consumer(second_client.declare_bound_queue(exchange, "a.*"))
    first_client.publish_messages("a.b", *"abc", exchange=exchange, mandatory=True)
    assert consumer.wait_for_deliveries(3).texts == list("abc")


def test_publish_reaches_binding_just_confirmed_on_other_node(first_client, second_client):
    exchange = second_client.declare_exchange("direct")
    queue = second_client.declare_queue()
    # Every message is routable to this queue, so an empty route never makes the node refresh its catalog.
    other_queue = second_client.declare_queue()
    routing_keys = [f"key-{index}" for index in range(40)]
    for routing_key in routing_keys:
        second_client.main_channel.queue_bind(other_queue, exchange, routing_key)
    for routing_key in routing_keys:
        second_client.main_channel.queue_bind(queue, exchange, routing_key)
        first_client.publish_messages(routing_key, routing_key, exchange=exchange)
    assert second_client.drain_queue(queue) == routing_keys


def test_reply_reaches_exclusive_queue_on_other_node(first_client, second_client):
    request_queue = first_client.declare_queue()
    exclusive_queue = first_client.main_channel.queue_declare("", exclusive=True).method.queue
    reply_consumer = first_client.start_consumer(exclusive_queue, auto_ack=True)
    first_client.publish_messages(request_queue, reply_to=exclusive_queue)
    reply_address = second_client.wait_for_message(request_queue).properties.reply_to
    second_client.publish_messages(reply_address, "pong", mandatory=True)
    assert reply_consumer.wait_for_deliveries(1).texts == ["pong"]
    with assert_channel_closed(405):
        second_client.get_message(exclusive_queue)
    first_client.close()
    assert second_client.wait_until(lambda: not second_client.has_queue(exclusive_queue))


def test_direct_reply_to_works_across_nodes(first_client, second_client):
    request_queue = first_client.declare_queue()
    reply_consumer = first_client.start_consumer(REPLY_TO, first_client.main_channel, auto_ack=True)
    first_client.publish_messages(request_queue, reply_to=REPLY_TO)
    reply_address = second_client.wait_for_message(request_queue).properties.reply_to
    second_client.publish_messages(reply_address, "pong", "x" * 20000)
    assert reply_consumer.wait_for_deliveries(2).texts == ["pong", "x" * 20000]
    assert second_client.has_queue(reply_address)


def test_consumers_are_counted_excluded_and_cancelled_across_nodes(first_client, second_client):
    queue = first_client.declare_queue()
    cancel_frames = []
    first_client.start_consumer(queue, exclusive=True).channel.add_on_cancel_callback(cancel_frames.append)
    assert second_client.main_channel.queue_declare(queue, passive=True).method.consumer_count == 1
    with assert_channel_closed(403):
        second_client.start_consumer(queue)
    second_client.main_channel.queue_delete(queue)
    assert first_client.wait_until(lambda: cancel_frames)


def test_single_active_consumer_applies_across_nodes(first_client, second_client):
    queue = first_client.declare_queue({"x-single-active-consumer": True})
    first_node = first_client.start_consumer(queue, prefetch=1)
    second_consumer = second_client.start_consumer(queue)
    second_client.publish_messages(queue, *"ab")
    assert first_node.wait_for_deliveries(1).texts == ["a"]
    assert second_consumer.assert_delivery_count(0).texts == []
    first_client.close()
    assert sorted(second_consumer.wait_for_deliveries(2).texts) == ["a", "b"]


def test_publish_to_queue_recreated_by_other_node_is_confirmed_only_if_stored(nodes, second_client):
    queue = second_client.declare_queue()
    method_and_header = (
        encode_method(1, Basic.Publish(routing_key=queue)) + Header(1, 1, BasicProperties(delivery_mode=2)).marshal()
    )
    with contextlib.closing(RawConnection(nodes[0].amqp_url)) as raw_connection:
        raw_connection.open_first_channel().call_method(Confirm.Select(), Confirm.SelectOk)
        # A publish is routed when its header arrives, so delaying the body makes the route stale deterministically.
        raw_connection.send_bytes(method_and_header, encode_frame(BODY_FRAME, 1, b"a"), method_and_header)
        raw_connection.expect_method(Basic.Ack)
        second_client.main_channel.queue_delete(queue)
        second_client.main_channel.queue_declare(queue, durable=True)
        raw_connection.send_bytes(encode_frame(BODY_FRAME, 1, b"b"))
        confirm_type = type(raw_connection.read_method())
        stored_bodies = second_client.drain_queue(queue)
        assert (confirm_type, stored_bodies) in [(Basic.Ack, ["b"]), (Basic.Nack, [])]

        def is_confirmed():
            raw_connection.send_bytes(method_and_header, encode_frame(BODY_FRAME, 1, b"c"))
            return isinstance(raw_connection.read_method(), Basic.Ack)

        second_client.wait_until(is_confirmed)
        assert second_client.drain_queue(queue) == ["c"]


def test_node_kill_requeues_unacked_messages_and_deletes_exclusive_queues(nodes, first_client, second_client):
    queue = first_client.declare_queue()
    exclusive_queue = first_client.declare_queue(exclusive=True)
    first_client.publish_messages(queue, delivery_mode=2)
    first_client.start_consumer(queue).wait_for_deliveries(1)
    consumer = second_client.start_consumer(queue)
    nodes[0].kill()
    assert second_client.wait_until(lambda: consumer, 20)[0].method.redelivered
    assert second_client.wait_until(lambda: not second_client.has_queue(exclusive_queue))


@pytest.mark.stores("sqlite", "postgres")
def test_durable_state_survives_kill(start_server, connect_client):
    server = start_server()
    client = connect_client(server.amqp_url)
    topic_exchange = client.declare_exchange("topic", durable=True)
    headers_exchange = client.declare_exchange("headers", durable=True)
    client.main_channel.exchange_bind(headers_exchange, topic_exchange, "a.#")
    dead_letter_queue = client.declare_queue()
    arguments = QUORUM_ARGUMENTS | make_dead_letter_arguments(dead_letter_queue) | {"x-delivery-limit": 1}
    queue = client.declare_bound_queue(headers_exchange, binding_arguments={"kind": "order"}, arguments=arguments)
    client.publish_messages(
        "a.b", "acked", "returned", exchange=topic_exchange, delivery_mode=2, headers={"kind": "order"}, type="t"
    )
    client.main_channel.basic_ack(client.get_message(queue).tag)
    client.main_channel.basic_reject(client.get_message(queue).tag)
    client.wait_until(lambda: client.count_messages(queue) == 1)
    client.publish_messages(dead_letter_queue, "confirmed", delivery_mode=2)

    server.kill()
    client = connect_client(server.start().amqp_url)

    client.main_channel.queue_declare(queue, durable=True, arguments=arguments)
    client.publish_messages("a.c", "new", exchange=topic_exchange, headers={"kind": "order"})
    recovered_delivery = client.get_message(queue)
    assert recovered_delivery.text == "returned"
    assert recovered_delivery.method.exchange == topic_exchange
    assert recovered_delivery.method.routing_key == "a.b"
    assert recovered_delivery.properties.type == "t"
    assert recovered_delivery.headers == {"kind": "order", "x-delivery-count": 1}
    client.main_channel.basic_reject(recovered_delivery.tag)
    assert client.start_consumer(dead_letter_queue).wait_for_deliveries(2).texts == ["confirmed", "returned"]
    assert client.drain_queue(queue) == ["new"]


@pytest.mark.stores("sqlite")
def test_transient_state_does_not_survive_kill(start_server, connect_client):
    server = start_server()
    client = connect_client(server.amqp_url)
    durable_queue = client.declare_queue()
    exchange = client.declare_exchange("fanout")
    transient_queues = [client.declare_queue(durable=False), client.declare_queue(exclusive=True)]
    client.publish_messages(durable_queue, "transient")
    client.publish_messages(durable_queue, "persistent", delivery_mode=2)
    server.kill()
    client = connect_client(server.start().amqp_url)
    assert client.drain_queue(durable_queue) == ["persistent"]
    assert [*map(client.has_queue, transient_queues), client.has_exchange(exchange)] == [False] * 3


@pytest.mark.stores("sqlite", "postgres")
def test_shutdown_closes_with_320_and_counts_no_failure(start_server, connect_client):
    server = start_server()
    url = server.provision_app("--max-deliveries", "1").amqp_url
    connect_client(url).publish_messages("orders", delivery_mode=2)
    for _ in range(3):
        client = connect_client(url)
        synchronize_channel(client.start_consumer("orders").wait_for_deliveries(1).channel)
        server.process.terminate()
        with pytest.raises(ConnectionClosedByBroker, match="320"):
            client.wait_until(lambda: False)
        assert server.process.wait(30) == 0
        server.start()
    assert connect_client(url).drain_queue("orders") == ["hello"]
