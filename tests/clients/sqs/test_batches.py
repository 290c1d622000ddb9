"""Batch actions."""

from support.common import wait_until_equal
from support.sqs import (
    ERROR_CODE_PREFIX,
    INVALID_PARAMETER_VALUE,
    assert_sqs_error,
    compute_attributes_md5,
    compute_md5,
    make_string_attribute,
)


def get_failure_codes(response):
    assert all(entry["SenderFault"] is True and entry["Message"] for entry in response["Failed"])
    return {entry["Id"]: entry["Code"] for entry in response["Failed"]}


def get_successful_ids(response):
    return [entry["Id"] for entry in response["Successful"]]


def test_send_batch_keeps_order_and_returns_digests(queue):
    entries = [
        {
            "Id": f"e-{index}_",
            "MessageBody": f"body {index}",
            "MessageAttributes": {"n": make_string_attribute(str(index), "Number.int")},
        }
        for index in range(10)
    ]
    response = queue.send_message_batch(Entries=entries)
    assert "Failed" not in response
    successful = response["Successful"]
    assert [(item["Id"], item["MD5OfMessageBody"], item["MD5OfMessageAttributes"]) for item in successful] == [
        (entry["Id"], compute_md5(entry["MessageBody"]), compute_attributes_md5(entry["MessageAttributes"]))
        for entry in entries
    ]
    assert [message["MessageId"] for message in queue.receive_messages()] == [item["MessageId"] for item in successful]


def test_invalid_entry_does_not_fail_other_entries(create_queue):
    queue = create_queue(MaximumMessageSize=1024)
    bodies = {"good": "a", "big": "x" * 1025, "control": "\x01", "empty": ""}
    entries = [{"Id": name, "MessageBody": body} for name, body in bodies.items()]
    response = queue.send_message_batch(Entries=[*entries, {"Id": "later", "MessageBody": "b", "DelaySeconds": 60}])
    assert get_successful_ids(response) == ["good", "later"]
    assert get_failure_codes(response) == {
        "big": INVALID_PARAMETER_VALUE,
        "control": "InvalidMessageContents",
        "empty": "EmptyValue",
    }
    wait_until_equal((1, 0, 1), queue.get_counts)


def test_malformed_batch_fails_entirely(queue):
    queue.send_body()
    receipt_handle = {"ReceiptHandle": queue.receive_one()["ReceiptHandle"]}
    for action, fields in [
        (queue.send_message_batch, {"MessageBody": "a"}),
        (queue.delete_message_batch, receipt_handle),
        (queue.change_message_visibility_batch, receipt_handle | {"VisibilityTimeout": 0}),
    ]:
        for code, ids in [
            ("EmptyBatchRequest", []),
            ("TooManyEntriesInBatchRequest", "abcdefghijk"),
            ("BatchEntryIdsNotDistinct", "aba"),
            ("InvalidBatchEntryId", ["a", "b.c"]),
            ("InvalidBatchEntryId", ["x" * 81]),
        ]:
            with assert_sqs_error(ERROR_CODE_PREFIX + code, case=fields):
                action(Entries=[fields | {"Id": entry_id} for entry_id in ids])
    assert queue.get_counts() == (0, 1, 0)


def test_batch_size_limit_is_one_mebibyte(queue):
    entries = [{"Id": name, "MessageBody": "x" * 524288} for name in "ab"]
    with assert_sqs_error(ERROR_CODE_PREFIX + "BatchRequestTooLong"):
        queue.send_message_batch(Entries=[*entries, {"Id": "c", "MessageBody": "x"}])
    assert get_successful_ids(queue.send_message_batch(Entries=entries)) == ["a", "b"]
    wait_until_equal((2, 0, 0), queue.get_counts)


def test_delete_and_change_visibility_batches_report_each_entry(queue):
    for body in "abc":
        queue.send_body(body)
    entry_a, entry_b, entry_c = (
        {"Id": message["Body"], "ReceiptHandle": message["ReceiptHandle"]} for message in queue.receive_messages()
    )
    invalid_entry = {"Id": "bad", "ReceiptHandle": "garbage"}

    response = queue.delete_message_batch(Entries=[invalid_entry, entry_a])
    assert get_successful_ids(response) == ["a"]
    assert get_failure_codes(response) == {"bad": "ReceiptHandleIsInvalid"}

    entries = [
        entry | {"VisibilityTimeout": seconds} for entry, seconds in [(entry_b, 0), (invalid_entry, 0), (entry_c, 60)]
    ]
    response = queue.change_message_visibility_batch(Entries=entries)
    assert get_successful_ids(response) == ["b", "c"]
    assert get_failure_codes(response) == {"bad": "ReceiptHandleIsInvalid"}
    assert queue.receive_bodies() == ["b"]
    wait_until_equal((0, 2, 0), queue.get_counts)
