"""Which of a stage's pods to start and to stop.

Each replica should have one pod of the current revision. A ready pod of an older one serves until
its successor has stayed ready for a while. Only one such pair exists at a time, and none is begun
while a current pod has a problem. A terminating pod is never waited for, so one that drains slowly,
or is stuck on a dead node, blocks nothing.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stagewire_operator.plan.world import Phase, Pod

MAX_SURGE = 1
PROVING_SECONDS = 10.0  # with no probe, a pod is ready even while it is about to crash
_LONGEST_BACKOFF = 60.0


@dataclass(frozen=True)
class Target:
    """What a stage's pods should be."""

    owner: str
    replicas: int
    revision: str
    secret: str

    def is_current(self, pod: Pod) -> bool:
        return pod.plan.revision == self.revision and self.can_serve(pod)

    def can_serve(self, pod: Pod) -> bool:
        return pod.owner == self.owner and pod.plan.secret == self.secret


@dataclass
class Steps:
    start: list[tuple[int, int]] = field(default_factory=list)  # replica, attempt
    stop: list[tuple[Pod, str]] = field(default_factory=list)  # with the reason
    retry_at: list[float] = field(default_factory=list)


def steps_toward(target: Target, pods: Iterable[Pod], now: float) -> Steps:
    steps = Steps()
    by_replica: dict[int, list[Pod]] = defaultdict(list)
    for pod in pods:
        by_replica[pod.plan.replica].append(pod)
        if pod.plan.replica >= target.replicas and not pod.terminating:
            steps.stop.append((pod, "the stage was scaled down"))

    surging, troubled, outdated = 0, False, []
    for replica in range(target.replicas):
        attempt = 1 + max((pod.plan.attempt for pod in by_replica[replica]), default=-1)
        current, stand_in = _sort_out(target, by_replica[replica], now, steps)
        if current and current.phase is Phase.FAILED:
            # It stays until its successor is due, to count the attempts and to show what happened.
            due = current.created + min(2.0 ** min(current.plan.attempt, 10), _LONGEST_BACKOFF)
            if now < due:
                steps.retry_at.append(due)
            else:
                steps.start.append((replica, attempt))
                steps.stop.append((current, "it failed"))
        if current:
            surging += stand_in is not None
            troubled |= current.problem is not None
        elif stand_in:
            outdated.append((replica, attempt))
        else:
            steps.start.append((replica, attempt))
    if not troubled:
        steps.start += outdated[: max(0, MAX_SURGE - surging)]
    return steps


def _sort_out(
    target: Target, pods: list[Pod], now: float, steps: Steps
) -> tuple[Pod | None, Pod | None]:
    """A replica's current pod, and the older one that serves meanwhile. Stops all others."""
    pods = sorted((pod for pod in pods if not pod.terminating), key=_worth, reverse=True)
    current = next(filter(target.is_current, pods), None)
    stand_in = None
    if current is None or not _is_proven(current, now):
        ready = (p for p in pods if p.phase is Phase.READY and p is not current)
        stand_in = next(filter(target.can_serve, ready), None)
    if stand_in and current and current.phase is Phase.READY:
        steps.retry_at.append(current.ready_since + PROVING_SECONDS)
    for pod in pods:
        if pod is not current and pod is not stand_in:
            steps.stop.append((pod, "it failed" if pod.phase is Phase.FAILED else "it is replaced"))
    return current, stand_in


def _is_proven(pod: Pod, now: float) -> bool:
    if pod.phase is Phase.READY:
        return now >= pod.ready_since + PROVING_SECONDS
    return pod.phase is Phase.COMPLETED


def _worth(pod: Pod) -> tuple[bool, bool, int]:
    return pod.phase is Phase.READY, pod.phase is not Phase.FAILED, pod.plan.attempt


def representatives(target: Target, pods: Iterable[Pod]) -> dict[int, Pod]:
    """The pod that best stands for each wanted replica, where it has one."""
    wanted = [p for p in pods if p.plan.replica < target.replicas and not p.terminating]
    ranked = sorted(
        filter(target.can_serve, wanted),
        key=lambda pod: (pod.phase is Phase.READY, target.is_current(pod), _worth(pod)),
    )
    return {pod.plan.replica: pod for pod in ranked}
