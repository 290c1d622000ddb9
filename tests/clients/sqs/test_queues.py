"""Queue creation, attributes, policies, tags and deletion."""

import json
import time

import pytest

from support.common import make_unique_name, wait_until_equal
from support.sqs import INVALID_PARAMETER_VALUE, NONEXISTENT_QUEUE, Queue, assert_sqs_error

DEFAULT_ATTRIBUTES = {
    "ApproximateNumberOfMessages": "0",
    "ApproximateNumberOfMessagesNotVisible": "0",
    "ApproximateNumberOfMessagesDelayed": "0",
    "DelaySeconds": "0",
    "MaximumMessageSize": "1048576",
    "MessageRetentionPeriod": "345600",
    "ReceiveMessageWaitTimeSeconds": "0",
    "VisibilityTimeout": "30",
    "SqsManagedSseEnabled": "false",
}
FIFO_DEFAULT_ATTRIBUTES = {
    "FifoQueue": "true",
    "ContentBasedDeduplication": "false",
    "DeduplicationScope": "queue",
    "FifoThroughputLimit": "perQueue",
}
ATTRIBUTE_RANGES = {
    "DelaySeconds": (0, 900),
    "MaximumMessageSize": (1024, 1048576),
    "MessageRetentionPeriod": (60, 1209600),
    "ReceiveMessageWaitTimeSeconds": (0, 20),
    "VisibilityTimeout": (0, 43200),
    "KmsDataKeyReusePeriodSeconds": (60, 86400),
}


def test_new_queues_have_exactly_default_attributes(create_queue):
    for queue, expected in [
        (create_queue(), DEFAULT_ATTRIBUTES),
        (create_queue(FifoQueue="True"), DEFAULT_ATTRIBUTES | FIFO_DEFAULT_ATTRIBUTES),
    ]:
        attributes = queue.get_attributes()
        assert attributes.pop("QueueArn") == f"arn:aws:sqs:us-east-1:{queue.url.split('/')[-2]}:{queue.name}"
        assert abs(int(attributes.pop("CreatedTimestamp")) - time.time()) < 30
        assert abs(int(attributes.pop("LastModifiedTimestamp")) - time.time()) < 30
        assert attributes == expected


@pytest.mark.siding_only
def test_queue_url_uses_request_host_and_input_host_is_ignored(make_client, server, sqs, queue):
    assert queue.url == f"{server.url}/000000000000/{queue.name}"
    localhost_url = f"http://localhost:{server.http_port}"
    response = make_client(localhost_url).get_queue_url(QueueName=queue.name)
    assert response["QueueUrl"] == f"{localhost_url}/000000000000/{queue.name}"
    Queue(sqs, f"{localhost_url}/000000000000/{queue.name}").send_body("by another host")
    Queue(sqs, queue.name).send_body("by bare name")
    assert queue.receive_bodies() == ["by another host", "by bare name"]


@pytest.mark.siding_only
def test_arn_uses_request_region_and_matches_in_any_region(make_client, server, create_queue, queue):
    arn = Queue(make_client(server.url, region="elasticmq"), queue.url).arn
    assert arn == f"arn:aws:sqs:elasticmq:000000000000:{queue.name}"
    source_queue = create_queue(RedrivePolicy={"deadLetterTargetArn": arn, "maxReceiveCount": 1})
    assert queue.list_dead_letter_source_queues()["queueUrls"] == [source_queue.url]


def test_names_are_case_sensitive_and_up_to_80_characters(sqs, create_queue):
    name = make_unique_name("Aa_-").ljust(80, "x")
    mixed_case_queue = create_queue(name)
    lower_case_queue = create_queue(name.lower())
    mixed_case_queue.send_body()
    assert mixed_case_queue.get_counts() == (1, 0, 0)
    assert lower_case_queue.get_counts() == (0, 0, 0)
    assert sqs.get_queue_url(QueueName=name)["QueueUrl"] == mixed_case_queue.url


def test_invalid_names_are_refused(create_queue):
    for name in ["x" * 81, "with space", "with.dot", "sl/ash", "é", make_unique_name() + ".fifo"]:
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=name):
            create_queue(name)
    for name in [make_unique_name(), "x" * 76 + ".fifo", "a.b.fifo"]:
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=name):
            create_queue(name, FifoQueue=True)


def test_repeated_create_compares_only_supplied_attributes(create_queue):
    queue = create_queue(VisibilityTimeout=5, DelaySeconds=1)
    assert create_queue(queue.name).url == queue.url
    assert create_queue(queue.name, VisibilityTimeout=5, MessageRetentionPeriod=345600).url == queue.url
    queue.set_attributes(VisibilityTimeout=6)
    assert create_queue(queue.name, VisibilityTimeout=6).url == queue.url
    with assert_sqs_error("QueueAlreadyExists"):
        create_queue(queue.name, VisibilityTimeout=5)
    assert queue.get_attributes()["DelaySeconds"] == "1"


def test_numeric_attributes_accept_exactly_their_range(create_queue, queue):
    for name, (minimum, maximum) in ATTRIBUTE_RANGES.items():
        for value in (minimum, maximum):
            queue.set_attributes(**{name: value})
            assert queue.get_attributes()[name] == str(value)
        for value in (minimum - 1, maximum + 1, "soon"):
            with assert_sqs_error("InvalidAttributeValue", case=(name, value)):
                queue.set_attributes(**{name: value})
        with assert_sqs_error("InvalidAttributeValue", case=name):
            create_queue(**{name: maximum + 1})
        assert queue.get_attributes()[name] == str(maximum)


def test_refused_set_attributes_changes_nothing(queue):
    with assert_sqs_error("InvalidAttributeValue"):
        queue.set_attributes(DelaySeconds=5, VisibilityTimeout=43201)
    assert queue.get_attributes()["DelaySeconds"] == "0"


def test_get_attributes_filters_by_name(queue):
    response = queue.get_queue_attributes(AttributeNames=["VisibilityTimeout", "DelaySeconds"])
    assert response["Attributes"] == {"VisibilityTimeout": "30", "DelaySeconds": "0"}
    assert "Attributes" not in queue.get_queue_attributes()
    with assert_sqs_error("InvalidAttributeName"):
        queue.get_queue_attributes(AttributeNames=["Colour"])


def test_unknown_and_fifo_attributes_are_refused_on_standard_queue(create_queue, queue):
    for name, value in (FIFO_DEFAULT_ATTRIBUTES | {"Colour": "red", "FifoQueue": "false"}).items():
        with assert_sqs_error("InvalidAttributeName", case=name):
            queue.set_attributes(**{name: value})
        with assert_sqs_error("InvalidAttributeName", case=name):
            create_queue(make_unique_name(), **{name: value})


def test_fifo_queue_attribute_is_immutable(fifo_queue):
    with assert_sqs_error("InvalidAttributeValue"):
        fifo_queue.set_attributes(FifoQueue=False)


def test_policy_round_trips_and_can_be_removed(queue):
    statement = {"Sid": "all", "Effect": "Allow", "Principal": "*", "Action": "sqs:*", "Resource": queue.arn}
    policy = {"Version": "2012-10-17", "Statement": [statement]}
    queue.set_attributes(Policy=policy)
    assert json.loads(queue.get_attributes()["Policy"]) == policy
    queue.set_attributes(Policy="")
    assert "Policy" not in queue.get_attributes()


def test_add_and_remove_permission_edit_policy_statements(queue):
    def get_statements():
        return {
            statement["Sid"]: statement["Action"]
            for statement in json.loads(queue.get_attributes()["Policy"])["Statement"]
        }

    accounts = ["111122223333"]
    queue.add_permission(Label="send", AWSAccountIds=accounts, Actions=["SendMessage"])
    queue.add_permission(Label="work", AWSAccountIds=accounts, Actions=["ReceiveMessage", "DeleteMessage"])
    assert get_statements() == {"send": "SQS:SendMessage", "work": ["SQS:ReceiveMessage", "SQS:DeleteMessage"]}
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        queue.add_permission(Label="send", AWSAccountIds=accounts, Actions=["SendMessage"])
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        queue.remove_permission(Label="unknown")
    queue.remove_permission(Label="work")
    assert get_statements() == {"send": "SQS:SendMessage"}
    queue.remove_permission(Label="send")
    assert "Policy" not in queue.get_attributes()


def test_tags_are_added_replaced_and_removed(sqs):
    queue = Queue(sqs, sqs.create_queue(QueueName=make_unique_name(), tags={"team": "pay", "tier": "1"})["QueueUrl"])
    queue.tag_queue(Tags={"tier": "2", "note": "<a & b>", "blank": ""})
    assert queue.list_queue_tags()["Tags"] == {"team": "pay", "tier": "2", "note": "<a & b>", "blank": ""}
    queue.untag_queue(TagKeys=["team", "note", "blank", "never set"])
    assert queue.list_queue_tags()["Tags"] == {"tier": "2"}
    queue.untag_queue(TagKeys=["tier"])
    assert "Tags" not in queue.list_queue_tags()


def test_list_queues_filters_by_prefix_and_paginates(sqs, create_queue):
    prefix = make_unique_name()
    assert "QueueUrls" not in sqs.list_queues(QueueNamePrefix=prefix)
    urls = [create_queue(f"{prefix}-{index}").url for index in range(5)]
    unpaginated_response = sqs.list_queues(QueueNamePrefix=prefix)
    assert unpaginated_response["QueueUrls"] == urls
    assert unpaginated_response.get("NextToken") is None
    first_page = sqs.list_queues(QueueNamePrefix=prefix, MaxResults=3)
    second_page = sqs.list_queues(QueueNamePrefix=prefix, MaxResults=3, NextToken=first_page["NextToken"])
    assert first_page["QueueUrls"] == urls[:3]
    assert second_page["QueueUrls"] == urls[3:]
    assert second_page.get("NextToken") is None
    for max_results in (0, 1001):
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=max_results):
            sqs.list_queues(MaxResults=max_results)


def test_purge_removes_visible_in_flight_and_delayed_messages(queue):
    queue.send_body()
    queue.send_body()
    queue.send_body(DelaySeconds=60)
    queue.receive_one()
    wait_until_equal((1, 1, 1), queue.get_counts)
    queue.purge_queue()
    wait_until_equal((0, 0, 0), queue.get_counts)
    assert queue.receive_messages() == []


@pytest.mark.siding_only
def test_purge_and_recreate_have_no_cooldown_and_inherit_nothing(create_queue):
    queue = create_queue(VisibilityTimeout=5)
    queue.purge_queue()
    queue.purge_queue()
    queue.send_body()
    queue.tag_queue(Tags={"a": "b"})
    queue.delete_queue()
    recreated_queue = create_queue(queue.name)
    assert DEFAULT_ATTRIBUTES.items() <= recreated_queue.get_attributes().items()
    assert "Tags" not in recreated_queue.list_queue_tags()


def test_every_action_on_deleted_queue_returns_nonexistent_queue(sqs, queue):
    queue.send_body()
    receipt_handle = {"ReceiptHandle": queue.receive_one()["ReceiptHandle"]}
    queue.delete_queue()
    for action, parameters in {
        "add_permission": {"Label": "a", "AWSAccountIds": ["111122223333"], "Actions": ["SendMessage"]},
        "change_message_visibility": receipt_handle | {"VisibilityTimeout": 1},
        "change_message_visibility_batch": {"Entries": [receipt_handle | {"Id": "a", "VisibilityTimeout": 1}]},
        "delete_message": receipt_handle,
        "delete_message_batch": {"Entries": [receipt_handle | {"Id": "a"}]},
        "delete_queue": {},
        "get_queue_attributes": {"AttributeNames": ["All"]},
        "list_dead_letter_source_queues": {},
        "list_queue_tags": {},
        "purge_queue": {},
        "receive_message": {},
        "remove_permission": {"Label": "a"},
        "send_message": {"MessageBody": "a"},
        "send_message_batch": {"Entries": [{"Id": "a", "MessageBody": "a"}]},
        "set_queue_attributes": {"Attributes": {"DelaySeconds": "1"}},
        "tag_queue": {"Tags": {"a": "b"}},
        "untag_queue": {"TagKeys": ["a"]},
    }.items():
        with assert_sqs_error(NONEXISTENT_QUEUE, case=action):
            getattr(queue, action)(**parameters)
    with assert_sqs_error(NONEXISTENT_QUEUE):
        sqs.get_queue_url(QueueName=queue.name)
