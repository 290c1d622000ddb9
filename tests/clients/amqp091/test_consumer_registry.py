"""Consumer records and auto-delete queues under contention and store errors."""

import contextlib
import os

import pytest
from pika.spec import Basic, Channel, Connection

from support.amqp import assert_connection_closed
from support.common import run_command, wait_until, wait_until_equal
from support.frames import RawConnection, encode_method
from support.server import start_nodes

CONNECTION_COUNT = 300
CONSUMERS_PER_CONNECTION = 10


def count_consumers(client, queue):
    return client.main_channel.queue_declare(queue, passive=True).method.consumer_count


@contextlib.contextmanager
def open_connections(nodes, connection_count):
    with contextlib.ExitStack() as stack:
        raw_connections = []
        for index in range(connection_count):
            raw_connection = stack.enter_context(contextlib.closing(RawConnection(nodes[index % len(nodes)].amqp_url)))
            raw_connection.socket.settimeout(60)
            raw_connections.append(raw_connection.open_first_channel())
        yield raw_connections


def test_thousands_of_consumers_register_and_deregister_concurrently(start_server, connect_client, store):
    nodes = start_nodes(start_server, store)
    client = connect_client(nodes[0].amqp_url)
    queue = client.declare_queue(auto_delete=True)
    consume_frames = [
        encode_method(1, Basic.Consume(queue=queue, consumer_tag=f"c{index}"))
        for index in range(CONSUMERS_PER_CONNECTION)
    ]
    with open_connections(nodes, CONNECTION_COUNT) as raw_connections:
        for raw_connection in raw_connections:
            raw_connection.send_bytes(*consume_frames)
        for raw_connection in raw_connections:
            for _ in consume_frames:
                raw_connection.expect_method(Basic.ConsumeOk)
        assert count_consumers(client, queue) == CONNECTION_COUNT * CONSUMERS_PER_CONNECTION
        for raw_connection in raw_connections:
            raw_connection.send_bytes(encode_method(0, Connection.Close(200, "", 0, 0)))
        for raw_connection in raw_connections:
            raw_connection.expect_method(Connection.CloseOk)
    assert not client.has_queue(queue)


def test_only_one_concurrent_exclusive_consume_succeeds(start_server, connect_client, store):
    nodes = start_nodes(start_server, store)
    queue = connect_client(nodes[0].amqp_url).declare_queue()
    with open_connections(nodes, 40) as raw_connections:
        for raw_connection in raw_connections:
            raw_connection.send_bytes(encode_method(1, Basic.Consume(queue=queue, exclusive=True)))
        replies = [raw_connection.read_method() for raw_connection in raw_connections]
    assert sum(isinstance(reply, Basic.ConsumeOk) for reply in replies) == 1
    assert [reply.reply_code for reply in replies if isinstance(reply, Channel.Close)] == [403] * 39


def run_sql(server, sql):
    """Runs `sql` with `SCHEMA` replaced by the server's own schema."""
    schema = server.store_url.rpartition("siding_schema=")[2]
    command = ["psql", os.environ["SIDING_TEST_POSTGRES"], "-XAt", "-v", "ON_ERROR_STOP=1"]
    return run_command(*command, "-c", sql.replace("SCHEMA", schema)).stdout.strip()


@contextlib.contextmanager
def install_trigger(server, event, body):
    run_sql(
        server,
        f"""CREATE FUNCTION SCHEMA.inject_error() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN {body}; RETURN NULL; END $$;
        CREATE TRIGGER inject_error AFTER {event} FOR EACH ROW EXECUTE FUNCTION SCHEMA.inject_error()""",
    )
    yield
    run_sql(server, "DROP FUNCTION SCHEMA.inject_error CASCADE")


@contextlib.contextmanager
def fail_catalog_reads_after_next_edit(server):
    """The next edit that creates a document is committed, but reports an error."""
    # The name of the function depends on the server's version.
    function_name = run_sql(
        server,
        """SELECT (SELECT proname FROM pg_proc
        WHERE pronamespace = 'SCHEMA'::regnamespace AND proname LIKE '%list_catalog_changes')""",
    )
    assert function_name, "the schema has no list_catalog_changes function"
    rename_sql = f"""IF to_regproc('SCHEMA.{function_name}') IS NOT NULL THEN
        ALTER FUNCTION SCHEMA.{function_name} RENAME TO unavailable; END IF"""
    with install_trigger(server, "INSERT ON SCHEMA.document", rename_sql):
        yield
    run_sql(server, f"ALTER FUNCTION SCHEMA.unavailable RENAME TO {function_name}")


@pytest.mark.stores("postgres")
def test_consume_error_after_commit_leaves_no_record(start_server, connect_client):
    server = start_server()
    client = connect_client(server.amqp_url)
    queue = client.declare_queue()
    consumer = connect_client(server.amqp_url)
    with fail_catalog_reads_after_next_edit(server), assert_connection_closed(541):
        consumer.start_consumer(queue, exclusive=True)
    wait_until_equal(0, lambda: count_consumers(client, queue))


@pytest.mark.stores("postgres")
def test_exclusive_declare_error_after_commit_leaves_no_queue(start_server, connect_client):
    server = start_server()
    client = connect_client(server.amqp_url)
    owner = connect_client(server.amqp_url)
    with fail_catalog_reads_after_next_edit(server), assert_connection_closed(541):
        owner.main_channel.queue_declare("private", exclusive=True)
    wait_until(lambda: not client.has_queue("private"))


@pytest.mark.stores("postgres")
def test_auto_delete_is_retried_after_store_error(start_server, connect_client, store):
    surviving_node, stopping_node = start_nodes(start_server, store)
    client = connect_client(surviving_node.amqp_url)
    queue = client.declare_queue(auto_delete=True)
    connect_client(stopping_node.amqp_url).start_consumer(queue)
    # The surviving node's maintenance task must see the consumer.
    client.process_events(1.2)
    run_sql(surviving_node, "CREATE SEQUENCE SCHEMA.attempt_count")
    fail_deletion_sql = "PERFORM nextval('SCHEMA.attempt_count'); RAISE 'injected error'"
    with install_trigger(surviving_node, "DELETE ON SCHEMA.queue", fail_deletion_sql):
        stopping_node.stop()
        wait_until(lambda: run_sql(surviving_node, "SELECT is_called FROM SCHEMA.attempt_count") == "t")
    wait_until(lambda: not client.has_queue(queue))


@pytest.mark.stores("sqlite", "postgres")
def test_restart_deletes_consumed_auto_delete_queue_unless_durable(start_server, connect_client):
    server = start_server()
    client = connect_client(server.amqp_url)
    transient_queue = client.declare_queue(durable=False, auto_delete=True)
    durable_queue = client.declare_queue(auto_delete=True)
    client.start_consumer(transient_queue)
    client.start_consumer(durable_queue)
    server.stop()
    client = connect_client(server.start().amqp_url)
    wait_until(lambda: not client.has_queue(transient_queue))
    assert client.has_queue(durable_queue)
