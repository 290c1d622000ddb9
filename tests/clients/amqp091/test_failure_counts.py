"""Which requeues count as failures towards a queue's redelivery limit."""

import contextlib

import pika
import pytest
from pika.spec import Basic, Channel, Connection

from support.amqp import QUORUM_ARGUMENTS, synchronize_channel
from support.common import make_unique_name, wait_until_equal
from support.frames import RawConnection, encode_method

pytestmark = pytest.mark.siding_only

BODIES = ["oldest", "newest"]
MAX_UNCOUNTED_RELEASES = 100


@pytest.fixture
def orders_queue(server, amqp):
    """A queue that dead-letters a message at its second failure."""
    name = make_unique_name()
    server.run_cli("queues", "create", "default", name, "--max-deliveries", "1")
    amqp.publish_messages(name, *BODIES)
    return name


def wait_until_settled(client, queue):
    wait_until_equal(len(BODIES), lambda: client.count_messages(queue) + client.count_messages(f"{queue}.dead"))


@contextlib.contextmanager
def consume_all(server, queue):
    with contextlib.closing(RawConnection(server.amqp_url)) as raw_connection:
        raw_connection.open_first_channel()
        raw_connection.call_method(Basic.Consume(queue=queue, consumer_tag="worker"), Basic.ConsumeOk)
        for _ in BODIES:
            raw_connection.expect_method(Basic.Deliver)
        yield raw_connection


CANCEL_FRAME = encode_method(1, Basic.Cancel("worker", nowait=True))
NACK_ALL_FRAME = encode_method(1, Basic.Nack(0, multiple=True, requeue=True))
REJECT_ALL_FRAMES = [encode_method(1, Basic.Reject(tag, requeue=True)) for tag in range(1, len(BODIES) + 1)]
CLOSE_CHANNEL_FRAME = encode_method(1, Channel.Close(200, "", 0, 0))
CLOSE_CONNECTION_FRAME = encode_method(0, Connection.Close(200, "", 0, 0))
GRACEFUL_CLOSES = {
    "channel close": ([CLOSE_CHANNEL_FRAME], Channel.CloseOk),
    "connection close": ([CLOSE_CONNECTION_FRAME], Connection.CloseOk),
    "recover": ([CANCEL_FRAME, encode_method(1, Basic.Recover(requeue=True))], Basic.RecoverOk),
    "reject, cancel": ([*REJECT_ALL_FRAMES, encode_method(1, Basic.Cancel("worker"))], Basic.CancelOk),
    "cancel, reject": ([CANCEL_FRAME, *REJECT_ALL_FRAMES, encode_method(1, Basic.Qos())], Basic.QosOk),
    "cancel, nack": ([CANCEL_FRAME, NACK_ALL_FRAME, encode_method(1, Basic.Qos())], Basic.QosOk),
}
HANDLER_REQUEUES = {
    "nack, cancel": ([NACK_ALL_FRAME, encode_method(1, Basic.Cancel("worker"))], Basic.CancelOk),
    "nack, channel close": ([NACK_ALL_FRAME, CLOSE_CHANNEL_FRAME], Channel.CloseOk),
    "nack, connection close": ([NACK_ALL_FRAME, CLOSE_CONNECTION_FRAME], Connection.CloseOk),
    "reject, channel close": ([*REJECT_ALL_FRAMES, CLOSE_CHANNEL_FRAME], Channel.CloseOk),
    "reject, connection close": ([*REJECT_ALL_FRAMES, CLOSE_CONNECTION_FRAME], Connection.CloseOk),
}


def test_graceful_close_counts_no_failure(server, amqp, orders_queue):
    for close_scenario, (frames, expected_reply) in [*GRACEFUL_CLOSES.items()] * 2:
        with consume_all(server, orders_queue) as raw_connection:
            raw_connection.send_bytes(*frames)
            raw_connection.expect_method(expected_reply)
        wait_until_settled(amqp, orders_queue)
        assert amqp.count_messages(f"{orders_queue}.dead") == 0, close_scenario


@pytest.mark.parametrize("close_scenario", HANDLER_REQUEUES)
def test_handler_requeue_before_graceful_close_counts_failure(server, amqp, orders_queue, close_scenario):
    frames, expected_reply = HANDLER_REQUEUES[close_scenario]
    for _ in range(2):
        with consume_all(server, orders_queue) as raw_connection:
            raw_connection.send_bytes(*frames)
            # A requeued message can be redelivered before the close, and is then released.
            while not isinstance(reply := raw_connection.read_method(), expected_reply):
                assert isinstance(reply, Basic.Deliver), reply
        wait_until_settled(amqp, orders_queue)
    assert sorted(amqp.drain_queue(f"{orders_queue}.dead")) == sorted(BODIES)


def run_crashing_worker(url, queue, requeue_method):
    """Runs a worker whose handler requeues its first message and raises. pika then cancels, and closes with 200."""

    def handle_message(channel, delivery, *_):
        getattr(channel, requeue_method)(delivery.delivery_tag)
        raise RuntimeError("poison message")

    with (
        pytest.raises(RuntimeError, match="poison message"),
        pika.BlockingConnection(pika.URLParameters(url)) as connection,
    ):
        channel = connection.channel()
        channel.basic_consume(queue, handle_message)
        channel.start_consuming()


def test_worker_that_nacks_and_exits_dead_letters_poison_message(server, amqp, orders_queue):
    for _ in range(2):
        run_crashing_worker(server.amqp_url, orders_queue, "basic_nack")
        wait_until_settled(amqp, orders_queue)
    assert amqp.drain_queue(f"{orders_queue}.dead") == ["oldest"]
    assert amqp.drain_queue(orders_queue) == ["newest"]


def release_repeatedly(client, queue, release_count):
    """Delivers and releases every message `release_count` times, as that many deploys do."""
    channel = client.open_channel()
    for _ in range(release_count):
        for _ in BODIES:
            client.wait_for_message(queue, channel)
        channel.basic_recover(requeue=True)
    channel.close()


def test_worker_that_rejects_and_exits_dead_letters_only_poison_message(server, amqp, orders_queue):
    release_repeatedly(amqp, orders_queue, MAX_UNCOUNTED_RELEASES)
    for _ in range(2):
        run_crashing_worker(server.amqp_url, orders_queue, "basic_reject")
        wait_until_settled(amqp, orders_queue)
    assert amqp.drain_queue(f"{orders_queue}.dead") == ["oldest"]
    assert amqp.drain_queue(orders_queue) == ["newest"]


@pytest.mark.parametrize("close_scenario", ["reject, cancel", "cancel, nack"])
def test_ambiguous_requeue_counts_failure_after_release_limit(server, amqp, orders_queue, close_scenario):
    frames, expected_reply = GRACEFUL_CLOSES[close_scenario]
    release_repeatedly(amqp, orders_queue, MAX_UNCOUNTED_RELEASES - 1)
    # The first run is the last uncounted release, and the next two are failures.
    for expected_dead_letters in [[], [], ["oldest"]]:
        with consume_all(server, orders_queue) as raw_connection:
            raw_connection.send_bytes(*frames)
            raw_connection.expect_method(expected_reply)
        wait_until_settled(amqp, orders_queue)
        assert amqp.drain_queue(f"{orders_queue}.dead") == expected_dead_letters


@pytest.mark.parametrize("close_scenario", ["lost socket", "close with an error code"])
def test_abnormal_close_counts_failure_for_oldest_message_only(server, amqp, orders_queue, close_scenario):
    for _ in range(2):
        with consume_all(server, orders_queue) as raw_connection:
            if close_scenario != "lost socket":
                raw_connection.call_method(
                    Connection.Close(541, "handler crashed", 0, 0), Connection.CloseOk, channel=0
                )
        wait_until_settled(amqp, orders_queue)
    assert amqp.drain_queue(f"{orders_queue}.dead") == ["oldest"]
    assert amqp.drain_queue(orders_queue) == ["newest"]


def test_pika_requeue_of_prefetched_messages_at_close_counts_no_failure(server, connect_client, amqp, orders_queue):
    for _ in range(4):
        worker_client = connect_client(server.amqp_url)
        consumer = worker_client.start_consumer(orders_queue)
        wait_until_equal(0, lambda: amqp.count_messages(orders_queue))
        # This reads the deliveries into pika's buffer, and does not run the callback.
        synchronize_channel(consumer.channel)
        worker_client.close()
        assert consumer == []
        wait_until_settled(amqp, orders_queue)
    assert amqp.drain_queue(orders_queue) == BODIES


def test_requeue_loop_on_active_consumer_dead_letters_messages(amqp, other_client, orders_queue):
    channel = other_client.open_channel()
    channel.basic_consume(orders_queue, lambda channel, delivery, *_: channel.basic_reject(delivery.delivery_tag))
    other_client.wait_until(lambda: amqp.count_messages(f"{orders_queue}.dead") == len(BODIES))


def test_consume_cancel_requeue_loop_dead_letters_messages(amqp, orders_queue):
    channel = amqp.open_channel()
    for _ in range(3):
        consumer = amqp.start_consumer(orders_queue, channel).wait_for_deliveries(len(BODIES))
        channel.basic_cancel(consumer.tag)
        channel.basic_nack(0, multiple=True)
    assert amqp.drain_queue(f"{orders_queue}.dead") == BODIES
    assert amqp.drain_queue(orders_queue) == []


def test_graceful_closes_do_not_exhaust_default_quorum_delivery_limit(amqp):
    queue = amqp.declare_queue(QUORUM_ARGUMENTS)
    amqp.publish_messages(queue)
    for _ in range(25):
        amqp.start_consumer(queue).wait_for_deliveries(1).channel.close()
    assert amqp.drain_queue(queue) == ["hello"]
