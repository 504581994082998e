"""How a join learns that one of its sources will send nothing for a request.

The edges that a handler leaves unused are followed on the graph, with no message, through every
stage that no branch of the request can reach. Where they enter a stage that a branch can reach,
that edge is a *skip*: a join there must not wait for it. One branch that can reach that stage
carries the skip in its note, and each stage on the way hands it to one of its outputs.

If no output leads there, and an earlier branch still may, an empty message is sent to carry it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from stagewire.stage.graph import Graph

Skip = tuple[str, str]  # an edge's sender and receiver


@dataclass(frozen=True)
class SkipPlanner:
    """For one request at one stage. Branches are named by the stage that they were sent to."""

    graph: Graph
    here: str
    outbound: Sequence[str]
    path: Collection[str] = ()
    others: Sequence[str] = ()  # the request's other branches
    ahead: Sequence[str] = ()  # those of them that were sent first
    carried: Sequence[Skip] = ()  # by the input
    is_final: Callable[[str], bool] = lambda _: True  # False if a later lap may send to that stage

    def plan(self, used: Sequence[str]) -> dict[str, list[Skip]]:
        """The skips that each output carries. Stages beyond `used` get an empty message."""
        empties: list[str] = []
        while True:
            loads: dict[str, list[Skip]] = {stage: [] for stage in (*used, *empties)}
            for skip in self._carried_on(used, empties) + self.new_skips([*loads]):
                if (carrier := self._carrier(skip[1], used, empties)) is None:
                    continue
                if carrier not in loads:
                    empties.append(carrier)
                    break
                loads[carrier].append(skip)
            else:
                return loads

    def new_skips(self, outputs: Sequence[str]) -> list[Skip]:
        """Those that arise here if only `outputs` get a message."""
        unused = self._unused(outputs)
        if unused and not any(map(self.graph.may_call, (*self.others, *outputs))):  # no loop's
            unused = [stage for stage in unused if not self.graph.may_call(stage)]
        skips = self._follow([(self.here, stage) for stage in unused], outputs)
        return [skip for skip in skips if self.is_final(skip[1])]

    def leads_to(self, stage: str, goal: str) -> bool:
        """Whether a branch that is sent to `stage` can reach `goal`, on this lap or a later one."""
        return goal in self._reach([stage]) or self._loops_to(stage, goal)

    def _carried_on(self, used: Sequence[str], empties: Sequence[str]) -> list[Skip]:
        kept = [skip for skip in self.carried if any(self.leads_to(s, skip[1]) for s in used)]
        rest = [skip for skip in self.carried if skip not in kept]
        return kept + self._follow(rest, [*used, *empties])

    def _follow(self, edges: list[Skip], outputs: Sequence[str]) -> list[Skip]:
        """From edges that carry nothing, to the first stages that a branch can reach."""
        if not edges:
            return []
        reached, skips = self._reach([*self.others, *outputs]), []
        passed = {*self.path, self.graph.caller}
        while edges:
            sender, stage = edges.pop(0)
            if stage in reached:
                skips.append((sender, stage))
            elif stage not in passed:
                passed.add(stage)
                edges += [(stage, onward) for onward in self.graph.next_workers(stage)]
        return skips

    def _carrier(self, goal: str, used: Sequence[str], empties: Sequence[str]) -> str | None:
        for stage in used:
            if self.leads_to(stage, goal):
                return stage
        # A stage with no `join` drops an empty message if a branch that is ahead may come too.
        shared = self._reach(self.ahead) - {goal}
        unused = self._unused([*used, *empties])
        ways = [stage for stage in (*empties, *unused) if goal in self._reach([stage])]
        lengths = {stage: self.graph.distance(stage, goal, shared | {*self.path}) for stage in ways}
        return min(
            ways,
            key=lambda stage: (lengths[stage] is None, stage in unused, lengths[stage] or 0),
            default=None,
        )

    def _unused(self, outputs: Sequence[str]) -> list[str]:
        unused = (stage for stage in self.outbound if stage not in outputs)
        return [stage for stage in unused if not self.graph.answers_another(self.here, stage)]

    def _loops_to(self, stage: str, goal: str) -> bool:
        graph = self.graph
        return graph.leads_back(stage, self.path) and graph.distance(stage, goal) is not None

    def _reach(self, branches: Iterable[str]) -> set[str]:
        return {stage for each in branches for stage in self.graph.workers_from(each, self.path)}
