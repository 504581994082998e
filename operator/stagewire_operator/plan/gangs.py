"""Gangs: pods that start together or not at all.

No program of a gang starts until all its pods have nodes. One that stays partly placed is deleted,
and its stages back off. So is one that lacks a pod, whether a quota refused that or the operator
stopped halfway.

The default scheduler binds pods one by one, so two gangs could each take half of the nodes. They
therefore take turns. A pipeline has one unplaced gang at a time, made behind a scheduling gate, and
the oldest in the cluster is let through when no other is being placed. Other providers see to that
themselves.

All of this is read from the pods. Only the back-off is in the status, and losing it does no harm.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from stagewire_operator.api.quantities import parse_duration, parse_timestamp, timestamp
from stagewire_operator.api.scheduling import Scheduling
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.api.status import Backoff
from stagewire_operator.plan.sizing import digest
from stagewire_operator.plan.world import Gang, Phase, Pod, PodPlan, Turn, World

_LOOK_SECONDS = 1.0  # at a gang that is being placed, whose time may be up
_TURN_SECONDS = 15.0  # for a gang that has no node at all, while another waits
_FIRST_BACKOFF, _LONGEST_BACKOFF = 5.0, 60.0

_Pods = list[PodPlan]


@dataclass
class GangSteps:
    open: list[Pod] = field(default_factory=list)  # remove their scheduling gate
    release: list[Pod] = field(default_factory=list)  # let their programs start
    delete: list[tuple[Pod, str]] = field(default_factory=list)
    backoffs: dict[str, Backoff] = field(default_factory=dict)  # by stage
    retry_at: list[float] = field(default_factory=list)


def schedule(
    pipeline: Pipeline, world: World, wanted: Sequence[PodPlan], stopping: Iterable[Pod]
) -> tuple[_Pods, GangSteps]:
    """Of the `wanted` pods, those to create now, each with its gang; and the steps for the rest."""
    scheduler = _Scheduler(pipeline, world, wanted)
    stopped = {pod.uid for pod in stopping}
    for members in unplaced_gangs(world.pods):
        scheduler.advance(members, stopped)
    return scheduler.admit(), scheduler.steps


def unplaced_gangs(pods: Iterable[Pod]) -> list[list[Pod]]:
    by_name = defaultdict(list)
    for pod in pods:
        if pod.plan.gang:
            by_name[pod.plan.gang.name].append(pod)
    return [
        each for each in by_name.values() if any(p.unplaced and not p.terminating for p in each)
    ]


def turn_of(members: Sequence[Pod]) -> Turn | None:
    """An unplaced gang's place among those of the default scheduler, if it can be placed."""
    gang = members[0].plan.gang
    if not gang or gang.provider != "Default" or len(members) < gang.size:
        return None
    if any(pod.terminating or pod.is_gated_by_others for pod in members):
        return None
    if all(pod.node and pod.opened for pod in members):  # it needs the scheduler no more
        return None
    is_waiting = not any(pod.opened for pod in members)
    return Turn(is_waiting, min(pod.created for pod in members), min(pod.uid for pod in members))


class _Scheduler:
    def __init__(self, pipeline: Pipeline, world: World, wanted: Sequence[PodPlan]) -> None:
        self.steps = GangSteps()
        self._pipeline, self._world, self._wanted = pipeline, world, wanted
        self._settings = pipeline.spec.scheduling or Scheduling(gang="Replica")
        self._unplaced: list[Pod] = []  # and staying
        self._before = {stage.name: stage for stage in world.previous.stages}
        trying = {pod.stage for pod in wanted} | {p.plan.stage for p in world.pods if p.unplaced}
        self.steps.backoffs = {
            name: stage.backoff
            for name, stage in self._before.items()
            if stage.backoff and name in trying and pipeline.spec.scheduling
        }

    def advance(self, members: list[Pod], stopped: set[str]) -> None:
        gang = members[0].plan.gang
        assert gang is not None
        failed = next((pod for pod in members if pod.phase is Phase.FAILED), None)
        stages = filter(None, map(self._before.get, gang.stages))
        names = [pod.plan.name for pod in members] if len(members) == gang.size else [""]
        refusals = (each.problem for each in stages if each.reason == "Refused")
        refusal = next((each for each in refusals if any(name in each for name in names)), "")
        if not all(pod.unplaced for pod in members):  # the operator stopped halfway through this
            self._release(members)
        elif any(pod.terminating for pod in members):
            self._delete(members, "another pod of its gang was stopped")
        elif failed:
            self._give_up(members, gang, _problem_of([failed]) or "one of its pods failed")
        elif len(members) < gang.size:
            self._give_up(members, gang, refusal or "not all of its pods were created")
        elif refusal and self._world.now >= max(pod.created for pod in members) + _TURN_SECONDS:
            self._give_up(members, gang, refusal)  # as to remove its gate or its label
        elif any(pod.uid in stopped for pod in members):
            self._delete(members, "another pod of its gang was stopped")
        elif all(pod.node for pod in members) and all(pod.opened for pod in members):
            self._release(members)
        else:
            self._wait(members, gang)

    def admit(self) -> _Pods:
        if self._pipeline.spec.scheduling is None:
            return list(self._wanted)
        begun = {pod.plan.replica_id for pod in self._world.pods}
        admitted = [pod for pod in self._wanted if pod.replica_id in begun and not pod.gang]
        gangs = list(self._group(pod for pod in self._wanted if pod.replica_id not in begun))
        if self._settings.provider != "Default":
            return admitted + [p for g in gangs if self._is_due(g) for p in self._as_gang(g)]
        admitted += [each[0] for each in gangs if len(each) == 1]
        gangs = [each for each in gangs if len(each) > 1 and self._is_due(each)]
        if gangs and not self._unplaced:
            admitted += self._as_gang(self._next(gangs))
        return admitted

    def _wait(self, members: list[Pod], gang: Gang) -> None:
        now, timeout = self._world.now, parse_duration(self._settings.timeout)
        bound = [pod for pod in members if pod.node]
        opened = max(pod.opened for pod in members)
        turn = turn_of(members)
        if not (turn and turn.is_waiting):  # or else its pipeline is woken for its turn
            self.steps.retry_at.append(now + _LOOK_SECONDS)
        others_wait = bool(self._world.turns) or any(
            pod.stage not in gang.stages and pod.size > 1 for pod in self._wanted
        )
        if bound and now >= max(opened, min(pod.bound_at for pod in bound)) + timeout:
            placed = f"{len(bound)} of its {gang.size} pods had a node after {timeout:g}s"
            self._give_up(members, gang, "; ".join(filter(None, [placed, _problem_of(members)])))
        elif (
            turn
            and opened
            and others_wait
            and not bound
            and now >= opened + min(timeout, _TURN_SECONDS)
        ):
            self._give_up(members, gang, _problem_of(members) or "none of its pods got a node")
        else:
            self._unplaced += members
            if turn and (opened or all(turn < other for other in self._world.turns)):
                self.steps.open += [pod for pod in members if not pod.opened]

    def _release(self, members: list[Pod]) -> None:
        self.steps.release += [pod for pod in members if pod.unplaced and not pod.terminating]
        for pod in members:
            self.steps.backoffs.pop(pod.plan.stage, None)

    def _delete(self, members: list[Pod], reason: str) -> None:
        self.steps.delete += [(pod, reason) for pod in members if not pod.terminating]

    def _give_up(self, members: list[Pod], gang: Gang, cause: str) -> None:
        self._delete(members, f"its gang could not be placed: {cause}")
        attempts = 1 + self._attempts(gang.stages)
        spread = 1 + zlib.crc32(members[0].uid.encode()) % 100 / 400  # so that rivals part
        delay = min(_FIRST_BACKOFF * 2.0 ** min(attempts, 10), _LONGEST_BACKOFF) * spread
        backoff = Backoff(attempts=attempts, until=timestamp(self._world.now + delay), cause=cause)
        self.steps.backoffs |= dict.fromkeys(gang.stages, backoff)

    def _attempts(self, stages: Iterable[str]) -> int:
        backoffs = filter(None, map(self.steps.backoffs.get, stages))
        return max((each.attempts for each in backoffs), default=0)

    def _is_due(self, pods: _Pods) -> bool:
        backoffs = filter(None, (self.steps.backoffs.get(pod.stage) for pod in pods))
        due = max((parse_timestamp(each.until) for each in backoffs), default=0.0)
        self.steps.retry_at.append(due)
        return self._world.now >= due

    def _group(self, pods: Iterable[PodPlan]) -> Iterator[_Pods]:
        """Each replica, except that the first ones of stages that have none may go together."""
        replicas = defaultdict[str, _Pods](list)
        for pod in pods:
            replicas[pod.replica_id].append(pod)
        if self._settings.gang == "Replica":
            yield from replicas.values()
            return
        going = {pod.uid for pod, _ in self.steps.delete}
        live = [p for p in self._world.pods if p.running and not (p.terminating or p.uid in going)]
        placed = {(pod.plan.pod_set, pod.plan.stage) for pod in live if not pod.unplaced}
        begun = {(pod.plan.pod_set, pod.plan.stage) for pod in live}
        firsts = defaultdict[int, _Pods](list)  # by revision
        for replica in replicas.values():
            if (place := (replica[0].pod_set, replica[0].stage)) in placed:
                yield replica
            elif place not in begun:
                begun.add(place)
                firsts[replica[0].revision_number] += replica
        yield from firsts.values()

    def _next(self, gangs: list[_Pods]) -> _Pods:
        """One that keeps failing must hold up neither another stage nor another revision."""

        def setbacks(gang: _Pods) -> tuple[bool, int]:
            stages = filter(None, (self._before.get(pod.stage) for pod in gang))
            refused = any(each.reason == "Refused" for each in stages)
            return refused, self._attempts(pod.stage for pod in gang)

        first = min(gangs, key=setbacks)
        alike = {
            each[0].revision_number: each for each in gangs[::-1] if each[0].stage == first[0].stage
        }
        return alike[sorted(alike)[setbacks(first)[1] % len(alike)]]

    def _as_gang(self, pods: _Pods) -> _Pods:
        ids, settings = sorted({pod.replica_id for pod in pods}), self._settings
        name = f"{self._pipeline.name[:54].rstrip('-')}-{digest(ids)[:8]}" if ids[1:] else ids[0]
        stages = tuple(dict.fromkeys(pod.stage for pod in pods))
        gang = Gang(name, len(pods), stages, settings.provider, settings.queue)
        return [replace(pod, gang=gang) for pod in pods]


def _problem_of(pods: Iterable[Pod]) -> str:
    return next((f"pod {pod.plan.name}: {pod.problem.message}" for pod in pods if pod.problem), "")
