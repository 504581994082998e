"""A canary's share of the requests, and how its results compare with the stable revision's.

An entry stage that both sets share deals its offers between them by weight. Otherwise a Service
spreads connections over the entry pods of both, so the share follows from their numbers.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec.structs import replace

from stagewire.protocol.control import Routes
from stagewire.protocol.figures import LATENCY_BOUNDS, RequestFigures
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.api.status import CanaryStatus, Outcomes, StageComparison
from stagewire_operator.plan.graph import graph_of
from stagewire_operator.plan.rollout import Sets
from stagewire_operator.plan.world import World


def with_shares(routes: Mapping[str, Routes], sets: Sets, share: float) -> dict[str, Routes]:
    result = dict(routes)
    if not sets.is_splitting:
        return result
    entries = _shared(sets)
    shared = (pod for pod in sets.current.pods if pod.plan.stage in entries)
    for uid in (pod.uid for pod in shared if pod.uid in routes):
        outbound = {
            stage: replace(each, shares=_shares(each.revisions, canary, share), canary=canary)
            for stage, each in routes[uid].outbound.items()
            for canary in [f"{sets.current.name}/{sets.current.revisions[-1].hashes.get(stage)}"]
        }
        result[uid] = replace(routes[uid], outbound=outbound)
    return result


def _shared(sets: Sets) -> set[str]:
    return {stage for stage in sets.current.stages if sets.current.shares(stage, sets.serving)}


def _shares(revisions: Mapping[str, Sequence[str]], canary: str, share: float) -> dict[str, float]:
    """A set that has two revisions divides its share by their numbers of pods."""
    is_new = {name: name == canary for name in revisions}
    pods = Counter(is_new[name] for name, uids in revisions.items() for _ in uids)
    return {
        name: (share if is_new[name] else 1 - share) * len(uids) / pods[is_new[name]]
        for name, uids in revisions.items()
    }


def canary_status(
    pipeline: Pipeline, sets: Sets, world: World, stages: Sequence[StageComparison]
) -> CanaryStatus | None:
    if not sets.is_canary:
        return None
    share = float(sets.current in sets.working)
    if sets.is_splitting and _shared(sets):
        share = pipeline.rollout.share
    elif sets.is_splitting:
        entries = graph_of(pipeline, world).entries or sets.current.stages
        new, old = (sum(map(each.ready, entries)) for each in (sets.current, sets.serving))
        share = new / max(new + old, 1)
    return CanaryStatus(
        stable_revision=sets.serving.revisions[-1].number, share=f"{share:.0%}", stages=list(stages)
    )


@dataclass
class _Totals:
    requests: int = 0
    errors: int = 0
    cancelled: int = 0
    seconds: float = 0.0
    latencies: Counter[int] = field(default_factory=Counter)  # by bucket

    def add(self, now: RequestFigures, before: RequestFigures) -> None:
        if now.requests < before.requests:  # its agent has restarted
            before = RequestFigures()
        self.requests += now.requests - before.requests
        self.errors += max(now.errors - before.errors, 0)
        self.cancelled += max(now.cancelled - before.cancelled, 0)
        self.seconds += max(now.handler_seconds.sum - before.handler_seconds.sum, 0)
        earlier = Counter(dict(enumerate(before.handler_seconds.counts)))
        self.latencies += Counter(dict(enumerate(now.handler_seconds.counts))) - earlier

    def outcomes(self, load: int) -> Outcomes:
        found = Outcomes(
            requests=self.requests, errors=self.errors, cancelled=self.cancelled, unfinished=load
        )
        if not (calls := self.latencies.total()):
            return found
        within = accumulate(self.latencies[bucket] for bucket in range(len(LATENCY_BOUNDS)))
        met = (b for b, count in zip(LATENCY_BOUNDS, within, strict=True) if count >= 0.95 * calls)
        p95 = next(map(_duration, met), f"over {_duration(LATENCY_BOUNDS[-1])}")
        return replace(found, mean_latency=_duration(self.seconds / calls), p95_latency=p95)


class Comparison:
    """Adds up what both sets' pods have done since the canary began, or the operator did."""

    def __init__(self) -> None:
        self._canary = ""
        self._last: dict[str, RequestFigures] = {}  # by pod UID
        self._totals = defaultdict[tuple[str, bool], _Totals](_Totals)  # by stage, and if new

    def update(self, sets: Sets, world: World) -> list[StageComparison]:
        if not sets.is_canary or sets.current.name != self._canary:
            self._canary, self._last = "", {}
            self._totals.clear()
        if sets.is_canary and sets.current in sets.working:
            self._canary = sets.current.name
        shared, loads = _shared(sets), Counter[tuple[str, bool]]()
        for pod_set in (sets.current, sets.serving) if self._canary else ():
            own = (pod for pod in pod_set.pods if pod.plan.stage not in shared)
            for pod in (pod for pod in own if pod.uid in world.heartbeats):
                now = world.heartbeats[pod.uid].figures.requests
                totals = self._totals[pod.plan.stage, pod_set is sets.current]
                totals.add(now, self._last.get(pod.uid, now))
                self._last[pod.uid] = now
                loads[pod.plan.stage, pod_set is sets.current] += world.heartbeats[
                    pod.uid
                ].figures.load
        busy = {stage for (stage, _), totals in self._totals.items() if totals.requests}
        return [
            StageComparison(
                name=stage,
                stable=self._totals[stage, False].outcomes(loads[stage, False]),
                canary=self._totals[stage, True].outcomes(loads[stage, True]),
            )
            for stage in sorted(busy)
        ]


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g}ms" if seconds < 0.9995 else f"{seconds:.3g}s"
