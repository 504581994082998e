"""How many replicas a stage's backlog calls for.

This is the only part of the planner with state: the counts recommended during the last cool-down.
An operator that has lost it waits out a whole cool-down before it scales down.
"""

import math
from dataclasses import dataclass, field

from stagewire_operator.api.quantities import parse_duration
from stagewire_operator.api.spec import Autoscale, Pipeline
from stagewire_operator.plan.world import Phase, Pod, World


@dataclass(frozen=True)
class Rescale:
    stage: str
    before: int
    after: int
    backlog: int


@dataclass
class _History:
    counts: tuple[int, ...] = ()  # the last that was seen, and the last that was decided
    recommended_at: dict[int, float] = field(default_factory=dict)  # by count, the last time


def backlog(stage: str, world: World) -> int:
    """The payloads and requests that wait for a stage, including those in terminating pods."""
    total = 0
    # A router sends its servers each request, so theirs is the whole queue.
    is_called = any(pod.plan.is_server for pod in world.pods if pod.plan.stage == stage)
    for pod in world.pods:
        if heartbeat := world.heartbeats.get(pod.uid):
            if not is_called and (edge := heartbeat.figures.outbound.get(stage)):
                total += edge.backlog + edge.waiting
            if pod.plan.stage == stage:
                total += heartbeat.figures.load - heartbeat.figures.held
    return max(total, 0)


class Autoscaler:
    def __init__(self) -> None:
        self._histories: dict[str, _History] = {}  # by the stage's UID

    def decide(self, pipeline: Pipeline, world: World) -> list[Rescale]:
        changes, earlier, self._histories = [], self._histories, {}
        for stage in () if pipeline.spec.suspend else pipeline.spec.stages:
            if (limits := stage.autoscale) and (scale := world.stages.get(stage.name)):
                history = self._histories[scale.uid] = earlier.get(scale.uid) or _History()
                waiting = backlog(stage.name, world)
                recommended = max(
                    math.ceil(waiting / limits.target_backlog), _floor(stage.name, world)
                )
                after = _stabilize(history, limits, scale.replicas, recommended, world.now)
                if after != scale.replicas:
                    changes.append(Rescale(stage.name, scale.replicas, after, waiting))
        return changes


def _floor(stage: str, world: World) -> int:
    """The fewest replicas to keep at zero backlog: all if an agent is silent, 1 if any is busy."""

    def counts(pod: Pod) -> bool:
        sends_here = any((e.role, e.stage) == ("sender", stage) for e in pod.plan.agent.edges)
        return pod.phase is Phase.READY and not pod.lost and (sends_here or pod.plan.stage == stage)

    if any(counts(pod) and pod.uid not in world.heartbeats for pod in world.pods):
        return world.stages[stage].replicas
    # Work that is taken as soon as it comes falls between two samples.
    own = [pod for pod in world.pods if pod.plan.stage == stage and not pod.terminating]
    return int(
        any(not world.heartbeats[pod.uid].idle for pod in own if pod.uid in world.heartbeats)
    )


def _stabilize(
    history: _History, limits: Autoscale, replicas: int, recommended: int, now: float
) -> int:
    """The highest count recommended within the cool-down, within the limits."""
    if replicas not in history.counts:  # at first sight, or after `kubectl scale`
        history.recommended_at[replicas] = now
    history.recommended_at[min(recommended, limits.max)] = now
    cutoff = now - parse_duration(limits.cooldown)
    history.recommended_at = {
        count: at for count, at in history.recommended_at.items() if at >= cutoff
    }
    after = min(max(limits.min, *history.recommended_at), limits.max)
    history.counts = replicas, after
    return after
