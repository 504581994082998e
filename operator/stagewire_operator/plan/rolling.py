"""Which of a stage's replicas to start and to stop, within one set.

Each number should have one replica of the current revision. A ready one of an older revision is
kept until its successor has stayed ready for a while. Nothing that serves is stopped, and no surge
is begun, while a current replica has a problem. A terminating pod is never waited for, so one that
drains slowly, or is stuck on a dead node, blocks nothing.

If no current replica has ever served and one is broken, an old replica that is lost is restored.
So it is in a paused rollout, which begins no surge and stops only what has a proven successor.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count, islice

from stagewire.protocol.control import Heartbeat
from stagewire_operator.api.quantities import parse_amount
from stagewire_operator.api.spec import Rollout
from stagewire_operator.plan.replicas import Replica, Target, outgoing_hash
from stagewire_operator.plan.world import Phase, World

_LONGEST_BACKOFF = 60.0
_BUSY_SECONDS = 1.0  # between two looks at whether outdated replicas still have requests


@dataclass
class Steps:
    start: list[int] = field(default_factory=list)  # by number
    restore: list[int] = field(default_factory=list)  # the same, of the last proven revision
    complete: list[Replica] = field(default_factory=list)  # some of whose pods are not made yet
    stop: list[tuple[Replica, str]] = field(default_factory=list)  # with the reason
    retry_at: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class _Slot:
    """The replicas kept under one number."""

    number: int
    current: Replica | None
    outdated: Replica | None  # serves until `current` is available


def steps_toward(
    target: Target,
    rollout: Rollout | None,
    replicas: list[Replica],
    world: World,
    can_restore: bool = False,
) -> Steps:
    """Decide one stage's starts and stops. With no `rollout`, outdated replicas are kept."""
    steps = Steps()
    by_number = _live_by_number(replicas, steps)
    kept = sorted(
        by_number, key=lambda n: (_removal_cost(by_number[n], world.heartbeats), -n), reverse=True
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
    is_paused = bool(rollout and rollout.paused)
    in_doubt = stalled or loading or is_paused
    slots = [_choose(target, n, by_number.get(n, []), world.now, in_doubt, steps) for n in numbers]
    if rollout and stalled and can_restore:
        slots = _restore(slots, rollout, steps)
    elif is_paused and can_restore:
        steps.restore += [slot.number for slot in slots if not (slot.current or slot.outdated)]
        slots = [slot for slot in slots if slot.current or slot.outdated]
    _fill(slots, world.now, steps)
    if rollout and not (stalled or is_paused):
        _roll(slots, rollout, world.now, steps)
    return steps


def steps_as_a_whole(
    target: Target,
    rollout: Rollout | None,
    replicas: list[Replica],
    world: World,
    restorable: int,
    drain_timeout: float,
) -> Steps:
    """The same for a stage that is asked on all its replicas, which must be of one revision.

    Its numbers have no gap. All successors start together, and the outdated replicas stop together,
    once all of those are proven and they have finished their requests. Until the successors are
    ready, a lost replica with a number below `restorable` is restored.
    """
    steps, now = Steps(), world.now
    by_number = _live_by_number(replicas, steps)
    for number in [number for number in by_number if number >= target.replicas]:
        steps.stop += [(each, "the stage was scaled down") for each in by_number.pop(number)]
    if outgoing := outgoing_hash(target, replicas):  # no other can be asked
        for found in by_number.values():
            kept = [r for r in found if r.plan.stage_hash in (outgoing, target.stage_hash)]
            steps.stop += [(each, "it is replaced") for each in found if each not in kept]
            found[:] = kept
    slots = [  # as at a time when none is proven
        _choose(target, number, by_number.get(number, []), -math.inf, True, steps)
        for number in range(target.replicas)
    ]
    _fill(slots, now, steps)
    old = [slot.outdated for slot in slots if slot.outdated]
    if not (rollout and old) or rollout.paused:
        return steps
    currents = [slot.current for slot in slots if slot.current]
    proven_at = max(slot.current.proven_at if slot.current else math.inf for slot in slots)
    surge, unavailable = bounds(rollout, len(slots))
    must_make_room = unavailable >= len(slots) and any(each.is_unschedulable for each in currents)
    heartbeats = (world.heartbeats.get(pod.uid) for each in old for pod in each.pods)
    is_busy = now < proven_at + drain_timeout and any(
        each and each.figures.load for each in heartbeats
    )
    if not surge or must_make_room or (now >= proven_at and not is_busy):
        steps.stop += [(each, "it is replaced") for each in old]
    elif proven_at < math.inf:
        steps.retry_at.append(max(proven_at, now + _BUSY_SECONDS))
    else:
        steps.restore += [slot.number for slot in slots[:restorable] if not slot.outdated]
        if not any(each.is_broken for each in currents):
            steps.start += [slot.number for slot in slots if slot.outdated and not slot.current]
    return steps


def _live_by_number(replicas: list[Replica], steps: Steps) -> dict[int, list[Replica]]:
    by_number: dict[int, list[Replica]] = defaultdict(list)
    for replica in replicas:
        if replica.stopping:
            steps.stop.append((replica, replica.stopping))
        else:
            by_number[replica.number].append(replica)
    return by_number


def _fill(slots: list[_Slot], now: float, steps: Steps) -> None:
    for slot in slots:
        if slot.current:
            _repair(slot.current, now, steps)
        elif not slot.outdated:
            steps.start.append(slot.number)


def bounds(rollout: Rollout, replicas: int) -> tuple[int, int]:
    """How many may run beyond the count, and how many may be out of service."""
    surge = math.ceil(parse_amount(rollout.max_surge, replicas))
    unavailable = math.floor(parse_amount(rollout.max_unavailable or 0, replicas))
    return surge, unavailable if surge else max(unavailable, 1)


def _removal_cost(
    replicas: Iterable[Replica], heartbeats: Mapping[str, Heartbeat]
) -> tuple[int, ...]:
    """The sort key for scaling down: whether a number serves, and then how busy it is."""
    ready = [pod for each in replicas if each.phase is Phase.READY for pod in each.pods]
    figures = [heartbeats[pod.uid].figures for pod in ready if pod.uid in heartbeats]
    asks_for_work = any(edge.waiting for each in figures for edge in each.inbound.values())
    load, unsent = sum(each.load for each in figures), sum(each.unsent for each in figures)
    return bool(ready), load, not asks_for_work, unsent


def _choose(
    target: Target, number: int, replicas: list[Replica], now: float, in_doubt: bool, steps: Steps
) -> _Slot:
    """Keep the best current and outdated replica of one number, and stop the rest."""
    replicas = sorted(replicas, key=lambda replica: replica.priority, reverse=True)
    current = next((each for each in replicas if target.is_current(each.first)), None)
    outdated = None
    if current is None or now < current.proven_at:
        # Until the new revision is seen to work, an old replica is kept even while it is unready.
        fit = (Phase.READY, Phase.STARTING) if in_doubt else (Phase.READY,)
        others = (each for each in replicas if each.phase in fit and each is not current)
        outdated = next((each for each in others if target.can_serve(each.first)), None)
    for replica in replicas:
        if replica is not current and replica is not outdated:
            failed = replica.phase is Phase.FAILED
            steps.stop.append((replica, "it failed" if failed else "it is replaced"))
    return _Slot(number, current, outdated)


def _repair(replica: Replica, now: float, steps: Steps) -> None:
    """Replace a failed replica after its back-off, or complete a partly created one."""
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


def _restore(slots: list[_Slot], rollout: Rollout, steps: Steps) -> list[_Slot]:
    """Bring the old replicas back within the bounds. Returns the slots that are left to repair."""
    surge, unavailable = bounds(rollout, len(slots))
    lacking = sorted((s for s in slots if not s.outdated), key=lambda s: s.current is not None)
    allowed = min(unavailable, len(slots) - 1) if surge else unavailable
    doubled, passed = sum(bool(slot.current and slot.outdated) for slot in slots), set()
    for slot in lacking[: max(0, len(lacking) - allowed)]:
        steps.restore.append(slot.number)
        passed.add(slot.number)
        if slot.current and doubled >= surge:
            steps.stop.append((slot.current, "the last revision that served takes its place"))
        doubled += slot.current is not None
    return [slot for slot in slots if slot.number not in passed]


def _roll(slots: list[_Slot], rollout: Rollout, now: float, steps: Steps) -> None:
    """Stop outdated replicas and start their successors, as far as the bounds allow."""
    # Those with a successor go first: it may be waiting for their accelerators.
    old = sorted((p for p in slots if p.outdated), key=lambda slot: slot.current is None)
    if not old:
        return
    currents = [slot.current for slot in slots if slot.current]
    steps.retry_at += [each.proven_at for each in currents if now < each.proven_at < math.inf]

    surge, unavailable = bounds(rollout, len(slots))
    # With a surge, the last replica that serves yields only to a successor that needs its room.
    fewest = 0 if not surge or any(each.is_unschedulable for each in currents) else 1
    serving = len(old) + sum(now >= each.proven_at for each in currents)
    spare = max(0, serving - max(len(slots) - unavailable, fewest))
    retired, old = old[:spare], old[spare:]
    steps.stop += [(slot.outdated, "it is replaced") for slot in retired if slot.outdated]
    if not any(each.problem for each in currents):
        waiting = [slot.number for slot in old if slot.current is None]
        steps.start += waiting[: max(0, surge - (len(old) - len(waiting)))]
