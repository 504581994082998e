"""Moving from one set to another: which sets get work, and how many replicas each one has.

Progress is the least share, over the stages, of the current set's replicas that are proven. The
current set grows a surge ahead of it, and the older sets shrink behind it, down to one replica of
each stage. When it is complete they retire. Rolling takes these steps a few replicas at a time,
and switches the Services at halfway. Lockstep takes one step, and so does a set with a stage that
is asked on all its replicas.

A paused rollout keeps the counts that it has reached. A canary is one that is paused before its
first step: the stable set stays whole, and the current one has its share of the replicas beside it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from stagewire_operator.api.quantities import parse_timestamp
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.graph import graph_of
from stagewire_operator.plan.links import count_links
from stagewire_operator.plan.readiness import awaited_call
from stagewire_operator.plan.replicas import numbers_of
from stagewire_operator.plan.revisions import is_promoted
from stagewire_operator.plan.roles import asked_on_all, roles_in
from stagewire_operator.plan.rolling import bounds
from stagewire_operator.plan.sets import PodSet
from stagewire_operator.plan.world import World

_HALF = Fraction(1, 2)


@dataclass(frozen=True)
class Sets:
    """The role and the replica counts of each live set."""

    current: PodSet  # which follows the spec
    kept: Sequence[PodSet]  # older ones that still serve
    retiring: Sequence[PodSet]  # older ones that only finish what they have
    serving: PodSet  # which the Services lead to
    working: Sequence[PodSet]  # which may take new requests
    counts: Mapping[PodSet, Mapping[str, int]]  # replicas by stage; a shared one is in one set's
    has_served: bool  # whether any set has ever had every stage
    switched_at: float  # when a set last began to retire
    outage: bool  # the older sets must stop before the current one can serve
    is_canary: bool = False  # the current set is one, and the serving set is the stable one

    @property
    def is_splitting(self) -> bool:
        """Whether a canary and the stable set both get requests."""
        return self.is_canary and len(self.working) > 1

    @property
    def all(self) -> list[PodSet]:
        return [self.current, *self.kept, *self.retiring]


def roll_out(
    pipeline: Pipeline, live: Sequence[PodSet], wanted: Mapping[str, int], world: World
) -> Sets:
    """Decide each set's role and size. `live` begins with the current set."""
    return _Rollout(pipeline, live, wanted, world).decide()


def has_outages(pipeline: Pipeline, is_asked_on_all: bool = False) -> bool:
    """Whether an edit can leave a stage with no replica that serves."""
    stages = pipeline.spec.stages
    single = any(
        (stage.autoscale.min if stage.autoscale else stage.replicas) == 1 for stage in stages
    )
    return not _surges(pipeline) and (
        single or is_asked_on_all or pipeline.rollout.strategy == "Lockstep"
    )


def _surges(pipeline: Pipeline) -> bool:
    return bounds(pipeline.rollout, 1)[0] > 0


class _Rollout:
    def __init__(
        self, pipeline: Pipeline, live: Sequence[PodSet], wanted: Mapping[str, int], world: World
    ) -> None:
        self._pipeline, self._wanted, self._world = pipeline, wanted, world
        self._current, *self._older = live
        self._moving = [
            stage
            for stage in wanted
            if not any(self._current.shares(stage, old) for old in self._older)
        ]
        self._whole = asked_on_all(roles_in(pipeline, world)) if self._older else set()
        # A head waits for all its workers. Agents whose secret is lost hear of no change.
        self._in_one_step = (
            pipeline.rollout.strategy == "Lockstep"
            or not self._whole.isdisjoint(self._moving)
            or integration_of(pipeline.spec).head is not None
            or not all(world.has_secret(p.plan.secret) for old in self._older for p in old.pods)
        )
        new = [each for stage in self._moving for each in self._current.live(stage)]
        self._stalled = bool(pipeline.template_faults) or any(each.is_broken for each in new)
        self._progress = self._measure_progress() if self._older else Fraction(1)

    def decide(self) -> Sets:
        current, previous = self._current, self._world.previous
        older = [old for old in self._older if old.name not in previous.retiring_sets]
        has_served = bool(previous.serving_set) or any(map(self._is_complete, [current, *older]))
        stable = next((old for old in older if old.name == previous.serving_set), None)
        rollout = self._pipeline.rollout
        if stable and stable.revisions and rollout.canary and self._is_on_trial(stable):
            return self._canary(stable)
        if rollout.paused and older and has_served:
            return self._paused(older, stable or current)
        if self._pipeline.spec.suspend:
            return self._sets({current: self._wanted}, current, [current], has_served)
        outage = self._progress < 1 and any(map(self._blocks_current, self._older))
        is_aborted = previous.canary and not stable and self._is_complete(current)
        if self._progress == 1 or outage or is_aborted or not has_served:
            older = []
        serving = self._serving(older)
        older.sort(key=lambda old: (old is serving, self._capacity(old)), reverse=True)

        counts = self._old_counts(older)
        kept = list(counts)
        retiring = [old for old in self._older if old not in counts]
        counts[current] = {
            stage: self._new_count(stage, counts, retiring) for stage in self._wanted
        }
        able = [] if self._in_one_step else filter(self._is_complete, [current, *kept])
        sets = self._sets(counts, serving, [serving, *able], has_served)
        return replace(sets, outage=outage and has_served)

    def _is_on_trial(self, stable: PodSet) -> bool:
        """A return to the set that it was taking over from is no canary."""
        revisions = [*self._world.revisions, self._current.revisions[-1]]
        is_newer = self._current.first_revision > stable.first_revision
        return is_newer and not is_promoted(self._pipeline.promoted, revisions)

    def _canary(self, stable: PodSet) -> Sets:
        current, share = self._current, 1 if self._in_one_step else self._pipeline.rollout.share
        few = {stage: math.ceil(share * self._wanted[stage]) for stage in self._moving}
        counts = {
            stable: {
                stage: self._wanted[stage] for stage in self._moving if stage in stable.stages
            },
            current: {**self._wanted, **few},
        }
        working = [stable] * self._is_complete(stable) + [current] * (self._progress > 0)
        return replace(self._sets(counts, stable, working or [stable], True), is_canary=True)

    def _paused(self, older: Sequence[PodSet], serving: PodSet) -> Sets:
        """The oldest set that serves makes up for what is lost, and for a higher count."""
        current, sets = self._current, [*older, self._current]
        counts = {
            each: {
                stage: min(self._wanted[stage], len({r.number for r in each.live(stage)}))
                for stage in self._moving
                if stage in each.stages
            }
            for each in sets
        }
        first = serving if serving in older else max(older, key=self._capacity)
        for stage, have in counts[first].items():
            lacking = self._wanted[stage] - sum(each.get(stage, 0) for each in counts.values())
            counts[first][stage] = max(have + max(lacking, 0), min(self._wanted[stage], 1))
        counts[current] = {**self._wanted, **counts[current]}
        able = [each for each in sets if self._is_complete(each)]
        serving = serving if serving in able else next(iter(able), serving)
        return self._sets(counts, serving, [serving, *able * (not self._in_one_step)], True)

    def _sets(
        self,
        counts: Mapping[PodSet, Mapping[str, int]],
        serving: PodSet,
        working: Sequence[PodSet],
        has_served: bool,
    ) -> Sets:
        """The older sets that have no counts retire."""
        previous, retiring = self._world.previous, [old for old in self._older if old not in counts]
        began = any(old.name not in previous.retiring_sets for old in retiring)
        return Sets(
            current=self._current,
            kept=[each for each in counts if each is not self._current],
            retiring=retiring,
            serving=serving,
            working=list(dict.fromkeys(working)),
            counts=counts,
            has_served=has_served,
            switched_at=self._world.now if began else parse_timestamp(previous.switched_at),
            outage=False,
        )

    def _bounds(self, stage: str) -> tuple[int, int]:
        count = self._wanted[stage]
        surge, unavailable = bounds(self._pipeline.rollout, count)
        return (count if surge else 0, 0) if self._in_one_step else (surge, unavailable)

    def _capacity(self, pod_set: PodSet) -> Fraction:
        """The least share of a stage's replicas that are ready in it."""
        declared = pod_set.revisions[-1].pipeline.spec.stages if pod_set.revisions else []
        removed = {stage.name: min(stage.replicas, 1) for stage in declared}
        counts = {stage: self._wanted.get(stage, removed.get(stage, 1)) for stage in pod_set.stages}
        if pod_set is self._current:  # it may still have pods of a stage that was removed
            counts = {stage.name: self._wanted.get(stage.name, 1) for stage in declared}
        shares = (Fraction(pod_set.ready(stage), count) for stage, count in counts.items() if count)
        return min(shares, default=Fraction(1))

    def _is_complete(self, pod_set: PodSet) -> bool:
        return self._capacity(pod_set) > 0

    def _measure_progress(self) -> Fraction:
        current, world, spec = self._current, self._world, self._pipeline.spec
        proven = {
            stage.name: [each for each in current.live(stage.name) if world.now >= each.proven_at]
            for stage in spec.stages
        }
        pods = {s: [p for each in proven[s] for p in each.pods if p.running] for s in proven}
        linked = all(
            count_links(edge, pods[edge.sender], pods[edge.receiver], world.reports, world.now)[0]
            == len(pods[edge.sender]) * len(pods[edge.receiver])
            for edge in spec.edges
        )
        if not (linked and self._is_complete(current)):
            return Fraction(0)
        shares = [Fraction(1)]
        for stage in self._moving:
            count, have = self._wanted[stage], len({each.number for each in proven[stage]})
            # The rest may need the room that an older set's last replica holds.
            if count and have < max(1, count - self._bounds(stage)[1]):
                shares.append(Fraction(0 if self._in_one_step else have, count))
        return min(shares)

    def _blocks_current(self, old: PodSet) -> bool:
        """Whether its last replica of some stage must stop, for the current set to have one."""
        for stage in filter(old.live, self._wanted.keys() & self._moving):
            count, (surge, unavailable) = self._wanted[stage], self._bounds(stage)
            if count and not surge and (count == 1 or self._in_one_step):
                return True
            is_last = sum(len(each.live(stage)) for each in self._older) == 1
            if is_last and self._has_no_room(stage) and unavailable >= count > 0:
                return True
        return False

    def _has_no_room(self, stage: str) -> bool:
        """Whether no new replica can be scheduled, and none that is stopping will make room."""
        new, pods = self._current.live(stage), self._world.pods
        stopping = any(p.plan.stage == stage and p.terminating and p.running for p in pods)
        return bool(new) and all(each.is_unschedulable for each in new) and not stopping

    def _serving(self, older: Sequence[PodSet]) -> PodSet:
        if self._progress >= _HALF:
            return self._current

        def preference(pod_set: PodSet) -> tuple[bool, ...]:
            capacity = self._capacity(pod_set)
            was_serving = pod_set.name == self._world.previous.serving_set
            return capacity > 0, capacity >= _HALF, was_serving

        return max([*older, self._current], key=preference)

    def _old_counts(self, older: Sequence[PodSet]) -> dict[PodSet, dict[str, int]]:
        """Replica counts for the first old set, and for as many more as the bounds call for."""
        needed = {
            stage: count - self._bounds(stage)[1] - math.floor(self._progress * count)
            for stage, count in self._wanted.items()
        }
        counts: dict[PodSet, dict[str, int]] = {}
        crowded = not self._stalled and any(map(self._has_no_room, self._moving))
        may_keep_more = _surges(self._pipeline) and not (self._in_one_step or crowded)
        for old in older:
            own = [
                stage
                for stage in sorted(old.stages & self._wanted.keys())
                if not any(old.shares(stage, other) for other in [self._current, *counts])
            ]
            helps = self._is_complete(old) and any(needed[stage] > 0 for stage in own)
            if counts and not (helps and may_keep_more):
                continue
            counts[old] = {stage: self._old_count(old, stage, needed[stage]) for stage in own}
            for stage, count in counts[old].items():
                needed[stage] -= min(count, old.ready(stage))
        return counts

    def _old_count(self, old: PodSet, stage: str, needed: int) -> int:
        count, most = self._wanted[stage], len(old.live(stage))
        if stage in self._whole:
            return min(count, max(1, numbers_of(stage, old.live(stage), old.proven_revision)))
        if self._stalled:  # it grows back, as the current set cannot take its place
            most = max(most, count + self._bounds(stage)[0] - len(self._current.live(stage)))
        return min(count, max(1, min(needed, most)))

    def _new_count(
        self, stage: str, old_counts: Mapping[PodSet, Mapping[str, int]], retiring: Sequence[PodSet]
    ) -> int:
        count, surge = self._wanted[stage], self._bounds(stage)[0]
        if stage not in self._moving:
            return count
        have = len({each.number for each in self._current.live(stage)})
        room = count + surge - sum(counts.get(stage, 0) for counts in old_counts.values())
        if surge:
            room = max(room, math.floor(self._progress * count) + surge)
        else:
            room -= sum(len(old.live(stage)) for old in retiring)
        if self._stalled and old_counts and not self._in_one_step:
            room = min(room, 1)
        if old_counts and stage in self._waiting_entries:
            room = 0
        return min(count, max(have, room))

    @cached_property
    def _waiting_entries(self) -> set[str]:
        """Entry stages with no port, which make work at once, whose takers are still loading."""
        current, graph = self._current, graph_of(self._pipeline, self._world)
        loading = {
            stage.name
            for stage in self._pipeline.spec.stages
            if self._wanted.get(stage.name) and not current.ready(stage.name)
            if awaited_call(stage, current.revisions[-1], self._world)
        }
        entries = graph.entries.difference(graph.with_ports)
        return {entry for entry in entries if loading & graph.onward(entry) - {entry}}
