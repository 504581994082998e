"""Passing notices between pods that have no edge to each other, over the edges' links.

A Broadcast reaches every pod of some stages. A request's progress goes to one pod, by the shortest
way on which each stage has a pod.
"""

from __future__ import annotations

import math
import random
from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from stagewire.ledger.interfaces import Call
from stagewire.ledger.peers import Peer
from stagewire.protocol.control import PendingCancel, Routes
from stagewire.protocol.local import CancelById, Done, Edges
from stagewire.protocol.notices import IdCancel, LateWork, RequestProgress
from stagewire.protocol.peer import Broadcast, Heard

if TYPE_CHECKING:
    from stagewire.ledger.pod import Ledger

_MOST_REMEMBERED = 4096  # broadcasts
_FAN_OUT = 4  # pods of each neighbouring stage, which pass a cancellation on
_PENDING_SECONDS = 10.0  # for which the operator is asked to
_MOST_PENDING = 256


@dataclass(eq=False)
class _Cancellation:
    call: Call[CancelById]
    unheard_by: set[str]


class Relay:
    def __init__(self, ledger: Ledger, stage: str, uid: str) -> None:
        self.pending_cancels: tuple[PendingCancel, ...] = ()  # for the operator
        self._ledger, self._stage, self._uid, self._time = ledger, stage, uid, ledger.time
        self._came_from: OrderedDict[int, Peer[Any] | None] = OrderedDict()  # by broadcast
        self._cancellations: dict[int, _Cancellation] = {}
        self._replicas: tuple[str, ...] = ()  # the pods of this stage that run a Caller

    # From programs

    def send(self, notice: LateWork | RequestProgress) -> None:
        if isinstance(notice, RequestProgress):
            self._route(notice)
        else:
            self._spread(Broadcast(next(self._ledger.leases.tokens), notice, notice.stages), None)

    def cancel_by_id(self, call: Call[CancelById]) -> None:
        """It is answered when every replica has heard, or at its timeout."""
        id_, request = next(self._ledger.leases.tokens), call.request
        notice = IdCancel(self._stage, request.key, request.reason)
        self._remember(id_, None)
        self._deliver(notice)
        for stage in self._ledger.neighbours:
            peers = self._ledger.linked_in(stage)
            for peer in random.sample(peers, min(len(peers), _FAN_OUT)):
                peer.tell(Broadcast(id_, notice, (self._stage,)))
        self._cancellations[id_] = _Cancellation(call, {*self._replicas} - {self._uid})
        self._heard(Heard(id_, self._uid))

    def give_up(self, call: Call[CancelById]) -> None:
        """No link may lead to the others, as when they are in another set. The operator's do."""
        id_ = next(id_ for id_, each in self._cancellations.items() if each.call is call)
        pods, request = tuple(sorted(self._cancellations.pop(id_).unheard_by)), call.request
        made_at, age = call.began + self._time.unix_offset, self._time.now() - call.began
        pending = PendingCancel(id_, request.key, request.reason, pods, made_at, age)
        self.pending_cancels = (*self.pending_cancels, pending)[-_MOST_PENDING:]
        call.answer(Done())

    # From peers, the operator and the clock

    def receive(self, peer: Peer[Any], message: Broadcast | Heard | RequestProgress) -> None:
        if isinstance(message, RequestProgress):
            self._route(message)
        elif isinstance(message, Heard):
            self._heard(message)
        elif message.id not in self._came_from:
            self._spread(message, peer)
            if isinstance(message.notice, IdCancel) and message.notice.caller == self._stage:
                peer.tell(Heard(message.id, self._uid))

    def assign(self, routes: Routes) -> None:
        self._replicas = routes.roster.replicas
        for each in routes.cancels:
            if each.id not in self._came_from:
                self._remember(each.id, None)
                # It is older than either says, unless its node's clock is behind ours.
                before = min(self._time.now() - each.age, each.made_at - self._time.unix_offset)
                self._ledger.events.announce(IdCancel(self._stage, each.key, each.reason, before))

    def tick(self) -> None:
        oldest = self._time.now() + self._time.unix_offset - _PENDING_SECONDS
        self.pending_cancels = tuple(each for each in self.pending_cancels if each.made_at > oldest)

    # Deciding

    def _spread(self, broadcast: Broadcast, came_from: Peer[Any] | None) -> None:
        self._remember(broadcast.id, came_from)
        self._deliver(broadcast.notice)
        peers = {stage: self._ledger.linked_in(stage) for stage in broadcast.stages}
        onward = replace(broadcast, stages=tuple(stage for stage in peers if not peers[stage]))
        for linked in peers.values():
            for peer in linked:
                peer.tell(onward)

    def _deliver(self, notice: LateWork | IdCancel) -> None:
        if isinstance(notice, LateWork):
            self._ledger.events.announce(notice)
            for outbox in filter(None, map(self._ledger.outboxes.get, notice.stages)):
                outbox.requests.drop_late(notice)
        elif notice.caller == self._stage:
            self._ledger.events.announce(replace(notice, before=self._time.now()))

    def _heard(self, heard: Heard) -> None:
        if own := self._cancellations.get(heard.id):
            own.unheard_by.discard(heard.pod)
            if not own.unheard_by:
                self._cancellations.pop(heard.id).call.answer(Done())
        elif peer := self._came_from.get(heard.id):
            peer.tell(heard)

    def _remember(self, id_: int, came_from: Peer[Any] | None) -> None:
        self._came_from[id_] = came_from
        if len(self._came_from) > _MOST_REMEMBERED:
            self._came_from.popitem(last=False)

    def _route(self, progress: RequestProgress) -> None:
        """A depth-first search, nearest stage first."""
        ledger = self._ledger
        if progress.pod == self._uid:
            ledger.events.request_progress(progress)
            return
        for peer in ledger.linked_in(progress.caller):
            if peer.uid == progress.pod:
                peer.tell(progress)
                return
        visited = tuple({*progress.visited, self._stage, progress.caller})
        distances = _distances(getattr(ledger.events.topology, "edges", ()), progress.caller)
        unvisited = (stage for stage in ledger.neighbours if stage not in visited)
        nearest_first = sorted(unvisited, key=lambda stage: distances.get(stage, math.inf))
        steps = [(stage, (*progress.trail, self._stage)) for stage in nearest_first]
        steps += [(back, progress.trail[:-1]) for back in progress.trail[-1:]]
        for stage, trail in steps:
            if peers := ledger.linked_in(stage):
                random.choice(peers).tell(replace(progress, visited=visited, trail=trail))
                return


@lru_cache(maxsize=32)
def _distances(edges: Edges, goal: str) -> dict[str, int]:
    """By stage, the fewest links from it to `goal`. A link carries notices both ways."""
    found, ahead = {goal: 0}, [goal]
    for stage in ahead:
        for other in (each for edge in edges if stage in edge for each in edge):
            if other not in found:
                found[other] = found[stage] + 1
                ahead.append(other)
    return found
