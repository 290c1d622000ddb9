"""Checks a history against the guarantees. Each `find_*` method yields one description per violation."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from .history import Delivery, FaultKind, History, Push, PushResult, Verdict

DEAD_LETTER_SUFFIX = ".dead"


class Checker:
    def __init__(self, history: History) -> None:
        self.history = history
        # Keyed by source queue and body, so that a message and its dead letter share one list.
        self.deliveries_by_message: dict[tuple[str, str], list[Delivery]] = defaultdict(list)
        for delivery in sorted(history.deliveries, key=lambda delivery: delivery.received_at):
            self.deliveries_by_message[delivery.queue.removesuffix(DEAD_LETTER_SUFFIX), delivery.body].append(delivery)

    def find_violations(self) -> dict[str, list[str]]:
        """Returns the descriptions by kind of violation, and omits the kinds that did not occur."""
        checks = {
            "lost_message": self.find_lost_messages,
            "unexpected_message": self.find_unexpected_messages,
            "delivery_after_delete": self.find_deliveries_after_delete,
            "overlapping_leases": self.find_overlapping_leases,
            "out_of_order_delivery": self.find_out_of_order_deliveries,
            "non_atomic_move": self.find_non_atomic_moves,
            "count_mismatch": self.find_count_mismatches,
            "undrained_queue": self.find_undrained_queues,
        }
        violations = {kind: list(check()) for kind, check in checks.items()}
        return {kind: descriptions for kind, descriptions in violations.items() if descriptions}

    def get_deliveries(self, queue: str, push: Push) -> list[Delivery]:
        return self.deliveries_by_message.get((queue, push.body), [])

    def iter_delivery_pairs(self) -> Iterator[tuple[Delivery, Delivery]]:
        """Yields every pair of deliveries of the same message, in the order received."""
        for deliveries in self.deliveries_by_message.values():
            yield from itertools.combinations(deliveries, 2)

    def has_power_cut_between(self, first: Delivery, second: Delivery) -> bool:
        return self.history.has_fault_between(first.requested_at, second.received_at, FaultKind.POWER_CUT)

    def find_lost_messages(self) -> Iterator[str]:
        """A run ends by draining every queue, so every stored message must have a delivery that deleted it."""
        for push in self.history.pushes:
            for queue in push.queues:
                deliveries = self.get_deliveries(queue, push)
                was_stored = push.result is PushResult.ACCEPTED or deliveries
                if was_stored and not any(delivery.verdict is Verdict.DELETE for delivery in deliveries):
                    yield f"{push} is missing from queue {queue} and was never deleted; deliveries: {deliveries}"

    def find_unexpected_messages(self) -> Iterator[str]:
        """Finds delivered messages that were refused, corrupted, or pushed to a different queue."""
        pushes = (push for push in self.history.pushes if push.result is not PushResult.REFUSED)
        possible_keys = {(queue, push.body) for push in pushes for queue in push.queues}
        yield from (
            str(deliveries[0]) for key, deliveries in self.deliveries_by_message.items() if key not in possible_keys
        )

    def find_deliveries_after_delete(self) -> Iterator[str]:
        for first, second in self.iter_delivery_pairs():
            was_removed = first.verdict is Verdict.DELETE or (
                first.verdict is Verdict.REJECT and first.queue == second.queue
            )
            if (
                was_removed
                and first.confirmed_at < second.requested_at
                and not self.has_power_cut_between(first, second)
            ):
                yield f"{second} was delivered after the confirmed settlement of {first}"

    def find_overlapping_leases(self) -> Iterator[str]:
        for first, second in self.iter_delivery_pairs():
            exempting_faults = [FaultKind.POWER_CUT, FaultKind.CLOCK_JUMP]
            if not (first.has_timed_lease and second.has_timed_lease):
                exempting_faults.append(FaultKind.HEARTBEAT_TIMEOUT)
            # Each lease started before the other ended, regardless of which one started first.
            is_overlapping = second.received_at < first.leased_until and first.received_at < second.leased_until
            since = min(first.requested_at, second.requested_at)
            if is_overlapping and not self.history.has_fault_between(since, second.received_at, *exempting_faults):
                yield f"the lease of {second} overlaps the lease of {first}"

    def find_out_of_order_deliveries(self) -> Iterator[str]:
        """Each group has one sequential producer. A push with an unknown result has no known position."""
        messages_by_group: dict[str, list[list[Delivery]]] = defaultdict(list)
        for push in self.history.pushes:
            if (
                push.group
                and push.result is PushResult.ACCEPTED
                and (deliveries := self.get_deliveries(push.queues[0], push))
            ):
                messages_by_group[push.group].append(deliveries)
        for messages in messages_by_group.values():
            for earlier_deliveries, (successor, *_) in itertools.pairwise(messages):
                delete_times = (
                    delivery.verdict_sent_at for delivery in earlier_deliveries if delivery.verdict is Verdict.DELETE
                )
                is_premature = not any(sent_at < successor.received_at for sent_at in delete_times)
                last_delivery = earlier_deliveries[-1]
                was_redelivered = last_delivery.requested_at > successor.received_at and not self.has_power_cut_between(
                    successor, last_delivery
                )
                if is_premature or was_redelivered:
                    yield f"{successor} was delivered before its predecessor was deleted: {earlier_deliveries}"

    def find_non_atomic_moves(self) -> Iterator[str]:
        """A fan-out must reach all of its queues or none, and a dead letter must not remain in its source queue."""
        for push in self.history.pushes:
            if len({bool(self.get_deliveries(queue, push)) for queue in push.queues}) > 1:
                yield f"{push} reached only some of its queues"
        for first, second in self.iter_delivery_pairs():
            is_still_in_source = (
                first.queue == second.queue + DEAD_LETTER_SUFFIX and first.received_at < second.requested_at
            )
            if is_still_in_source and not self.has_power_cut_between(first, second):
                yield f"{second} was delivered from the source queue after the dead letter {first}"

    def find_count_mismatches(self) -> Iterator[str]:
        for queue, (reported_count, browsed_count) in self.history.final_counts.items():
            if reported_count != browsed_count:
                yield f"queue {queue} reports {reported_count} messages but contains {browsed_count}"

    def find_undrained_queues(self) -> Iterator[str]:
        yield from (
            f"queue {queue} still contains {count} messages"
            for queue, count in self.history.undrained_counts.items()
            if count
        )


def assert_no_violations(history: History) -> None:
    violations = Checker(history).find_violations()
    report_lines = (
        f"{kind} ({len(descriptions)}): {description[:1500]}"
        for kind, descriptions in violations.items()
        for description in descriptions[:3]
    )
    assert not violations, "\n".join(report_lines)
