"""What a join has of one request, what it lacks, and how it goes on without. It does no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce
from operator import xor
from typing import NamedTuple

from msgspec.structs import replace

from stagewire.protocol.lineage import Cutoff, derived
from stagewire.protocol.local import Topology
from stagewire.stage.branches import Branch, Sibling, joined, union
from stagewire.stage.graph import Graph
from stagewire.stage.notes import Missing

_MOST_CUTOFFS = 32  # a request on a long loop keeps the latest

Slot = Missing  # for one input


class Cut(NamedTuple):
    """A request as it leaves a join with a quorum."""

    branch: Branch
    cutoff: Cutoff
    absorbed: int  # the share of the late parts
    passed_over: tuple[int, ...]  # these two as in LateWork
    stages: tuple[str, ...]


def slot_of(source: str, branch: Branch) -> Slot:
    return source, branch.copy.replica if branch.copy else None


class Tally:
    def __init__(
        self,
        graph: Graph,
        topology: Topology,
        here: str,
        sources: Sequence[str],
        came: Mapping[Slot, Branch],
        skipped: Iterable[str] = (),
    ) -> None:
        """`skipped` are sources that a lead has named."""
        self._graph, self._topology, self._here, self._came = graph, topology, here, came
        skipped = {*skipped}.union(*(each.skipped(here) for each in came.values()))
        counts = {source: branch.copy and branch.copy.count for (source, _), branch in came.items()}
        # For each source, how many copies it sends; None if it sends one input, or nothing.
        self.counts = {
            source: counts[source]
            if source in counts
            else None
            if source in skipped
            else self._expected(source)
            for source in sources
        }
        self.slots: list[Slot] = [
            (source, replica)
            for source, count in self.counts.items()
            if source in counts or source not in skipped
            for replica in (range(count) if count else (None,))
        ]
        self.absent = [slot for slot in self.slots if slot not in came]

    @property
    def awaited(self) -> Counter[str]:
        """By source, how many inputs are still to come."""
        return Counter(source for source, _ in self.absent)

    def asked(self) -> list[Slot]:
        """Those that can answer: not the ones that only say that their way was not taken."""
        return [
            slot for slot in self.slots if slot not in self._came or not self._came[slot].is_skip
        ]

    def cut(self, kept: Mapping[Slot, Branch]) -> Cut:
        """Go on with only these inputs."""
        here, branches = self._here, list(kept.values())
        branch, lacking = joined(branches, here), {s for s, _ in {*self.slots} - kept.keys()}
        parts = [
            each
            for each in (*branch.siblings, *_absent_copies(branches))
            if self._feeds(each, lacking)
        ]
        late = self._to_cancel(parts)
        laps = [each.id for each in branch.cutoffs if each.join == here]
        cutoff = Cutoff(here, derived(here, *laps[-1:]), tuple(each.mark for each in late))
        absorbed = reduce(xor, (each.share for each in late), 0)
        stages = {here, *branch.path, *(each.sender for each in parts)}
        for each in {(each.sender, each.stage): each for each in late}.values():
            stages.update(stage for stage in self._way_of(each) if self._leads_here(stage, each))
        # It starts afresh, so that the caller can tell a second run that had other inputs.
        cutoffs = (*branch.cutoffs, cutoff)[-_MOST_CUTOFFS:]
        share = (branch.share or 0) ^ absorbed
        branch = replace(
            joined([replace(branch, cutoffs=cutoffs)], here), id=cutoff.id, hops=0, share=share
        )
        passed_over = tuple(sorted({each.mark for each in parts} - {*cutoff.late}))
        return Cut(branch, cutoff, absorbed, passed_over, tuple(sorted(stages)))

    def _expected(self, source: str) -> int | None:
        """From the parts that are known to be on their way; or else from earlier requests."""
        counts = {each.copy.stage: each.copy.count for each in self._came.values() if each.copy}
        counts |= {each.stage: each.count for each in self._siblings if each.count}
        for stage, count in counts.items():
            if source in self._graph.copied_to(stage):
                return count
        if any(each.stage == source for each in self._siblings):
            return None
        was_asked = any(stage == source for _, stage in self._topology.roles.all_replicas)
        found = (each.count for each in self._topology.replicas if each.stage == source)
        return next(found, None) if was_asked else None

    @cached_property
    def _siblings(self) -> tuple[Sibling, ...]:
        return union(*(each.siblings for each in self._came.values()))

    def _before(self, part: Sibling) -> tuple[str, ...]:
        """The stages that the request had passed when that part left it."""
        paths = (each.path for each in self._came.values() if part.sender in each.path)
        path = next(paths, None)
        return path[: path.index(part.sender) + 1] if path else ()

    def _leads_here(self, stage: str, part: Sibling) -> bool:
        return self._here in self._graph.reach(stage, self._before(part))

    def _feeds(self, part: Sibling, sources: set[str]) -> bool:
        if part.stage == self._here:
            return part.sender in sources
        return not sources.isdisjoint(self._graph.workers_from(part.stage, self._before(part)))

    def _to_cancel(self, parts: list[Sibling]) -> list[Sibling]:
        """Not those that have another answer to give, nor any if an earlier join mixes the two."""
        kinds = {(each.sender, each.stage, each.share > 0): each for each in parts}
        staying = {kind for kind, each in kinds.items() if self._has_own_way(each)}
        ways: dict[bool, set[str]] = {True: set(), False: set()}
        for kind, each in kinds.items():
            ways[kind in staying] |= self._way_of(each)
        if ways[True] & ways[False]:
            return []
        return [each for each in parts if (each.sender, each.stage, each.share > 0) not in staying]

    def _way_of(self, part: Sibling) -> set[str]:
        """The workers that it can pass, other than this join and those after it."""
        return self._graph.workers_from(part.stage, (*self._before(part), self._here))

    def _has_own_way(self, part: Sibling) -> bool:
        """Whether it can answer the caller by a stage that does not lead to this join."""
        graph = self._graph
        if graph.distance(self._here, graph.caller) is None:
            return part.share > 0
        return any(
            not self._leads_here(stage, part) and graph.distance(stage, graph.caller) is not None
            for stage in self._way_of(part)
        )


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
