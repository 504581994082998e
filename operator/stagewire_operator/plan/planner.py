"""The next step toward a pipeline's spec."""

from collections import defaultdict
from dataclasses import dataclass, field

from stagewire.protocol.control import Routes
from stagewire_operator.api.spec import Pipeline, Rollout, Stage
from stagewire_operator.plan.lockstep import SWITCH_SECONDS, Sets, find_sets, retirements, surges
from stagewire_operator.plan.pods import PodPlanner
from stagewire_operator.plan.ports import OutOfPorts
from stagewire_operator.plan.replicas import Replica, Target, live_heads, replicas_by_stage
from stagewire_operator.plan.rolling import Steps, steps_toward
from stagewire_operator.plan.routes import routes_for
from stagewire_operator.plan.sizing import revision
from stagewire_operator.plan.world import Phase, Pod, PodPlan, Problem, World

MOST_STARTS = 128  # pods of one stage in one plan, so that a huge stage holds up nothing else

# A head is ready only once workers have registered, and they cannot serve two.
_ONE_HEAD_AT_A_TIME = Rollout(max_surge=0)
_SECOND_HEAD = Problem("OneHead", "vLLM-Omni's head can have only one replica; scale it back")


@dataclass
class Plan:
    """Delete running pods before creating, to stay within `maxSurge`. Delete failed ones after,
    as they are what tells their successors' attempt numbers.
    """

    sets: Sets
    routes: dict[str, Routes]  # by pod UID
    create: list[PodPlan] = field(default_factory=list)
    delete: list[tuple[Pod, str]] = field(default_factory=list)  # with the reason
    gates: list[tuple[Pod, bool]] = field(default_factory=list)  # whether its replica is ready
    obstacles: dict[str, Problem] = field(default_factory=dict)  # by stage
    retry_at: list[float] = field(default_factory=list)  # to plan again, though nothing changes


def plan(pipeline: Pipeline, world: World) -> Plan:
    by_stage, replicas = targets(pipeline, world), replicas_by_stage(world)
    sets = find_sets(pipeline, by_stage, replicas, world)
    result = Plan(sets, _routes(pipeline, sets, world))
    result.gates = [
        (pod, ready)
        for each in replicas.values()
        for replica in each
        for pod in replica.pods
        if pod.gate is (not (ready := replica.phase is Phase.READY and not replica.stopping))
        if not pod.terminating
    ]

    if sets.serving:
        result.delete += [(pod, "its set is retired") for pod in retirements(pipeline, sets, world)]
        result.retry_at += [at for at in [sets.switched_at + SWITCH_SECONDS] if at > world.now]
        in_the_way = any(p.plan.pod_set != sets.current and not p.terminating for p in world.pods)
        if in_the_way and not surges(pipeline):
            return result
    else:
        declared = {stage.name for stage in pipeline.spec.stages}
        removed = [pod for pod in world.pods if pod.plan.stage not in declared]
        result.delete += [(pod, "its stage was removed") for pod in removed if not pod.terminating]

    # Two stages with nothing serving could each be draining to the other, and holding the
    # accelerators that its successor needs. So only one at a time is taken down.
    dark = any(map(_is_dark, replicas.values()))
    head = _head(pipeline, by_stage, sets, world)
    planner = PodPlanner(pipeline, world, sets.current, head)
    for stage in planner.buildable:
        if target := by_stage.get(stage.name):
            own = sets.among(replicas[stage.name], sets.current)
            is_head = stage.name == pipeline.spec.head
            rollout = _ONE_HEAD_AT_A_TIME if is_head else pipeline.rollout
            steps = steps_toward(target, rollout, own, world, may_go_dark=not dark)
            dark |= steps.goes_dark
            if is_head and world.stages[stage.name].replicas > 1:
                result.obstacles[stage.name] = _SECOND_HEAD
            elif pipeline.spec.head and not (is_head or head):
                steps.start.clear()
            _take_steps(stage, target, steps, planner, result)
    return result


def targets(pipeline: Pipeline, world: World) -> dict[str, Target]:
    """For each stage that exists so far."""
    found = {}
    for stage in pipeline.spec.stages:
        if scale := world.stages.get(stage.name):
            count = min(scale.replicas, 1) if stage.name == pipeline.spec.head else scale.replicas
            found[stage.name] = Target(scale.uid, count, revision(pipeline, stage), world.secret)
    return found


def _head(pipeline: Pipeline, by_stage: dict[str, Target], sets: Sets, world: World) -> Pod | None:
    """The one for new workers of vLLM-Omni."""
    target = by_stage.get(pipeline.spec.head or "")
    heads = (pod for pod in live_heads(world) if target and target.is_current(pod))
    return next(
        (pod for pod in heads if not sets.serving or pod.plan.pod_set == sets.current), None
    )


def _routes(pipeline: Pipeline, sets: Sets, world: World) -> dict[str, Routes]:
    by_set: dict[str, list[Pod]] = defaultdict(list)
    for pod in world.pods:
        if pod.running and pod.plan.secret == world.secret:
            by_set[pod.plan.pod_set if sets.serving else sets.current].append(pod)
    routes: dict[str, Routes] = {}
    for name, pods in by_set.items():
        routes |= routes_for(pipeline.spec.edges, pods, as_built=name != sets.current)
    return routes


def _is_dark(replicas: list[Replica]) -> bool:
    draining = any(pod.terminating and pod.running for each in replicas for pod in each.pods)
    return draining and not any(r.phase is Phase.READY and not r.stopping for r in replicas)


def _take_steps(
    stage: Stage, target: Target, steps: Steps, planner: PodPlanner, result: Plan
) -> None:
    result.retry_at += steps.retry_at
    for replica, reason in steps.stop:
        why = f"{reason}: {replica.problem.message}" if replica.problem else reason
        result.delete += [(pod, why) for pod in replica.pods if not pod.terminating]
    try:
        for replica in steps.complete:
            result.create += planner.rest_of(stage, target, replica)
        for number in sorted(steps.start)[: MOST_STARTS // stage.pods_per_replica]:
            result.create += planner.replica(stage, target, number)
    except OutOfPorts as error:
        fix = "run fewer pods with hostNetwork, or widen the chart's hostPorts"
        result.obstacles[stage.name] = Problem("PortsExhausted", f"{error}; {fix}")
