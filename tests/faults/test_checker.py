"""The checker must detect a faulty system, and each kind of violation in a synthetic history."""

from dataclasses import replace
from pathlib import Path

import pytest

from faults.harness import scenarios
from faults.harness.audit import audit_queues
from faults.harness.checker import Checker
from faults.harness.history import Delivery, FaultKind, History, Push, PushResult, Verdict
from faults.harness.load import LoadGenerator
from faults.harness.server import Server


def test_checker_reports_lost_messages_when_syncs_are_skipped(temporary_directory: Path, seed: int) -> None:
    history, _ = scenarios.run_power_cuts(temporary_directory, seed, 1, skip_syncs=True)
    assert "lost_message" in Checker(history).find_violations()


def test_checker_reports_lost_messages_when_memory_store_is_killed(temporary_directory: Path, seed: int) -> None:
    with Server(temporary_directory, "memory") as server:
        with LoadGenerator([server.wait_until_ready()], seed) as load:
            load.wait_for_progress()
            server.restart()
            load.declare_topology()
        audit_queues(server, load.history)
    assert "lost_message" in Checker(load.history).find_violations()


def build_push(body: str, *queues: str, group: str | None = None, result: PushResult = PushResult.ACCEPTED) -> Push:
    return Push(body, "native", queues or ("q",), group, result)


def build_deleted_delivery(body: str, start_time: float, queue: str = "q") -> Delivery:
    return Delivery(
        body,
        "native",
        queue,
        start_time,
        start_time + 1,
        start_time + 2,
        True,
        Verdict.DELETE,
        start_time + 2,
        start_time + 3,
    )


def build_abandoned_delivery(body: str, start_time: float, queue: str = "q") -> Delivery:
    return Delivery(body, "native", queue, start_time, start_time + 1, start_time + 10, True)


GROUPED_PUSHES = [build_push("a", group="g"), build_push("b", group="g")]
HISTORY_CASES = [
    (
        None,
        History(
            GROUPED_PUSHES,
            [build_abandoned_delivery("a", 0), build_deleted_delivery("a", 10), build_deleted_delivery("b", 20)],
        ),
    ),
    (None, History([build_push("a", result=PushResult.UNKNOWN)])),
    (
        None,
        History(
            [build_push("a")],
            [build_deleted_delivery("a", 0), build_deleted_delivery("a", 10)],
            [(FaultKind.POWER_CUT, 5, 6)],
        ),
    ),
    ("lost_message", History([build_push("a")], [build_abandoned_delivery("a", 0)])),
    ("unexpected_message", History([build_push("a", result=PushResult.REFUSED)], [build_deleted_delivery("a", 0)])),
    (
        "delivery_after_delete",
        History(
            [build_push("a")],
            [build_deleted_delivery("a", 0), build_deleted_delivery("a", 10)],
            [(FaultKind.POWER_CUT, 20, 21)],
        ),
    ),
    (
        "overlapping_leases",
        History(
            [build_push("a")],
            [build_abandoned_delivery("a", 0), build_deleted_delivery("a", 5)],
            [(FaultKind.HEARTBEAT_TIMEOUT, 2, 3)],
        ),
    ),
    (
        "out_of_order_delivery",
        History(GROUPED_PUSHES, [build_deleted_delivery("b", 0), build_deleted_delivery("a", 10)]),
    ),
    (
        "out_of_order_delivery",
        History(
            GROUPED_PUSHES, [replace(build_deleted_delivery("a", 0), verdict_sent_at=9), build_deleted_delivery("b", 5)]
        ),
    ),
    (
        "non_atomic_move",
        History([build_push("a", "q", "r", result=PushResult.UNKNOWN)], [build_deleted_delivery("a", 0)]),
    ),
    (
        "non_atomic_move",
        History([build_push("a")], [build_abandoned_delivery("a", 0, "q.dead"), build_deleted_delivery("a", 20)]),
    ),
    ("count_mismatch", History(final_counts={"q": (2, 1)})),
    ("undrained_queue", History(undrained_counts={"q": 1})),
]


@pytest.mark.parametrize(("expected_violation", "history"), HISTORY_CASES)
def test_checker_reports_only_the_expected_violation(expected_violation: str | None, history: History) -> None:
    assert list(Checker(history).find_violations()) == ([expected_violation] if expected_violation else [])
