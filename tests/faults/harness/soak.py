"""Runs a steady mixed load and checks that resource usage does not grow."""

import statistics
import time
from collections import Counter
from pathlib import Path

from .audit import audit_queues
from .clients import CLIENT_CLASSES
from .load import LoadGenerator
from .scenarios import ClientClasses, ScenarioResult
from .server import Server

SAMPLE_COUNT = 120
# The allowed growth of each metric from the second quarter of the run to the last, in addition to 10% of its value.
# The first quarter is warm-up.
GROWTH_TOLERANCES = {"memory KiB": 4096, "file KiB": 1024, "WAL KiB": 4096, "descriptors": 8}


def measure_resource_usage(server: Server) -> tuple[int, ...]:
    sizes = (
        server.get_memory_bytes(),
        server.database_path.stat().st_size,
        Path(f"{server.database_path}-wal").stat().st_size,
    )
    return *(size >> 10 for size in sizes), server.count_file_descriptors()


def run_soak(directory: Path, seed: int, count: int, client_classes: ClientClasses = CLIENT_CLASSES) -> ScenarioResult:
    """`count` is the duration in seconds."""
    samples = []
    with Server(directory) as server:
        with LoadGenerator([server.wait_until_ready()], seed, client_classes=client_classes) as load:
            started_at = time.monotonic()
            for sample_number in range(1, SAMPLE_COUNT + 1):
                time.sleep(max(0, started_at + count * sample_number / SAMPLE_COUNT - time.monotonic()))
                samples.append(measure_resource_usage(server))
            load.wait_for_progress()
        audit_queues(server, load.history)
    counters = Counter[str]()
    quarter_length = SAMPLE_COUNT // 4
    for (metric, tolerance), series in zip(GROWTH_TOLERANCES.items(), zip(*samples, strict=True), strict=True):
        early_median = statistics.median_low(series[quarter_length : 2 * quarter_length])
        late_median = statistics.median_low(series[-quarter_length:])
        assert late_median <= early_median * 1.1 + tolerance, (
            f"{metric} grew from {early_median} to {late_median}: {series}"
        )
        counters.update(
            {
                f"{metric}, second quarter": early_median,
                f"{metric}, last quarter": late_median,
                f"{metric}, peak": max(series),
            }
        )
    return load.history, counters
