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
from stagewire.stage.graph import Graph, reached_only_by
from stagewire.stage.notes import Missing
from stagewire.stage.serving.late_parts import LateParts

_MOST_CUTOFFS = 32  # a request on a long loop keeps the latest

Slot = Missing  # for one input


class Cut(NamedTuple):
    """A request as it leaves a join with a quorum."""

    branch: Branch
    cutoff: Cutoff
    absorbed: int  # the share of the late parts
    late: LateParts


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

    @property
    def unforeseen(self) -> int:
        """The most answers that can come beside those asked, from copies that nothing has shown."""
        plain = {each.stage for each in self._siblings}
        sources = (stage for stage, replica in self.absent if replica is None)
        return sum(
            max(self._replicas_before(source).values(), default=1) - 1
            for source in sources
            if source not in plain
        )

    def behind_itself(self) -> list[str]:
        """The source of each absent input that cannot be sent until this join has run."""
        if not self.absent or any(self._here in each.path for each in self._came.values()):
            return []
        behind = reached_only_by(self._topology, self._graph.caller, self._here)
        return [source for source, _ in self.absent if source in behind]

    def cut(self, kept: Mapping[Slot, Branch]) -> Cut:
        """Go on with only these inputs."""
        here, branches = self._here, list(kept.values())
        branch, lacking = joined(branches, here), {s for s, _ in {*self.slots} - kept.keys()}
        late = LateParts(self._graph, self._topology.roles, here, branches, lacking)
        laps = [each.id for each in branch.cutoffs if each.join == here]
        marks = tuple(each.mark for each in late.cancelled)
        cutoff = Cutoff(here, derived(here, *laps[-1:]), marks, late.shared)
        absorbed = reduce(xor, (each.share for each in late.cancelled), 0)
        # It starts afresh, so that the caller can tell a second run that had other inputs.
        cutoffs = (*branch.cutoffs, cutoff)[-_MOST_CUTOFFS:]
        share = (branch.share or 0) ^ absorbed
        onward = joined([replace(branch, cutoffs=cutoffs)], here)
        return Cut(replace(onward, id=cutoff.id, hops=0, share=share), cutoff, absorbed, late)

    def _expected(self, source: str) -> int | None:
        """From the parts that are known to be on their way; or else from earlier requests."""
        counts = {each.copy.stage: each.copy.count for each in self._came.values() if each.copy}
        counts |= {each.stage: each.count for each in self._siblings if each.count}
        for stage, count in counts.items():
            if source in self._graph.copied_to(stage):
                return count
        plain = {each.stage for each in self._siblings}
        asked = {stage for _, stage in self._topology.roles.all_replicas} - plain
        found = self._replicas_before(source) if asked and source not in plain else {}
        return next((count for stage, count in found.items() if stage in asked), None)

    def _replicas_before(self, source: str) -> dict[str, int]:
        """Of each stage whose copies would come by that source."""
        copied_to = self._graph.copied_to
        running = (each for each in self._topology.replicas if each.count)
        return {each.stage: each.count for each in running if source in copied_to(each.stage)}

    @cached_property
    def _siblings(self) -> tuple[Sibling, ...]:
        return union(*(each.siblings for each in self._came.values()))
