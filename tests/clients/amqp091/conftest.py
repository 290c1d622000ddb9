import contextlib
import threading

import pytest
from pika.exceptions import AMQPError

from support.amqp import AmqpClient


@pytest.fixture
def connect_client():
    clients = []

    def connect_client(url):
        clients.append(AmqpClient(url))
        return clients[-1]

    def close_clients():
        for client in clients:
            # The test may have killed the server.
            with contextlib.suppress(AMQPError):
                client.close()

    yield connect_client
    # Closing a hung connection blocks forever, and pytest-timeout is inactive after a test has failed.
    close_thread = threading.Thread(target=close_clients, daemon=True)
    close_thread.start()
    close_thread.join(10)
    assert not close_thread.is_alive(), "a connection did not close within 10 s"


@pytest.fixture
def amqp(server, connect_client):
    return connect_client(server.amqp_url)


@pytest.fixture
def other_client(server, connect_client):
    return connect_client(server.amqp_url)


@pytest.fixture
def queue(amqp):
    return amqp.declare_queue()


@pytest.fixture
def dead_letter_queue(amqp):
    return amqp.declare_queue()
