"""The final phase of a run: counts the remaining messages, drains the queues and summarizes the history."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Collection

from .clients import NativeClient
from .history import History, Verdict
from .http_client import build_queue_path
from .load import ORDERED_QUEUE, QUEUE_SETTINGS, record_deliveries, record_verdict
from .server import Server
from .system import wait_until

# Exceeds the lease duration, and the time that Postgres nodes need to detect a failed node.
DRAIN_TIMEOUT_SECONDS = 30


def audit_queues(server: Server, history: History, queues: Collection[str] = QUEUE_SETTINGS) -> None:
    for queue in queues:
        probe = functools.partial(count_messages, server, queue)
        history.final_counts[queue] = wait_until(f"a stable message count in queue {queue}", probe)
    with contextlib.closing(NativeClient(server)) as client:
        last_progress_at = time.monotonic()
        while time.monotonic() < last_progress_at + DRAIN_TIMEOUT_SECONDS:
            if sum(drain_batch(client, history, queue) for queue in queues):
                last_progress_at = time.monotonic()
                continue
            # One listing is a consistent snapshot. Per-queue requests could miss a message that is being dead-lettered.
            queue_views = server.request_json("GET", "/v1/queues?app=default")["queues"]
            counts = {view["name"]: view["counts"] for view in queue_views if view["name"] in queues}
            history.undrained_counts = {
                name: queue_counts["ready"] + queue_counts["delayed"] + queue_counts["in_flight"]
                for name, queue_counts in counts.items()
            }
            if not any(history.undrained_counts.values()):
                return
            time.sleep(0.1)


def count_messages(server: Server, queue: str) -> tuple[int, int] | None:
    """Returns the reported count and the browsed count, or None if a lease expiry changed the count meanwhile."""
    reported_count = server.get_message_count(queue)
    browsed_count = 0
    cursor_parameter = ""
    while True:
        page = server.request_json("GET", f"{build_queue_path(queue)}/messages?limit=1000{cursor_parameter}")
        browsed_count += len(page["messages"])
        if "next" not in page:
            return (reported_count, browsed_count) if server.get_message_count(queue) == reported_count else None
        cursor_parameter = f"&after={page['next']}"


def drain_batch(client: NativeClient, history: History, queue: str) -> int:
    requested_at = time.monotonic()
    reserved = client.reserve(queue, 1 if queue == ORDERED_QUEUE else 500)
    deliveries = record_deliveries(history, client, queue, [body for body, _ in reserved], requested_at)
    for delivery in deliveries:
        record_verdict(delivery, Verdict.DELETE)
    confirmations = client.settle_all(queue, [receipt for _, receipt in reserved], Verdict.DELETE) if reserved else []
    for delivery, is_confirmed in zip(deliveries, confirmations, strict=True):
        if is_confirmed:
            delivery.confirmed_at = time.monotonic()
    return len(reserved)


def summarize_history(history: History) -> dict[str, object]:
    return {
        "pushes": Counter(push.result.name.lower() for push in history.pushes),
        "deliveries by protocol": Counter(delivery.protocol for delivery in history.deliveries),
        "deliveries by queue": Counter(delivery.queue for delivery in history.deliveries),
    }
