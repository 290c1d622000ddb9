"""Queues created by `siding queues create`, and their logins."""

import pika
import pytest
from pika.exceptions import AMQPConnectionError, ChannelClosedByBroker, NackError

from support.amqp import synchronize_channel
from support.server import ADMIN_TOKEN

pytestmark = pytest.mark.siding_only


def make_amqp_url(server, user, password, app):
    return f"amqp://{user}:{password}@127.0.0.1:{server.amqp_port}/{app}"


def test_exhausted_and_rejected_messages_are_dead_lettered(server, connect_client):
    client = connect_client(server.provision_app("--max-deliveries", "2").amqp_url)
    client.publish_messages("orders", "exhausted", headers={"mine": 1})
    consumer = client.start_consumer("orders")
    for delivery_count in (1, 2, 3):
        consumer.channel.basic_nack(consumer.wait_for_deliveries(delivery_count)[-1].tag)
    client.publish_messages("orders", "rejected")
    consumer.channel.basic_reject(consumer.wait_for_deliveries(4)[-1].tag, requeue=False)
    assert consumer.texts == ["exhausted"] * 3 + ["rejected"]
    dead_letter_consumer = client.start_consumer("orders.dead").wait_for_deliveries(2)
    assert (dead_letter_consumer.texts, dead_letter_consumer[0].headers["mine"]) == (["exhausted", "rejected"], 1)


def test_login_is_restricted_to_its_app(server, connect_client, amqp):
    provisioned = server.provision_app()
    other_app = server.provision_app()
    app_queue = connect_client(provisioned.amqp_url).declare_queue()
    assert not amqp.has_queue(app_queue)
    assert not connect_client(other_app.amqp_url).has_queue(app_queue)
    assert connect_client(make_amqp_url(server, "admin", ADMIN_TOKEN, provisioned.app)).has_queue(app_queue)
    for reply_code, url in [
        (530, make_amqp_url(server, other_app.user, other_app.password, provisioned.app)),
        (530, make_amqp_url(server, other_app.user, other_app.password, "%2F")),
        (530, make_amqp_url(server, "guest", "guest", provisioned.app)),
        (403, make_amqp_url(server, provisioned.user, other_app.password, provisioned.app)),
    ]:
        with pytest.raises(AMQPConnectionError, match=rf"\({reply_code}\)"):
            connect_client(url)


def test_password_rotation_keeps_connections_and_queue_delete_closes_them(server, connect_client):
    provisioned = server.provision_app()
    client = connect_client(provisioned.amqp_url)
    client.publish_messages("orders", "before")
    server.run_cli("queues", "rotate-password", provisioned.app, "orders")
    client.publish_messages("orders", "after")
    with pytest.raises(AMQPConnectionError, match=r"\(403\)"):
        connect_client(provisioned.amqp_url)
    assert connect_client(server.get_app_env(provisioned.app)["AMQP_URL"]).drain_queue("orders") == ["before", "after"]

    server.run_cli("queues", "delete", provisioned.app, "orders", "--confirm", "orders")
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker):
        client.wait_until(lambda: False)


def fill_queue(client):
    for stored_count in range(40):
        try:
            client.publish_messages("orders", b"x" * 100_000, delivery_mode=2)
        except NackError:
            return stored_count
    pytest.fail("a queue with a 1 MB storage limit accepted 4 MB")


def test_full_queue_nacks_publishes_and_still_delivers(server, connect_client):
    client = connect_client(server.provision_app("--storage", "1MB").amqp_url)
    stored_count = fill_queue(client)
    assert len(client.drain_queue("orders")) == stored_count >= 8
    assert client.wait_until(lambda: fill_queue(client))


def test_full_queue_never_silently_drops_unconfirmed_publish(server, connect_client):
    url = server.provision_app("--storage", "1MB").amqp_url
    client = connect_client(url)
    publisher = connect_client(url)
    blocked_events = []
    stored_count = fill_queue(client)
    publisher.connection.add_on_connection_blocked_callback(lambda *_: blocked_events.append(True))
    channel = publisher.open_channel()
    channel.basic_publish("", "orders", b"y" * 100_000)
    try:
        publisher.wait_until(lambda: blocked_events)
    except ChannelClosedByBroker as error:
        assert "storage" in error.reply_text
    consumer = client.start_consumer("orders", auto_ack=True).wait_for_deliveries(stored_count)
    if blocked_events:
        assert consumer.wait_for_deliveries(stored_count + 1)[-1].body[:1] == b"y"
        synchronize_channel(channel)
