"""Sending, receiving and deleting messages on standard queues."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.common import wait_until_equal
from support.sqs import (
    ERROR_CODE_PREFIX,
    INVALID_PARAMETER_VALUE,
    assert_duration,
    assert_sqs_error,
    compute_attributes_md5,
    compute_md5,
    make_binary_attribute,
    make_string_attribute,
)

MEBIBYTE = 1048576
TRACE_HEADER = "Root=1-5759e988-bd862e3fe1be46a994272793;Sampled=1"


def test_send_receive_and_delete_update_counts(queue):
    send_response = queue.send_body("hello")
    assert send_response["MD5OfMessageBody"] == compute_md5("hello")
    assert not {"MD5OfMessageAttributes", "MD5OfMessageSystemAttributes", "SequenceNumber"} & send_response.keys()
    (message,) = queue.receive_message()["Messages"]
    assert message.keys() == {"MessageId", "ReceiptHandle", "MD5OfBody", "Body"}
    assert message["MessageId"] == send_response["MessageId"]
    assert message["Body"] == "hello"
    assert message["MD5OfBody"] == compute_md5("hello")
    assert len(message["ReceiptHandle"]) <= 1024
    assert "Messages" not in queue.receive_message()
    wait_until_equal((0, 1, 0), queue.get_counts)
    queue.delete_received(message)
    wait_until_equal((0, 0, 0), queue.get_counts)


def test_bodies_round_trip_unchanged(queue):
    bodies = ['<a b="c">&amp;\'</a>]]>', " a\r\nb\rc\td\n ", "+%20&=\\", "é\u0085\u2028\ud7ff\ue000\ufffd😀", " "]
    assert [queue.send_body(body)["MD5OfMessageBody"] for body in bodies] == [compute_md5(body) for body in bodies]
    assert [(message["Body"], message["MD5OfBody"]) for message in queue.receive_messages()] == [
        (body, compute_md5(body)) for body in bodies
    ]


def test_empty_bodies_and_forbidden_characters_are_refused(queue):
    with assert_sqs_error("MissingParameter"):
        queue.send_body("")
    for character in "\0\x08\x1f\ufffe\uffff":
        with assert_sqs_error("InvalidMessageContents", case=character):
            queue.send_body(f"a{character}")
    assert queue.receive_messages() == []


def test_body_size_limit_is_one_mebibyte(queue):
    # Form encoding triples the size of each byte of this body.
    body = "é" * (MEBIBYTE // 2)
    queue.send_body(body)
    assert compute_md5(queue.receive_one()["Body"]) == compute_md5(body)
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        queue.send_body("x" * (MEBIBYTE + 1))


def test_size_counts_bytes_and_attributes_but_not_system_attributes(create_queue):
    queue = create_queue(MaximumMessageSize=1024)
    attributes = {"name": make_string_attribute("value")}
    max_body_size = 1024 - len("nameStringvalue")
    queue.send_body(
        "x" * max_body_size,
        MessageAttributes=attributes,
        MessageSystemAttributes={"AWSTraceHeader": make_string_attribute(TRACE_HEADER)},
    )
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        queue.send_body("x" * (max_body_size + 1), MessageAttributes=attributes)
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        queue.send_body("é" * 513)


def test_out_of_range_parameters_are_refused(queue):
    for name, values in {
        "MaxNumberOfMessages": (0, 11),
        "WaitTimeSeconds": (-1, 21),
        "VisibilityTimeout": (-1, 43201),
    }.items():
        for value in values:
            with assert_sqs_error(INVALID_PARAMETER_VALUE, case=(name, value)):
                queue.receive_message(**{name: value})
    for seconds in (-1, 901):
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=seconds):
            queue.send_body(DelaySeconds=seconds)


def test_receive_returns_one_message_by_default(queue):
    for index in range(13):
        queue.send_body(str(index))
    assert len(queue.receive_message()["Messages"]) == 1
    assert [len(queue.receive_messages()), len(queue.receive_messages())] == [10, 2]


def test_attribute_digests_match_values_recorded_from_amazon(queue):
    for attributes, digest in [
        ({"Foo": make_string_attribute("Bar")}, "ae7155c6026991b6d54b11589678bf9c"),
        (
            {"Hello": make_string_attribute("There"), "General": make_string_attribute("Kenobi")},
            "fca026605781cb4126a1e9044df24232",
        ),
        ({"testname": make_binary_attribute(b"123")}, "4969dd151b0a6c8b619ebb802f76e035"),
    ]:
        assert compute_attributes_md5(attributes) == digest
        assert queue.send_body(MessageAttributes=attributes)["MD5OfMessageAttributes"] == digest
        message = queue.receive_one()
        assert (message["MessageAttributes"], message["MD5OfMessageAttributes"]) == (attributes, digest)


def test_attributes_keep_their_types_and_suffixes(queue):
    attributes = {
        "text": make_string_attribute("<é & 😀>\r\n"),
        "Text": make_string_attribute("42"),
        "a.b-c_d": make_string_attribute("{}", "String.json"),
        "id": make_string_attribute("9007199254740993", "Number.java.lang.Long"),
        "huge": make_string_attribute("1" * 38, "Number"),
        "ratio": make_string_attribute("-0.25", "Number"),
        "count": make_string_attribute("7", "Number"),
        "bytes": make_binary_attribute(bytes(range(256))),
        "picture": make_binary_attribute(b"plain text", "Binary.gif"),
        "n" * 256: make_string_attribute("long name"),
    }
    assert queue.send_body(MessageAttributes=attributes)["MD5OfMessageAttributes"] == compute_attributes_md5(attributes)
    message = queue.receive_one()
    assert message["MessageAttributes"] == attributes
    assert message["MD5OfMessageAttributes"] == compute_attributes_md5(attributes)


def test_number_attributes_are_normalized_and_digests_match(queue):
    pairs = {"a": ("1.50", "1.5"), "b": (".5", "0.5"), "c": ("0.000", "0"), "d": ("100", "100")}
    sent_attributes = {name: make_string_attribute(pair[0], "Number") for name, pair in pairs.items()}
    normalized_attributes = {name: make_string_attribute(pair[1], "Number") for name, pair in pairs.items()}
    response = queue.send_body(MessageAttributes=sent_attributes)
    assert response["MD5OfMessageAttributes"] == compute_attributes_md5(sent_attributes)
    message = queue.receive_one()
    assert message["MessageAttributes"] == normalized_attributes
    assert message["MD5OfMessageAttributes"] == compute_attributes_md5(normalized_attributes)


def test_invalid_attributes_are_refused(queue):
    names = ["AWS.x", "amazon.x", "aWs.x", ".a", "a.", "a..b", "a b", "a!", "n" * 257]
    values = [
        make_string_attribute("a", "Text"),
        make_string_attribute("a", "String." + "x" * 250),
        make_string_attribute(""),
        make_string_attribute("a\0"),
        make_string_attribute("many", "Number"),
        make_string_attribute("1" * 39, "Number"),
        make_string_attribute("a", "Binary"),
        make_binary_attribute(b"a", "String"),
        {"DataType": "String"},
    ]
    too_many_attributes = {f"a{index}": make_string_attribute("v") for index in range(11)}
    for attributes in [
        *({name: make_string_attribute("v")} for name in names),
        *({"a": value} for value in values),
        too_many_attributes,
    ]:
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=attributes):
            queue.send_body(MessageAttributes=attributes)
    assert queue.receive_messages() == []


def test_attribute_filter_applies_to_attributes_and_digest(queue):
    attributes = {
        "Hello": make_string_attribute("a"),
        "Help.Me": make_string_attribute("b"),
        "General": make_string_attribute("c"),
    }
    queue.send_body(MessageAttributes=attributes)
    for requested_names, expected_names in [
        (["All"], attributes),
        (["*"], attributes),
        ([".*"], attributes),
        (["General", "Unknown"], ["General"]),
        (["Hel.*"], ["Hello", "Help.Me"]),
        (["Hel", "AWS.", "not legal"], []),
    ]:
        message = queue.receive_one(MessageAttributeNames=requested_names, VisibilityTimeout=0)
        expected = {name: attributes[name] for name in expected_names}
        assert message.get("MessageAttributes", {}) == expected, requested_names
        expected_digest = compute_attributes_md5(expected) if expected else None
        assert message.get("MD5OfMessageAttributes") == expected_digest, requested_names


def test_system_attributes_report_receive_count_and_first_receive_time(queue):
    queue.send_body()
    first_attributes = queue.receive_one(VisibilityTimeout=0)["Attributes"]
    time.sleep(0.02)
    second_attributes = queue.receive_one(VisibilityTimeout=0)["Attributes"]
    assert first_attributes.keys() == {
        "SenderId",
        "SentTimestamp",
        "ApproximateFirstReceiveTimestamp",
        "ApproximateReceiveCount",
    }
    assert first_attributes["ApproximateReceiveCount"] == "1"
    assert second_attributes == first_attributes | {"ApproximateReceiveCount": "2"}
    now_ms = time.time() * 1000
    sent_at_ms = int(first_attributes["SentTimestamp"])
    first_received_at_ms = int(first_attributes["ApproximateFirstReceiveTimestamp"])
    assert now_ms - 30_000 < sent_at_ms <= first_received_at_ms <= now_ms
    third_attributes = queue.receive_one(AttributeNames=["ApproximateReceiveCount"])["Attributes"]
    assert third_attributes == {"ApproximateReceiveCount": "3"}


def test_trace_header_is_returned_as_system_attribute(queue):
    system_attributes = {"AWSTraceHeader": make_string_attribute(TRACE_HEADER)}
    response = queue.send_body(MessageSystemAttributes=system_attributes)
    assert response["MD5OfMessageSystemAttributes"] == compute_attributes_md5(system_attributes)
    message = queue.receive_one()
    assert message["Attributes"]["AWSTraceHeader"] == TRACE_HEADER
    assert "MessageAttributes" not in message
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        queue.send_body(MessageSystemAttributes={"Other": make_string_attribute("a")})


def test_group_id_on_standard_queue_is_returned_and_does_not_block(queue):
    queue.send_body("a", group_id="tenant")
    queue.send_body("b", group_id="tenant")
    assert queue.receive_one()["Attributes"]["MessageGroupId"] == "tenant"
    assert queue.receive_bodies() == ["b"]
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        queue.send_body(deduplication_id="only-for-fifo")


@pytest.mark.siding_only
def test_groups_on_standard_queue_are_delivered_round_robin(queue):
    for tenant, message_count in ("heavy", 10), ("heavy", 10), ("heavy", 10), ("light", 3), ("new", 3):
        entries = [
            {"Id": str(index), "MessageBody": tenant, "MessageGroupId": tenant} for index in range(message_count)
        ]
        assert len(queue.send_message_batch(Entries=entries)["Successful"]) == message_count
    first_bodies = [queue.receive_one()["Body"] for _ in range(3)]
    assert sorted(first_bodies) == ["heavy", "light", "new"]
    assert sorted(queue.receive_bodies(6)) == sorted(first_bodies * 2)
    assert queue.receive_bodies() == ["heavy"] * 10


def test_message_is_redelivered_after_visibility_timeout(create_queue):
    queue = create_queue(VisibilityTimeout=1)
    queue.send_body()
    with assert_duration(0.9, 8):
        first_delivery = queue.receive_one()
        second_delivery = queue.receive_one()
    assert first_delivery["MessageId"] == second_delivery["MessageId"]
    assert first_delivery["ReceiptHandle"] != second_delivery["ReceiptHandle"]


def test_message_delay_overrides_queue_delay(create_queue):
    queue = create_queue(DelaySeconds=900)
    with assert_duration(0.9, 8):
        queue.send_body("late")
        queue.send_body("now", DelaySeconds=0)
        queue.send_body("soon", DelaySeconds=1)
        assert [queue.receive_one()["Body"], queue.receive_one()["Body"]] == ["now", "soon"]
    wait_until_equal((0, 2, 1), queue.get_counts)


def test_visibility_change_applies_to_one_delivery(queue):
    queue.send_body()
    queue.set_visibility_timeout(queue.receive_one(), 0)
    message = queue.receive_one()
    assert message["Attributes"]["ApproximateReceiveCount"] == "2"
    assert queue.receive_messages() == []
    with assert_duration(0.9, 8):
        queue.set_visibility_timeout(message, 1)
        queue.receive_one()


def test_visibility_is_limited_to_twelve_hours_after_receive(queue):
    queue.send_body()
    message = queue.receive_one()
    queue.set_visibility_timeout(message, 43000)
    # On Postgres, a node's estimate of the time lags by the latency of its last heartbeat.
    time.sleep(2.1)
    for seconds in (-1, 43200, 43201):
        with assert_sqs_error(INVALID_PARAMETER_VALUE, case=seconds):
            queue.set_visibility_timeout(message, seconds)


def test_expired_receipt_handle_is_valid_until_next_receive(queue):
    queue.send_body()
    message = queue.receive_one(VisibilityTimeout=0)
    wait_until_equal((1, 0, 0), queue.get_counts)
    queue.set_visibility_timeout(message, 60)
    assert queue.receive_messages() == []
    queue.set_visibility_timeout(message, 0)
    wait_until_equal((1, 0, 0), queue.get_counts)
    queue.delete_received(message)
    wait_until_equal((0, 0, 0), queue.get_counts)


@pytest.mark.siding_only
def test_superseded_receipt_handle_succeeds_without_affecting_current_delivery(queue):
    queue.send_body()
    stale_delivery = queue.receive_one(VisibilityTimeout=0)
    current_delivery = queue.receive_one()
    queue.set_visibility_timeout(stale_delivery, 0)
    assert queue.receive_messages() == []
    queue.delete_received(stale_delivery)
    queue.set_visibility_timeout(current_delivery, 0)
    assert queue.receive_bodies() == ["hello"]


def test_deleted_message_accepts_delete_but_not_visibility_change(queue):
    queue.send_body()
    message = queue.receive_one()
    queue.delete_received(message)
    queue.delete_received(message)
    with assert_sqs_error(INVALID_PARAMETER_VALUE):
        queue.set_visibility_timeout(message, 10)


def test_malformed_receipt_handle_returns_404(queue, fifo_queue):
    for tested_queue in (queue, fifo_queue):
        with assert_sqs_error("ReceiptHandleIsInvalid", 404):
            tested_queue.delete_received({"ReceiptHandle": "garbage"})
        with assert_sqs_error("ReceiptHandleIsInvalid", 404):
            tested_queue.set_visibility_timeout({"ReceiptHandle": "garbage"}, 10)


def test_empty_long_poll_uses_queue_or_request_wait_time(create_queue):
    queue = create_queue(ReceiveMessageWaitTimeSeconds=1)
    with assert_duration(0.9, 8):
        assert queue.receive_messages() == []
    queue.set_attributes(ReceiveMessageWaitTimeSeconds=20)
    with assert_duration(0, 8):
        assert queue.receive_messages(WaitTimeSeconds=0) == []


def test_long_poll_returns_on_send_or_release(queue):
    with ThreadPoolExecutor() as pool, assert_duration(0, 10):
        long_poll = pool.submit(queue.receive_messages, WaitTimeSeconds=20)
        time.sleep(0.2)
        queue.send_body()
        (message,) = long_poll.result()
        long_poll = pool.submit(queue.receive_bodies, WaitTimeSeconds=20)
        time.sleep(0.2)
        queue.set_visibility_timeout(message, 0)
        assert long_poll.result() == ["hello"]


def test_long_poll_ends_when_queue_is_deleted(queue):
    with ThreadPoolExecutor() as pool, assert_duration(0, 10):
        long_poll = pool.submit(queue.receive_messages, WaitTimeSeconds=20)
        time.sleep(0.3)
        queue.delete_queue()
        error = long_poll.exception()
    if error is None:
        assert long_poll.result() == []
    else:
        assert error.response["Error"]["Code"] == ERROR_CODE_PREFIX + "NonExistentQueue"


def test_concurrent_receivers_never_share_message(queue):
    for batch_index in range(5):
        queue.send_message_batch(
            Entries=[{"Id": str(index), "MessageBody": str(batch_index * 10 + index)} for index in range(10)]
        )
    with ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(queue.drain_messages) for _ in range(5)]
    assert sorted(int(message["Body"]) for future in futures for message in future.result()) == list(range(50))
