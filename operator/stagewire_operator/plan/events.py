"""What is worth an event. Each follows from a change, so a settled pipeline has none."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from stagewire.pool.layout import pool_size
from stagewire.protocol.control import Losses, Report
from stagewire.units import format_size
from stagewire_operator.api.status import Condition, PipelineStatus
from stagewire_operator.plan.autoscale import Rescale
from stagewire_operator.plan.status import problems
from stagewire_operator.plan.views import describe_ports
from stagewire_operator.plan.world import Pod, PodPlan

_MOST_WARNINGS = 5  # from one change: a hundred replicas tend to fail alike

_LOSSES = {
    "expired": (
        "PayloadsExpired",
        "expired with no receiver; raise the edge's ttl, or discard them",
    ),
    "late": (
        "DeadlinesPassed",
        "passed a request's deadline unclaimed; add replicas, or raise the callers' timeout",
    ),
    "abandoned": (
        "PayloadsAbandoned",
        "had no receiver when it stopped, or the rank holding them ended; see drainTimeout",
    ),
    "repeated": (
        "PayloadsReassigned",
        "had been claimed by a receiver that is gone, and may repeat",
    ),
    "corrupted": (
        "PayloadsCorrupted",
        "had a wrong checksum on every try; check the network and the nodes' memory",
    ),
    "removed": (
        "EdgeRemoved",
        "dropped because the edge was removed; let an edge empty before you remove it",
    ),
}


@dataclass(frozen=True)
class Event:
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


def pod_events(created: Iterable[PodPlan], deleted: Iterable[tuple[Pod, str]]) -> Iterator[Event]:
    starts: dict[str, list[PodPlan]] = defaultdict(list)
    for plan in created:
        starts[plan.stage].append(plan)
    for plans in starts.values():
        pool = format_size(pool_size(plans[0].agent.edges))
        assigned = f"with a pool of {pool} and ports {describe_ports(plans[0])}"
        yield Event("Normal", "PodCreated", f"Created {_pods([p.name for p in plans])} {assigned}")
    stops: dict[str, list[str]] = defaultdict(list)
    for pod, reason in deleted:
        stops[reason].append(pod.plan.name)
    for reason, names in stops.items():
        yield Event("Normal", "PodDeleted", f"Deleted {_pods(names)} because {reason}")


def scale_event(change: Rescale) -> Event:
    what = f"Scaled stage {change.stage} from {change.before} to {change.after}"
    return Event("Normal", "Autoscaled", f"{what}, with a backlog of {change.backlog}")


def status_events(previous: PipelineStatus, current: PipelineStatus) -> Iterator[Event]:
    known = problems(previous)
    fresh = [problem for place, problem in problems(current).items() if place not in known]
    for problem in fresh[:_MOST_WARNINGS]:
        yield Event("Warning", problem.reason, problem.message)
    if previous.serving_set and current.serving_set not in ("", previous.serving_set):
        yield Event("Normal", "Switched", f"Set {current.serving_set} serves from now on")
    was, now = _ready(previous), _ready(current)
    if now is None:
        return
    if not current.stages:  # it could not be planned for
        if was is None or was.message != now.message:
            yield Event("Warning", now.reason, now.message)
    elif now.status != (was.status if was else "False"):
        yield Event("Normal", "Ready" if now.status == "True" else "NotReady", now.message)


def loss_events(pod: PodPlan, previous: Report, current: Report) -> Iterator[Event]:
    for receiver, losses in current.losses.items():
        before = previous.losses.get(receiver, Losses())
        for kind, (reason, fate) in _LOSSES.items():
            count, earlier = getattr(losses, kind), getattr(before, kind)
            if new := count - earlier if count >= earlier else count:  # a restart resets counts
                where = f"edge {pod.stage} -> {receiver}, pod {pod.name}"
                yield Event("Warning", reason, f"{where}: {new} payload{'s' * (new > 1)} {fate}")


def warning_events(pod: PodPlan, previous: Report, current: Report) -> Iterator[Event]:
    for reason, warnings in current.warnings.items():
        earlier = previous.warnings[reason].count if reason in previous.warnings else 0
        if new := warnings.count - earlier if warnings.count >= earlier else warnings.count:
            times = f" ({new} times)" if new > 1 else ""
            where = f"stage {pod.stage}, pod {pod.name}"
            yield Event("Warning", reason, f"{where}: {warnings.latest}{times}")


def _ready(status: PipelineStatus) -> Condition | None:
    return next((condition for condition in status.conditions if condition.type == "Ready"), None)


def _pods(names: list[str]) -> str:
    if len(names) == 1:
        return f"pod {names[0]}"
    return f"pods {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if names[3:] else "")
