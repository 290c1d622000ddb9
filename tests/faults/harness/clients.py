"""One client per protocol, behind a common interface. No client retries a request."""

import abc
import contextlib
import os
import time
from typing import Any

import boto3
import botocore.config
import botocore.exceptions
import botocore.session
import pika
import pika.exceptions

from .history import PushResult, Verdict
from .http_client import CONNECTION_ERRORS, HttpClient, StatusError, build_queue_path
from .server import Server

# By default, the AWS SDK reads the developer's credentials and connects to the instance metadata service.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
_AWS_SESSION = boto3.Session("dummy", "dummy", region_name="us-east-1")

CLIENT_ERRORS: tuple[type[Exception], ...] = (
    *CONNECTION_ERRORS,
    StatusError,
    botocore.exceptions.BotoCoreError,
    botocore.exceptions.ClientError,
    pika.exceptions.AMQPError,
)
INSUFFICIENT_STORAGE_STATUS = 507
FANOUT_EXCHANGE = "broadcast"

# The body and the receipt.
ReservedMessage = tuple[str, Any]


def create_query_session() -> Any:
    """Loads the SQS service model from an old botocore release, so that clients use the Query protocol."""
    session = botocore.session.get_session()
    session.set_config_variable("data_path", f"{os.environ['SIDING_TEST_QUERY_BOTOCORE']}/botocore/data")
    return boto3.Session(botocore_session=session, region_name=_AWS_SESSION.region_name)


def create_sqs_client(
    server: Server, user: str = "dummy", password: str = "dummy", session: Any = _AWS_SESSION, **options: object
) -> Any:
    config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}, read_timeout=30, **options)
    credentials = {"aws_access_key_id": user, "aws_secret_access_key": password}
    return session.client("sqs", endpoint_url=server.url, config=config, **credentials)


def open_amqp_connection(server: Server, user: str = "guest", password: str = "guest", vhost: str = "/") -> Any:
    credentials = pika.PlainCredentials(user, password)
    return pika.BlockingConnection(pika.ConnectionParameters(*server.amqp_address, vhost, credentials, heartbeat=0))


class ProtocolClient(abc.ABC):
    name: str
    supported_verdicts = frozenset(Verdict)
    max_batch_size = 1
    supports_groups = False
    has_timed_lease = True

    def __init__(self, server: Server) -> None:
        self.server = server
        self.http_client = HttpClient(server.http_address)

    @abc.abstractmethod
    def push(self, queue: str, bodies: list[str], group: str | None = None) -> list[PushResult]: ...

    @abc.abstractmethod
    def reserve(self, queue: str, max_messages: int) -> list[ReservedMessage]: ...

    @abc.abstractmethod
    def settle(self, queue: str, receipt: Any, verdict: Verdict) -> bool:
        """Returns whether the response confirms that `verdict` was applied."""

    def close(self) -> None:
        """Closes the connection. The next request reconnects."""
        self.http_client.close()


class SimpleClient(ProtocolClient):
    name = "simple"
    supported_verdicts = frozenset({Verdict.DELETE, Verdict.ABANDON})

    def push(self, queue: str, bodies: list[str], group: str | None = None) -> list[PushResult]:
        response = self.http_client.send_request("POST", f"/queues/{queue}/send", {"message": bodies[0]})
        results_by_status = {200: PushResult.ACCEPTED, INSUFFICIENT_STORAGE_STATUS: PushResult.REFUSED}
        return [results_by_status.get(response.status, PushResult.UNKNOWN)]

    def reserve(self, queue: str, max_messages: int) -> list[ReservedMessage]:
        messages = self.http_client.request_json("POST", f"/queues/{queue}/receive", {"maxMessages": max_messages})
        return [(message["body"], message["receiptHandle"]) for message in messages]

    def settle(self, queue: str, receipt: Any, verdict: Verdict) -> bool:
        response = self.http_client.send_request("POST", f"/queues/{queue}/delete", {"receiptHandle": receipt})
        return response.status == 204


class NativeClient(ProtocolClient):
    name = "native"
    max_batch_size = 5
    supports_groups = True

    def push(self, queue: str, bodies: list[str], group: str | None = None) -> list[PushResult]:
        messages = [{"body": body, "group": group} for body in bodies]
        results = self.http_client.send_batch(f"{build_queue_path(queue)}/messages", {"messages": messages}, "results")
        results_by_error_code = {None: PushResult.ACCEPTED, "full": PushResult.REFUSED}
        return [
            results_by_error_code.get(None if "id" in item else item["problem"]["code"], PushResult.UNKNOWN)
            for item in results
        ]

    def reserve(self, queue: str, max_messages: int) -> list[ReservedMessage]:
        response = self.http_client.request_json("POST", f"{build_queue_path(queue)}/reserve", {"max": max_messages})
        return [(message["body"], message["receipt"]) for message in response["messages"]]

    def settle(self, queue: str, receipt: Any, verdict: Verdict) -> bool:
        return self.settle_all(queue, [receipt], verdict)[0]

    def settle_all(self, queue: str, receipts: list[str], verdict: Verdict) -> list[bool]:
        request = {"settlements": [{"action": verdict.name.lower(), "receipts": receipts}]}
        errors = self.http_client.send_batch(f"{build_queue_path(queue)}/settle", request, "problems")
        return [not error for error in errors]


class SqsClient(ProtocolClient):
    name = "sqs"
    supported_verdicts = frozenset(Verdict) - {Verdict.REJECT}
    max_batch_size = 3
    supports_groups = True

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.sqs = create_sqs_client(server)

    def build_queue_url(self, queue: str) -> str:
        return f"{self.server.url}/000000000000/{queue}"

    def push(self, queue: str, bodies: list[str], group: str | None = None) -> list[PushResult]:
        entries = [{"Id": str(index), "MessageBody": body} for index, body in enumerate(bodies)]
        if group:
            for entry in entries:
                entry.update(MessageGroupId=group, MessageDeduplicationId=entry["MessageBody"].split(".")[0])
        response = self.sqs.send_message_batch(QueueUrl=self.build_queue_url(queue), Entries=entries)
        accepted_ids = {entry["Id"] for entry in response.get("Successful", [])}
        return [PushResult.ACCEPTED if entry["Id"] in accepted_ids else PushResult.UNKNOWN for entry in entries]

    def reserve(self, queue: str, max_messages: int) -> list[ReservedMessage]:
        response = self.sqs.receive_message(QueueUrl=self.build_queue_url(queue), MaxNumberOfMessages=max_messages)
        return [(message["Body"], message["ReceiptHandle"]) for message in response.get("Messages", [])]

    def settle(self, queue: str, receipt: Any, verdict: Verdict) -> bool:
        if verdict is Verdict.DELETE:
            self.sqs.delete_message(QueueUrl=self.build_queue_url(queue), ReceiptHandle=receipt)
        else:
            self.sqs.change_message_visibility(
                QueueUrl=self.build_queue_url(queue), ReceiptHandle=receipt, VisibilityTimeout=0
            )
        # SQS also reports success for a stale receipt, so the response confirms nothing.
        return False


class AmqpClient(ProtocolClient):
    name = "amqp"
    has_timed_lease = False

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.connection: Any = None

    def get_channel(self) -> Any:
        if self.connection is None:
            self.connection = open_amqp_connection(self.server)
            self.open_channel = self.connection.channel()
            self.open_channel.confirm_delivery()
        return self.open_channel

    def push(self, queue: str, bodies: list[str], group: str | None = None) -> list[PushResult]:
        exchange = FANOUT_EXCHANGE if queue == FANOUT_EXCHANGE else ""
        self.get_channel().basic_publish(exchange, queue, bodies[0], pika.BasicProperties(delivery_mode=2))
        return [PushResult.ACCEPTED]

    def reserve(self, queue: str, max_messages: int) -> list[ReservedMessage]:
        channel = self.get_channel()
        if max_messages == 1:
            get_ok, _, body = channel.basic_get(queue)
            return [(body.decode(), get_ok.delivery_tag)] if get_ok else []
        reserved: list[ReservedMessage] = []
        channel.basic_qos(prefetch_count=max_messages)

        def record_delivery(_channel: Any, method: Any, _properties: Any, body: bytes) -> None:
            reserved.append((body.decode(), method.delivery_tag))

        consumer_tag = channel.basic_consume(queue, record_delivery)
        time.sleep(0.01)
        self.connection.process_data_events()
        channel.basic_cancel(consumer_tag)
        return reserved

    def settle(self, queue: str, receipt: Any, verdict: Verdict) -> bool:
        if verdict is Verdict.DELETE:
            self.open_channel.basic_ack(receipt)
        else:
            self.open_channel.basic_reject(receipt, requeue=verdict is Verdict.HAND_BACK)
        # An ack has no response. This round trip proves only that the connection, and so the lease, outlasted the ack.
        self.open_channel.basic_qos()
        return False

    def close(self) -> None:
        connection = self.connection
        self.connection = None
        if connection:
            with contextlib.suppress(*CLIENT_ERRORS):
                connection.close()


CLIENT_CLASSES: tuple[type[ProtocolClient], ...] = SimpleClient, NativeClient, SqsClient, AmqpClient
