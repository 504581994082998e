"""Where requests enter a pipeline, and which stages they can pass more than once.

A manifest does not say who makes requests. A stage that nothing sends to must. In a cycle, such as
front -> worker -> front, it is the one that serves a port or does not ask for offers. The edge back
to it ends a request, so that cycle is no loop. Where that is not clear, the cycle has no entry, and
all of it counts as a loop.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from stagewire_operator.api.spec import Pipeline
from stagewire_operator.plan.readiness import takers
from stagewire_operator.plan.world import World

Pair = tuple[str, str]  # an edge's sender and receiver


@dataclass(frozen=True)
class Graph:
    stages: Collection[str]
    edges: Collection[Pair]
    with_ports: Collection[str]
    takers: Collection[str]  # those that ask for offers

    @cached_property
    def entries(self) -> set[str]:
        reach = _reach(self.stages, self.edges)
        found: set[str] = set()
        for stage in self.stages:
            sources = {stage, *(other for other in self.stages if stage in reach[other])}
            if sources == {stage}:
                found.add(stage)
            elif sources <= reach[stage]:  # a cycle that nothing else sends to
                found |= self._entries_among(sources)
        return found

    @cached_property
    def shareable_entries(self) -> set[str]:
        """The entries, if every request leaves its entry once, and for the same stage."""
        senders = {entry for entry in self.entries if self.receivers(entry)}
        first = set().union(*map(self.receivers, senders))
        reached = senders.union(*(self._onward[entry] for entry in senders))
        covered = all(sender in reached for sender, _ in self.edges)
        return senders if covered and len(first) == 1 and first.isdisjoint(senders) else set()

    def is_on_loop(self, stage: str) -> bool:
        return stage in self.onward(stage)

    def onward(self, stage: str) -> set[str]:
        """The stages that one request can reach from it."""
        return self._onward.get(stage, set())

    def is_upstream(self, stage: str, of: str) -> bool:
        """Whether requests go from `stage` to `of`, and never the other way."""
        return of in self.onward(stage) and stage not in self.onward(of)

    @cached_property
    def _onward(self) -> Mapping[str, set[str]]:
        edges = [(a, b) for a, b in self.edges if a == b or b not in self.entries]
        return _reach(self.stages, edges)

    def receivers(self, stage: str) -> frozenset[str]:
        return frozenset(receiver for sender, receiver in self.edges if sender == stage)

    def _entries_among(self, cycle: set[str]) -> set[str]:
        callers, servers = cycle.difference(self.takers), cycle.intersection(self.with_ports)
        fronts = callers & servers
        if fronts and not any(self.receivers(front) & fronts for front in fronts):
            return fronts
        candidates = fronts or callers or servers
        return candidates if len(set(map(self.receivers, candidates))) == 1 else set()


def graph_of(pipeline: Pipeline, world: World) -> Graph:
    stages = pipeline.spec.stages
    # A stage that is scaled to zero for want of work cannot show that it asks for it.
    waking = {s.name for s in stages if s.autoscale and not s.autoscale.min and not s.ports}
    return Graph(
        stages=[stage.name for stage in stages],
        edges=[(edge.sender, edge.receiver) for edge in pipeline.spec.edges],
        with_ports=[stage.name for stage in stages if stage.ports],
        takers=takers(world) | waking,
    )


def _reach(stages: Iterable[str], edges: Collection[Pair]) -> dict[str, set[str]]:
    """By stage, those at the end of a path of one edge or more."""
    reach = {stage: {b for a, b in edges if a == stage} for stage in stages}
    for via in reach:
        for reached in reach.values():
            if via in reached:
                reached |= reach[via]
    return reach
