"""Clients for both SQS protocols (JSON and Query) with one interface, and helpers for the SQS tests."""

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
import time
from multiprocessing.connection import Client

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from support.common import CLIENT_TESTS_DIRECTORY, add_length_prefix, make_unique_name

ERROR_CODE_PREFIX = "AWS.SimpleQueueService."
NONEXISTENT_QUEUE = ERROR_CODE_PREFIX + "NonExistentQueue"
INVALID_PARAMETER_VALUE = "InvalidParameterValue"


@functools.cache
def make_json_client(url, access_key="dummy", secret_key="dummy", region="us-east-1"):
    # Validation is off so that the server receives invalid input. Retries are off so that its errors surface.
    config = Config(parameter_validation=False, retries={"total_max_attempts": 1}, read_timeout=30)
    client = boto3.client(
        "sqs", region, endpoint_url=url, aws_access_key_id=access_key, aws_secret_access_key=secret_key, config=config
    )
    assert client.meta.service_model.protocol == "json"
    return client


class QueryBridge:
    def __init__(self, directory):
        self.address = str(directory / "socket")
        self.process = subprocess.Popen(
            [sys.executable, "-P", CLIENT_TESTS_DIRECTORY / "support/query_bridge.py", self.address],
            env=os.environ | {"PYTHONPATH": os.environ["SIDING_TEST_QUERY_BOTOCORE"]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.process.stdout.readline() == b"query\n"

    def make_client(self, url, access_key="dummy", secret_key="dummy", region="us-east-1"):
        return QueryClient(self.address, (url, access_key, secret_key, region))


class QueryClient:
    def __init__(self, address, client_arguments):
        self.address = address
        self.client_arguments = client_arguments

    def __getattr__(self, action):
        def call_action(**parameters):
            with Client(self.address) as connection:
                connection.send((self.client_arguments, action, parameters))
                outcome, value = connection.recv()
            if outcome == "client_error":
                raise ClientError(value, action)
            assert outcome == "ok", value
            return value

        return call_action


class Queue:
    """An SQS queue. Any other attribute is the client's action of that name, with `QueueUrl` bound."""

    def __init__(self, sqs, url):
        self.sqs = sqs
        self.url = url
        self.name = url.rsplit("/", 1)[-1]

    @classmethod
    def create(cls, sqs, name=None, **attributes):
        name = name or make_unique_name() + (".fifo" if attributes.get("FifoQueue") else "")
        return cls(sqs, sqs.create_queue(QueueName=name, Attributes=stringify_attributes(attributes))["QueueUrl"])

    def __getattr__(self, action):
        return functools.partial(getattr(self.sqs, action), QueueUrl=self.url)

    @property
    def arn(self):
        return self.get_attributes()["QueueArn"]

    def get_attributes(self):
        return self.get_queue_attributes(AttributeNames=["All"])["Attributes"]

    def set_attributes(self, **attributes):
        self.set_queue_attributes(Attributes=stringify_attributes(attributes))

    def get_counts(self):
        """Returns the numbers of visible, in-flight and delayed messages."""
        attributes_by_name = self.get_attributes()
        return tuple(
            int(attributes_by_name["ApproximateNumberOfMessages" + suffix]) for suffix in ("", "NotVisible", "Delayed")
        )

    def send_body(self, body="hello", group_id=None, deduplication_id=None, **options):
        ids = {"MessageGroupId": group_id, "MessageDeduplicationId": deduplication_id}
        given_ids = {name: value for name, value in ids.items() if value is not None}
        return self.send_message(MessageBody=body, **given_ids, **options)

    def receive_messages(self, max_messages=10, **options):
        options = {"AttributeNames": ["All"], "MessageAttributeNames": ["All"]} | options
        return self.receive_message(MaxNumberOfMessages=max_messages, **options).get("Messages", [])

    def receive_one(self, **options):
        (message,) = self.receive_messages(1, WaitTimeSeconds=10, **options)
        return message

    def receive_bodies(self, max_messages=10, **options):
        return [message["Body"] for message in self.receive_messages(max_messages, **options)]

    def delete_received(self, message):
        self.delete_message(ReceiptHandle=message["ReceiptHandle"])

    def set_visibility_timeout(self, message, timeout_seconds):
        self.change_message_visibility(ReceiptHandle=message["ReceiptHandle"], VisibilityTimeout=timeout_seconds)

    def drain_messages(self):
        messages = []
        while batch := self.receive_messages():
            messages += batch
            for message in batch:
                self.delete_received(message)
        return messages


def stringify_attributes(attributes):
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in attributes.items()}


def make_redrive_policy(dead_letter_queue, max_receive_count):
    return {"deadLetterTargetArn": dead_letter_queue.arn, "maxReceiveCount": max_receive_count}


def make_string_attribute(value, data_type="String"):
    return {"DataType": data_type, "StringValue": value}


def make_binary_attribute(value, data_type="Binary"):
    return {"DataType": data_type, "BinaryValue": value}


def compute_md5(text):
    return hashlib.md5(text.encode()).hexdigest()


def compute_attributes_md5(attributes):
    digest = hashlib.md5()
    for name, value in sorted(attributes.items()):
        if "BinaryValue" in value:
            transport_type = b"\2"
            data = value["BinaryValue"]
        else:
            transport_type = b"\1"
            data = value["StringValue"].encode()
        digest.update(
            add_length_prefix(name.encode())
            + add_length_prefix(value["DataType"].encode())
            + transport_type
            + add_length_prefix(data)
        )
    return digest.hexdigest()


@contextlib.contextmanager
def assert_sqs_error(code, status=400, case=None):
    try:
        yield
    except ClientError as error:
        response = error.response
    else:
        pytest.fail(f"expected error {code}, but the request succeeded" + ("" if case is None else f": {case!r:.200}"))
    assert response["Error"]["Code"] == code, f"{case!r:.200}"
    assert response["ResponseMetadata"]["HTTPStatusCode"] == status, f"{case!r:.200}"
    assert response["Error"]["Message"]


@contextlib.contextmanager
def assert_duration(min_seconds, max_seconds):
    started_at = time.monotonic()
    yield
    assert min_seconds <= time.monotonic() - started_at <= max_seconds
