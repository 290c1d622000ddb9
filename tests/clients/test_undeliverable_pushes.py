"""A push is refused if the message would expire before its delay ends."""

import pytest
import requests

from support.admin import call_api
from support.common import make_unique_name
from support.server import ADMIN_CREDENTIALS
from support.sqs import Queue, make_json_client

pytestmark = pytest.mark.siding_only


def create_queue(server, settings):
    path = f"/apps/default/queues/{make_unique_name()}"
    call_api(server, "PUT", path, settings)
    return path


def push_messages(server, path, *messages):
    body = {"messages": [{"body": "a"} | message for message in messages]}
    return requests.post(f"{server.url}/v1{path}/messages", json=body, auth=ADMIN_CREDENTIALS)


def count_messages(server, path):
    return len(call_api(server, "GET", f"{path}/messages").json()["messages"])


@pytest.mark.parametrize(
    ("settings", "message", "expected_text"),
    [
        ({"retention_seconds": 60}, {"delay_seconds": 60}, "60 s must be less than the queue's retention of 60 s"),
        ({"retention_seconds": 10, "delay_seconds": 100}, {}, "100 s must be less than the queue's retention of 10 s"),
        ({"retention_seconds": 60}, {"deliver_at": "2100-01-01T00:00:00Z"}, "the queue's retention of 60 s"),
        ({}, {"delay_seconds": 9, "expire_after_seconds": 2.5}, "9 s must be less than its expiry of 2.5 s"),
        ({"delay_seconds": 9}, {"expire_after_seconds": 9}, "9 s must be less than its expiry of 9 s"),
        ({}, {"deliver_at": "2100-01-01T00:00:00Z", "expire_at": "2100-01-01T00:00:00Z"}, "its expiry"),
    ],
)
def test_push_is_refused_if_message_expires_during_delay(server, settings, message, expected_text):
    path = create_queue(server, settings)
    response = push_messages(server, path, message)
    assert response.status_code == 400
    assert expected_text in response.json()["error"]
    assert count_messages(server, path) == 0


def test_only_undeliverable_messages_of_batch_are_refused(server):
    path = create_queue(server, {"retention_seconds": 60, "delay_seconds": 60})
    response = push_messages(server, path, {"delay_seconds": 59}, {}, {"delay_seconds": 0})
    assert ["id" in result for result in response.json()["results"]] == [True, False, True]
    assert count_messages(server, path) == 2


def test_simple_send_refuses_delay_beyond_default_retention(server):
    url = f"{server.url}/queues/{make_unique_name()}/send"
    response = requests.post(url, json={"message": "a", "delaySeconds": 30 * 86400})
    assert response.status_code == 400
    assert "retention of 604800 s" in response.text


def test_sqs_accepts_delay_beyond_retention(server):
    queue = Queue.create(make_json_client(server.url), MessageRetentionPeriod=60, DelaySeconds=900)
    queue.send_body()
    queue.send_message_batch(Entries=[{"Id": "a", "MessageBody": "a", "DelaySeconds": 120}])
    assert queue.get_counts() == (0, 0, 2)
