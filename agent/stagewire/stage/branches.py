"""How a request divides into branches, and how its caller and its joins know that none is missing.

Every message of a request belongs to a branch. Two rules account for all of them:

- Shares, for the caller. A request starts with the share WHOLE. A stage splits its input's share
  among those of its outputs that can reach the caller, so that their XOR is the input's. A join
  XORs its inputs' shares. The request has ended once the shares of its replies XOR to WHOLE. A
  stage that has no output for the caller sends its share back in an empty message.
- Skips, for joins. Where an unused edge leads to a stage that another branch can reach too, a skip
  is sent on it: an empty message with no share. So a join hears from each of its sources.

A generator that could use several edges does not know the split until it ends. Its streams begin
with no share, and each gets its own in a last, empty chunk.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, reduce
from operator import xor

import msgspec
from msgspec.structs import replace

from stagewire.errors import UnknownEdge
from stagewire.stage.graph import Graph

WHOLE = 1


class Branch(msgspec.Struct, frozen=True, omit_defaults=True):
    """Other branches are named by the stage that each was sent to when it parted from this one."""

    id: int = 0  # a stage's first output keeps its input's
    share: int | None = WHOLE  # None until its stream ends
    hops: int = 0
    path: tuple[str, ...] = ()  # the stages that it has passed, less any finished laps of a loop
    others: tuple[str, ...] = ()  # all the other branches, skips included
    live: tuple[str, ...] = ()  # those that are no skips
    ahead: tuple[str, ...] = ()  # those that were sent before this one; skips are sent last
    is_skip: bool = False
    unjoined_at: str = ""  # a stage with no `join`, which another branch may have passed too
    replies: dict[str, int] = msgspec.field(default_factory=dict)  # by stage, its latest one's id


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
        replies={stage: id_ for each in branches for stage, id_ in each.replies.items()},
    )


class Fork:
    """The branches on which one request leaves one stage."""

    def __init__(
        self, graph: Graph, here: str, outbound: Sequence[str], came: Branch, is_join: bool
    ) -> None:
        self._graph, self._here, self._outbound, self._came = graph, here, outbound, came
        earlier = came.path[: came.path.index(here)] if here in came.path else came.path
        self._earlier, self._path = earlier, (*earlier, here)
        self._others = [stage for stage in came.others if stage not in self._path]
        self._live = [stage for stage in came.live if stage not in self._path]
        self._ahead = [stage for stage in came.ahead if stage not in self._path]
        self._used: list[str] = []

        def may_come_too(branches: tuple[str, ...]) -> bool:
            return not is_join and any(here in graph.workers_from(b, earlier) for b in branches)

        self._unjoined_at = came.unjoined_at or (here if may_come_too(came.live) else "")
        # Where branches meet with no join, only the first passes skips on.
        self._is_spare = came.is_skip and may_come_too(came.ahead)

    def default(self, known_workers: Collection[str]) -> str:
        """Where a result goes if the handler names no stage. Raises UnknownEdge."""
        graph, caller = self._graph, self._graph.caller
        stages = list(self._outbound) if self._came.share == 0 else self._ways or [*self._outbound]
        if len(stages) > 1:
            others = [stage for stage in stages if stage != caller]
            onward = [stage for stage in others if not graph.leads_back(stage, self._path)]
            loops = [
                stage for stage in others if stage in known_workers or stage in self._came.path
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
        return self._branch(stage, self._came, self._came.share if self._is_only_way else None)

    def close(self, stages: Iterable[str], came: Branch) -> dict[str, Branch]:
        """The last message on each edge that needs one, in the order in which to send them.

        `stages` are to get a whole value. `came` is the input as it stood at its end.
        """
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
        branches = {stage: self._branch(stage, came, shares.get(stage, 0)) for stage in in_order}
        return branches | self._skips(came)

    def fail(self, streaming: Sequence[str], ended: Collection[str]) -> dict[str, Branch]:
        """The same after a failure. The outputs for the stages in `ended` are complete."""
        self._used = [stage for stage in self._used if stage in streaming or stage in ended]
        stages = list(streaming)
        if self._came.share != 0 and not any(map(self._reaches_caller, stages)):
            unused = [stage for stage in self._outbound if stage not in ended]
            stages += self._way_back(unused) or self._way_back(self._outbound)
        self._used += [stage for stage in stages if stage not in self._used]
        share = self._came.share if self._is_only_way else None
        branches = {stage: self._branch(stage, self._came, share) for stage in stages}
        return branches | {s: skip for s, skip in self._skips(self._came).items() if s not in ended}

    @property
    def owes_skips(self) -> bool:
        """Whether a join may be waiting for an edge that has not been used so far."""
        return bool(self._to_skip())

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

    def _way_back(self, stages: Sequence[str]) -> list[str]:
        """The one of `stages` that is nearest to the caller, if any leads there."""
        graph = self._graph

        def length(stage: str) -> tuple[bool, float]:
            edges = graph.distance(stage, graph.caller, avoiding=[self._here])
            return graph.leads_back(stage, self._path), math.inf if edges is None else edges

        ways = list(filter(self._reaches_caller, stages))
        return ways if len(ways) < 2 else [min(ways, key=length)]

    def _branch(self, stage: str, came: Branch, share: int | None) -> Branch:
        siblings = [each for each in self._used if each != stage]
        replies = came.replies
        if self._graph.caller in siblings:
            replies = replies | {self._here: self._id_for(self._graph.caller)}
        return Branch(
            id=self._id_for(stage),
            share=share,
            hops=came.hops + 1,
            path=self._path,
            others=_union(self._others, siblings, self._to_skip()),
            live=_union(self._live, siblings),
            ahead=_union(self._ahead, self._used[: self._used.index(stage)]),
            unjoined_at=self._unjoined_at,
            replies=replies,
        )

    def _skips(self, came: Branch) -> dict[str, Branch]:
        if not (stages := self._to_skip()):
            return {}
        skip = Branch(
            share=0,
            hops=came.hops + 1,
            path=self._path,
            live=_union(self._live, self._used),
            is_skip=True,
            unjoined_at=self._unjoined_at,
        )
        return {
            stage: replace(
                skip,
                others=_union(self._others, self._used, stages[:index], stages[index + 1 :]),
                ahead=_union(self._ahead, self._used, stages[:index]),
            )
            for index, stage in enumerate(stages)
        }

    def _to_skip(self) -> list[str]:
        """The unused edges that lead to where another branch, or another such edge, can go."""
        graph, path = self._graph, self._path
        unused = [stage for stage in self._outbound if stage not in self._used]
        branches = self._others + self._used
        if not any(map(graph.may_call, branches)):  # or else those are the branches of a loop
            unused = [stage for stage in unused if not graph.may_call(stage)]
        if not unused:
            return []
        reached = {stage for each in branches for stage in graph.workers_from(each, path)}
        leads_to = {
            stage: set(filter(self._is_last_chance, graph.workers_from(stage, path)))
            for stage in unused
        }
        found: list[str] = []
        while more := [s for s in unused if s not in found and leads_to[s] & reached]:
            found += more
            reached.update(*(leads_to[stage] for stage in more))
        return found

    def _is_last_chance(self, meeting: str) -> bool:
        """False if a loop can bring the request here again before it gets to `meeting`."""
        graph = self._graph
        live, path = (self._live, self._earlier) if self._came.is_skip else (self._used, self._path)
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


def _union(*groups: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(stage for group in groups for stage in group))
