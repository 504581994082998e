"""How a request divides into branches, and how its caller and its joins know that none is missing.

Every message of a request belongs to a branch. Two rules account for all of them:

- Shares, for the caller. A request starts with the share WHOLE. A stage splits its input's share
  among those of its outputs that can reach the caller, so that their XOR is the input's. A join
  XORs its inputs' shares. The request has ended once the shares of its replies XOR to WHOLE. A
  stage that has no output for the caller sends its share back in an empty message.
- Skips, for joins. A join hears of each of its sources: by a message from it, or by a skip that
  another message carries. `skips` explains those.

A generator that could use several edges does not know the split, or its skips, until it ends. Its
streams begin with no share, and each gets its own in a last, empty chunk.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from operator import xor
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from stagewire.errors import UnknownEdge
from stagewire.protocol.parts import WHOLE
from stagewire.stage.graph import Graph
from stagewire.stage.skips import Skip, SkipPlanner

T = TypeVar("T")

_MOST_DECISIONS = 64


class Branch(msgspec.Struct, frozen=True, omit_defaults=True):
    """Other branches are named by the stage that each was sent to when it parted from this one."""

    id: int = 0  # a stage's first output keeps its input's
    share: int | None = WHOLE  # None until its stream ends
    hops: int = 0
    path: tuple[str, ...] = ()  # the stages that it has passed, less any finished laps of a loop
    others: tuple[str, ...] = ()  # all the other branches
    live: tuple[str, ...] = ()  # those that do more than carry skips
    ahead: tuple[str, ...] = ()  # those that were sent before this one; live ones are sent first
    is_skip: bool = False  # it is an empty message that only carries skips
    skips: tuple[Skip, ...] = ()
    undecided: tuple[str, ...] = ()  # the stages for which its stream's end may bring more skips
    may_meet: bool = False  # another branch can come to the stage that it is sent to
    unjoined_at: str = ""  # a stage with no `join`, which another branch may have passed too
    replies: tuple[
        tuple[str, int], ...
    ] = ()  # each stage that has replied, and its latest one's id

    def skipped(self, stage: str) -> set[str]:
        """The sources of `stage` that it says will send nothing."""
        return {sender for sender, receiver in self.skips if receiver == stage}


@lru_cache(maxsize=64)
def first_branch(graph: Graph, outbound: tuple[str, ...], stage: str) -> Branch:
    """Of a request that its caller sends to `stage`, and on none of its other edges."""
    return Branch(skips=tuple(SkipPlanner(graph, graph.caller, outbound).plan([stage])[stage]))


def joined(branches: Sequence[Branch], here: str) -> Branch:
    """The inputs of a join as one. Among the other branches, it stands where the foremost did."""
    if len(branches) == 1:
        return branches[0]
    shares = [each.share for each in branches]
    path = _union(*(each.path for each in branches))
    foremost = min(branches, key=lambda each: len({*each.ahead} & {*path, here} - {*each.path}))
    return Branch(
        id=min((each.id for each in branches if not each.is_skip), default=0),
        share=None if None in shares else reduce(xor, filter(None, shares), 0),
        hops=max(each.hops for each in branches),
        path=path,
        others=_union(*(each.others for each in branches)),
        live=_union(*(each.live for each in branches)),
        ahead=foremost.ahead,
        is_skip=all(each.is_skip for each in branches),
        skips=_union(*(each.skips for each in branches)),
        undecided=_union(*(each.undecided for each in branches)),
        replies=tuple(dict(reply for each in branches for reply in each.replies).items()),
    )


class Fork:
    """The branches on which one request leaves one stage."""

    def __init__(
        self,
        graph: Graph,
        here: str,
        outbound: Sequence[str],
        came: Branch,
        is_join: bool,
    ) -> None:
        self._known = _decisions(graph, here, tuple(outbound), came, is_join)
        self._graph, self._here, self._outbound, self._came = graph, here, outbound, came
        earlier = came.path[: came.path.index(here)] if here in came.path else came.path
        self._earlier, self._path = earlier, (*earlier, here)
        self._used: list[str] = []

        def may_come_too(branches: tuple[str, ...]) -> bool:
            return not is_join and any(here in graph.workers_from(b, earlier) for b in branches)

        self._unjoined_at = came.unjoined_at or (here if may_come_too(came.live) else "")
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

    def open(self, stage: str) -> Branch:
        """For a stream that begins while the handler may yet use other edges."""
        self._used.append(stage)
        came, planner = self._came, self._planner(self._came)
        branch = self._branches(came, {stage: came.share if self._is_only_way else None})[stage]
        # Only the skips that came with the input are certain so far.
        goals = _union(came.undecided, (goal for _, goal in planner.new_skips(self._used)))
        return replace(
            branch,
            others=_union(self._apart(came.others), self._used[:-1]),
            skips=tuple(skip for skip in branch.skips if skip in came.skips),
            undecided=tuple(goal for goal in goals if planner.leads_to(stage, goal)),
        )

    def close(self, stages: Iterable[str], came: Branch) -> Mapping[str, Branch]:
        """The last message on each edge that needs one, in the order in which to send them.

        `stages` are to get a whole value. `came` is the input as it stood at its end.
        """
        key = tuple(self._used), (stages := tuple(stages)), came
        if (known := self._known.get(key)) is None:
            known = self._close(stages, came), tuple(self._used)
            if len(self._known) < _MOST_DECISIONS:
                self._known[key] = known
        branches, self._used = known[0], list(known[1])
        return dict(branches)

    def _close(self, stages: Iterable[str], came: Branch) -> dict[str, Branch]:
        if self._is_spare:
            return {}
        self._used += [stage for stage in stages if stage not in self._used]
        if came.share and not any(map(self._reaches_caller, self._used)):
            self._used += self._way_back(self._outbound)
        sharers = list(filter(self._reaches_caller, self._used))
        shares = {stage: self._new_id(stage) for stage in sharers[1:] if came.share}
        if sharers:
            shares[sharers[0]] = reduce(xor, shares.values(), came.share or 0)
        # Those with no share go first, while a failure to send them can still reach the caller.
        in_order = sorted(self._used, key=sharers.__contains__)
        return self._branches(came, {stage: shares.get(stage, 0) for stage in in_order})

    def fail(
        self, streaming: Sequence[str], ended: Collection[str], came: Branch
    ) -> dict[str, Branch]:
        """The same after a failure. The outputs for the stages in `ended` are complete."""
        self._used = [stage for stage in self._used if stage in streaming or stage in ended]
        stages = list(streaming)
        if self._came.share != 0 and not any(map(self._reaches_caller, stages)):
            unused = [stage for stage in self._outbound if stage not in ended]
            stages += self._way_back(unused) or self._way_back(self._outbound)
        self._used += [stage for stage in stages if stage not in self._used]
        share = self._came.share if self._is_only_way else None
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

    def _branches(self, came: Branch, shares: Mapping[str, int | None]) -> dict[str, Branch]:
        """For the stages in `shares`, and then for those that get a message only for its skips."""
        graph, used = self._graph, self._used
        loads = self._planner(came).plan(used)
        outputs, branches = list(loads), {}
        for stage in (*shares, *outputs[len(used) :]):
            siblings, replies = [each for each in outputs if each != stage], came.replies
            if graph.caller in siblings:
                replies = tuple((dict(replies) | {self._here: self._id_for(graph.caller)}).items())
            others, undecided = _union(self._apart(came.others), siblings), came.undecided
            branches[stage] = Branch(
                id=self._id_for(stage) if stage in used else 0,
                share=shares.get(stage, 0),
                hops=came.hops + 1,
                path=self._path,
                others=others,
                live=_union(self._apart(came.live), (each for each in siblings if each in used)),
                ahead=_union(self._apart(came.ahead), outputs[: outputs.index(stage)]),
                is_skip=stage not in used,
                skips=tuple(loads[stage]),
                undecided=self._apart(undecided),
                may_meet=stage in undecided
                or any(graph.distance(other, stage) is not None for other in others),
                unjoined_at=self._unjoined_at,
                replies=replies,
            )
        return branches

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
        name = f"{self._came.id} {self._came.hops} {self._here} {stage}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest(), "big")


@lru_cache(maxsize=256)
def _decisions(*_: object) -> dict[object, Any]:
    """Where forks that were made alike keep their results, as most requests take the same route."""
    return {}


def _union(*groups: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(each for group in groups for each in group))
