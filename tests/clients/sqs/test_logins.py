"""Logins as SQS credentials, and isolation between apps."""

import json
import re

import pytest
from botocore.exceptions import ClientError

from support.common import make_unique_name
from support.server import ADMIN_TOKEN
from support.sqs import NONEXISTENT_QUEUE, Queue, assert_sqs_error

pytestmark = pytest.mark.siding_only


def open_orders_queue(make_client, server, provisioned):
    sqs = make_client(server.url, provisioned.user, provisioned.password)
    return Queue(sqs, sqs.get_queue_url(QueueName="orders")["QueueUrl"])


def test_provisioned_queue_and_dead_letter_queue_are_accessible(make_client, server):
    provisioned = server.provision_app("--max-deliveries", "2")
    orders_queue = open_orders_queue(make_client, server, provisioned)
    assert orders_queue.url == provisioned.env["SIDING_QUEUE_ORDERS_SQS_URL"]
    assert re.fullmatch(r"(?!0{12})\d{12}", orders_queue.url.split("/")[-2])
    dead_letter_queue = Queue(orders_queue.sqs, orders_queue.sqs.get_queue_url(QueueName="orders.dead")["QueueUrl"])
    assert json.loads(orders_queue.get_attributes()["RedrivePolicy"]) == {
        "deadLetterTargetArn": dead_letter_queue.arn,
        "maxReceiveCount": 3,
    }
    orders_queue.send_body("poison")
    assert [orders_queue.receive_bodies(VisibilityTimeout=0) for _ in range(4)] == [["poison"]] * 3 + [[]]
    assert dead_letter_queue.receive_one()["Body"] == "poison"


def test_access_key_selects_app(make_client, server, sqs):
    orders_queue = open_orders_queue(make_client, server, server.provision_app())
    other_app_queue = open_orders_queue(make_client, server, server.provision_app())
    extra_queue = Queue.create(orders_queue.sqs)
    assert orders_queue.sqs.list_queues()["QueueUrls"] == sorted(
        [orders_queue.url, orders_queue.url + ".dead", extra_queue.url]
    )
    orders_queue.send_body("private")
    for other_app_client in (other_app_queue.sqs, sqs):
        with assert_sqs_error(NONEXISTENT_QUEUE):
            other_app_client.get_queue_url(QueueName=extra_queue.name)
        with pytest.raises(ClientError) as error:
            Queue(other_app_client, orders_queue.url).receive_messages()
        assert error.value.response["ResponseMetadata"]["HTTPStatusCode"] in (400, 403, 404)
    assert other_app_queue.receive_bodies() == []
    assert orders_queue.receive_bodies() == ["private"]


def test_wrong_secret_is_refused(make_client, server):
    provisioned = server.provision_app()
    for user, secret in [
        (provisioned.user, provisioned.password + "x"),
        (provisioned.user, ADMIN_TOKEN),
        ("admin", provisioned.password),
    ]:
        with assert_sqs_error("SignatureDoesNotMatch", 403, case=user):
            make_client(server.url, user, secret).list_queues()


def test_admin_signs_with_token_in_any_region(make_client, server, queue):
    Queue(make_client(server.url, "admin", ADMIN_TOKEN, "eu-west-3"), queue.url).send_body("signed: é + & %")
    assert queue.receive_bodies() == ["signed: é + & %"]


def test_rotated_and_deleted_logins_are_refused(make_client, server):
    provisioned = server.provision_app()
    orders_queue = open_orders_queue(make_client, server, provisioned)
    orders_queue.send_body("kept")
    server.run_cli("queues", "rotate-password", provisioned.app, "orders")
    with assert_sqs_error("SignatureDoesNotMatch", 403):
        orders_queue.receive_messages()
    provisioned.env = server.get_app_env(provisioned.app)
    orders_queue = open_orders_queue(make_client, server, provisioned)
    assert orders_queue.receive_bodies() == ["kept"]
    server.run_cli("queues", "delete", provisioned.app, "orders", "--confirm", "orders")
    with assert_sqs_error("InvalidClientTokenId", 403):
        orders_queue.sqs.create_queue(QueueName=make_unique_name())
