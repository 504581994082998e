"""The next step toward a pipeline's spec.

`plan` chooses the spec's revision (`revisions`), groups the pods into sets (`sets`), decides how
many replicas each set should have (`rollout`), and works out every agent's routes (`routes`). Then,
for each stage of each set, it picks the replicas to start and stop (`rolling`, `retirement`), and
plans each new pod (`pods`). Last, it holds back the pods whose gang must wait (`gangs`).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stagewire.protocol.control import Routes
from stagewire_operator.api.quantities import parse_duration
from stagewire_operator.api.rules import TOO_MANY_PODS
from stagewire_operator.api.spec import MAX_PODS, Pipeline, Rollout, Stage
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.canary import with_shares
from stagewire_operator.plan.flush import FLUSH_SECONDS
from stagewire_operator.plan.gangs import GangSteps, schedule
from stagewire_operator.plan.placement import with_locations
from stagewire_operator.plan.pods import PodPlanner
from stagewire_operator.plan.ports import OutOfPorts
from stagewire_operator.plan.readiness import unsupported, with_readiness
from stagewire_operator.plan.replicas import (
    Target,
    last_proven_hash,
    live_heads,
    numbers_of,
    outgoing_hash,
    paused_hash,
    wanted_replicas,
)
from stagewire_operator.plan.retirement import SWITCH_SECONDS, Retirement
from stagewire_operator.plan.revisions import obsolete, revision_for
from stagewire_operator.plan.roles import asked_on_all, roles_in, with_declared
from stagewire_operator.plan.rolling import Steps, steps_as_a_whole, steps_toward
from stagewire_operator.plan.rollout import Sets, roll_out
from stagewire_operator.plan.rosters import with_rosters
from stagewire_operator.plan.routers import with_servers
from stagewire_operator.plan.routes import routes_by_set, with_roles
from stagewire_operator.plan.sets import PodSet, live_sets
from stagewire_operator.plan.world import Phase, Pod, PodPlan, Problem, Revision, World

MOST_STARTS = 128  # pods of one stage in one plan, so that a huge stage holds up nothing else

_ALL_AT_ONCE = Rollout(max_surge=0, max_unavailable="100%")  # in a set that gets no work


@dataclass
class Plan:
    """What an executor should do now.

    It must store the revision first, which keeps a new set's pods apart from the others. It must
    delete running pods before creating any, to stay within `maxSurge`. It must delete failed ones
    afterwards, as their successors' attempt numbers follow from theirs.
    """

    revision: Revision
    obsolete: list[Revision]
    sets: Sets
    routes: dict[str, Routes]  # by pod UID
    create: list[PodPlan] = field(default_factory=list)
    delete: list[tuple[Pod, str]] = field(default_factory=list)  # with the reason
    gates: list[tuple[Pod, bool]] = field(default_factory=list)  # whether its replica is ready
    obstacles: dict[str, Problem] = field(default_factory=dict)  # by stage
    retry_at: list[float] = field(default_factory=list)  # to plan again, though nothing changes
    gangs: GangSteps = field(default_factory=GangSteps)
    asked_on_all: set[str] = field(default_factory=set)  # the stages that switch whole


def plan(pipeline: Pipeline, world: World) -> Plan:
    """Decide the next step. Raises InvalidSpec for an edit that the pipeline's history forbids."""
    world = with_readiness(pipeline, world)
    revision, wanted = revision_for(pipeline, world), wanted_replicas(pipeline, world)
    revisions = [*(each for each in world.revisions if each.number < revision.number), revision]
    sets = roll_out(pipeline, live_sets(revisions, world), wanted, world)
    roles = with_declared(pipeline, roles_in(pipeline, world))
    routes = with_roles(routes_by_set(pipeline.spec, sets, wanted), roles)
    routes = with_servers(routes, sets.all, world.reports)
    routes = with_rosters(routes, (each.pods for each in sets.all), world.reports)
    routes = with_locations(routes, world.pods, pipeline.spec)
    routes = with_shares(routes, sets, pipeline.rollout.share)
    result = Plan(revision, obsolete(revisions, sets.all[1:]), sets, routes, gates=_gates(sets))
    result.asked_on_all = asked_on_all(roles)
    if pipeline.spec.suspend:
        _suspend(pipeline, wanted, world, result)
    else:
        _advance_all(pipeline, wanted, world, result)
    _hold_back(pipeline, wanted, world, result)
    result.retry_at = [at for at in result.retry_at if at > world.now]
    result.obstacles |= _refusals(pipeline, sets.current, world)
    return result


def _suspend(pipeline: Pipeline, wanted: Mapping[str, int], world: World, result: Plan) -> None:
    """A stage that was autoscaled to zero still starts for the work that waits for it."""
    asleep = {s.name for s in pipeline.spec.stages if s.autoscale and wanted.get(s.name) == 0}
    for each in result.sets.all:
        retirement = Retirement(pipeline, each, result.sets, world)
        result.delete += [(pod, "the pipeline is suspended") for pod in retirement.pods_to_stop()]
        woken = dict.fromkeys(retirement.awaited_stages() & asleep, 1)
        _advance(each, each.proven_revision, woken, None, world, result)


def _advance_all(pipeline: Pipeline, wanted: Mapping[str, int], world: World, result: Plan) -> None:
    sets, revision = result.sets, result.revision
    rollout = pipeline.rollout if sets.current in sets.working else _ALL_AT_ONCE
    if pipeline.rollout.paused:
        rollout = pipeline.rollout
    _advance(sets.current, revision, sets.counts[sets.current], rollout, world, result)
    removed = (pod for pod in sets.current.pods if pod.plan.stage not in revision.hashes)
    result.delete += [(pod, "its stage was removed") for pod in removed if not pod.terminating]
    for old in sets.kept:
        _advance(old, old.proven_revision, sets.counts[old], None, world, result)
    for old in sets.retiring:
        retirement = Retirement(pipeline, old, sets, world)
        result.delete += [(pod, "its set is retired") for pod in retirement.pods_to_stop()]
        restored = {stage: 1 for stage in retirement.stages_to_restore() if wanted.get(stage)}
        _advance(old, old.proven_revision, restored, None, world, result)

    if world.previous.flushing_stages and not pipeline.rollout.paused:
        result.retry_at.append(world.now + FLUSH_SECONDS)
    if sets.retiring:
        result.retry_at.append(sets.switched_at + SWITCH_SECONDS)
    if sets.kept or sets.retiring:
        replicas = (each for stage in wanted for each in sets.current.live(stage))
        result.retry_at += [each.proven_at for each in replicas if each.phase is Phase.READY]


def _hold_back(pipeline: Pipeline, wanted: Mapping[str, int], world: World, result: Plan) -> None:
    """Leave out the new pods that are too many, or whose gang must wait."""
    sizes = {stage.name: stage.pods_per_replica for stage in pipeline.spec.stages}
    pods = {stage: count * sizes[stage] for stage, count in wanted.items()}
    if sum(pods.values()) > MAX_PODS:  # by `kubectl scale`
        largest = max(pods, key=pods.__getitem__)
        result.obstacles[largest] = Problem("TooManyPods", TOO_MANY_PODS)
        if len(world.pods) + len(result.create) > MAX_PODS:
            result.create = []
    stopping = [pod for pod, _ in result.delete]
    result.create, result.gangs = schedule(pipeline, world, result.create, stopping)
    result.delete = list(
        {each[0].uid: each for each in result.delete + result.gangs.delete}.values()
    )
    result.retry_at += result.gangs.retry_at


def _gates(sets: Sets) -> list[tuple[Pod, bool]]:
    """The pods whose readiness gate must change, each with its new value."""
    replicas = dict.fromkeys(r for s in sets.all for stage in s.replicas.values() for r in stage)
    return [
        (pod, ready)
        for replica in replicas
        for pod in replica.pods
        if pod.gate is (not (ready := replica.phase is Phase.READY and not replica.stopping))
        if not pod.terminating
    ]


def _refusals(pipeline: Pipeline, current: PodSet, world: World) -> dict[str, Problem]:
    reports = [world.reports[pod.uid] for pod in current.pods if pod.uid in world.reports]
    integration = integration_of(pipeline.spec)
    found = {stage.name: unsupported(pipeline, stage, reports) for stage in pipeline.spec.stages}
    if (head := integration.head) and head in world.stages and world.stages[head].replicas > 1:
        advice = f"{integration.title}'s head can have only one replica; scale it back"
        found[head] = Problem("OneHead", advice)
    return {stage: problem for stage, problem in found.items() if problem}


def _advance(
    pod_set: PodSet,
    revision: Revision | None,
    counts: Mapping[str, int],
    rollout: Rollout | None,
    world: World,
    result: Plan,
) -> None:
    """Bring stages of one set to these counts. Only with a `rollout` are outdated pods replaced."""
    if revision is None or not world.has_secret(revision.secret.fingerprint):
        _shrink(pod_set, counts, world, result)
        return
    head_stage = integration_of(revision.pipeline.spec).head
    head = next((pod for pod in live_heads(world) if pod.plan.pod_set == pod_set.name), None)
    planner = PodPlanner(revision, world, head, result.create)
    restores = []
    for stage in planner.buildable:
        if stage.name in counts:
            owner = world.stages[stage.name].uid
            target = Target(owner, counts[stage.name], revision.hashes[stage.name])
            replicas = pod_set.replicas.get(stage.name, [])
            if stage.name in result.asked_on_all:
                proven = _revision_with(stage.name, outgoing_hash(target, replicas), pod_set, world)
                old = (each for each in replicas if not target.is_current(each.first))
                count = numbers_of(stage.name, old, proven) if proven else 0
                drain = parse_duration(revision.pipeline.spec.drain_timeout)
                steps = steps_as_a_whole(target, rollout, replicas, world, count, drain)
            else:
                proven = None if head_stage else _last_proven(stage.name, target, pod_set, world)
                if rollout and rollout.paused and not (proven or head_stage):
                    proven = _revision_with(
                        stage.name, paused_hash(stage.name, target, replicas, world), pod_set, world
                    )
                steps = steps_toward(target, rollout, replicas, world, proven is not None)
            if proven and steps.restore:
                restores.append((proven, stage.name, owner, Steps(start=steps.restore)))
            if head_stage and not (head or stage.name == head_stage):
                steps.start.clear()
            _stop(steps, result)
            _start(stage, owner, steps, planner, result)
    for proven, name, owner, steps in restores:
        planner = PodPlanner(proven, world, head, result.create)
        for stage in (each for each in planner.buildable if each.name == name):
            _start(stage, owner, steps, planner, result)


def _last_proven(stage: str, target: Target, pod_set: PodSet, world: World) -> Revision | None:
    """The revision from which to replace a lost pod, if the rollout of `stage` stalls."""
    wanted = last_proven_hash(stage, target, pod_set.replicas.get(stage, []), world)
    return _revision_with(stage, wanted, pod_set, world)


def _revision_with(stage: str, wanted: str, pod_set: PodSet, world: World) -> Revision | None:
    """One that differs in this stage alone. With any other, a request could meet two manifests."""
    hashes = pod_set.revisions[-1].hashes | {stage: wanted} if pod_set.revisions else {}
    found = (each for each in reversed(pod_set.revisions) if each.hashes == hashes)
    return next((each for each in found if world.has_secret(each.secret.fingerprint)), None)


def _shrink(pod_set: PodSet, counts: Mapping[str, int], world: World, result: Plan) -> None:
    """Scale down an old set whose revision or Secret is gone, so that it can get no new pod."""
    for stage, count in counts.items():
        if replicas := pod_set.replicas.get(stage):
            target = Target(world.stages[stage].uid, count, replicas[0].plan.stage_hash)
            _stop(steps_toward(target, None, replicas, world), result)


def _stop(steps: Steps, result: Plan) -> None:
    for replica, reason in steps.stop:
        why = f"{reason}: {replica.problem.message}" if replica.problem else reason
        result.delete += [(pod, why) for pod in replica.pods if not pod.terminating]


def _start(stage: Stage, owner: str, steps: Steps, planner: PodPlanner, result: Plan) -> None:
    result.retry_at += steps.retry_at
    try:
        for replica in steps.complete:
            result.create += planner.rest_of(stage, replica)
        for number in sorted(steps.start)[: MOST_STARTS // stage.pods_per_replica]:
            result.create += planner.replica(stage, owner, number)
    except OutOfPorts as error:
        fix = "run fewer pods with hostNetwork, or widen the chart's hostPorts"
        result.obstacles[stage.name] = Problem("PortsExhausted", f"{error}; {fix}")
