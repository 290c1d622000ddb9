"""Runs one scenario for a long time. From `tests/`: python -m faults kills-sqlite --seed 1 --count 500"""

import argparse
import json
import random
import signal
import sys
import time
from collections.abc import Callable
from functools import partial

from .harness import scenarios
from .harness.audit import summarize_history
from .harness.checker import assert_no_violations
from .harness.clients import CLIENT_CLASSES
from .harness.library import run_library_kills
from .harness.soak import run_soak
from .harness.system import create_temporary_directory

PER_STORE_SCENARIOS = {
    "kills": scenarios.run_kills,
    "clock-jumps": scenarios.run_clock_jumps,
    "library": run_library_kills,
}
SCENARIOS: dict[str, Callable[..., scenarios.ScenarioResult]] = {
    **{
        f"{name}-{store}": partial(run_scenario, store=store)
        for name, run_scenario in PER_STORE_SCENARIOS.items()
        for store in ("sqlite", "postgres")
    },
    "power-cuts": scenarios.run_power_cuts,
    "outages": scenarios.run_outages,
    "soak": run_soak,
}


def main() -> None:
    classes_by_protocol = {client_class.name: client_class for client_class in CLIENT_CLASSES}
    parser = argparse.ArgumentParser(prog="python -m faults", description="Runs one kind of fault against SIDING_BIN.")
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument(
        "--count", type=int, default=100, help="the number of faults; for soak, the duration in seconds"
    )
    parser.add_argument(
        "--protocols", nargs="+", choices=classes_by_protocol, help="use only these protocols, to isolate a failure"
    )
    parser.add_argument(
        "--full-load", action="store_true", help="add batch clients and pipelined publishers that never sleep"
    )
    arguments = parser.parse_args()
    if arguments.protocols and arguments.scenario.startswith("library"):
        parser.error(f"--protocols does not apply to {arguments.scenario}")
    if arguments.full_load and arguments.scenario.startswith(("library", "soak")):
        parser.error(f"--full-load does not apply to {arguments.scenario}")
    options: dict[str, object] = {}
    if arguments.protocols:
        options["client_classes"] = [classes_by_protocol[name] for name in arguments.protocols]
    if arguments.full_load:
        options["full_load"] = True

    # Converts SIGTERM to an exception, so that the context managers stop the servers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    print(f"{arguments.scenario}, seed {arguments.seed}", flush=True)
    started_at = time.monotonic()
    with create_temporary_directory() as directory:
        history, counters = SCENARIOS[arguments.scenario](directory, arguments.seed, arguments.count, **options)
    print(
        json.dumps(
            {"seconds": round(time.monotonic() - started_at), "counters": counters, **summarize_history(history)}
        ),
        flush=True,
    )
    assert_no_violations(history)
    print("no violations")


main()
