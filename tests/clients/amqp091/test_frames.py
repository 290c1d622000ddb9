"""The handshake, framing and field types, tested over a raw socket."""

import re
import struct
import time

import pytest
from pika.spec import Access, Basic, Channel, Confirm, Connection, Exchange, Queue

from support.amqp import synchronize_channel
from support.common import add_length_prefix, make_unique_name
from support.frames import (
    BODY_FRAME,
    HEADER_FRAME,
    HEARTBEAT_FRAME,
    METHOD_FRAME,
    RawConnection,
    encode_content_header,
    encode_field,
    encode_frame,
    encode_method,
    encode_publish,
)

pytestmark = pytest.mark.stores("memory")
on_every_store = pytest.mark.stores("memory", "sqlite", "postgres")

CAPABILITIES = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
]
PUBLISH_FRAME = encode_method(1, Basic.Publish(routing_key="nowhere"))
QOS_PAYLOAD = encode_method(1, Basic.Qos())[7:-1]


@pytest.fixture
def open_socket(server):
    raw_connections = []

    def open_socket():
        raw_connections.append(RawConnection(server.amqp_url))
        return raw_connections[-1]

    yield open_socket
    for raw_connection in raw_connections:
        raw_connection.close()


@pytest.fixture
def raw_connection(open_socket):
    return open_socket().open_first_channel()


@pytest.mark.parametrize("protocol", [b"AMQP\0\0\x09\x01", b"AMQP\1\1\0\x09"], ids=["0-9-1", "0-9"])
def test_connection_start_announces_version_mechanisms_and_capabilities(open_socket, protocol):
    start_method = open_socket().send_protocol_header(protocol)
    assert (start_method.version_major, start_method.version_minor, start_method.locales) == (0, 9, b"en_US")
    assert set(start_method.mechanisms.split()) - {b"ANONYMOUS"} == {b"PLAIN", b"AMQPLAIN"}
    assert dict.fromkeys(CAPABILITIES, True).items() <= start_method.server_properties["capabilities"].items()


@pytest.mark.siding_only
def test_connection_start_reports_siding_as_product(open_socket):
    assert open_socket().send_protocol_header().server_properties["product"] == "Siding"


def test_unsupported_protocol_version_receives_supported_header(open_socket):
    raw_connection = open_socket()
    raw_connection.send_bytes(b"AMQP\0\0\x09\x02")
    assert raw_connection.reader.read(8) == b"AMQP\0\0\x09\x01"


def test_amqplain_login_succeeds_and_tune_offers_rabbitmq_defaults(open_socket):
    guest_value = b"S" + add_length_prefix(b"guest")
    credentials = encode_field(b"LOGIN", guest_value) + encode_field(b"PASSWORD", guest_value)
    tune_method = open_socket().log_in("AMQPLAIN", credentials)
    assert (tune_method.channel_max, tune_method.frame_max, tune_method.heartbeat) == (2047, 131072, 60)


def test_failed_login_sends_close_only_with_capability(open_socket):
    wrong_credentials = b"\0admin\0wrong"
    reply = open_socket().log_in(response=wrong_credentials, capabilities={"authentication_failure_close": True})
    assert reply.reply_code == 403
    assert open_socket().log_in(response=wrong_credentials) is None


def test_unknown_virtual_host_returns_530(open_socket):
    assert open_socket().open_connection(vhost=make_unique_name()).reply_code == 530


@pytest.mark.parametrize("tune_options", [{"frame_max": 131073}, {"frame_max": 512}, {"channel_max": 2048}], ids=str)
def test_tune_outside_offered_limits_fails(open_socket, tune_options):
    assert not isinstance(open_socket().open_connection(**tune_options), Connection.OpenOk)


def test_channel_max_limits_channel_count_not_channel_numbers(open_socket):
    raw_connection = open_socket().open_first_channel(channel_max=2)
    raw_connection.call_method(Channel.Open(), Channel.OpenOk, 900)
    assert raw_connection.call_method(Channel.Open(), Connection.Close, 2).reply_code == 530


def test_heartbeats_are_sent_twice_per_interval_and_idle_connection_is_closed(open_socket):
    raw_connection = open_socket().open_first_channel(heartbeat=1)
    started_at = time.monotonic()
    frames = list(iter(raw_connection.read_frame, None))
    elapsed_seconds = time.monotonic() - started_at
    assert set(frames) == {(HEARTBEAT_FRAME, 0, b"")}
    assert 1.9 < elapsed_seconds < 8
    assert len(frames) > elapsed_seconds


@pytest.mark.parametrize("frame_max", [8192, pytest.param(4096, marks=pytest.mark.siding_only)])
def test_bodies_are_split_at_receiver_frame_max(amqp, open_socket, queue, frame_max):
    amqp.publish_messages(queue, b"x" * 20000, b"")
    raw_connection = open_socket().open_first_channel(frame_max=frame_max)
    raw_connection.call_method(Basic.Get(queue=queue), Basic.GetOk)
    assert raw_connection.read_frame()[0] == HEADER_FRAME
    full_frame_count, remainder_size = divmod(20000, frame_max - 8)
    payload_sizes = [len(raw_connection.read_frame()[2]) for _ in range(full_frame_count + 1)]
    assert payload_sizes == [frame_max - 8] * full_frame_count + [remainder_size]
    raw_connection.call_method(Basic.Get(queue=queue), Basic.GetOk)
    raw_connection.send_bytes(encode_method(1, Basic.Qos()))
    assert [raw_connection.read_frame()[0] for _ in range(2)] == [HEADER_FRAME, METHOD_FRAME]


@pytest.mark.parametrize(
    ("data", "reply_code"),
    [
        pytest.param(encode_frame(METHOD_FRAME, 1, QOS_PAYLOAD, end=b"\0"), 501, id="wrong end byte"),
        pytest.param(encode_frame(9, 1, b""), 501, id="unknown frame type"),
        pytest.param(struct.pack(">BHI", BODY_FRAME, 1, 2**31), 501, id="oversized frame"),
        pytest.param(encode_frame(METHOD_FRAME, 1, QOS_PAYLOAD[:-1]), 501, id="short method"),
        pytest.param(encode_frame(METHOD_FRAME, 1, QOS_PAYLOAD + b"\0"), 501, id="overlong method"),
        pytest.param(encode_method(1, Queue.Declare(queue=b"\xff\xfe")), 501, id="name not UTF-8"),
        pytest.param(encode_content_header(1, 1), 505, id="header without publish"),
        pytest.param(encode_frame(BODY_FRAME, 1, b"a"), 505, id="body without publish"),
        pytest.param(
            PUBLISH_FRAME + encode_content_header(1, 1) + encode_method(1, Basic.Qos()), 505, id="method inside content"
        ),
        pytest.param(PUBLISH_FRAME + encode_content_header(1, 1, class_id=50), 505, id="header of another class"),
        pytest.param(encode_frame(HEARTBEAT_FRAME, 1, b""), 505, id="heartbeat off channel 0"),
        pytest.param(encode_method(2, Basic.Qos()), 504, id="unopened channel"),
        pytest.param(encode_method(2, Channel.CloseOk()), 504, id="close-ok on unopened channel"),
        pytest.param(encode_method(1, Channel.Open()), 504, id="second open"),
        pytest.param(encode_method(0, Basic.Qos()), 504, id="channel method on channel 0"),
        pytest.param(encode_method(1, Basic.QosOk()), 503, id="a server's method"),
        pytest.param(encode_publish(1, "nowhere", immediate=True), 540, id="immediate"),
        pytest.param(encode_publish(1, "nowhere", table=encode_field(b"k", b"?")), 541, id="unknown field tag"),
    ],
)
def test_protocol_violation_closes_connection_with_reply_code(raw_connection, data, reply_code):
    raw_connection.send_bytes(data)
    assert raw_connection.expect_method(Connection.Close).reply_code == reply_code


def test_channel_close_identifies_method_and_frames_are_ignored_until_close_ok(amqp, raw_connection, queue):
    close_method = raw_connection.call_method(Queue.Declare(queue=make_unique_name(), passive=True), Channel.Close)
    assert (close_method.reply_code, close_method.class_id, close_method.method_id) == (404, 50, 10)
    assert close_method.reply_text.startswith("NOT_FOUND - ")
    raw_connection.send_bytes(
        encode_publish(1, queue), encode_method(1, Basic.Qos()), encode_method(1, Channel.CloseOk())
    )
    raw_connection.call_method(Channel.Open(), Channel.OpenOk)
    assert amqp.count_messages(queue) == 0


def test_simultaneous_channel_closes_are_both_acknowledged(raw_connection):
    raw_connection.call_method(Queue.Declare(queue=make_unique_name(), passive=True), Channel.Close)
    raw_connection.call_method(Channel.Close(200, "", 0, 0), Channel.CloseOk)
    raw_connection.send_bytes(encode_method(1, Channel.CloseOk()))
    raw_connection.call_method(Channel.Open(), Channel.OpenOk)


def test_interleaved_and_fragmented_content_is_reassembled(amqp, raw_connection, queue):
    raw_connection.call_method(Channel.Open(), Channel.OpenOk, 2)
    partial_publish = (
        encode_method(1, Basic.Publish(routing_key=queue))
        + encode_content_header(1, 2)
        + encode_frame(BODY_FRAME, 1, b"a")
    )
    for byte in partial_publish + encode_publish(2, queue, b"c") + encode_frame(BODY_FRAME, 1, b"b"):
        raw_connection.send_bytes(bytes([byte]))
    assert sorted(amqp.start_consumer(queue).wait_for_deliveries(2).texts) == ["ab", "c"]


def test_legacy_and_rare_methods_receive_replies(raw_connection):
    assert raw_connection.call_method(Access.Request(), Access.RequestOk).ticket == 1
    assert raw_connection.call_method(Channel.Flow(True), Channel.FlowOk).active
    assert raw_connection.call_method(Basic.Cancel("unknown"), Basic.CancelOk).consumer_tag == "unknown"
    raw_connection.call_method(Connection.UpdateSecret("new", "why"), Connection.UpdateSecretOk, 0)
    for _ in range(2):
        raw_connection.call_method(Confirm.Select(), Confirm.SelectOk)


@pytest.mark.siding_only
def test_cancel_ok_from_client_is_ignored(raw_connection):
    raw_connection.send_bytes(encode_method(1, Basic.CancelOk("tag")))
    raw_connection.call_method(Basic.Qos(), Basic.QosOk)


@on_every_store
def test_no_wait_methods_send_no_reply_and_apply_in_order(raw_connection):
    name = make_unique_name()
    raw_connection.send_bytes(
        encode_method(1, Exchange.Declare(exchange=name, type="fanout", nowait=True)),
        encode_method(1, Queue.Declare(queue=name, exclusive=True, nowait=True)),
        encode_method(1, Queue.Bind(queue=name, exchange=name, nowait=True)),
        encode_method(1, Basic.Consume(queue=name, consumer_tag="mine", nowait=True)),
        encode_publish(1, "", exchange=name),
    )
    assert raw_connection.expect_method(Basic.Deliver).consumer_tag == "mine"


def test_line_breaks_are_stripped_from_queue_name(raw_connection):
    name = make_unique_name()
    reply = raw_connection.call_method(Queue.Declare(queue=f"{name}\r\n2", exclusive=True), Queue.DeclareOk)
    assert reply.queue == f"{name}2"


def test_consumer_tag_is_generated_and_duplicate_is_refused(raw_connection, queue):
    tag = raw_connection.call_method(Basic.Consume(queue=queue, no_local=True), Basic.ConsumeOk).consumer_tag
    assert re.fullmatch(r"amq\.ctag-[\w-]{22}", tag)
    assert raw_connection.call_method(Basic.Consume(queue=queue, consumer_tag=tag), Connection.Close).reply_code == 530


def test_cancel_notification_is_not_sent_without_capability(amqp, raw_connection, queue):
    raw_connection.call_method(Basic.Consume(queue=queue), Basic.ConsumeOk)
    amqp.main_channel.queue_delete(queue)
    amqp.process_events()
    raw_connection.call_method(Basic.Qos(), Basic.QosOk)


@on_every_store
def test_socket_loss_requeues_messages_and_deletes_exclusive_queues(amqp, raw_connection, queue):
    amqp.publish_messages(queue)
    exclusive_queue = raw_connection.call_method(Queue.Declare(exclusive=True), Queue.DeclareOk).queue
    raw_connection.call_method(Basic.Consume(queue=queue), Basic.ConsumeOk)
    raw_connection.expect_method(Basic.Deliver)
    raw_connection.close()
    assert amqp.wait_for_message(queue).method.redelivered
    assert amqp.wait_until(lambda: not amqp.has_queue(exclusive_queue))


@on_every_store
def test_pipelined_publishes_are_confirmed_once_and_after_returns(amqp, raw_connection):
    unlimited_queue = amqp.declare_queue()
    full_queue = amqp.declare_queue({"x-max-length": 0, "x-overflow": "reject-publish"})
    raw_connection.send_bytes(encode_publish(1, unlimited_queue))
    raw_connection.call_method(Confirm.Select(), Confirm.SelectOk)
    routing_keys = dict(enumerate([unlimited_queue, unlimited_queue, full_queue, "nowhere"] * 50, start=1))
    raw_connection.send_bytes(*(encode_publish(1, key, mandatory=True) for key in routing_keys.values()))
    outcomes = {}
    return_count = 0
    while len(outcomes) < len(routing_keys):
        reply = raw_connection.read_method()
        if isinstance(reply, Basic.Return):
            return_count += 1
            continue
        assert reply.delivery_tag not in outcomes
        for tag in range(1 if reply.multiple else reply.delivery_tag, reply.delivery_tag + 1):
            outcomes.setdefault(tag, type(reply))
        assert sum(routing_keys[tag] == "nowhere" for tag in outcomes) <= return_count
    assert outcomes == {tag: Basic.Nack if key == full_queue else Basic.Ack for tag, key in routing_keys.items()}
    assert amqp.count_messages(unlimited_queue) == 101


@on_every_store
def test_field_types_keep_tags_and_keys_are_sorted(raw_connection, queue):
    values = [b"t\1", b"b\xff", b"B\xff", b"s\xff\xfe", b"u\xff\xfe", b"I" + b"\xff" * 4, b"i" + b"\xff" * 4]
    values += [b"l" + b"\xff" * 8, b"f" + struct.pack(">f", 0.1), b"d" + struct.pack(">d", 0.1), b"D\2\0\0\1\0"]
    values += [
        b"T" + struct.pack(">Q", 1700000000),
        b"S" + add_length_prefix(b"\xff\0"),
        b"x" + add_length_prefix(b"text"),
        b"V",
    ]
    values += [b"A" + add_length_prefix(b"b\1V"), b"F" + add_length_prefix(encode_field(b"k", b"u\0\1"))]
    fields = [encode_field(value[:1], value) for value in values] + [encode_field(b"\xff" * 200, b"V")]
    long_value = b"\0\0\0\1\0\0\0\0"
    table = b"".join(fields) + encode_field(b"t", b"t\0") + encode_field(b"L", b"L" + long_value)
    raw_connection.send_bytes(encode_publish(1, queue, table=table))
    raw_connection.call_method(Basic.Consume(queue=queue), Basic.ConsumeOk)
    raw_connection.expect_method(Basic.Deliver)
    expected = sorted([*fields, encode_field(b"L", b"l" + long_value)], key=lambda encoded_field: encoded_field[1:])
    assert encode_frame(*raw_connection.read_frame()) == encode_content_header(1, 1, b"".join(expected))


def test_integers_of_different_widths_compare_equal(amqp, raw_connection):
    def declare_queue(ttl):
        method_prefix = struct.pack(">HHH", 50, 10, 0) + encode_field(name.encode(), b"\2")
        arguments = add_length_prefix(encode_field(b"x-message-ttl", ttl))
        raw_connection.send_bytes(encode_frame(METHOD_FRAME, 1, method_prefix + arguments))
        return raw_connection.read_method()

    name = make_unique_name()
    exchange = amqp.declare_exchange("headers")
    for ttl in (b"b\x64", b"s\0\x64", b"I\0\0\0\x64", b"L" + struct.pack(">q", 100)):
        assert isinstance(declare_queue(ttl), Queue.DeclareOk)
    consumer = amqp.start_consumer(amqp.declare_bound_queue(exchange, binding_arguments={"n": 1}))
    for body, value in [(b"double", b"d" + struct.pack(">d", 1)), (b"byte", b"b\1")]:
        raw_connection.send_bytes(encode_publish(1, "", body, encode_field(b"n", value), exchange=exchange))
    assert consumer.wait_for_deliveries(1).texts == ["byte"]
    assert declare_queue(b"d" + struct.pack(">d", 100)).reply_code == 406


@pytest.mark.siding_only
def test_deeply_nested_table_does_not_crash_server(amqp, raw_connection, queue):
    table = b""
    for _ in range(15000):
        table = encode_field(b"k", b"F" + add_length_prefix(table))
    raw_connection.call_method(Confirm.Select(), Confirm.SelectOk)
    raw_connection.send_bytes(encode_publish(1, queue, table=table))
    assert isinstance(raw_connection.read_method(), Basic.Ack | Channel.Close | Connection.Close)
    synchronize_channel(amqp.main_channel)
