"""FIFO queues: message groups, ordering and deduplication."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

from support.common import wait_until_equal
from support.sqs import (
    INVALID_PARAMETER_VALUE,
    assert_duration,
    assert_sqs_error,
    compute_attributes_md5,
    compute_md5,
    make_string_attribute,
)


def send_grouped_bodies(fifo_queue, *bodies):
    """Sends each body with its first letter as the message group ID."""
    for body in bodies:
        fifo_queue.send_body(body, group_id=body[0])


def test_send_requires_group_id_and_deduplication_id(create_queue):
    fifo_queue = create_queue(FifoQueue=True)
    with assert_sqs_error("MissingParameter"):
        fifo_queue.send_body(deduplication_id="d")
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        fifo_queue.send_body(group_id="g")
    complete_entry = {"Id": "a", "MessageBody": "a", "MessageGroupId": "g", "MessageDeduplicationId": "d"}
    for missing_field in ("MessageGroupId", "MessageDeduplicationId"):
        incomplete_entry = complete_entry | {"Id": "b"}
        del incomplete_entry[missing_field]
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=missing_field):
            fifo_queue.send_message_batch(Entries=[complete_entry, incomplete_entry])
    assert fifo_queue.receive_messages() == []


def test_ids_accept_up_to_128_printable_characters(fifo_queue):
    for invalid_id in ["x" * 129, "a b", "é"]:
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=invalid_id):
            fifo_queue.send_body(group_id=invalid_id)
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=invalid_id):
            fifo_queue.send_body(group_id="g", deduplication_id=invalid_id)
    valid_id = "".join(map(chr, range(33, 127))).ljust(128, "x")
    fifo_queue.send_body(group_id=valid_id, deduplication_id=valid_id)
    attributes = fifo_queue.receive_one()["Attributes"]
    assert (attributes["MessageGroupId"], attributes["MessageDeduplicationId"]) == (valid_id, valid_id)


def test_per_message_delay_is_refused_and_queue_delay_applies(create_queue):
    fifo_queue = create_queue(FifoQueue=True, DelaySeconds=60)
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        fifo_queue.send_body(group_id="g", deduplication_id="a", DelaySeconds=1)
    fifo_queue.send_body(group_id="g", deduplication_id="b", DelaySeconds=0)
    wait_until_equal((0, 0, 1), fifo_queue.get_counts)


def test_sequence_numbers_increase_and_are_returned_on_receive(fifo_queue):
    sequence_numbers = [fifo_queue.send_body(str(index), group_id="g")["SequenceNumber"] for index in range(3)]
    entries = [{"Id": str(index), "MessageBody": str(index), "MessageGroupId": "g"} for index in range(3, 13)]
    batch_response = fifo_queue.send_message_batch(Entries=entries)
    sequence_numbers += [entry["SequenceNumber"] for entry in batch_response["Successful"]]

    numeric_values = [int(sequence_number) for sequence_number in sequence_numbers]
    assert numeric_values == sorted(numeric_values)
    assert len(set(numeric_values)) == len(numeric_values)

    messages = fifo_queue.drain_messages()
    expected_bodies = [str(index) for index in range(len(sequence_numbers))]
    assert [message["Body"] for message in messages] == expected_bodies
    assert [message["Attributes"]["SequenceNumber"] for message in messages] == sequence_numbers


def test_duplicate_send_returns_original_ids_and_own_digests(fifo_queue):
    first_response = fifo_queue.send_body("first", group_id="a", deduplication_id="d")
    attributes = {"new": make_string_attribute("yes")}
    second_response = fifo_queue.send_body("second", group_id="b", deduplication_id="d", MessageAttributes=attributes)
    assert second_response["MD5OfMessageBody"] == compute_md5("second")
    assert second_response["MD5OfMessageAttributes"] == compute_attributes_md5(attributes)
    assert second_response["MessageId"] == first_response["MessageId"]
    assert second_response["SequenceNumber"] == first_response["SequenceNumber"]
    assert fifo_queue.receive_bodies() == ["first"]


def test_content_deduplication_hashes_only_body_and_explicit_id_overrides_it(fifo_queue):
    fifo_queue.send_body("same", group_id="g")
    fifo_queue.send_body("same", group_id="g", MessageAttributes={"differs": make_string_attribute("yes")})
    fifo_queue.send_body("same", group_id="g", deduplication_id="mine")
    deduplication_ids = [message["Attributes"]["MessageDeduplicationId"] for message in fifo_queue.receive_messages()]
    assert deduplication_ids == [hashlib.sha256(b"same").hexdigest(), "mine"]


def test_duplicates_within_batch_are_deduplicated(fifo_queue):
    entries = [{"Id": name, "MessageBody": "same", "MessageGroupId": "g"} for name in "ab"]
    assert len(fifo_queue.send_message_batch(Entries=entries)["Successful"]) == 2
    assert fifo_queue.receive_bodies() == ["same"]


def test_deduplication_survives_delete_but_not_purge(fifo_queue):
    send_grouped_bodies(fifo_queue, "a")
    fifo_queue.delete_received(fifo_queue.receive_one())
    send_grouped_bodies(fifo_queue, "a")
    assert fifo_queue.receive_messages() == []
    fifo_queue.purge_queue()
    send_grouped_bodies(fifo_queue, "a")
    assert fifo_queue.receive_bodies() == ["a"]


def test_deduplication_scope_can_be_message_group(create_queue):
    fifo_queue = create_queue(
        FifoQueue=True, DeduplicationScope="messageGroup", FifoThroughputLimit="perMessageGroupId"
    )
    for body in ("a1", "b1", "a2"):
        fifo_queue.send_body(body, group_id=body[0], deduplication_id="d")
    assert sorted(fifo_queue.receive_bodies()) == ["a1", "b1"]
    assert fifo_queue.get_attributes()["FifoThroughputLimit"] == "perMessageGroupId"
    with assert_sqs_error("InvalidAttributeValue"):
        create_queue(FifoQueue=True, FifoThroughputLimit="perMessageGroupId")


def test_receive_drains_one_group_before_next(fifo_queue):
    send_grouped_bodies(fifo_queue, "a1", "b1", "a2", "b2", "a3", "b3")
    assert fifo_queue.receive_bodies(4) in (["a1", "a2", "a3", "b1"], ["b1", "b2", "b3", "a1"])


def test_in_flight_message_blocks_only_its_group(fifo_queue):
    send_grouped_bodies(fifo_queue, "a1", "a2")
    head_message = fifo_queue.receive_one()
    send_grouped_bodies(fifo_queue, "a3", "b1")
    assert fifo_queue.receive_bodies() == ["b1"]
    fifo_queue.delete_received(head_message)
    assert fifo_queue.receive_bodies() == ["a2", "a3"]


def test_deleting_part_of_batch_does_not_unblock_group(fifo_queue):
    send_grouped_bodies(fifo_queue, "a1", "a2", "a3")
    first_message, second_message = fifo_queue.receive_messages(2)
    fifo_queue.delete_received(first_message)
    assert fifo_queue.receive_messages() == []
    fifo_queue.delete_received(second_message)
    assert fifo_queue.receive_bodies() == ["a3"]


def test_group_is_delivered_up_to_first_in_flight_message(fifo_queue):
    send_grouped_bodies(fifo_queue, "a1", "a2", "a3")
    first_message, _, third_message = fifo_queue.receive_messages()
    fifo_queue.set_visibility_timeout(third_message, 0)
    assert fifo_queue.receive_messages() == []
    fifo_queue.set_visibility_timeout(first_message, 0)
    assert fifo_queue.receive_bodies() == ["a1"]


def test_delete_wakes_long_poll_blocked_on_group(fifo_queue):
    send_grouped_bodies(fifo_queue, "a1", "a2")
    head_message = fifo_queue.receive_one()
    with ThreadPoolExecutor() as pool, assert_duration(0, 10):
        long_poll = pool.submit(fifo_queue.receive_bodies, WaitTimeSeconds=20)
        time.sleep(0.2)
        fifo_queue.delete_received(head_message)
        assert long_poll.result() == ["a2"]


def test_expired_and_superseded_receipt_handles_are_refused(fifo_queue):
    send_grouped_bodies(fifo_queue, "a1", "a2")
    stale_message = fifo_queue.receive_one(VisibilityTimeout=0)
    wait_until_equal((2, 0, 0), fifo_queue.get_counts)
    for _ in ("expired", "superseded"):
        with assert_sqs_error(INVALID_PARAMETER_VALUE):
            fifo_queue.delete_received(stale_message)
        with assert_sqs_error(INVALID_PARAMETER_VALUE):
            fifo_queue.set_visibility_timeout(stale_message, 10)
        fifo_queue.receive_messages(1)
    response = fifo_queue.delete_message_batch(Entries=[{"Id": "old", "ReceiptHandle": stale_message["ReceiptHandle"]}])
    assert [entry["Code"] for entry in response["Failed"]] == ["ReceiptHandleIsInvalid"]
    assert fifo_queue.get_counts() == (1, 1, 0)


def test_repeated_attempt_id_returns_same_messages_until_one_is_modified(fifo_queue):
    def receive_with_attempt_id(attempt_id):
        return [
            (message["Body"], message["ReceiptHandle"])
            for message in fifo_queue.receive_messages(ReceiveRequestAttemptId=attempt_id)
        ]

    send_grouped_bodies(fifo_queue, "a1", "a2")
    first_result = receive_with_attempt_id("one")
    assert [body for body, _ in first_result] == ["a1", "a2"]
    assert receive_with_attempt_id("one") == first_result
    assert receive_with_attempt_id("other") == []
    fifo_queue.delete_received({"ReceiptHandle": first_result[0][1]})
    assert receive_with_attempt_id("one") == []
