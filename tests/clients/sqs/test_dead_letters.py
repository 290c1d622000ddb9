"""Redrive policies and message move tasks."""

import json
import time

import pytest

from support.common import make_unique_name, wait_until, wait_until_equal
from support.sqs import INVALID_PARAMETER_VALUE, assert_sqs_error, make_redrive_policy, make_string_attribute


@pytest.fixture
def dead_letter_queue(create_queue):
    return create_queue()


@pytest.fixture
def source_queue(create_queue, dead_letter_queue):
    return create_queue(RedrivePolicy=make_redrive_policy(dead_letter_queue, 1))


def dead_letter_messages(source_queue, dead_letter_queue, bodies):
    """Sends `bodies` to `source_queue` and receives them until all are in `dead_letter_queue`."""
    expected_count = dead_letter_queue.get_counts()[0] + len(bodies)
    message_ids = [source_queue.send_body(body)["MessageId"] for body in bodies]
    wait_until(
        lambda: (
            source_queue.receive_messages(VisibilityTimeout=0) == []
            and dead_letter_queue.get_counts()[0] == expected_count
        )
    )
    return message_ids


def get_latest_move_task(sqs, dead_letter_queue):
    (task,) = sqs.list_message_move_tasks(SourceArn=dead_letter_queue.arn)["Results"]
    return task


def wait_for_task_status(sqs, dead_letter_queue, status):
    wait_until_equal(status, lambda: get_latest_move_task(sqs, dead_letter_queue)["Status"])
    return get_latest_move_task(sqs, dead_letter_queue)


def test_message_is_dead_lettered_after_max_receives_with_id_and_attributes(create_queue, dead_letter_queue):
    source_queue = create_queue(RedrivePolicy=make_redrive_policy(dead_letter_queue, "2"))
    attributes = {"kept": make_string_attribute("7", "Number.int")}
    send_response = source_queue.send_body("poison", MessageAttributes=attributes)
    first_delivery = source_queue.receive_one(VisibilityTimeout=0)
    source_queue.set_visibility_timeout(source_queue.receive_one(), 0)
    assert source_queue.receive_messages() == []
    moved_message = dead_letter_queue.receive_one()
    assert moved_message["MessageId"] == send_response["MessageId"]
    assert moved_message["Body"] == "poison"
    assert moved_message["MessageAttributes"] == attributes
    assert moved_message["Attributes"]["ApproximateReceiveCount"] == "3"
    assert moved_message["Attributes"]["SentTimestamp"] == first_delivery["Attributes"]["SentTimestamp"]
    assert moved_message["Attributes"]["DeadLetterQueueSourceArn"] == source_queue.arn
    wait_until_equal((0, 0, 0), source_queue.get_counts)


def test_delete_succeeds_on_last_receive(source_queue, dead_letter_queue):
    source_queue.send_body()
    message = source_queue.receive_one()
    assert source_queue.receive_messages() == []
    source_queue.delete_received(message)
    assert source_queue.get_counts() == (0, 0, 0)
    assert dead_letter_queue.get_counts() == (0, 0, 0)


def test_dead_lettering_fifo_message_unblocks_group(create_queue):
    dead_letter_queue = create_queue(FifoQueue=True)
    source_queue = create_queue(FifoQueue=True, RedrivePolicy=make_redrive_policy(dead_letter_queue, 1))
    send_response = source_queue.send_body("poison", group_id="g", deduplication_id="1")
    source_queue.send_body("next", group_id="g", deduplication_id="2")
    source_queue.receive_one(VisibilityTimeout=0)
    assert source_queue.receive_one()["Body"] == "next"
    moved_attributes = dead_letter_queue.receive_one()["Attributes"]
    assert moved_attributes["MessageGroupId"] == "g"
    assert moved_attributes["MessageDeduplicationId"] == send_response["MessageId"]


def test_redrive_policy_round_trips_and_can_be_removed(source_queue, dead_letter_queue):
    assert json.loads(source_queue.get_attributes()["RedrivePolicy"]) == make_redrive_policy(dead_letter_queue, 1)
    source_queue.set_attributes(RedrivePolicy="")
    assert "RedrivePolicy" not in source_queue.get_attributes()
    source_queue.send_body()
    assert [source_queue.receive_bodies(VisibilityTimeout=0) for _ in range(3)] == [["hello"]] * 3


def test_invalid_redrive_policies_are_refused(queue, dead_letter_queue, fifo_queue):
    for policy in [
        "not json",
        {"maxReceiveCount": 1},
        {"deadLetterTargetArn": dead_letter_queue.arn},
        {"deadLetterTargetArn": dead_letter_queue.arn + "-missing", "maxReceiveCount": 1},
        {"deadLetterTargetArn": "not an arn", "maxReceiveCount": 1},
        make_redrive_policy(dead_letter_queue, 0),
        make_redrive_policy(dead_letter_queue, 1001),
        make_redrive_policy(fifo_queue, 1),
    ]:
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=policy):
            queue.set_attributes(RedrivePolicy=policy)
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        fifo_queue.set_attributes(RedrivePolicy=make_redrive_policy(dead_letter_queue, 1))


def test_redrive_allow_policy_restricts_source_queues(create_queue, dead_letter_queue):
    allowed_queue = create_queue()
    other_queue = create_queue()
    policy = {"redrivePermission": "byQueue", "sourceQueueArns": [allowed_queue.arn]}
    dead_letter_queue.set_attributes(RedriveAllowPolicy=policy)
    assert json.loads(dead_letter_queue.get_attributes()["RedriveAllowPolicy"]) == policy
    allowed_queue.set_attributes(RedrivePolicy=make_redrive_policy(dead_letter_queue, 1))
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        other_queue.set_attributes(RedrivePolicy=make_redrive_policy(dead_letter_queue, 1))
    dead_letter_queue.set_attributes(RedriveAllowPolicy={"redrivePermission": "denyAll"})
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        other_queue.set_attributes(RedrivePolicy=make_redrive_policy(dead_letter_queue, 1))
    dead_letter_queue.set_attributes(RedriveAllowPolicy={"redrivePermission": "allowAll"})
    other_queue.set_attributes(RedrivePolicy=make_redrive_policy(dead_letter_queue, 1))


def test_list_dead_letter_source_queues_paginates(create_queue, dead_letter_queue):
    urls = sorted(create_queue(RedrivePolicy=make_redrive_policy(dead_letter_queue, 1)).url for _ in range(3))
    assert sorted(dead_letter_queue.list_dead_letter_source_queues()["queueUrls"]) == urls
    first_page = dead_letter_queue.list_dead_letter_source_queues(MaxResults=2)
    second_page = dead_letter_queue.list_dead_letter_source_queues(MaxResults=2, NextToken=first_page["NextToken"])
    assert len(first_page["queueUrls"]) == 2
    assert sorted(first_page["queueUrls"] + second_page["queueUrls"]) == urls


def test_move_task_returns_messages_to_sources_with_new_ids(sqs, create_queue, source_queue, dead_letter_queue):
    other_queue = create_queue(RedrivePolicy=make_redrive_policy(dead_letter_queue, 1))
    old_ids = dead_letter_messages(source_queue, dead_letter_queue, "ab")
    old_ids += dead_letter_messages(other_queue, dead_letter_queue, "c")
    assert sqs.start_message_move_task(SourceArn=dead_letter_queue.arn)["TaskHandle"]
    task = wait_for_task_status(sqs, dead_letter_queue, "COMPLETED")
    assert abs(task.pop("StartedTimestamp") / 1000 - time.time()) < 30
    assert task == {
        "Status": "COMPLETED",
        "SourceArn": dead_letter_queue.arn,
        "ApproximateNumberOfMessagesMoved": 3,
        "ApproximateNumberOfMessagesToMove": 3,
    }
    redriven_messages = source_queue.receive_messages()
    assert [message["Body"] for message in redriven_messages] == ["a", "b"]
    assert other_queue.receive_bodies() == ["c"]
    assert dead_letter_queue.get_counts() == (0, 0, 0)
    assert not any(message["MessageId"] in old_ids for message in redriven_messages)
    assert [message["Attributes"]["ApproximateReceiveCount"] for message in redriven_messages] == ["1", "1"]


def test_move_task_accepts_destination_and_latest_task_is_listed_first(sqs, source_queue, dead_letter_queue, queue):
    dead_letter_messages(source_queue, dead_letter_queue, "a")
    sqs.start_message_move_task(SourceArn=dead_letter_queue.arn)
    wait_for_task_status(sqs, dead_letter_queue, "COMPLETED")
    source_queue.delete_received(source_queue.receive_one())
    dead_letter_messages(source_queue, dead_letter_queue, "bc")
    sqs.start_message_move_task(SourceArn=dead_letter_queue.arn, DestinationArn=queue.arn)
    assert wait_for_task_status(sqs, dead_letter_queue, "COMPLETED")["DestinationArn"] == queue.arn
    assert queue.receive_bodies() == ["b", "c"]
    assert source_queue.receive_bodies() == []
    tasks = sqs.list_message_move_tasks(SourceArn=dead_letter_queue.arn, MaxResults=10)["Results"]
    assert [task["ApproximateNumberOfMessagesMoved"] for task in tasks] == [2, 1]


@pytest.mark.siding_only
def test_move_task_skips_messages_that_are_dead_lettered_after_its_start(sqs, source_queue, dead_letter_queue):
    dead_letter_messages(source_queue, dead_letter_queue, "abcd")
    sqs.start_message_move_task(SourceArn=dead_letter_queue.arn, MaxNumberOfMessagesPerSecond=1)
    assert source_queue.receive_one(VisibilityTimeout=0)["Body"] == "a"
    # A consumer deletes one of the original messages, so that the task cannot reach its initial count.
    deleted_message = dead_letter_queue.receive_one()
    dead_letter_queue.delete_received(deleted_message)
    task = wait_for_task_status(sqs, dead_letter_queue, "COMPLETED")
    assert (task["ApproximateNumberOfMessagesMoved"], task["ApproximateNumberOfMessagesToMove"]) == (3, 4)
    assert source_queue.receive_bodies() == [body for body in "bcd" if body != deleted_message["Body"]]
    assert dead_letter_queue.receive_bodies() == ["a"]


@pytest.mark.siding_only
def test_move_task_moves_delayed_messages(sqs, source_queue, dead_letter_queue, queue):
    dead_letter_queue.send_body("delayed", DelaySeconds=900)
    sqs.start_message_move_task(SourceArn=dead_letter_queue.arn, DestinationArn=queue.arn)
    assert wait_for_task_status(sqs, dead_letter_queue, "COMPLETED")["ApproximateNumberOfMessagesMoved"] == 1
    assert queue.receive_bodies() == ["delayed"]


def test_running_move_task_excludes_second_task_and_can_be_cancelled(sqs, source_queue, dead_letter_queue, queue):
    dead_letter_messages(source_queue, dead_letter_queue, "0123456789")
    request = {"SourceArn": dead_letter_queue.arn, "DestinationArn": queue.arn, "MaxNumberOfMessagesPerSecond": 1}
    task_handle = sqs.start_message_move_task(**request)["TaskHandle"]
    task = get_latest_move_task(sqs, dead_letter_queue)
    assert (task["Status"], task["TaskHandle"], task["MaxNumberOfMessagesPerSecond"]) == ("RUNNING", task_handle, 1)
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        sqs.start_message_move_task(**request)
    wait_until(lambda: queue.get_counts()[0])
    assert sqs.cancel_message_move_task(TaskHandle=task_handle)["ApproximateNumberOfMessagesMoved"] < 10
    task = wait_for_task_status(sqs, dead_letter_queue, "CANCELLED")
    moved_bodies = queue.receive_bodies()
    remaining_bodies = dead_letter_queue.receive_bodies()
    assert "TaskHandle" not in task
    assert remaining_bodies
    assert "".join(moved_bodies + remaining_bodies) == "0123456789"
    assert task["ApproximateNumberOfMessagesMoved"] == len(moved_bodies)


def test_move_task_fails_when_destination_is_deleted(sqs, source_queue, dead_letter_queue, queue):
    dead_letter_messages(source_queue, dead_letter_queue, "0123456789")
    sqs.start_message_move_task(
        SourceArn=dead_letter_queue.arn, DestinationArn=queue.arn, MaxNumberOfMessagesPerSecond=1
    )
    queue.delete_queue()
    task = wait_for_task_status(sqs, dead_letter_queue, "FAILED")
    assert task["FailureReason"]
    assert sum(dead_letter_queue.get_counts()) == 10 - task["ApproximateNumberOfMessagesMoved"]


def test_invalid_move_tasks_are_refused(sqs, source_queue, dead_letter_queue):
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        sqs.start_message_move_task(SourceArn=source_queue.arn)
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        sqs.start_message_move_task(SourceArn=dead_letter_queue.arn, MaxNumberOfMessagesPerSecond=501)
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        sqs.cancel_message_move_task(TaskHandle="garbage")
    missing_arn = dead_letter_queue.arn + make_unique_name()
    with assert_sqs_error("ResourceNotFoundException", 404):
        sqs.start_message_move_task(SourceArn=dead_letter_queue.arn, DestinationArn=missing_arn)
    with assert_sqs_error("ResourceNotFoundException", 404):
        sqs.start_message_move_task(SourceArn=missing_arn)
    with assert_sqs_error("ResourceNotFoundException", 404):
        sqs.list_message_move_tasks(SourceArn=missing_arn)
