"""Producers and consumers for every protocol on every node. They all append to one history."""

import contextlib
import itertools
import json
import random
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Self

from .bulk import PipelinedPublisher
from .checker import DEAD_LETTER_SUFFIX
from .clients import (
    CLIENT_CLASSES,
    CLIENT_ERRORS,
    FANOUT_EXCHANGE,
    AmqpClient,
    NativeClient,
    ProtocolClient,
    SqsClient,
    open_amqp_connection,
)
from .history import Delivery, FaultKind, History, Push, PushResult, Verdict
from .http_client import HttpClient, build_bearer_headers, build_queue_path
from .server import TOKEN, Server
from .system import wait_until

LEASE_SECONDS = 2
PLAIN_QUEUE = "plain"
ORDERED_QUEUE = "ordered.fifo"
DEAD_LETTERING_QUEUE = "dead-lettering"
IMPORT_QUEUE = "imported"
FANOUT_QUEUES = "left", "right"
BULK_QUEUE = "bulk"
_UNLIMITED_REDELIVERY_SETTINGS = {
    "lease_seconds": LEASE_SECONDS,
    "max_redeliveries": None,
    "dead_letters": {"to": "none"},
}
LIGHT_LOAD_QUEUE_SETTINGS: dict[str, object] = {
    **dict.fromkeys(
        (PLAIN_QUEUE, IMPORT_QUEUE, *FANOUT_QUEUES, DEAD_LETTERING_QUEUE + DEAD_LETTER_SUFFIX),
        _UNLIMITED_REDELIVERY_SETTINGS,
    ),
    ORDERED_QUEUE: _UNLIMITED_REDELIVERY_SETTINGS | {"ordered": True, "dedupe_window_seconds": 10},
    DEAD_LETTERING_QUEUE: {"lease_seconds": LEASE_SECONDS, "max_redeliveries": 1},
}
QUEUE_SETTINGS: dict[str, object] = LIGHT_LOAD_QUEUE_SETTINGS | {
    BULK_QUEUE + DEAD_LETTER_SUFFIX: _UNLIMITED_REDELIVERY_SETTINGS,
    BULK_QUEUE: {"lease_seconds": LEASE_SECONDS, "max_redeliveries": None},
}
# The weight of each verdict, in the order of `Verdict`.
DEFAULT_VERDICT_WEIGHTS = (90, 8, 0, 2)
DEAD_LETTERING_VERDICT_WEIGHTS = (20, 20, 50, 10)
# Producers pause above this backlog, so that consumer lag is not mistaken for a resource leak.
MAX_BACKLOG = 600
# At full load: the clients per bulk role, the messages per request, and the backlog above which producers pause.
BULK_CLIENT_COUNT = 2
BULK_BATCH_SIZE = 1000
MAX_BULK_BACKLOG = 30_000
# The events that `wait_for_event` accepts.
IMPORT_EVENT = "import"
FANOUT_EVENT = "fan-out"
DEAD_LETTER_EVENT = "dead-lettering"


class LoadGenerator:
    """Generates load during its `with` block. Each client sleeps `mean_interval_seconds` on average between requests.

    `full_load` adds batch producers, pipelined publishers and batch consumers on `BULK_QUEUE`, which never sleep.
    """

    def __init__(
        self,
        nodes: Sequence[Server],
        seed: int,
        mean_interval_seconds: float = 0.03,
        client_classes: Sequence[type[ProtocolClient]] = CLIENT_CLASSES,
        full_load: bool = False,
    ) -> None:
        self.nodes = nodes
        self.rng = random.Random(seed)
        self.mean_interval_seconds = mean_interval_seconds
        self.client_classes = client_classes
        self.history = History()
        self.is_backpressure_enabled = True
        self.sequence_numbers = itertools.count(1)
        self.operation_counts: Counter[str] = Counter()
        self.event_waiters: dict[str, SimpleQueue[Server]] = {}
        self.stop_event = threading.Event()
        self.bulk_roles: list[Callable[[Server, random.Random], None]] = []
        if full_load:
            producers = [self.push_batches, *([self.publish_pipelined] if AmqpClient in client_classes else [])]
            self.bulk_roles = [*producers, *[self.consume_batches] * len(producers)] * BULK_CLIENT_COUNT
        # By role name, the messages that were accepted or deleted.
        self.bulk_counts: Counter[str] = Counter()
        self.pool = ThreadPoolExecutor(2 * len(client_classes) + 1 + len(self.bulk_roles))
        self.client_futures: list[Future[None]] = []

    def __enter__(self) -> Self:
        self.declare_topology()
        roles = [
            (role, client_class)
            for client_class in self.client_classes
            for role in (self.produce_messages, self.consume_messages)
        ]
        roles.append((self.import_messages, NativeClient))
        assignments = [(role, [client_class(node) for node in self.nodes]) for role, client_class in roles]
        self.client_futures = [
            self.pool.submit(self.run_client, role, clients, random.Random(self.rng.random()))
            for role, clients in assignments
        ]
        for bulk_role in self.bulk_roles:
            self.client_futures.append(
                self.pool.submit(self.run_bulk_client, bulk_role, random.Random(self.rng.random()))
            )
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_event.set()
        self.pool.shutdown()
        for future in self.client_futures:
            future.result()

    def declare_topology(self) -> None:
        for name, settings in QUEUE_SETTINGS.items():
            self.nodes[0].request_json("PUT", build_queue_path(name), settings)
        if AmqpClient in self.client_classes:
            with open_amqp_connection(self.nodes[0]) as connection:
                channel = connection.channel()
                channel.exchange_declare(FANOUT_EXCHANGE, "fanout", durable=True)
                for name in FANOUT_QUEUES:
                    channel.queue_bind(name, FANOUT_EXCHANGE)
        # Listing the apps makes a node reload its catalog cache.
        for node in self.nodes:
            node.request_json("GET", "/v1/apps")

    def run_client(
        self, role: Callable[[ProtocolClient, random.Random], None], clients: list[ProtocolClient], rng: random.Random
    ) -> None:
        while not self.stop_event.wait(rng.uniform(0, 2 * self.mean_interval_seconds)):
            client = rng.choice(clients)
            try:
                role(client, rng)
            except CLIENT_ERRORS:
                client.close()
        for client in clients:
            client.close()

    def run_bulk_client(self, role: Callable[[Server, random.Random], None], rng: random.Random) -> None:
        """Each role keeps one connection until it fails or the load stops."""
        while not self.stop_event.wait(0.1):
            with contextlib.suppress(*CLIENT_ERRORS):
                role(rng.choice(self.nodes), rng)

    def wait_for_progress(self, timeout_seconds: float = 60) -> None:
        """Waits until every protocol has had one more push accepted and one more message deleted."""
        keys = [
            f"{client_class.name} {event}" for client_class in self.client_classes for event in ("pushes", "deletes")
        ]
        initial_counts = self.operation_counts.copy()
        wait_until(
            "progress on every protocol",
            lambda: all(self.operation_counts[key] > initial_counts[key] for key in keys),
            timeout_seconds,
        )
        initial_bulk_counts = self.bulk_counts.copy()
        role_names = [role.__name__ for role in self.bulk_roles]
        wait_until(
            "progress in every bulk role",
            lambda: all(self.bulk_counts[name] > initial_bulk_counts[name] for name in role_names),
            timeout_seconds,
        )

    def wait_for_event(self, event: str) -> Server:
        """Waits until a client is about to trigger `event`, and returns the node that it is connected to."""
        waiter: SimpleQueue[Server] = SimpleQueue()
        self.event_waiters[event] = waiter
        return waiter.get(timeout=60)

    def notify_event(self, event: str, client: ProtocolClient) -> None:
        if waiter := self.event_waiters.pop(event, None):
            waiter.put(client.server)

    def create_pushes(self, protocol: str, queue: str, count: int, rng: random.Random, group: str | None) -> list[Push]:
        # Some bodies span several database pages, and a few are so large that their commit syncs on another thread.
        repeat_counts = rng.choices((1, 10, 600, 30_000), (50, 47, 2, 1), k=count)
        target_queues = FANOUT_QUEUES if queue == FANOUT_EXCHANGE else (queue,)
        pushes = [
            Push(f"{protocol}-{next(self.sequence_numbers)}." * repeat_count, protocol, target_queues, group)
            for repeat_count in repeat_counts
        ]
        self.history.pushes += pushes
        return pushes

    def record_push_results(self, pushes: list[Push], results: list[PushResult]) -> None:
        for push, result in zip(pushes, results, strict=True):
            push.result = result
            push.responded_at = time.monotonic()
            if result is PushResult.ACCEPTED:
                self.operation_counts[f"{push.protocol} pushes"] += 1

    def estimate_backlog(self) -> int:
        """Underestimates if pushes with an unknown result are delivered, which only increases the load."""
        return sum(count if key.endswith("pushes") else -count for key, count in self.operation_counts.copy().items())

    def produce_messages(self, client: ProtocolClient, rng: random.Random) -> None:
        is_fanout_awaited = isinstance(client, AmqpClient) and FANOUT_EVENT in self.event_waiters
        if self.estimate_backlog() > MAX_BACKLOG and self.is_backpressure_enabled and not is_fanout_awaited:
            return
        extra_targets = []
        if client.supports_groups:
            extra_targets.append(ORDERED_QUEUE)
        elif isinstance(client, AmqpClient):
            extra_targets.append(FANOUT_EXCHANGE)
        if is_fanout_awaited:
            queue = FANOUT_EXCHANGE
        else:
            queue = rng.choice([PLAIN_QUEUE, PLAIN_QUEUE, DEAD_LETTERING_QUEUE, *extra_targets])
        group = f"{client.name}-{rng.randrange(8)}" if queue == ORDERED_QUEUE else None
        batch_size = 1 if group else rng.randint(1, client.max_batch_size)
        pushes = self.create_pushes(client.name, queue, batch_size, rng, group)
        if queue == FANOUT_EXCHANGE:
            self.notify_event(FANOUT_EVENT, client)
        self.record_push_results(pushes, client.push(queue, [push.body for push in pushes], group))

    def consume_messages(self, client: ProtocolClient, rng: random.Random) -> None:
        random_queue = rng.choice([PLAIN_QUEUE, PLAIN_QUEUE, ORDERED_QUEUE, ORDERED_QUEUE, *LIGHT_LOAD_QUEUE_SETTINGS])
        queue = DEAD_LETTERING_QUEUE if DEAD_LETTER_EVENT in self.event_waiters and rng.random() < 0.7 else random_queue
        requested_at = time.monotonic()
        # Reserves one ordered message at a time, because a batch may contain several messages of the same group.
        reserved = client.reserve(queue, 1 if queue == ORDERED_QUEUE else rng.choice((1, 10, 10)))
        deliveries = record_deliveries(self.history, client, queue, [body for body, _ in reserved], requested_at)
        weights = DEAD_LETTERING_VERDICT_WEIGHTS if queue == DEAD_LETTERING_QUEUE else DEFAULT_VERDICT_WEIGHTS
        for delivery, (_, receipt) in zip(deliveries, reserved, strict=True):
            (verdict,) = rng.choices(list(Verdict), weights)
            if verdict is not Verdict.ABANDON:
                supported_verdict = verdict if verdict in client.supported_verdicts else Verdict.DELETE
                self.settle_delivery(client, delivery, receipt, supported_verdict)
            elif not client.has_timed_lease:
                # A lease without a timeout ends only when its connection closes.
                client.close()
                return

    def settle_delivery(self, client: ProtocolClient, delivery: Delivery, receipt: object, verdict: Verdict) -> None:
        if verdict is Verdict.REJECT:
            self.notify_event(DEAD_LETTER_EVENT, client)
        record_verdict(delivery, verdict)
        is_confirmed = client.settle(delivery.queue, receipt, verdict)
        now = time.monotonic()
        if not client.has_timed_lease:
            delivery.leased_until = delivery.verdict_sent_at
        if is_confirmed or (isinstance(client, SqsClient) and self.is_receipt_current(delivery, now)):
            delivery.confirmed_at = now
        # A fan-out counts as one push, so only one of its copies counts as a delete.
        if verdict is Verdict.DELETE and delivery.queue != FANOUT_QUEUES[0]:
            self.operation_counts[f"{client.name} deletes"] += 1

    def is_receipt_current(self, delivery: Delivery, now: float) -> bool:
        """Returns whether the lease of `delivery` cannot have expired at `now`, so that its receipt is not stale."""
        has_clock_jumped = self.history.has_fault_between(delivery.requested_at, now, FaultKind.CLOCK_JUMP)
        return now < delivery.requested_at + LEASE_SECONDS and not has_clock_jumped

    def generate_bulk_pushes(self, server: Server, protocol: str) -> Iterator[list[Push]]:
        while not self.stop_event.is_set():
            # Uses the server's count, because each fault leaves thousands of pushes and deletes without a response.
            if server.get_message_count(BULK_QUEUE) > MAX_BULK_BACKLOG:
                time.sleep(0.02)
                continue
            pushes = [
                Push(f"{protocol}-{next(self.sequence_numbers)}.", protocol, (BULK_QUEUE,))
                for _ in range(BULK_BATCH_SIZE)
            ]
            self.history.pushes += pushes
            yield pushes

    def record_bulk_results(self, role_name: str, pushes: list[Push], results: list[PushResult]) -> None:
        responded_at = time.monotonic()
        for push, result in zip(pushes, results, strict=True):
            push.result = result
            push.responded_at = responded_at
        self.bulk_counts[role_name] += results.count(PushResult.ACCEPTED)

    def push_batches(self, server: Server, _: random.Random) -> None:
        with contextlib.closing(NativeClient(server)) as client:
            for pushes in self.generate_bulk_pushes(server, client.name):
                results = client.push(BULK_QUEUE, [push.body for push in pushes])
                self.record_bulk_results("push_batches", pushes, results)

    def publish_pipelined(self, server: Server, _: random.Random) -> None:
        with contextlib.closing(PipelinedPublisher(server)) as publisher:
            for pushes in self.generate_bulk_pushes(server, AmqpClient.name):
                results = [PushResult.UNKNOWN] * len(pushes)
                try:
                    publisher.publish_all(BULK_QUEUE, [push.body for push in pushes], results)
                finally:
                    self.record_bulk_results("publish_pipelined", pushes, results)

    def consume_batches(self, server: Server, rng: random.Random) -> None:
        """Deletes most batches, and releases or dead-letters the others."""
        with contextlib.closing(NativeClient(server)) as client:
            while not self.stop_event.is_set():
                queue = BULK_QUEUE + DEAD_LETTER_SUFFIX if rng.random() < 0.1 else BULK_QUEUE
                requested_at = time.monotonic()
                reserved = client.reserve(queue, BULK_BATCH_SIZE)
                if not reserved:
                    time.sleep(0.005)
                    continue
                deliveries = record_deliveries(
                    self.history, client, queue, [body for body, _ in reserved], requested_at
                )
                verdicts = [Verdict.DELETE, Verdict.HAND_BACK, Verdict.REJECT]
                (verdict,) = rng.choices(verdicts, (90, 5, 5 if queue == BULK_QUEUE else 0))
                for delivery in deliveries:
                    record_verdict(delivery, verdict)
                confirmations = client.settle_all(queue, [receipt for _, receipt in reserved], verdict)
                confirmed_at = time.monotonic()
                for delivery in itertools.compress(deliveries, confirmations):
                    delivery.confirmed_at = confirmed_at
                if verdict is Verdict.DELETE:
                    self.bulk_counts["consume_batches"] += sum(confirmations)

    def import_messages(self, client: ProtocolClient, rng: random.Random) -> None:
        """Retries one import until it succeeds. Each message must be stored once, regardless of the attempt count."""
        # Imports have the highest throughput, and would otherwise fill the backlog and block the other producers.
        if self.estimate_backlog() > MAX_BACKLOG / 6 and IMPORT_EVENT not in self.event_waiters:
            return
        pushes = self.create_pushes(IMPORT_EVENT, IMPORT_QUEUE, 12, rng, None)
        first_sequence = next(self.sequence_numbers) * len(pushes)
        while not self.stop_event.wait(5 * self.mean_interval_seconds):
            with (
                contextlib.suppress(*CLIENT_ERRORS),
                contextlib.closing(HttpClient(client.server.http_address, build_bearer_headers(TOKEN))) as http_client,
            ):
                http_client.request_json("POST", "/v1/import", self.generate_export(pushes, first_sequence, client))
                self.record_push_results(pushes, [PushResult.ACCEPTED] * len(pushes))
                return

    def generate_export(self, pushes: list[Push], first_sequence: int, client: ProtocolClient) -> Iterator[bytes]:
        """The export has several source queues, because an import commits whenever the source queue changes."""
        yield _encode_json_line(siding_export={"version": 1})
        for index, push in enumerate(pushes):
            source_queue_id = 1 + index // 3
            if index % 3 == 0:
                yield _encode_json_line(
                    queue={"app": "default", "name": IMPORT_QUEUE, "id": f"{source_queue_id:016x}", "settings": {}}
                )
            message_id = str(uuid.UUID(int=source_queue_id << 64 | first_sequence + index))
            message = {"id": message_id, "body": push.body, "state": "ready", "enqueued_at": "2026-01-01T00:00:00Z"}
            yield _encode_json_line(message=message)
        yield _encode_json_line(end={"messages": len(pushes)})
        # The server commits nothing until it has verified the whole file.
        self.notify_event(IMPORT_EVENT, client)


def _encode_json_line(**content: object) -> bytes:
    return json.dumps(content).encode() + b"\n"


def record_deliveries(
    history: History, client: ProtocolClient, queue: str, bodies: list[str], requested_at: float
) -> list[Delivery]:
    received_at = time.monotonic()
    leased_until = requested_at + LEASE_SECONDS if client.has_timed_lease else requested_at
    deliveries = [
        Delivery(body, client.name, queue, requested_at, received_at, leased_until, client.has_timed_lease)
        for body in bodies
    ]
    history.deliveries += deliveries
    return deliveries


def record_verdict(delivery: Delivery, verdict: Verdict) -> None:
    delivery.verdict = verdict
    delivery.verdict_sent_at = time.monotonic()
    delivery.leased_until = min(delivery.leased_until, delivery.verdict_sent_at)
