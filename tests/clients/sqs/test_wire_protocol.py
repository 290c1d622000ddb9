"""Wire-level behaviour that boto3 does not expose, or that only other SDKs use."""

import datetime
import json
import re
import socket
import time
from unittest import mock
from xml.etree import ElementTree

import pytest
import requests
from botocore.auth import SigV4Auth, SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support.common import make_unique_name
from support.server import ADMIN_TOKEN
from support.sqs import ERROR_CODE_PREFIX, INVALID_PARAMETER_VALUE, NONEXISTENT_QUEUE, compute_md5, make_json_client

JSON_CONTENT_TYPE = "application/x-amz-json-1.0"
XML_NAMESPACES = {"": "http://queue.amazonaws.com/doc/2012-11-05/"}
SQS_TYPE_PREFIX = "com.amazonaws.sqs#"
CORAL_TYPE_PREFIX = "com.amazon.coral.service#"

pytestmark = [pytest.mark.siding_only, pytest.mark.stores("memory")]


@pytest.fixture
def make_client():
    return make_json_client


def make_json_headers(action):
    return {"Content-Type": JSON_CONTENT_TYPE, "X-Amz-Target": f"AmazonSQS.{action}"}


def post_json(url, action, headers=None, **body):
    return requests.post(url, json.dumps(body), headers=make_json_headers(action) | (headers or {}))


def parse_query_error(response):
    root = ElementTree.fromstring(response.content)
    assert root.tag.rpartition("}")[2] == "ErrorResponse"
    assert root.findtext("{*}Error/{*}Type") == "Sender"
    return response.status_code, root.findtext("{*}Error/{*}Code")


def sign_request(method, url, signer=SigV4Auth, **request_options):
    request = AWSRequest(method, url, **request_options)
    signer(Credentials("admin", ADMIN_TOKEN, "a session token"), "sqs", "elasticmq").add_auth(request)
    return request.prepare()


def send_request(request):
    return requests.request(request.method, request.url, data=request.body, headers=dict(request.headers))


def test_json_responses_omit_empty_fields(server, queue):
    for action, body in [
        ("ReceiveMessage", {}),
        ("ListQueueTags", {}),
        ("ListQueues", {"QueueNamePrefix": make_unique_name()}),
    ]:
        response = post_json(server.url, action, **(body or {"QueueUrl": queue.url}))
        assert response.status_code == 200
        assert response.headers["Content-Type"] == JSON_CONTENT_TYPE
        assert response.json() == {}
        assert response.headers["x-amzn-RequestId"]


def test_json_errors_include_json_and_query_codes(server, queue):
    for action, body, status, error_type, code in [
        (
            "GetQueueUrl",
            {"QueueName": make_unique_name()},
            400,
            SQS_TYPE_PREFIX + "QueueDoesNotExist",
            NONEXISTENT_QUEUE,
        ),
        (
            "CreateQueue",
            {"QueueName": queue.name, "Attributes": {"DelaySeconds": "1"}},
            400,
            SQS_TYPE_PREFIX + "QueueNameExists",
            "QueueAlreadyExists",
        ),
        (
            "CreateQueue",
            {"QueueName": "a b"},
            400,
            CORAL_TYPE_PREFIX + "InvalidParameterValueException",
            INVALID_PARAMETER_VALUE,
        ),
        (
            "SendMessage",
            {"MessageBody": ""},
            400,
            CORAL_TYPE_PREFIX + "MissingRequiredParameterException",
            "MissingParameter",
        ),
        (
            "SendMessageBatch",
            {"Entries": []},
            400,
            SQS_TYPE_PREFIX + "EmptyBatchRequest",
            ERROR_CODE_PREFIX + "EmptyBatchRequest",
        ),
        (
            "DeleteMessage",
            {"ReceiptHandle": "x"},
            404,
            SQS_TYPE_PREFIX + "ReceiptHandleIsInvalid",
            "ReceiptHandleIsInvalid",
        ),
    ]:
        response = post_json(server.url, action, **(body if "QueueName" in body else body | {"QueueUrl": queue.url}))
        assert response.status_code == status
        assert response.json()["__type"] == error_type
        assert response.headers["x-amzn-query-error"] == f"{code};Sender"
        assert response.json()["message"]


def test_malformed_json_returns_sender_error(server, queue):
    for action, body in [
        ("SendMessage", "{"),
        ("SendMessage", "[]"),
        ("SendMessage", b"\xff"),
        ("SendMessage", "{}"),
        ("SendMessage", json.dumps({"QueueUrl": queue.url, "MessageBody": ["a"]})),
        ("SendMessage", "[" * 100_000),
        ("UnknownAction", "{}"),
    ]:
        response = requests.post(server.url, body, headers=make_json_headers(action))
        assert response.status_code == 400, body[:80]
        assert response.headers["x-amzn-query-error"].split(";")[1] == "Sender", body[:80]
    assert queue.receive_messages() == []


def test_both_protocols_work_on_queue_path(queue):
    assert post_json(queue.url, "SendMessage", QueueUrl=queue.url, MessageBody="json").ok
    assert requests.post(queue.url, {"Action": "SendMessage", "MessageBody": "form"}).ok
    assert requests.get(queue.url, {"Action": "SendMessage", "Version": "2012-11-05", "MessageBody": "a b+c"}).ok
    assert queue.receive_bodies() == ["json", "form", "a b+c"]


def test_query_responses_match_amazon_format(queue):
    queue.send_body("a\r<b>")
    response = requests.post(queue.url, {"Action": "ReceiveMessage"})
    root = ElementTree.fromstring(response.content)
    assert response.headers["Content-Type"].startswith("text/xml")
    assert root.tag == f"{{{XML_NAMESPACES['']}}}ReceiveMessageResponse"
    assert root.findtext("ReceiveMessageResult/Message/MD5OfBody", namespaces=XML_NAMESPACES) == compute_md5("a\r<b>")
    assert root.findtext("ResponseMetadata/RequestId", namespaces=XML_NAMESPACES)
    assert "a&#xD;&lt;b" in response.text
    purge_root = ElementTree.fromstring(requests.post(queue.url, {"Action": "PurgeQueue"}).content)
    assert [child.tag.rpartition("}")[2] for child in purge_root] == ["ResponseMetadata"]


def test_query_lists_are_ordered_by_numeric_index(queue):
    form = {"Action": "SendMessageBatch"}
    for entry_number in sorted(map(str, range(1, 11))):
        form |= {
            f"SendMessageBatchRequestEntry.{entry_number}.{field}": entry_number for field in ("Id", "MessageBody")
        }
    assert requests.post(queue.url, form).ok
    assert queue.receive_bodies() == [str(entry_number) for entry_number in range(1, 11)]


def test_query_errors_are_compact_xml(server, queue):
    for url, action in [(server.url, "UnknownAction"), (queue.url, "ListQueues"), (queue.url, "CreateQueue")]:
        response = requests.post(url, {"Action": action, "QueueName": make_unique_name()})
        assert parse_query_error(response) == (400, "InvalidAction")
        assert not re.search(r"^\s+$", response.text, re.MULTILINE)
    response = requests.get(queue.url)
    assert response.status_code == 404
    assert "<UnknownOperationException/>" in response.text


def test_unknown_account_returns_invalid_address(server, queue):
    form = {"Action": "ReceiveMessage", "QueueUrl": f"{server.url}/999999999999/{queue.name}"}
    assert parse_query_error(send_request(sign_request("GET", server.url, params=form))) == (404, "InvalidAddress")


def test_message_system_attribute_names_returns_trace_header(server, queue):
    post_json(server.url, "SendMessage", {"X-Amzn-Trace-Id": "Root=1-2-3"}, QueueUrl=queue.url, MessageBody="a")
    (message,) = queue.receive_message(MessageSystemAttributeNames=["AWSTraceHeader"])["Messages"]
    assert message["Attributes"] == {"AWSTraceHeader": "Root=1-2-3"}


def test_signature_verification_handles_paths_queries_and_header_whitespace(queue):
    def make_form(body):
        return {"MessageBody": body, "Action": "SendMessage"}

    for request in [
        sign_request("POST", queue.url, data=make_form("path"), headers={"X-Custom": "a   b  c"}),
        sign_request("GET", queue.url, params=make_form("query ~*+/é")),
        sign_request("GET", queue.url, SigV4QueryAuth, params=make_form("presigned ~*+/é")),
    ]:
        response = send_request(request)
        assert response.ok, response.text
    assert queue.receive_bodies() == ["path", "query ~*+/é", "presigned ~*+/é"]


def test_request_modified_after_signing_is_refused(queue):
    form = {"Action": "SendMessage", "MessageBody": "mine"}
    post_request = sign_request("POST", queue.url, data=form)
    post_request.body = post_request.body.replace("mine", "ours")
    presigned_request = sign_request("GET", queue.url, SigV4QueryAuth, params=form)
    presigned_request.url = presigned_request.url.replace("mine", "ours")
    for request in (post_request, presigned_request):
        assert parse_query_error(send_request(request)) == (403, "SignatureDoesNotMatch")
    assert queue.receive_messages() == []


def test_mismatched_body_hash_is_refused(queue):
    headers = {"Content-Type": "application/x-www-form-urlencoded", "X-Amz-Content-SHA256": "0" * 64}
    response = send_request(sign_request("POST", queue.url, data="Action=SendMessage&MessageBody=a", headers=headers))
    assert response.status_code in (400, 403)
    assert queue.receive_messages() == []


@pytest.mark.parametrize(("skew_minutes", "status"), [(-14, 200), (14, 200), (-16, 403), (16, 403)])
def test_clock_skew_limit_is_fifteen_minutes(server, skew_minutes, status):
    signing_time = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=skew_minutes)
    with mock.patch("botocore.auth.get_current_datetime", return_value=signing_time):
        request = sign_request("GET", server.url, params={"Action": "ListQueues"})
    assert send_request(request).status_code == status


def test_malformed_signature_returns_incomplete_signature(server):
    response = requests.post(
        server.url, {"Action": "ListQueues"}, headers={"Authorization": "AWS4-HMAC-SHA256 nonsense"}
    )
    assert parse_query_error(response) == (400, "IncompleteSignature")


def test_cross_origin_request_is_refused(queue):
    for headers in [{"Origin": "https://example.com"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "example.com"}]:
        response = requests.get(queue.url, {"Action": "SendMessage", "MessageBody": "a"}, headers=headers)
        assert response.status_code in (401, 403), headers
    assert queue.receive_messages() == []


@pytest.mark.stores("memory", "sqlite", "postgres")
def test_disconnected_long_poll_counts_no_receive(server, queue):
    path = queue.url.removeprefix(server.url)
    with socket.create_connection(("127.0.0.1", server.http_port)) as connection:
        request = f"GET {path}?Action=ReceiveMessage&WaitTimeSeconds=20 HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
        connection.sendall(request.encode())
        time.sleep(0.3)
    time.sleep(0.3)
    queue.send_body()
    assert queue.receive_one()["Attributes"]["ApproximateReceiveCount"] == "1"
