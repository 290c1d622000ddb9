"""Input that Siding cannot apply is refused, and is never reported as applied."""

import json

import pytest
import requests

from support.common import make_unique_name
from support.server import ADMIN_TOKEN
from support.sqs import INVALID_PARAMETER_VALUE, assert_sqs_error, make_redrive_policy, make_string_attribute

pytestmark = [pytest.mark.siding_only, pytest.mark.stores("memory")]

ALLOW_STATEMENT = {"Effect": "Allow", "Principal": {"Service": "sns.amazonaws.com"}, "Action": "sqs:SendMessage"}
DENY_STATEMENT = {"Effect": "Deny", "Principal": "*", "Action": "sqs:*"}


def test_encryption_and_deny_policies_are_refused(create_queue, queue):
    for attributes in [
        {"SqsManagedSseEnabled": True},
        {"KmsMasterKeyId": "alias/orders"},
        {"Policy": {"Statement": [ALLOW_STATEMENT, DENY_STATEMENT]}},
        {"Policy": {"Statement": DENY_STATEMENT}},
    ]:
        with assert_sqs_error("InvalidAttributeValue", case=attributes):
            create_queue(**attributes)
        with assert_sqs_error("InvalidAttributeValue", case=attributes):
            queue.set_attributes(**attributes)


def test_attributes_that_request_no_encryption_are_accepted(create_queue):
    queue = create_queue(SqsManagedSseEnabled=False, KmsMasterKeyId="", KmsDataKeyReusePeriodSeconds=300)
    assert queue.get_attributes()["SqsManagedSseEnabled"] == "false"


def test_encryption_and_deny_statements_stored_by_version_0_1_are_not_reported(server, queue):
    policy = json.dumps({"Statement": [ALLOW_STATEMENT, DENY_STATEMENT]})
    for note in [{"SqsManagedSseEnabled": "true"}, {"KmsMasterKeyId": "alias/orders"}]:
        url = f"{server.url}/v1/apps/default/queues/{queue.name}"
        patch = {"notes": {"sqs": note | {"Policy": policy}}}
        requests.patch(url, json=patch, headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}).raise_for_status()
        attributes = queue.get_attributes()
        assert attributes["SqsManagedSseEnabled"] == "false"
        assert attributes.get("KmsMasterKeyId") is None
        assert json.loads(attributes["Policy"]) == {"Statement": [ALLOW_STATEMENT]}


def test_message_attribute_with_second_value_is_refused(queue):
    for extra_value in [{"StringListValues": ["b"]}, {"BinaryListValues": [b"b"]}, {"BinaryValue": b"b"}]:
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=extra_value):
            queue.send_body(MessageAttributes={"name": make_string_attribute("a") | extra_value})
    queue.send_body(
        MessageAttributes={"name": make_string_attribute("a") | {"StringListValues": [], "BinaryListValues": []}}
    )
    assert queue.get_counts() == (1, 0, 0)


def test_create_queue_refuses_tags_that_existing_queue_lacks(sqs):
    name = make_unique_name()
    url = sqs.create_queue(QueueName=name, tags={"team": "pay"})["QueueUrl"]
    assert sqs.create_queue(QueueName=name, tags={"team": "pay"})["QueueUrl"] == url
    assert sqs.create_queue(QueueName=name)["QueueUrl"] == url
    with assert_sqs_error("QueueAlreadyExists"):
        sqs.create_queue(QueueName=name, tags={"team": "search"})


def test_redrive_policy_with_unknown_key_is_refused(create_queue, queue):
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        create_queue(RedrivePolicy=make_redrive_policy(queue, 1) | {"maxAgeSeconds": 60})


def test_redrive_allow_policy_matches_account(create_queue, queue):
    arn_in_other_account = queue.arn.replace(":000000000000:", ":111122223333:")
    dead_letter_queue = create_queue(
        RedriveAllowPolicy={"redrivePermission": "byQueue", "sourceQueueArns": [arn_in_other_account]}
    )
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        queue.set_attributes(RedrivePolicy=make_redrive_policy(dead_letter_queue, 1))
