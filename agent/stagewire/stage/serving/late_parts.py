"""What becomes of the parts of a request that a join has gone on without. It does no I/O.

Most are cancelled, and the join takes their shares. One is passed over, and runs on, if another
answer needs it. If only other quorums do, its caller cancels it once all have passed it over.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagewire.protocol.lineage import Shared
from stagewire.protocol.local import EdgeRoles
from stagewire.stage.branches import Branch, Sibling, joined
from stagewire.stage.graph import Graph


class _Route(NamedTuple):
    """Where a part can go, other than to this join and the stages after it."""

    stages: set[str]
    wanted_by: set[str]  # the first join on each of its other ways to the caller
    must_run: bool  # whatever those do


class LateParts:
    def __init__(
        self, graph: Graph, roles: EdgeRoles, here: str, kept: Sequence[Branch], lacking: set[str]
    ) -> None:
        """`kept` are the join's inputs, and `lacking` the sources of those that it has not."""
        self._graph, self._here, self._kept, self._lacking = graph, here, kept, lacking
        self._joins = {stage for _, stage in roles.joins}
        branch, copies = joined(kept, here), _absent_copies(kept)
        parts = list(filter(self._feeds, (*branch.siblings, *copies)))
        copied = {each.stage for each in copies} | {each.stage for each in parts if each.count}
        routes = {
            kind: self._route_of(part, part.stage in copied)
            for kind, part in {_kind(each): each for each in parts}.items()
        }
        staying = {kind for kind, each in routes.items() if each.wanted_by or each.must_run}
        needed = {stage for kind in staying for stage in routes[kind].stages}
        if any(routes[kind].stages & needed for kind in routes.keys() - staying):
            staying = set(routes)  # an earlier join mixes the two
        cancelled = [routes[kind] for kind in routes.keys() - staying]
        quorums = {stage for _, stage in roles.quorums}

        self.cancelled = [each for each in parts if _kind(each) not in staying]
        self.passed_over = tuple(sorted(each.mark for each in parts if _kind(each) in staying))
        self.shared = tuple(
            Shared(each.mark, each.share, tuple(sorted({here, *route.wanted_by})))
            for each in parts
            if (route := routes[_kind(each)]).wanted_by and not route.must_run
            if route.wanted_by <= quorums
        )
        senders = {here, *branch.path, *(each.sender for each in parts)}
        self.stages = tuple(sorted(senders.union(*(each.stages for each in cancelled))))

    def _route_of(self, part: Sibling, is_copied: bool) -> _Route:
        graph, before = self._graph, self._before(part)
        stages = graph.workers_from(part.stage, (*before, self._here))
        exits = {stage for stage in stages if self._here not in graph.reach(stage, before)}
        answering = {stage for stage in exits if graph.distance(stage, graph.caller) is not None}
        joins = answering & self._joins
        if graph.distance(self._here, graph.caller) is None:
            return _Route(stages, set(), must_run=bool(part.share or joins))
        nearer = graph.workers_from(part.stage, (*before, self._here, *joins))
        wanted_by = joins & {to for stage in nearer for to in graph.next_workers(stage)}
        # What leaves from a source that is late is late too, and so is all of a replica's copy.
        forks = set() if is_copied else stages - exits - self._lacking
        has_own_answer = any(answering.intersection(graph.next_workers(each)) for each in forks)
        is_mixed = bool(wanted_by and self._joins & stages - exits)  # by an earlier join
        return _Route(stages, wanted_by, must_run=has_own_answer or is_mixed)

    def _before(self, part: Sibling) -> tuple[str, ...]:
        """The stages that the request had passed when that part left it."""
        path = next((each.path for each in self._kept if part.sender in each.path), None)
        return path[: path.index(part.sender) + 1] if path else ()

    def _feeds(self, part: Sibling) -> bool:
        if part.stage == self._here:
            return part.sender in self._lacking
        workers = self._graph.workers_from(part.stage, self._before(part))
        return not self._lacking.isdisjoint(workers)


def _kind(part: Sibling) -> tuple[str, str, bool]:
    """The same for the parts that have the same route, as a stage's copies do."""
    return part.sender, part.stage, part.share > 0


def _absent_copies(branches: Sequence[Branch]) -> list[Sibling]:
    """The copies from which none of these descends, where others of their kind have come."""
    came = {mark for each in branches for mark in each.marks}
    kinds = {each.copy.split: each.copy for each in branches if each.copy}
    return [
        copy.part_of(replica)
        for copy in kinds.values()
        for replica in range(copy.count)
        if copy.split + replica not in came
    ]
