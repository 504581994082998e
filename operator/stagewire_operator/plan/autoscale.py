"""How many replicas a stage's backlog calls for.

This is the only part of the planner with a memory: what was called for during the last cool-down.
An operator that has lost it just waits out a whole cool-down before it removes anything.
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
class _Memory:
    counts: tuple[int, ...] = ()  # the last that was seen, and the last that was decided
    wished_at: dict[int, float] = field(default_factory=dict)  # by count, the last time


def backlog(stage: str, world: World) -> int:
    """Terminating pods count too: what they hold needs a receiver more than anything."""
    total = 0
    for pod in world.pods:
        if heartbeat := world.heartbeats.get(pod.uid):
            if edge := heartbeat.figures.outbound.get(stage):
                total += edge.backlog + edge.waiting
            if pod.plan.stage == stage:
                total += heartbeat.figures.load - heartbeat.figures.held
    return max(total, 0)


class Autoscaler:
    def __init__(self) -> None:
        self._memories: dict[str, _Memory] = {}  # by the stage's UID

    def decide(self, pipeline: Pipeline, world: World) -> list[Rescale]:
        changes, earlier, self._memories = [], self._memories, {}
        for stage in pipeline.spec.stages:
            if (limits := stage.autoscale) and (scale := world.stages.get(stage.name)):
                memory = self._memories[scale.uid] = earlier.get(scale.uid) or _Memory()
                waiting = backlog(stage.name, world)
                wish = max(math.ceil(waiting / limits.target_backlog), _floor(stage.name, world))
                after = _settle(memory, limits, scale.replicas, wish, world.now)
                if after != scale.replicas:
                    changes.append(Rescale(stage.name, scale.replicas, after, waiting))
        return changes


def _floor(stage: str, world: World) -> int:
    """What a backlog of zero does not show."""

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


def _settle(memory: _Memory, limits: Autoscale, replicas: int, wish: int, now: float) -> int:
    if replicas not in memory.counts:  # at first sight, or after `kubectl scale`
        memory.wished_at[replicas] = now
    memory.wished_at[min(wish, limits.max)] = now
    cutoff = now - parse_duration(limits.cooldown)
    memory.wished_at = {count: at for count, at in memory.wished_at.items() if at >= cutoff}
    after = min(max(limits.min, *memory.wished_at), limits.max)
    memory.counts = replicas, after
    return after
