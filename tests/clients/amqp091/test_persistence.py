"""Which queues honour transient delivery mode."""

import pytest

from support.amqp import QUORUM_ARGUMENTS, make_dead_letter_arguments, synchronize_channel
from support.common import make_unique_name
from support.sqs import make_json_client

pytestmark = pytest.mark.stores("sqlite", "postgres")


def kill_and_restart_server(server):
    server.kill()
    server.start()


def test_only_classic_queue_honours_transient_delivery_mode(start_server, connect_client, store):
    server = start_server()
    server.run_cli("queues", "create", "default", "orders")
    sqs_queue = make_unique_name()
    make_json_client(server.url).create_queue(QueueName=sqs_queue)
    client = connect_client(server.amqp_url)
    classic_queue = client.declare_queue()
    persistent_queues = ["orders", sqs_queue, client.declare_queue(QUORUM_ARGUMENTS)]
    client.main_channel.queue_declare("orders", durable=True, arguments={"x-queue-type": "classic"})
    for queue in [classic_queue, *persistent_queues]:
        client.main_channel.queue_bind(queue, "amq.fanout")
    client.publish_messages("", "unset", exchange="amq.fanout")
    client.publish_messages("", "transient", exchange="amq.fanout", delivery_mode=1)

    kill_and_restart_server(server)

    client = connect_client(server.amqp_url)
    for queue in persistent_queues:
        assert client.count_messages(queue) == 2, queue
        deliveries = [client.get_message(queue) for _ in range(2)]
        assert [(delivery.text, delivery.properties.delivery_mode) for delivery in deliveries] == [
            ("unset", None),
            ("transient", 1),
        ]
    assert client.count_messages(classic_queue) == (0 if store == "sqlite" else 2)


@pytest.mark.parametrize("source_type", ["provisioned", "classic"])
def test_dead_letter_persists_outside_classic_queues(start_server, connect_client, source_type):
    server = start_server()
    server.run_cli("queues", "create", "default", "orders")
    client = connect_client(server.amqp_url)
    if source_type == "provisioned":
        source_queue = "orders"
    else:
        source_queue = client.declare_queue(make_dead_letter_arguments("orders.dead"))
    client.publish_messages(source_queue)
    client.main_channel.basic_reject(client.wait_for_message(source_queue).tag, requeue=False)
    synchronize_channel(client.main_channel)
    assert client.count_messages("orders.dead") == 1

    kill_and_restart_server(server)

    assert connect_client(server.amqp_url).drain_queue("orders.dead") == ["hello"]
