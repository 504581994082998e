"""The branches on which one request leaves one stage. `branches` has the rules that they keep."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from itertools import combinations
from operator import xor
from typing import Any

from msgspec.structs import replace

from stagewire.errors import UnknownEdge
from stagewire.protocol.lineage import derived, split_of
from stagewire.stage.branches import MOST_MARKS, Branch, Copy, Sibling, union
from stagewire.stage.graph import Graph
from stagewire.stage.skips import SkipPlanner

Counts = tuple[tuple[str, int], ...]  # the stages that are asked on all replicas, and how many

_MOST_DECISIONS = 64


@lru_cache(maxsize=64)
def first_branches(
    graph: Graph, outbound: tuple[str, ...], stages: tuple[str, ...], counts: Counts
) -> Mapping[str, Branch]:
    """Of a request that its caller sends to `stages`. Any other that they name gets no value."""
    if len(stages) > 1 or counts:
        return Fork(graph, None, outbound, Branch(), False).close(stages, Branch(), counts)
    skips = SkipPlanner(graph, graph.caller, outbound).plan(stages)[stages[0]]
    return {stages[0]: Branch(skips=tuple(skips))}


class Fork:
    def __init__(
        self,
        graph: Graph,
        here: str | None,
        outbound: Sequence[str],
        came: Branch,
        is_join: bool,
    ) -> None:
        """`here` is None for the request's caller."""
        self._known = _decisions(graph, here, tuple(outbound), came, is_join)
        self._graph, self._here, self._outbound = graph, here or graph.caller, outbound
        earlier = came.path[: came.path.index(here)] if here in came.path else came.path
        self._came, self._earlier, self._path = came, earlier, (*earlier, here) if here else ()
        self._used: list[str] = []

        def may_come_too(branches: tuple[str, ...]) -> bool:
            return not is_join and any(here in graph.workers_from(b, earlier) for b in branches)

        self._unjoined_at = came.unjoined_at or (self._here if may_come_too(came.live) else "")
        # Where branches meet with no join, only the first passes skips on.
        self._is_spare = came.is_skip and may_come_too(came.ahead)

    def default(self) -> str:
        """Where a result goes if the handler names no stage. Raises UnknownEdge."""
        if (stage := self._known.get("default")) is None:
            stage = self._known["default"] = self._choose_default()
        return str(stage)

    def _choose_default(self) -> str:
        graph, caller = self._graph, self._graph.caller
        stages = list(self._outbound) if self._came.share == 0 else self._ways or [*self._outbound]
        stages = self._to_workers_or_caller(stages)
        if len(stages) > 1:
            others = [stage for stage in stages if stage != caller]
            onward = [stage for stage in others if not graph.leads_back(stage, self._path)]
            loops = [
                stage
                for stage in others
                if graph.is_served(self._here, stage) or stage in self._came.path
            ]
            if len(others) == 1 and loops and not onward:
                raise UnknownEdge(
                    f"the handler's result could be for the caller, {caller}, or for the loop"
                    f" through {loops[0]}; name one with To, or Stage(to=)"
                )
            stages = onward or ([caller] if caller in stages else others)
        if len(stages) != 1:
            advice = f"edges to {', '.join(stages)}; name one with To, or Stage(to=)"
            edges = advice if stages else "no outbound edge; add one, or return None"
            raise UnknownEdge(f"the handler gave a result, and the stage has {edges}")
        return stages[0]

    @property
    def dead_end(self) -> str | None:
        """The stage's only edge beside the one to the caller, if it has no way to the caller."""
        others = [stage for stage in self._outbound if stage != self._graph.caller]
        is_only_other = len(self._outbound) == 2 and len(others) == 1
        return others[0] if is_only_other and not self._reaches_caller(others[0]) else None

    def check_is_open(self, stage: str) -> None:
        """Raises UnknownEdge if a result that is sent to `stage` would not be read."""
        if stage not in self._outbound:
            raise UnknownEdge(
                f"the handler gave a result for {stage!r}, and the stage has edges only to"
                f" {list(self._outbound)}"
            )
        if stage == self._graph.caller and self._here in self._graph.unread:
            raise UnknownEdge(
                f"the handler gave a result for {stage}, whose Caller does not read this edge;"
                f" add {self._here!r} to its `sources`"
            )

    def check_can_ask_all(self, stage: str) -> None:
        """Raises UnknownEdge if no join could tell apart the copies for its replicas."""
        if stage == self._graph.caller:
            raise UnknownEdge(
                f"a result for {stage} goes to its one caller; leave out all_replicas"
            )
        if copy := self._came.copy:
            raise UnknownEdge(
                f"each replica of {copy.stage} has a copy of this request, so it cannot be sent to"
                f" all of {stage}; gather the copies with Stage(join=True) first"
            )

    def open(self, stage: str) -> Branch:
        """For a stream that begins while the handler may yet use other edges."""
        self._used.append(stage)
        came, planner = self._came, self._planner(self._came)
        branch = self._branches(came, {stage: came.share if self._is_only_way else None})[stage]
        # Only the skips that came with the input are certain so far.
        goals = union(came.undecided, (goal for _, goal in planner.new_skips(self._used)))
        return replace(
            branch,
            others=union(self._apart(came.others), self._used[:-1]),
            skips=tuple(skip for skip in branch.skips if skip in came.skips),
            undecided=tuple(goal for goal in goals if planner.leads_to(stage, goal)),
        )

    def close(
        self, stages: Iterable[str], came: Branch, counts: Counts = ()
    ) -> Mapping[str, Branch]:
        """The last message on each edge that needs one, in the order in which to send them.

        `stages` are to get a whole value. `came` is the input as it stood at its end.
        """
        key = tuple(self._used), (stages := tuple(stages)), came, counts
        if (known := self._known.get(key)) is None:
            known = self._close(stages, came, dict(counts)), tuple(self._used)
            if len(self._known) < _MOST_DECISIONS:
                self._known[key] = known
        branches, self._used = known[0], list(known[1])
        return dict(branches)

    def _close(
        self, stages: Iterable[str], came: Branch, counts: Mapping[str, int]
    ) -> dict[str, Branch]:
        if self._is_spare:
            return {}
        self._used = list(union(self._used, stages))
        if came.share and not any(map(self._reaches_caller, self._used)):
            self._used += self._way_back(self._outbound)
        sharers = list(filter(self._reaches_caller, self._used))
        shares = {stage: self._new_id(stage) for stage in sharers[1:] if came.share}
        if sharers:
            shares[sharers[0]] = reduce(xor, shares.values(), came.share or 0)
        # Those with no share go first, while a failure to send them can still reach the caller.
        in_order = sorted(self._used, key=sharers.__contains__)
        return self._branches(came, {stage: shares.get(stage, 0) for stage in in_order}, counts)

    def fail(
        self, streaming: Sequence[str], ended: Collection[str], came: Branch
    ) -> dict[str, Branch]:
        """The same after a failure. The outputs for the stages in `ended` are complete."""
        self._used = [stage for stage in self._used if stage in streaming or stage in ended]
        stages = list(streaming)
        if self._came.share != 0 and not any(map(self._reaches_caller, stages)):
            unused = [stage for stage in self._outbound if stage not in ended]
            tolerant = list(filter(self._leads_to_quorum, unused))
            stages += (
                self._way_back(tolerant) or self._way_back(unused) or self._way_back(self._outbound)
            )
        self._used += [stage for stage in stages if stage not in self._used]
        has_all = self._is_only_way or (len(stages) == 1 and not (streaming or ended))
        share = self._came.share if has_all else None
        branches = self._branches(came, dict.fromkeys(stages, share))
        return {s: branch for s, branch in branches.items() if s in stages or s not in ended}

    @property
    def owes_skips(self) -> bool:
        """Whether a join may be waiting for a skip that is known only when the handler ends."""
        planner = self._planner(self._came)
        is_awaited = bool(self._apart(self._came.undecided) or planner.new_skips(self._used))
        return is_awaited or len(planner.plan(self._used)) > len(self._used)

    @property
    def _is_only_way(self) -> bool:
        return len(self._outbound) == 1

    @cached_property
    def _ways(self) -> list[str]:
        """The outbound edges that can lead to the caller."""
        graph = self._graph
        if self._is_only_way:
            return list(self._outbound)
        ways = [each for each in self._outbound if graph.distance(each, graph.caller) is not None]
        return [each for each in ways if each != graph.caller or self._here not in graph.unread]

    def _reaches_caller(self, stage: str) -> bool:
        return stage in self._ways

    def _leads_to_quorum(self, stage: str) -> bool:
        """Whether a join there can do without this branch, and so must hear of its failure."""
        has_others = self._came.siblings or self._came.copy
        return bool(has_others) and self._graph.leads_to_quorum(self._here, stage, self._path)

    def _to_workers_or_caller(self, stages: list[str]) -> list[str]:
        """Less the other calling stages, unless there are only those."""
        return [s for s in stages if not self._graph.answers_another(self._here, s)] or stages

    def _way_back(self, stages: Sequence[str]) -> list[str]:
        """The one of `stages` that is best for an empty message to the caller, if any is."""
        graph = self._graph
        ways = self._to_workers_or_caller(list(filter(self._reaches_caller, stages)))
        if len(ways) < 2 or graph.caller in ways:
            return [graph.caller] if graph.caller in ways else ways

        def cost(stage: str) -> tuple[bool, int, float]:
            edges = graph.distance(stage, graph.caller, avoiding=[self._here])
            length = math.inf if edges is None else edges
            return graph.leads_back(stage, self._path), -graph.readiness(self._here, stage), length

        return [min(ways, key=cost)]

    def _branches(
        self,
        came: Branch,
        shares: Mapping[str, int | None],
        counts: Mapping[str, int] | None = None,
    ) -> dict[str, Branch]:
        """For the stages in `shares`, and then for those that get a message only for its skips."""
        graph, used = self._graph, self._used
        loads = self._planner(came).plan([*used, *self._owed_by_copy(came)])
        outputs, branches = list(loads), {}
        sent = [
            Sibling(0, self._here, s, shares.get(s) or 0, (counts or {}).get(s, 0)) for s in outputs
        ]
        for stage in (*shares, *outputs[len(used) :]):
            siblings, replies = [each for each in outputs if each != stage], came.replies
            if graph.caller in siblings:
                replies = tuple((dict(replies) | {self._here: self._id_for(graph.caller)}).items())
            others, undecided = union(self._apart(came.others), siblings), came.undecided
            branches[stage] = Branch(
                id=self._id_for(stage) if stage in used else 0,
                share=shares.get(stage, 0),
                hops=came.hops + 1,
                path=self._path,
                others=others,
                live=union(self._apart(came.live), (each for each in siblings if each in used)),
                ahead=union(self._apart(came.ahead), outputs[: outputs.index(stage)]),
                is_skip=stage not in used,
                skips=tuple(loads[stage]),
                undecided=self._apart(undecided),
                may_meet=stage in undecided
                or came.copy is not None
                or any(graph.distance(other, stage) is not None for other in others),
                unjoined_at=self._unjoined_at,
                replies=replies,
                cutoffs=came.cutoffs,
            )
            if came.lineage or self._rivals or counts:
                branches[stage] = self._marked(branches[stage], came, stage, sent)
        return branches

    def _marked(self, branch: Branch, came: Branch, stage: str, sent: list[Sibling]) -> Branch:
        """With what a join needs in order to account for the other parts that are `sent`."""
        rivals = self._rivals.get(stage, ())
        split = split_of(derived(self._new_id(""), *self._came.lineage[-1:]))
        marks = {each: split + index for index, each in enumerate(self._outbound)}
        siblings = (replace(each, mark=marks[each.stage]) for each in sent if each.stage in rivals)
        own, copy = next(each for each in sent if each.stage == stage), came.copy
        if own.count:
            copy = Copy(split_of(derived(marks[stage])), self._here, stage, own.share, own.count)
        return replace(
            branch,
            lineage=(*came.lineage, *[marks[stage]] * bool(rivals))[-MOST_MARKS:],
            siblings=(*came.siblings, *siblings)[-MOST_MARKS:],
            copy=copy,
        )

    @cached_property
    def _rivals(self) -> dict[str, list[str]]:
        """For each outbound edge, the others whose branches can meet its own."""
        reach = {stage: self._graph.reach(stage, self._path) for stage in self._outbound}
        rivals: dict[str, list[str]] = {}
        for one, other in combinations(reach, 2):
            if reach[one] & reach[other]:
                rivals.setdefault(one, []).append(other)
                rivals.setdefault(other, []).append(one)
        return rivals

    def _owed_by_copy(self, came: Branch) -> list[str]:
        """The unused edges on which a copy sends an empty message, as a join counts the copies."""
        if (copy := came.copy) is None:
            return []
        graph, here = self._graph, self._here
        before = self._path[: self._path.index(copy.stage)] if copy.stage in self._path else ()
        laps = {stage for stage in self._outbound if here in graph.workers_from(stage, before)}
        if not laps.isdisjoint(self._used):
            return []
        unused = (
            stage for stage in self._outbound if stage not in {*self._used, *laps, graph.caller}
        )
        return [stage for stage in unused if not graph.answers_another(here, stage)]

    def _planner(self, came: Branch) -> SkipPlanner:
        return SkipPlanner(
            self._graph,
            self._here,
            self._outbound,
            self._path,
            others=self._apart(came.others),
            ahead=self._apart(came.ahead),
            carried=[skip for skip in came.skips if skip[1] != self._here],
            is_final=self._is_last_chance,
        )

    def _apart(self, stages: Iterable[str]) -> tuple[str, ...]:
        """Those that the request has not passed."""
        return tuple(stage for stage in stages if stage not in self._path)

    def _is_last_chance(self, meeting: str) -> bool:
        """False if a loop can bring the request here again before it gets to `meeting`."""
        graph, came = self._graph, self._came
        live = self._apart(came.live) if came.is_skip else self._used
        path = self._earlier if came.is_skip else self._path
        return not any(
            graph.leads_back(stage, path)
            and graph.distance(stage, self._here, avoiding=[meeting]) is not None
            for stage in live
        )

    def _id_for(self, stage: str) -> int:
        return self._came.id if stage == self._used[0] else self._new_id(stage)

    def _new_id(self, stage: str) -> int:
        """The same on each attempt, so that the caller can tell a reply that is sent again."""
        return derived(self._came.id, self._came.hops, self._here, stage)


@lru_cache(maxsize=256)
def _decisions(*_: object) -> dict[object, Any]:
    """Where forks that were made alike keep their results, as most requests take the same route."""
    return {}
