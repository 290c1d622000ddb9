"""The clients' requests and responses. Timestamps use the harness's monotonic clock, which no fault affects."""

import contextlib
import enum
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


class PushResult(enum.Enum):
    ACCEPTED = enum.auto()
    REFUSED = enum.auto()
    # There was no response, or the response says that the push may have been stored.
    UNKNOWN = enum.auto()


class Verdict(enum.Enum):
    """A consumer's settlement. Except for `ABANDON`, which sends none, the lowercase name is the `/v1` action."""

    DELETE = enum.auto()
    HAND_BACK = enum.auto()
    REJECT = enum.auto()
    ABANDON = enum.auto()


class FaultKind(enum.Enum):
    """The faults that weaken a guarantee."""

    # Reserves and deletes that were not yet synced are rolled back.
    POWER_CUT = enum.auto()
    # Any lease may expire early.
    CLOCK_JUMP = enum.auto()
    # The node loses its leases that have no timeout.
    HEARTBEAT_TIMEOUT = enum.auto()


@dataclass(slots=True)
class Push:
    """Each `body` is pushed once, so it identifies the message."""

    body: str
    protocol: str
    queues: tuple[str, ...]
    group: str | None = None
    result: PushResult = PushResult.UNKNOWN
    responded_at: float = math.inf


@dataclass(slots=True)
class Delivery:
    """The lease started between `requested_at` and `received_at`, and lasted at least until `leased_until`."""

    body: str
    protocol: str
    queue: str
    requested_at: float
    received_at: float
    leased_until: float = -math.inf
    has_timed_lease: bool = False
    verdict: Verdict = Verdict.ABANDON
    verdict_sent_at: float = math.inf
    confirmed_at: float = math.inf


@dataclass
class History:
    # In send order.
    pushes: list[Push] = field(default_factory=list)
    deliveries: list[Delivery] = field(default_factory=list)
    # The kind, start time and end time of each fault.
    faults: list[tuple[FaultKind, float, float]] = field(default_factory=list)
    # By queue, after the load has stopped: the count that the server reported, and the count that a browse returned.
    final_counts: dict[str, tuple[int, int]] = field(default_factory=dict)
    # By queue, the number of messages that remained after the final drain.
    undrained_counts: dict[str, int] = field(default_factory=dict)

    @contextlib.contextmanager
    def record_fault(self, kind: FaultKind) -> Iterator[None]:
        started_at = time.monotonic()
        yield
        self.faults.append((kind, started_at, time.monotonic()))

    def has_fault_between(self, since: float, until: float, *kinds: FaultKind) -> bool:
        return any(
            kind in kinds and started_at <= until and since <= ended_at for kind, started_at, ended_at in self.faults
        )
