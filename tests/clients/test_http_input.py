"""The simple routes and /v1 apply each input or refuse it, and a batch that fails entirely has an error status."""

import pytest
import requests

from support.common import make_unique_name, wait_until_equal
from support.server import ADMIN_CREDENTIALS

pytestmark = [pytest.mark.siding_only, pytest.mark.stores("memory")]


@pytest.fixture
def queue_name():
    return make_unique_name()


@pytest.fixture
def call_queue_api(server, queue_name):
    def send_request(method, path, body=None):
        url = f"{server.url}/v1/apps/default/queues/{queue_name}{path}"
        response = requests.request(method, url, json=body, auth=ADMIN_CREDENTIALS)
        return response.status_code, response.json() if response.content else None

    assert send_request("PUT", "", {"max_messages": 2, "max_message_bytes": 1000})[0] == 200
    return send_request


def push_messages(call_queue_api, *bodies):
    return call_queue_api("POST", "/messages", {"messages": [{"body": body} for body in bodies]})


def list_bodies(call_queue_api, path="/messages"):
    return [message["body"] for message in call_queue_api("GET", path)[1]["messages"]]


def reserve_receipt(call_queue_api):
    return call_queue_api("POST", "/reserve")[1]["messages"][0]["receipt"]


def settle_receipts(call_queue_api, action, *receipts, **fields):
    return call_queue_api("POST", "/settle", {"settlements": [{"action": action, "receipts": receipts, **fields}]})


@pytest.mark.stores("memory", "sqlite", "postgres")
def test_push_that_stores_nothing_returns_status_of_cause(server, call_queue_api, queue_name):
    status, body = push_messages(call_queue_api, "x" * 2000)
    assert status == 413
    assert body.get("code") == "too_large"
    assert body.get("max_size") == 1000

    status, body = push_messages(call_queue_api, "a", "b", "c")
    assert status == 200
    assert ["id" in result for result in body["results"]] == [True, True, False]

    status, body = push_messages(call_queue_api, "d", "x" * 2000)
    assert status == 507
    assert body["code"] == "full"
    assert body["limit"] == "messages"
    assert [result["problem"]["code"] for result in body["results"]] == ["full", "too_large"]
    assert "limit of messages" in server.run_cli("push", "default", queue_name, "e", check=False).stderr


def test_duplicate_push_succeeds(call_queue_api):
    request = {"messages": [{"body": "a", "dedupe_key": "key"}]}
    assert [call_queue_api("POST", "/messages", request)[0] for _ in range(2)] == [200, 200]


def test_settle_that_settles_nothing_returns_status_of_cause(call_queue_api):
    push_messages(call_queue_api, "a")
    receipt = reserve_receipt(call_queue_api)
    status, body = settle_receipts(call_queue_api, "delete", "malformed", receipt)
    assert status == 200
    assert body["problems"][1] is None
    status, body = settle_receipts(call_queue_api, "delete", receipt, "malformed")
    assert status == 404
    assert body.get("code") == "no_such_message"
    assert [problem["code"] for problem in body["problems"]] == ["no_such_message", "invalid_receipt"]


def test_settle_refuses_field_unused_by_action(call_queue_api):
    push_messages(call_queue_api, "a")
    receipt = reserve_receipt(call_queue_api)
    for action, field, value in [("delete", "seconds", 60), ("reject", "seconds", 60), ("defer", "error", "busy")]:
        status, body = settle_receipts(call_queue_api, action, receipt, **{field: value})
        assert status == 400
        assert f"`{field}`" in body["error"]
    assert settle_receipts(call_queue_api, "fail", receipt, seconds=60, error="busy")[0] == 200


def test_edited_replay_refuses_fields_other_than_body(call_queue_api):
    push_messages(call_queue_api, "a")
    settle_receipts(call_queue_api, "reject", reserve_receipt(call_queue_api))
    path = f"/dead/{call_queue_api('GET', '/dead')[1]['messages'][0]['id']}/replay"
    status, body = call_queue_api("POST", path, {"body": "b", "delay_seconds": 60})
    assert status == 400
    assert "`delay_seconds`" in body["error"]
    assert call_queue_api("POST", path, {"body": "b"})[0] == 204
    assert list_bodies(call_queue_api) == ["b"]


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_cause"),
    [
        ("POST", "/messages?delay_seconds=60", {"messages": [{"body": "b"}]}, "`delay_seconds`"),
        ("GET", "/messages?group=g", None, "`group`; this route accepts state, after"),
        ("POST", "/purge?text=b", None, "`text`"),
        ("POST", "/purge", {"matching": {"text": "b"}}, "no request body"),
        ("DELETE", "?if_empty=true", None, "`if_empty`"),
    ],
)
def test_undeclared_query_parameter_or_body_is_refused(call_queue_api, method, path, body, expected_cause):
    push_messages(call_queue_api, "a")
    status, response = call_queue_api(method, path, body)
    assert status == 400
    assert expected_cause in response["error"]
    assert list_bodies(call_queue_api) == ["a"]
    assert call_queue_api("POST", "/purge?in_flight=true", {}) == (200, {"count": 1})


@pytest.mark.stores("memory", "sqlite", "postgres")
def test_send_applies_delay_seconds(server, queue_name):
    url = f"{server.url}/queues/{queue_name}"
    for message, delay_seconds in [("later", 900), ("soon", 0.2)]:
        send_response = requests.post(f"{url}/send", json={"message": message, "delaySeconds": delay_seconds})
        send_response.raise_for_status()
    wait_until_equal(1, lambda: requests.get(f"{url}/stats").json()["messagesAvailable"], timeout_seconds=3)
    messages = requests.post(f"{url}/receive", json={"maxMessages": 10}).json()
    assert [message["body"] for message in messages] == ["soon"]
    assert requests.post(f"{url}/delete", json=messages[0]).status_code == 204


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("send", {"message": "b", "delay": 60}, "delay"),
        ("receive", {"visibilityTimeout": 600}, "visibilityTimeout"),
        ("receive?waitSeconds=1", {}, "waitSeconds"),
        ("purge", {"queue": "other"}, "queue"),
        ("purge?queue=other", {}, "queue"),
    ],
)
def test_simple_routes_refuse_unknown_input(server, queue_name, path, body, field):
    url = f"{server.url}/queues/{queue_name}"
    requests.post(f"{url}/send", json={"message": "a"}).raise_for_status()
    response = requests.post(f"{url}/{path}", json=body)
    assert response.status_code == 400
    assert f"`{field}`" in response.json()["error"]
    assert requests.get(f"{url}/stats").json() == {"messagesAvailable": 1, "messagesInFlight": 0}
