"""A message move task respects the limits of its destination."""

import pytest

from support.admin import call_api
from support.common import wait_until, wait_until_equal
from support.sqs import Queue, make_json_client, make_redrive_policy

pytestmark = pytest.mark.siding_only


def start_move_task(server, destination_settings, bodies):
    """Returns the source and the destination of a task that moves `bodies`."""
    sqs = make_json_client(server.url)
    source = Queue.create(sqs)
    destination = Queue.create(sqs, RedrivePolicy=make_redrive_policy(source, 5))
    call_api(server, "PATCH", f"/apps/default/queues/{destination.name}", destination_settings)
    for body in bodies:
        source.send_body(body)
    sqs.start_message_move_task(SourceArn=source.arn, DestinationArn=destination.arn)
    return source, destination


def get_task_progress(source):
    (task,) = source.sqs.list_message_move_tasks(SourceArn=source.arn)["Results"]
    return task["Status"], task["ApproximateNumberOfMessagesMoved"]


@pytest.mark.parametrize(
    "settings",
    [{"max_messages": 2}, {"max_bytes": 250}, {"quota": {"name": "move-task", "max_bytes": 250}}],
    ids=["max_messages", "max_bytes", "quota"],
)
def test_move_task_waits_while_destination_is_full(server, settings):
    bodies = [letter * 100 for letter in "abc"]
    source, destination = start_move_task(server, settings, bodies)
    wait_until(lambda: get_task_progress(source) != ("RUNNING", 0))
    assert get_task_progress(source) == ("RUNNING", 2)
    assert destination.get_counts() == (2, 0, 0)
    destination.delete_received(destination.receive_one())
    wait_until_equal(("COMPLETED", 3), lambda: get_task_progress(source))
    assert destination.receive_bodies() == bodies[1:]
    destination.delete_queue()


def test_move_task_fails_at_message_above_max_message_bytes(server):
    source, destination = start_move_task(server, {"max_message_bytes": 50}, ["small", "x" * 100])
    wait_until(lambda: get_task_progress(source)[0] != "RUNNING")
    assert get_task_progress(source) == ("FAILED", 1)
    assert destination.receive_bodies() == ["small"]
    assert source.receive_bodies() == ["x" * 100]
