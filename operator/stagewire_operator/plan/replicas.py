"""A stage's pods seen as replicas, and what those should be."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from stagewire_operator.api.spec import Pipeline
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.world import Phase, Pod, PodPlan, Problem, Revision, World

_WAITS = {"Unschedulable", "SchedulingGated", "NotScheduled"}
PROVING_SECONDS = 10.0  # with no probe, a pod is ready even while it is about to crash


@dataclass(frozen=True)
class Target:
    """What a stage's pods should be."""

    owner: str  # the UID of its PipelineStage
    replicas: int
    stage_hash: str

    def is_current(self, pod: Pod) -> bool:
        return pod.plan.stage_hash == self.stage_hash and self.can_serve(pod)

    def can_serve(self, pod: Pod) -> bool:
        return pod.owner == self.owner


@dataclass(frozen=True, eq=False)
class Replica:
    """The pods that were started together under one number. Mostly there is just one."""

    pods: tuple[Pod, ...]
    stopping: str  # why it must stop, such as a pod of it that has vanished; or empty

    @property
    def first(self) -> Pod:
        return self.pods[0]

    @property
    def plan(self) -> PodPlan:
        return self.first.plan

    @property
    def number(self) -> int:
        return self.plan.replica

    @property
    def uncreated(self) -> list[int]:
        """The indexes of pods that have yet to be made."""
        return sorted(set(range(self.plan.size)) - {pod.plan.index for pod in self.pods})

    @cached_property
    def phase(self) -> Phase:
        phases = {pod.phase for pod in self.pods}
        if Phase.FAILED in phases or (self.plan.size > 1 and any(p.crash for p in self.pods)):
            return Phase.FAILED
        if Phase.STARTING in phases or self.uncreated:
            return Phase.STARTING
        return Phase.READY if Phase.READY in phases else Phase.COMPLETED

    @property
    def problem(self) -> Problem | None:
        return next(filter(None, map(problem_of, self.pods)), None)

    @property
    def is_unschedulable(self) -> bool:
        return self.problem is not None and self.problem.reason == "Unschedulable"

    @property
    def is_broken(self) -> bool:
        """Whether it has a problem that neither more room nor a queue's turn would solve."""
        return self.problem is not None and self.problem.reason not in _WAITS

    @property
    def proven_at(self) -> float:
        """The time from which it counts as available, if it stays ready."""
        if self.phase is Phase.READY:
            return max(pod.ready_since for pod in self.pods) + PROVING_SECONDS
        return 0.0 if self.phase is Phase.COMPLETED else float("inf")

    @property
    def priority(self) -> tuple[bool, bool, int]:
        """Of several replicas with one number, the highest is kept."""
        return self.phase is Phase.READY, self.phase is not Phase.FAILED, self.plan.attempt


def problem_of(pod: Pod) -> Problem | None:
    """The pod's problem. A single crash counts only in a replica of several pods, which it ends."""
    return pod.problem or (pod.crash if pod.plan.size > 1 else None)


def wanted_replicas(pipeline: Pipeline, world: World) -> dict[str, int]:
    """The replica count of each stage that exists so far. A head has at most 1."""
    head = integration_of(pipeline.spec).head
    return {
        stage.name: min(scale.replicas, 1) if stage.name == head else scale.replicas
        for stage in pipeline.spec.stages
        if (scale := world.stages.get(stage.name))
    }


def replicas_by_stage(world: World) -> dict[str, list[Replica]]:
    # A missing pod has vanished if the last status lists it, or its replica has been whole.
    seen = {pod.name for stage in world.previous.stages for pod in stage.pods}
    members: dict[tuple[str, str], list[Pod]] = defaultdict(list)
    for pod in sorted(world.pods, key=lambda p: (p.plan.replica, p.plan.attempt, p.plan.index)):
        members[pod.plan.stage, pod.plan.replica_id].append(pod)
    found: dict[str, list[Replica]] = defaultdict(list)
    heads = {"", *(pod.run for pod in live_heads(world))}
    for (stage, leader), pods in members.items():
        absent = {member_name(leader, index) for index in range(pods[0].plan.size)}
        absent -= {pod.plan.name for pod in pods}
        stopping, registration = "", pods[0].plan.registration
        was_whole = any(pod.gate or pod.plan.gang for pod in pods)
        has_lost = bool(absent) and (was_whole or not absent.isdisjoint(seen))
        if has_lost or any(pod.terminating for pod in pods):
            stopping = "another pod of its replica was stopped"
        elif registration and registration.head_run not in heads:
            stopping = "the head that it registered with has gone"
        found[stage].append(Replica(tuple(pods), stopping))
    return found


def last_proven_hash(stage: str, target: Target, replicas: list[Replica], world: World) -> str:
    """While a rollout within one set has proven no replica, the hash of the pods that it replaces.

    The status remembers it, as the last of those pods can be lost meanwhile.
    """
    proven = [each for each in replicas if world.now >= each.proven_at]
    if any(target.is_current(each.first) for each in proven):
        return ""
    if proven:
        return max(proven, key=lambda each: each.plan.revision_number).plan.stage_hash
    remembered = (each.proven_revision for each in world.previous.stages if each.name == stage)
    return next((each for each in remembered if each != target.stage_hash), "")


def outgoing_hash(target: Target, replicas: Iterable[Replica]) -> str:
    """Of the outdated revisions, the one with the most ready replicas; the oldest, if several."""
    ready = [each for each in replicas if each.phase is Phase.READY and not each.stopping]
    old = sorted((each.plan for each in ready), key=lambda plan: plan.revision_number)
    hashes = Counter(plan.stage_hash for plan in old if plan.stage_hash != target.stage_hash)
    return max(hashes, key=hashes.__getitem__, default="")


def paused_hash(stage: str, target: Target, replicas: list[Replica], world: World) -> str:
    """The same in a pause. The status remembers it, as those pods may all be stopped meanwhile."""
    ready = [each for each in replicas if each.phase is Phase.READY and not each.stopping]
    is_done = 0 < target.replicas <= sum(target.is_current(each.first) for each in ready)
    kept = (each.outgoing_revision for each in world.previous.stages if each.name == stage)
    return outgoing_hash(target, replicas) or ("" if is_done else next(kept, ""))


def numbers_of(stage: str, replicas: Iterable[Replica], revision: Revision | None) -> int:
    """How many numbers an old revision of a stage was made for, though it may have lost some."""
    declared = revision.pipeline.spec.stages if revision else ()
    counts = [each.replicas for each in declared if each.name == stage]
    return max([*counts, *(each.number + 1 for each in replicas)], default=0)


def live_heads(world: World) -> list[Pod]:
    return [pod for pod in world.pods if pod.plan.is_head and pod.running and not pod.terminating]


def member_name(leader: str, index: int) -> str:
    return f"{leader}-{index}" if index else leader


def representatives(target: Target, replicas: Iterable[Replica]) -> list[Replica]:
    """The best replica for each number in each set, up to the wanted count."""

    def preference(replica: Replica) -> tuple[object, ...]:
        return replica.phase is Phase.READY, target.is_current(replica.first), replica.priority

    able = [each for each in replicas if not each.stopping and target.can_serve(each.first)]
    best = {(each.plan.pod_set, each.number): each for each in sorted(able, key=preference)}
    return sorted(best.values(), key=preference, reverse=True)[: target.replicas]
