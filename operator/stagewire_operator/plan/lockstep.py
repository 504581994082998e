"""Lockstep rollouts: which set of pods is current, which one serves, and when an old one goes.

Every pod belongs to a set. Under Rolling that means nothing, and new pods join the set of the
others, so changing the strategy replaces no pod.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

from stagewire_operator.api.quantities import parse_duration, parse_timestamp
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.plan.links import count_links
from stagewire_operator.plan.replicas import Replica, Target, representatives
from stagewire_operator.plan.rolling import bounds
from stagewire_operator.plan.sizing import digest
from stagewire_operator.plan.world import FIRST_SET, Phase, Pod, World

SWITCH_SECONDS = 5.0  # for every node to follow a Service's new selector


@dataclass(frozen=True)
class Sets:
    current: str  # which new pods join
    serving: str = ""  # empty under Rolling, where all do
    switched_at: float = 0.0  # when either last changed, from which old sets are given time

    def among(self, replicas: list[Replica], name: str) -> list[Replica]:
        """Those of the named set; or all, where sets mean nothing."""
        return [each for each in replicas if not self.serving or each.plan.pod_set == name]


def find_sets(
    pipeline: Pipeline,
    targets: Mapping[str, Target],
    replicas: Mapping[str, list[Replica]],
    world: World,
) -> Sets:
    members = _members(world)
    by_age = sorted(members, key=lambda name: min(pod.created for pod in members[name]))
    if pipeline.rollout.strategy == "Rolling":
        return Sets(by_age[-1] if by_age else FIRST_SET)

    def is_current(pod: Pod) -> bool:
        return pod.plan.stage in targets and targets[pod.plan.stage].is_current(pod)

    revisions = {stage: target.revision for stage, target in targets.items()}
    fresh = (digest([revisions, salt])[:8] for salt in count())
    # The serving set first: what is left of a retired one may happen to match the spec.
    known = [*filter(None, [world.previous.serving_set]), *by_age]
    current = next((name for name in known if all(map(is_current, members[name]))), None)
    current = current or next(name for name in fresh if name not in members)

    serving = world.previous.serving_set or next(iter(by_age), current)
    if serving != current:
        alive = any(pod.phase is Phase.READY and not pod.terminating for pod in members[serving])
        new = Sets(current, current, world.now)
        if not alive or not surges(pipeline) or _is_whole(pipeline, targets, replicas, new, world):
            return new
    changed = world.previous.current_set not in ("", current)
    return Sets(
        current, serving, world.now if changed else parse_timestamp(world.previous.switched_at)
    )


def surges(pipeline: Pipeline) -> bool:
    return bounds(pipeline.rollout, 1)[0] > 0


def retirements(pipeline: Pipeline, sets: Sets, world: World) -> list[Pod]:
    """The pods of old sets to stop now.

    Those that make work of their own go first, as their set would never be idle. The rest go
    together, when nothing is left in any of them, or after `drainTimeout`.
    """
    since = world.now - sets.switched_at
    if not sets.serving or since < SWITCH_SECONDS:
        return []
    overdue = since >= parse_duration(pipeline.spec.drain_timeout)
    retired = []
    for name, pods in _members(world).items():
        if name not in (sets.current, sets.serving):
            idle = overdue or all(_is_idle(pod, world) for pod in pods)
            retired += [pod for pod in pods if not pod.terminating and (idle or _is_source(pod))]
    return retired


def _members(world: World) -> dict[str, list[Pod]]:
    members = defaultdict(list)
    for pod in world.pods:
        members[pod.plan.pod_set].append(pod)
    return members


def _is_whole(
    pipeline: Pipeline,
    targets: Mapping[str, Target],
    replicas: Mapping[str, list[Replica]],
    sets: Sets,
    world: World,
) -> bool:
    pods: dict[str, list[Pod]] = {}
    for stage in pipeline.spec.stages:
        if (target := targets.get(stage.name)) is None:
            return False
        chosen = representatives(target, sets.among(replicas.get(stage.name, []), sets.current))
        if sum(world.now >= each.proven_at for each in chosen) < target.replicas:
            return False
        pods[stage.name] = [pod for each in chosen for pod in each.pods if pod.running]
    return all(
        count_links(edge, pods[edge.sender], pods[edge.receiver], world.reports, world.now)[0]
        == len(pods[edge.sender]) * len(pods[edge.receiver])
        for edge in pipeline.spec.edges
    )


def _is_idle(pod: Pod, world: World) -> bool:
    if not pod.running or pod.plan.secret != world.secret:
        return True
    if pulse := world.pulses.get(pod.uid):
        return pulse.idle
    return pod.phase is not Phase.READY and not pod.terminating


def _is_source(pod: Pod) -> bool:
    return not pod.plan.ports and all(end.role == "sender" for end in pod.plan.ends)
