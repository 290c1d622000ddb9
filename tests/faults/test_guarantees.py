"""A short run of each scenario."""

from pathlib import Path

import pytest

from faults.harness import library, scenarios
from faults.harness.checker import assert_no_violations
from faults.harness.history import PushResult
from faults.harness.load import BULK_QUEUE


@pytest.mark.usefixtures("postgres_installation")
def test_guarantees_hold_under_postgres_outages_and_node_freeze(temporary_directory: Path, seed: int) -> None:
    assert_no_violations(scenarios.run_outages(temporary_directory, seed, 4)[0])


def test_guarantees_hold_under_kills(temporary_directory: Path, seed: int, store: str) -> None:
    assert_no_violations(scenarios.run_kills(temporary_directory, seed, 13, store)[0])


def test_guarantees_hold_under_kills_at_full_load(temporary_directory: Path, seed: int) -> None:
    history, _ = scenarios.run_kills(temporary_directory, seed, 4, "sqlite", full_load=True)
    assert_no_violations(history)
    bulk_pushes = [push for push in history.pushes if BULK_QUEUE in push.queues and push.result is PushResult.ACCEPTED]
    assert {push.protocol for push in bulk_pushes} == {"native", "amqp"}


def test_guarantees_hold_under_power_cuts_and_disk_errors(temporary_directory: Path, seed: int) -> None:
    history, counters = scenarios.run_power_cuts(temporary_directory, seed, 8)
    assert_no_violations(history)
    assert counters["writes discarded"], "no power cut discarded a write, so the shim is not intercepting writes"


def test_guarantees_hold_under_clock_jumps(temporary_directory: Path, seed: int, store: str) -> None:
    assert_no_violations(scenarios.run_clock_jumps(temporary_directory, seed, 2, store)[0])


@pytest.mark.skipif(
    not library.FAULT_WORKER_BINARY.exists(), reason="fault_worker is not built; run `cargo build --examples`"
)
def test_guarantees_hold_under_kills_of_embedding_program(temporary_directory: Path, seed: int, store: str) -> None:
    history, _ = library.run_library_kills(temporary_directory, seed, 10, store)
    assert_no_violations(history)
    assert history.pushes
