"""Only the signed parts of a request select its action, its queue and its parameters."""

import http.client
import json
from urllib.parse import urlsplit

import pytest
from botocore.auth import SigV4Auth, SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support.server import ADMIN_TOKEN
from support.sqs import Queue, make_json_client

pytestmark = [pytest.mark.siding_only, pytest.mark.stores("memory")]

SEND_QUERY = "?Action=SendMessage&MessageBody=signed"


@pytest.fixture
def make_client():
    return make_json_client


def sign_request(url, signer=SigV4QueryAuth, **options):
    request = AWSRequest("GET", url)
    signer(Credentials("admin", ADMIN_TOKEN), "sqs", "us-east-1", **options).add_auth(request)
    return request


def send_request(url, headers=None, body=None):
    """Returns the status. Unlike `requests`, it does not normalize the path."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    try:
        connection.request("GET", f"{parts.path}?{parts.query}", body, headers or {})
        return connection.getresponse().status
    finally:
        connection.close()


@pytest.mark.parametrize("signer", [SigV4QueryAuth, SigV4Auth])
def test_unsigned_target_header_is_refused(queue, signer):
    queue.send_body("kept")
    request = sign_request(queue.url + SEND_QUERY, signer)
    assert send_request(request.url, {**request.headers, "X-Amz-Target": "AmazonSQS.PurgeQueue"}) == 403
    assert send_request(request.url, dict(request.headers)) == 200
    assert queue.receive_bodies() == ["kept", "signed"]


def test_unsigned_body_is_refused(queue):
    queue.send_body("kept")
    url = sign_request(queue.url + SEND_QUERY).url
    for headers in [{}, {"X-Amz-Content-SHA256": "UNSIGNED-PAYLOAD"}]:
        assert send_request(url, headers, "Action=PurgeQueue") == 403
    assert send_request(url + "&Action=PurgeQueue") == 403
    assert queue.receive_bodies() == ["kept"]


def test_parameter_order_cannot_select_value(queue):
    queue.send_body("kept")
    request = sign_request(f"{queue.url}?Action=PurgeQueue&Action=ListQueueTags", SigV4Auth)
    assert send_request(f"{queue.url}?Action=ListQueueTags&Action=PurgeQueue", dict(request.headers)) == 400
    assert queue.receive_bodies() == ["kept"]


def test_dot_segment_cannot_select_another_account(server, create_queue):
    provisioned = server.provision_app()
    orders_queue = Queue(
        make_json_client(server.url, "admin", ADMIN_TOKEN), provisioned.env["SIDING_QUEUE_ORDERS_SQS_URL"]
    )
    same_name_in_default_app = create_queue("orders")
    url = sign_request(orders_queue.url + SEND_QUERY).url
    assert send_request(url.replace("/orders?", "/./orders?")) == 200
    assert orders_queue.receive_bodies() == ["signed"]
    assert same_name_in_default_app.receive_bodies() == []
    same_name_in_default_app.delete_queue()


def test_presigned_url_ignores_unsigned_trace_header(queue):
    headers = {"X-Amzn-Trace-Id": "Root=1-2-3", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    assert send_request(sign_request(queue.url + SEND_QUERY).url, headers) == 200
    message = queue.receive_one()
    assert "AWSTraceHeader" not in message["Attributes"]
    assert "MessageAttributes" not in message


def test_expiry_over_seven_days_is_refused(queue):
    assert send_request(sign_request(queue.url + SEND_QUERY, expires=604_801).url) == 400
    assert send_request(sign_request(queue.url + SEND_QUERY, expires=604_800).url) == 200


@pytest.mark.parametrize("signed_header_names", ["host;padding;padding", "host;padding;Padding"])
def test_repeated_signed_header_is_refused_before_verification(server, signed_header_names):
    scope = "admin/20270101/us-east-1/sqs/aws4_request"
    authorization = f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders={signed_header_names}, Signature={'0' * 64}"
    connection = http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=30)
    headers = {"Authorization": authorization, "Padding": "x" * 1000, "X-Amz-Target": "AmazonSQS.ListQueues"}
    connection.request("POST", "/", "{}", headers)
    error = json.load(connection.getresponse())
    connection.close()
    assert error["__type"].endswith("IncompleteSignatureException")
    assert "padding" in error["message"].lower()
