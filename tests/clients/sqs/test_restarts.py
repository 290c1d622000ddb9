"""Restarts, and two nodes on one Postgres."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.sqs import (
    NONEXISTENT_QUEUE,
    Queue,
    assert_duration,
    assert_sqs_error,
    make_json_client,
    make_redrive_policy,
    make_string_attribute,
)


@pytest.mark.stores("sqlite", "postgres")
def test_acknowledged_operations_survive_kill(start_server):
    server = start_server()
    sqs = make_json_client(server.url)
    dead_letter_queue = Queue.create(sqs, FifoQueue=True)
    fifo_queue = Queue.create(
        sqs, FifoQueue=True, VisibilityTimeout=120, RedrivePolicy=make_redrive_policy(dead_letter_queue, 5)
    )
    fifo_queue.tag_queue(Tags={"team": "pay"})
    attributes = {"n": make_string_attribute("1", "Number.int")}
    send_responses = [
        fifo_queue.send_body(body, group_id="g", deduplication_id=body, MessageAttributes=attributes) for body in "abc"
    ]
    fifo_queue.delete_received(fifo_queue.receive_one())
    in_flight_message = fifo_queue.receive_one()
    attributes_before_kill = fifo_queue.get_attributes()

    server.kill()
    server.start()

    assert fifo_queue.get_attributes() == attributes_before_kill
    assert fifo_queue.list_queue_tags()["Tags"] == {"team": "pay"}
    assert fifo_queue.send_body("a", group_id="g", deduplication_id="a")["MessageId"] == send_responses[0]["MessageId"]
    assert fifo_queue.receive_messages() == []
    fifo_queue.delete_received(in_flight_message)
    (last_message,) = fifo_queue.receive_messages()
    assert last_message["MessageId"] == send_responses[2]["MessageId"]
    assert last_message["MessageAttributes"] == attributes
    response = fifo_queue.send_body("d", group_id="g", deduplication_id="d")
    assert int(response["SequenceNumber"]) > int(send_responses[2]["SequenceNumber"])


@pytest.mark.stores("postgres")
def test_two_nodes_share_queues_long_polls_and_receipt_handles(start_server):
    first_node = start_server()
    second_node = start_server(same_store_as=first_node)
    first_node_queue = Queue.create(make_json_client(first_node.url))
    second_node_client = make_json_client(second_node.url)
    second_node_url = second_node_client.get_queue_url(QueueName=first_node_queue.name)["QueueUrl"]
    second_node_queue = Queue(second_node_client, second_node_url)
    with ThreadPoolExecutor() as pool, assert_duration(0, 8):
        long_poll = pool.submit(second_node_queue.receive_one)
        time.sleep(0.2)
        first_node_queue.send_body()
        first_node_queue.delete_received(long_poll.result())
    assert second_node_queue.get_counts() == (0, 0, 0)
    first_node_queue.delete_queue()
    with assert_sqs_error(NONEXISTENT_QUEUE):
        second_node_queue.send_body()
