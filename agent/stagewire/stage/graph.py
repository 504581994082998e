"""Where a request can go, judged from the pipeline's edges.

The edges do not say which stages run a Caller. Another calling stage looks like a loop: it has an
edge from the last worker and one to the first. It is told from a worker by what it leads to first,
the request's caller or a stage that the request has passed. Where that leaves it open, the edges'
roles decide, if the operator knows them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache

from stagewire.protocol.local import Topology


class Graph:
    """For one caller's requests, which end when they reach it.

    A `path` is the stages that a request has passed, up to and including the one that asks.
    """

    def __init__(self, topology: Topology, caller: str, unread: tuple[str, ...] = ()) -> None:
        """`unread` are the stages whose edge to the caller carries no results."""
        self.caller, self.unread = caller, unread
        self._roles, self._running = topology.roles, topology.running
        self._receivers: dict[str, set[str]] = defaultdict(set)
        self._senders: dict[str, set[str]] = defaultdict(set)
        for sender, receiver in topology.edges:
            if sender != caller and not (receiver == caller and sender in unread):
                self._receivers[sender].add(receiver)
                self._senders[receiver].add(sender)

    def distance(self, start: str, goal: str, avoiding: Collection[str] = ()) -> int | None:
        """The fewest edges from `start` to `goal`, by stages other than those in `avoiding`."""
        steps = enumerate(self._spread(start, avoiding))
        return next((count for count, stages in steps if goal in stages), None)

    def leads_back(self, start: str, path: Collection[str]) -> bool:
        """Whether `start` leads to `path` again before the caller, as a loop or a caller does."""
        for count, stages in enumerate(self._spread(start, ())):
            returns = not stages.isdisjoint(path)
            if self.caller in stages and (count <= 1 or not returns):
                return False
            if returns:
                return True
        return False

    def workers_from(self, start: str, path: Collection[str]) -> set[str]:
        """The workers that a branch can pass from `start` on, until it ends or comes round."""
        found, ahead = set[str](), [start]
        while ahead:
            stage = ahead.pop()
            if not (stage in found or stage in path or stage == self.caller):
                found.add(stage)
                ahead += self.next_workers(stage)
        return found

    def reach(self, start: str, path: Collection[str]) -> set[str]:
        """The same, with the stages at which it comes round."""
        workers = self.workers_from(start, path) | ({start} - {self.caller})
        returns = (self._receivers.get(stage, ()) for stage in workers if stage not in path)
        return workers.union(*({*each} & {*path} for each in returns))

    def copied_to(self, stage: str) -> set[str]:
        """The stages that each copy for `stage` can pass, before a join gathers them."""
        joins = {receiver for _, receiver in self._roles.joins}
        return self.workers_from(stage, joins - {stage})

    def leads_to_quorum(self, here: str, stage: str, path: Collection[str]) -> bool:
        workers = self.workers_from(stage, path)
        ahead = (edge for edge in self._roles.quorums if edge[1] not in path)
        return any(edge == (here, stage) or edge[0] in workers for edge in ahead)

    def next_workers(self, stage: str) -> list[str]:
        return sorted(to for to in self._receivers.get(stage, ()) if not self.may_call(to))

    def is_served(self, sender: str, stage: str) -> bool:
        """Whether a Stage is known to read that edge, now or when it next runs."""
        return (sender, stage) in self._roles.requests

    def readiness(self, here: str, stage: str) -> int:
        """For a next stage: 1 if it has a pod, and 2 if it is also known to run a Stage."""
        return (stage in self._running) * (1 + self.is_served(here, stage))

    def answers_another(self, sender: str, stage: str) -> bool:
        """Whether that edge is known to carry the results of another stage's calls to `sender`."""
        is_results = stage != self.caller and (sender, stage) in self._roles.results
        return is_results and self.distance(stage, sender) is not None

    def may_call(self, stage: str) -> bool:
        """Whether it stands as the caller does: only stages that answer requests send to it,
        and it leads to one of those before it leads to the caller.
        """
        senders = self._senders.get(stage, set())
        if stage == self.caller or not senders <= self._senders.get(self.caller, set()):
            return False
        for stages in self._spread(stage, ()):
            if self.caller in stages:
                return False
            if not stages.isdisjoint(senders):
                return True
        return False

    def _spread(self, start: str, avoiding: Collection[str]) -> Iterator[set[str]]:
        """The stages that are no edges from `start`, then one edge, and so on."""
        seen, stages = {start}, {start}
        while stages:
            yield stages
            passable = (stage for stage in stages if stage not in avoiding)
            stages = {to for stage in passable for to in self._receivers.get(stage, ())} - seen
            seen |= stages


graph_of = lru_cache(maxsize=64)(Graph)


@lru_cache(maxsize=64)
def meetings_after(topology: Topology, stage: str, sender: str) -> tuple[str, ...]:
    """Where an offer from `sender` to `stage` can meet one that has not passed `stage`."""
    reached = graph_of(topology, sender).workers_from(stage, ())
    meetings = {to for source, to in topology.edges if to in reached and source not in reached}
    return tuple(sorted(meetings - {stage}))


@lru_cache(maxsize=64)
def reached_only_by(topology: Topology, caller: str, stage: str) -> frozenset[str]:
    """The sources of `stage` that a request of `caller` can come to only by way of `stage`."""
    graph = graph_of(topology, caller)
    firsts = [to for sender, to in topology.edges if sender == caller]
    return frozenset(
        source
        for source, to in topology.edges
        if to == stage and source != caller and graph.distance(stage, source)
        if all(graph.distance(first, source, avoiding=[stage]) is None for first in firsts)
    )
