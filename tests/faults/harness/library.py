"""Kills a program that embeds the library, and builds a history from the events that it printed."""

import os
import random
import subprocess
import time
from collections import Counter
from pathlib import Path

from .audit import audit_queues
from .history import Delivery, History, Push, PushResult, Verdict
from .http_client import build_queue_path
from .load import PLAIN_QUEUE, QUEUE_SETTINGS
from .scenarios import ScenarioResult, start_cluster
from .system import BINARY, CLEAN_ENV, wait_until

FAULT_WORKER_BINARY = Path(os.environ.get("SIDING_TEST_FAULT_WORKER", BINARY.parent / "examples/fault_worker"))
PROTOCOL_NAME = "library"


def run_library_kills(directory: Path, seed: int, count: int, store: str) -> ScenarioResult:
    rng = random.Random(seed)
    history = History()
    pushes_by_body: dict[str, Push] = {}
    with start_cluster(directory, store) as (server, *_):
        server.wait_until_ready().request_json("PUT", build_queue_path(PLAIN_QUEUE), QUEUE_SETTINGS[PLAIN_QUEUE])
        server.stop()
        for index in range(count):
            started_at = time.monotonic()
            lines = run_and_kill_worker(server.store, directory / "events", rng, kill_during_startup=index % 5 == 4)
            record_events(history, pushes_by_body, lines, started_at)
        server.launch()
        first_drained_index = len(history.deliveries)
        audit_queues(server.wait_until_ready(), history, [PLAIN_QUEUE])
    # The program prints a push only after it succeeds, so the drain can deliver messages that were never printed.
    for delivery in history.deliveries[first_drained_index:]:
        pushes_by_body.setdefault(delivery.body, Push(delivery.body, PROTOCOL_NAME, (PLAIN_QUEUE,)))
    history.pushes += pushes_by_body.values()
    return history, Counter(kills=count)


def run_and_kill_worker(store: str, output_path: Path, rng: random.Random, kill_during_startup: bool) -> list[str]:
    with output_path.open("w") as output_file:
        process = subprocess.Popen(
            [FAULT_WORKER_BINARY, store, PLAIN_QUEUE], env=CLEAN_ENV, stdin=subprocess.DEVNULL, stdout=output_file
        )
    try:
        if not kill_during_startup:
            wait_until("the program's first event", lambda: output_path.stat().st_size or process.poll() is not None)
        time.sleep(rng.uniform(0, 0.03 if kill_during_startup else 0.25))
        assert process.poll() is None, f"the program exited unexpectedly with status {process.returncode}"
    finally:
        process.kill()
        process.wait()
    # The last element is empty, or is a line that the kill truncated.
    return output_path.read_text().split("\n")[:-1]


def record_events(history: History, pushes_by_body: dict[str, Push], lines: list[str], started_at: float) -> None:
    """Events have no timestamps, so each one is recorded with the start and end time of its process."""
    ended_at = time.monotonic()
    for event, body in (line.split(" ", 1) for line in lines):
        push = pushes_by_body.setdefault(body, Push(body, PROTOCOL_NAME, (PLAIN_QUEUE,)))
        if event == "pushed":
            push.result = PushResult.ACCEPTED
            continue
        assert event in ("handling", "deleted"), event
        delivery = Delivery(body, PROTOCOL_NAME, PLAIN_QUEUE, started_at, ended_at, verdict=Verdict.DELETE)
        if event == "deleted":
            delivery.confirmed_at = ended_at
        history.deliveries.append(delivery)
