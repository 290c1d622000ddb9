"""Fault scenarios under load. Each takes a `seed` and a fault `count`, and returns the history and fault counters."""

import contextlib
import errno
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .audit import audit_queues
from .clients import CLIENT_CLASSES, AmqpClient, ProtocolClient
from .history import FaultKind, History, PushResult
from .load import BULK_QUEUE, DEAD_LETTER_EVENT, FANOUT_EVENT, IMPORT_EVENT, LoadGenerator
from .postgres import FAST_SHUTDOWN, IMMEDIATE_SHUTDOWN, Postgres
from .server import Server, get_database_path
from .shim import Shim
from .system import wait_until

ScenarioResult = tuple[History, Counter[str]]
ClientClasses = Sequence[type[ProtocolClient]]

ANY_TIME = "any time"
STARTUP = "start-up"
# Exceeds the 8 s heartbeat timeout of a Postgres node.
FREEZE_SECONDS = 11


@contextlib.contextmanager
def start_cluster(directory: Path, store: str, env: dict[str, str] | None = None) -> Iterator[list[Server]]:
    """Launches three nodes on Postgres and one node on any other store. Does not wait until they are ready."""
    with contextlib.ExitStack() as stack:
        if store == "postgres":
            store = stack.enter_context(Postgres(directory, env)).url
        count = 3 if store.startswith("postgres:") else 1
        yield [stack.enter_context(Server(directory, store, env)) for _ in range(count)]


def kill_during_startup(node: Server, rng: random.Random) -> None:
    time.sleep(rng.uniform(0, min(node.startup_seconds, 0.5)))
    node.kill()
    node.launch()


def run_kills(
    directory: Path,
    seed: int,
    count: int,
    store: str,
    client_classes: ClientClasses = CLIENT_CLASSES,
    full_load: bool = False,
) -> ScenarioResult:
    rng = random.Random(seed)
    counters = Counter[str]()
    kill_points = [
        ANY_TIME,
        STARTUP,
        DEAD_LETTER_EVENT,
        IMPORT_EVENT,
        *([FANOUT_EVENT] if AmqpClient in client_classes else []),
    ]
    with start_cluster(directory, store) as nodes:
        # The first start creates the tables.
        for node in nodes:
            kill_during_startup(node, rng)
            counters["first start"] += 1
        with LoadGenerator(
            [node.wait_until_ready() for node in nodes], seed, client_classes=client_classes, full_load=full_load
        ) as load:
            load.wait_for_progress()
            while counters.total() < count:
                kill_point = kill_points[counters.total() % len(kill_points)]
                time.sleep(rng.uniform(0.05, 0.4))
                node = rng.choice(nodes) if kill_point in (ANY_TIME, STARTUP) else load.wait_for_event(kill_point)
                time.sleep(rng.uniform(0, 0.004))
                node.kill()
                node.launch()
                if kill_point == STARTUP:
                    kill_during_startup(node, rng)
                counters[kill_point] += 1
                node.wait_until_ready()
            load.wait_for_progress()
        audit_queues(nodes[0], load.history)
    return load.history, counters


def run_power_cuts(
    directory: Path,
    seed: int,
    count: int,
    client_classes: ClientClasses = CLIENT_CLASSES,
    skip_syncs: bool = False,
    full_load: bool = False,
) -> ScenarioResult:
    """Before every second power cut, injects write or sync errors and waits until the server has recovered."""
    rng = random.Random(seed)
    counters = Counter[str]()
    errnos_by_fault = {
        "EIO on sync": (0, errno.EIO),
        "EIO on write": (errno.EIO, 0),
        "ENOSPC on write": (errno.ENOSPC, 0),
    }
    shim = Shim(directory, get_database_path(directory))
    with Server(directory, env=shim.env) as server:
        with LoadGenerator(
            [server.wait_until_ready()], seed, client_classes=client_classes, full_load=full_load
        ) as load:
            shim.configure(skip_syncs=skip_syncs)
            load.wait_for_progress()
            for index in range(count):
                if index % 2:
                    fault_name = list(errnos_by_fault)[index // 2 % len(errnos_by_fault)]
                    inject_disk_errors(server, shim, load, *errnos_by_fault[fault_name])
                    counters[fault_name] += 1
                time.sleep(rng.uniform(0.1, 0.6))
                with load.history.record_fault(FaultKind.POWER_CUT):
                    server.kill()
                    counters["writes discarded"] += shim.cut_power(rng, 0 if skip_syncs else rng.choice((0, 0.5, 0.9)))
                counters["power cuts"] += 1
                server.launch()
                server.wait_until_ready()
            load.wait_for_progress()
        audit_queues(server, load.history)
    return load.history, counters


def inject_disk_errors(server: Server, shim: Shim, load: LoadGenerator, write_errno: int, sync_errno: int) -> None:
    shim.configure(write_errno=write_errno, sync_errno=sync_errno)
    history = load.history
    first_push_index = len(history.pushes)
    # Consumers fail too, so the backlog does not shrink, and backpressure would block every producer.
    load.is_backpressure_enabled = False
    # Bulk pushes are excluded, because one batch would reach the threshold before it is sent.
    wait_until(
        "more than 20 push attempts",
        lambda: sum(BULK_QUEUE not in push.queues for push in history.pushes[first_push_index:]) > 20,
    )
    attempted_pushes = history.pushes[first_push_index:]
    ended_at = time.monotonic()
    shim.configure()
    load.is_backpressure_enabled = True
    accepted_pushes = [
        push for push in attempted_pushes if push.result is PushResult.ACCEPTED and push.responded_at < ended_at
    ]
    assert not accepted_pushes, f"a push was accepted while disk errors were injected: {accepted_pushes[0]}"
    wait_until("the store to recover", lambda: server.get_health_status() == 200)


def run_outages(
    directory: Path, seed: int, count: int, client_classes: ClientClasses = CLIENT_CLASSES, full_load: bool = False
) -> ScenarioResult:
    """Cycles through terminating the Postgres connections, a Postgres crash, a frozen node and a Postgres restart."""
    rng = random.Random(seed)
    counters = Counter[str]()
    with Postgres(directory) as postgres, start_cluster(directory, postgres.url) as nodes:

        def wait_for_health_status(expected_status: int) -> None:
            wait_until(
                f"/healthz to return {expected_status}",
                lambda: all(node.get_health_status() == expected_status for node in nodes),
            )

        def disconnect_nodes() -> None:
            assert postgres.terminate_connections() >= len(nodes)

        def restart_postgres(mode: signal.Signals) -> None:
            postgres.stop(mode)
            wait_for_health_status(503)
            postgres.start()

        def freeze_node() -> None:
            node = rng.choice(nodes)
            node.process.send_signal(signal.SIGSTOP)
            time.sleep(FREEZE_SECONDS)
            node.process.send_signal(signal.SIGCONT)

        fault_injectors: dict[str, Callable[[], None]] = {
            "disconnect": disconnect_nodes,
            "crash": lambda: restart_postgres(IMMEDIATE_SHUTDOWN),
            "freeze": freeze_node,
            "restart": lambda: restart_postgres(FAST_SHUTDOWN),
        }
        with LoadGenerator(
            [node.wait_until_ready() for node in nodes], seed, client_classes=client_classes, full_load=full_load
        ) as load:
            load.wait_for_progress()
            for index in range(count):
                fault_name = list(fault_injectors)[index % len(fault_injectors)]
                with (
                    load.history.record_fault(FaultKind.HEARTBEAT_TIMEOUT)
                    if fault_name == "freeze"
                    else contextlib.nullcontext()
                ):
                    fault_injectors[fault_name]()
                    wait_for_health_status(200)
                load.wait_for_progress()
                counters[fault_name] += 1
        audit_queues(nodes[0], load.history)
    return load.history, counters


def run_clock_jumps(
    directory: Path,
    seed: int,
    count: int,
    store: str,
    client_classes: ClientClasses = CLIENT_CLASSES,
    full_load: bool = False,
) -> ScenarioResult:
    """Alternately sets the wall clock of the servers and of Postgres one hour forward and one hour back."""
    counters = Counter[str]()
    shim = Shim(directory)
    with start_cluster(directory, store, shim.env) as nodes:
        with LoadGenerator(
            [node.wait_until_ready() for node in nodes], seed, client_classes=client_classes, full_load=full_load
        ) as load:
            for index in range(count):
                load.wait_for_progress()
                # Recorded before the jump, because running clients query the history for clock jumps.
                load.history.faults.append((FaultKind.CLOCK_JUMP, time.monotonic(), time.monotonic() + 1))
                shim.configure(clock_offset_seconds=0 if index % 2 else 3600)
                counters["back" if index % 2 else "forward"] += 1
                time.sleep(1)
            load.wait_for_progress()
        # A lease that was abandoned before a backward jump expires only when the clock reaches its deadline again.
        load.history.faults.append((FaultKind.CLOCK_JUMP, time.monotonic(), time.monotonic() + 1))
        shim.configure(clock_offset_seconds=3600)
        audit_queues(nodes[0], load.history)
    return load.history, counters
