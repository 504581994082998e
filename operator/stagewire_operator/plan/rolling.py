"""Which of a stage's replicas to start and to stop, within one set.

Each number should have one replica of the current revision. A ready one of an older revision stands
in until its successor has stayed ready for a while. Nothing that serves is stopped, and no surge is
begun, while a current replica has a problem. A terminating pod is never waited for, so one that
drains slowly, or is stuck on a dead node, blocks nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count, islice

from stagewire.protocol.control import Heartbeat
from stagewire_operator.api.quantities import parse_amount
from stagewire_operator.api.spec import Rollout
from stagewire_operator.plan.replicas import Replica, Target
from stagewire_operator.plan.world import Phase, World

_LONGEST_BACKOFF = 60.0


@dataclass
class Steps:
    start: list[int] = field(default_factory=list)  # by number
    complete: list[Replica] = field(default_factory=list)  # some of whose pods are not made yet
    stop: list[tuple[Replica, str]] = field(default_factory=list)  # with the reason
    retry_at: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class _Place:
    """What is kept under one number."""

    number: int
    current: Replica | None
    stand_in: Replica | None


def steps_toward(
    target: Target, rollout: Rollout | None, replicas: list[Replica], world: World
) -> Steps:
    """An old set has no `rollout`: it only shrinks, or replaces what it has lost."""
    steps = Steps()
    by_number: dict[int, list[Replica]] = defaultdict(list)
    for replica in replicas:
        if replica.stopping:
            steps.stop.append((replica, replica.stopping))
        else:
            by_number[replica.number].append(replica)

    kept = sorted(
        by_number, key=lambda n: (_value(by_number[n], world.heartbeats), -n), reverse=True
    )
    reason = "the stage was scaled down" if rollout else "it is replaced"
    for number in sorted(kept[target.replicas :]):
        steps.stop += [(each, reason) for each in by_number.pop(number)]
    unused = (number for number in count() if number not in by_number)
    numbers = sorted([*by_number, *islice(unused, target.replicas - len(by_number))])

    currents = [each for n in by_number for each in by_number[n] if target.is_current(each.first)]
    stalled = any(each.is_broken for each in currents)
    loading = bool(currents) and all(
        world.now < each.proven_at and not each.is_unschedulable for each in currents
    )
    places = [
        _sort_out(target, n, by_number.get(n, []), world.now, stalled or loading, steps)
        for n in numbers
    ]
    for place in places:
        if place.current:
            _tend(place.current, world.now, steps)
        elif not place.stand_in:
            steps.start.append(place.number)
    if rollout and not stalled:
        _roll(places, rollout, world.now, steps)
    return steps


def bounds(rollout: Rollout, replicas: int) -> tuple[int, int]:
    """How many may run beyond the count, and how many may be out of service."""
    surge = math.ceil(parse_amount(rollout.max_surge, replicas))
    unavailable = math.floor(parse_amount(rollout.max_unavailable or 0, replicas))
    return surge, unavailable if surge else max(unavailable, 1)


def _value(replicas: Iterable[Replica], heartbeats: Mapping[str, Heartbeat]) -> tuple[int, ...]:
    """What would be lost by removing a number: first whether it serves, then how busy it is."""
    ready = [pod for each in replicas if each.phase is Phase.READY for pod in each.pods]
    figures = [heartbeats[pod.uid].figures for pod in ready if pod.uid in heartbeats]
    asks_for_work = any(edge.waiting for each in figures for edge in each.inbound.values())
    load, unsent = sum(each.load for each in figures), sum(each.unsent for each in figures)
    return bool(ready), load, not asks_for_work, unsent


def _sort_out(
    target: Target, number: int, replicas: list[Replica], now: float, in_doubt: bool, steps: Steps
) -> _Place:
    replicas = sorted(replicas, key=lambda replica: replica.worth, reverse=True)
    current = next((each for each in replicas if target.is_current(each.first)), None)
    stand_in = None
    if current is None or now < current.proven_at:
        # Until the new revision is seen to work, an old replica is kept even while it is unready.
        fit = (Phase.READY, Phase.STARTING) if in_doubt else (Phase.READY,)
        others = (each for each in replicas if each.phase in fit and each is not current)
        stand_in = next((each for each in others if target.can_serve(each.first)), None)
    for replica in replicas:
        if replica is not current and replica is not stand_in:
            failed = replica.phase is Phase.FAILED
            steps.stop.append((replica, "it failed" if failed else "it is replaced"))
    return _Place(number, current, stand_in)


def _tend(replica: Replica, now: float, steps: Steps) -> None:
    if replica.phase is Phase.FAILED:
        # It stays until its successor is due, to count the attempts and to show what happened.
        due = replica.first.created + min(2.0 ** min(replica.plan.attempt, 10), _LONGEST_BACKOFF)
        if now < due:
            steps.retry_at.append(due)
        else:
            steps.start.append(replica.number)
            steps.stop.append((replica, "it failed"))
    elif replica.uncreated:
        steps.complete.append(replica)


def _roll(places: list[_Place], rollout: Rollout, now: float, steps: Steps) -> None:
    """Retire stand-ins and start their successors, as far as the bounds allow."""
    # Those with a successor go first: it may be waiting for their accelerators.
    old = sorted((p for p in places if p.stand_in), key=lambda place: place.current is None)
    if not old:
        return
    currents = [place.current for place in places if place.current]
    steps.retry_at += [each.proven_at for each in currents if now < each.proven_at < math.inf]

    surge, unavailable = bounds(rollout, len(places))
    # With a surge, the last replica that serves yields only to a successor that needs its room.
    fewest = 0 if not surge or any(each.is_unschedulable for each in currents) else 1
    serving = len(old) + sum(now >= each.proven_at for each in currents)
    spare = max(0, serving - max(len(places) - unavailable, fewest))
    retired, old = old[:spare], old[spare:]
    steps.stop += [(place.stand_in, "it is replaced") for place in retired if place.stand_in]
    if not any(each.problem for each in currents):
        waiting = [place.number for place in old if place.current is None]
        steps.start += waiting[: max(0, surge - (len(old) - len(waiting)))]
