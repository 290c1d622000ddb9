"""One queue, accessed over AMQP, SQS and the simple HTTP routes."""

import pytest
import requests

from support.common import wait_until_equal
from support.sqs import Queue, make_binary_attribute, make_json_client, make_string_attribute

pytestmark = pytest.mark.siding_only


@pytest.fixture
def sqs_queue(server, queue):
    return Queue(make_json_client(server.url), queue)


def test_amqp_headers_map_to_sqs_attributes_in_both_directions(amqp, queue, sqs_queue):
    attributes = {"text": make_string_attribute("é"), "bytes": make_binary_attribute(b"\0\xff")}
    amqp.publish_messages(queue, "from amqp", headers={"text": "é", "bytes": b"\0\xff", "number": 7})
    message = sqs_queue.receive_one()
    number_attribute = message["MessageAttributes"].pop("number")
    assert (message["Body"], message["MessageAttributes"]) == ("from amqp", attributes)
    assert number_attribute["DataType"].split(".")[0] == "Number"
    assert number_attribute["StringValue"] == "7"

    sqs_queue.send_body("from sqs", MessageAttributes=attributes)
    delivery = amqp.wait_for_message(queue)
    assert (delivery.text, delivery.headers) == ("from sqs", {"text": "é", "bytes": b"\0\xff"})


def test_message_invalid_in_sqs_does_not_block_queue(amqp, queue, sqs_queue):
    amqp.publish_messages(queue, b"\xff\0", b"", "last", headers={"nested": {"a": [1]}, "not a name!": None})
    bodies = [message["Body"] for message in sqs_queue.drain_messages()]
    assert len(set(bodies)) == 3
    assert bodies[-1] == "last"
    assert sqs_queue.get_counts() == (0, 0, 0)
    assert not any("\ufffd" in body for body in bodies)


def test_simple_routes_and_amqp_share_queue(server, amqp, queue, sqs_queue):
    queue_url = f"{server.url}/queues/{queue}"
    amqp.publish_messages(queue, "from amqp")
    (message,) = requests.post(f"{queue_url}/receive").json()
    assert message["body"] == "from amqp"
    assert requests.post(f"{queue_url}/delete", json={"receiptHandle": message["receiptHandle"]}).status_code == 204

    consumer = amqp.start_consumer(queue)
    requests.post(f"{queue_url}/send", json={"message": "from rest"}).raise_for_status()
    assert consumer.wait_for_deliveries(1).texts == ["from rest"]
    wait_until_equal((0, 1, 0), sqs_queue.get_counts)
