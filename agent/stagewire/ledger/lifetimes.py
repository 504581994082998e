"""Which of a framework's requests are live and which have ended, for the puts that name them.

A framework such as vLLM-Omni schedules requests itself, and only its head knows their fates. The
head reports them to its own agent, which passes them to every other over the edges' links.

    live       its puts do not expire: the edge's ttl counts from the latest report
    ended      its puts are discarded, now and if they come later. An id is never live again
    neither    its puts are like any others

Only a report, or the end of the program that reported a request as live, ends a request. So a lost
report delays the freeing of room, and drops nothing that is wanted.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from stagewire.ledger.peers import Peer
from stagewire.protocol.local import MAX_ENDED, MAX_LIVE, ReportRequests, RequestState
from stagewire.protocol.peer import RequestStates

if TYPE_CHECKING:
    from stagewire.ledger.pod import Ledger

LIVE_SECONDS = 20.0  # for which a report that a request is live keeps a put waiting for room
_MOST_SEEN = 4096  # messages

V = TypeVar("V")


class Lifetimes:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._now = ledger.time.now
        self._started = self._now()
        self._live: OrderedDict[int, float] = OrderedDict()  # when each was last reported
        self._ended: OrderedDict[int, None] = OrderedDict()
        self._seen: OrderedDict[int, None] = OrderedDict()
        self._by_reporter: dict[int, list[int]] = {}  # by wire in this pod, its live requests

    def has_ended(self, request: int) -> bool:
        return request in self._ended

    def last_live(self, request: int) -> float:
        """An earlier agent may have heard of it until this one started."""
        return self._live.get(request, self._started)

    def state_of(self, request: int) -> RequestState:
        if request in self._live and self._now() - self._live[request] < LIVE_SECONDS:
            return RequestState("live")
        return RequestState("ended" if request in self._ended else "unknown")

    def report(self, wire: int, report: ReportRequests) -> None:
        self._by_reporter[wire] = report.live
        self.receive(None, self._message(report.live, report.ended))

    def receive(self, source: Peer[Any] | None, states: RequestStates) -> None:
        if states.id in self._seen:
            return
        _remember(self._seen, [states.id], None, _MOST_SEEN)
        ended = [each for each in dict.fromkeys(states.ended) if each not in self._ended]
        _remember(self._ended, ended, None, MAX_ENDED)
        for request in ended:
            self._live.pop(request, None)
        live = [each for each in states.live if each not in self._ended]
        _remember(self._live, live, self._now(), MAX_LIVE)
        for outbox in self._ledger.outboxes.values() if ended else ():
            outbox.requests.end(ended)
        if live or ended:
            self._pass_on(RequestStates(states.id, live, ended), source)

    def link_up(self, peer: Peer[Any]) -> None:
        """It may have missed some ends, or have restarted."""
        if self._ended:
            message = self._message([], list(self._ended))
            _remember(self._seen, [message.id], None, _MOST_SEEN)
            peer.tell(message)

    def tick(self) -> None:
        """A head's requests end with it."""
        for wire in [each for each in self._by_reporter if not self._ledger.leases.is_alive(each)]:
            live = self._by_reporter.pop(wire)
            for start in range(0, len(live), MAX_ENDED):
                self.receive(None, self._message([], live[start : start + MAX_ENDED]))

    def _message(self, live: list[int], ended: list[int]) -> RequestStates:
        return RequestStates(next(self._ledger.leases.tokens), live, ended)

    def _pass_on(self, states: RequestStates, source: Peer[Any] | None) -> None:
        for stage in self._ledger.neighbours:
            for peer in self._ledger.linked_in(stage):
                if peer is not source:
                    peer.tell(states)


def _remember(latest: OrderedDict[int, V], keys: Iterable[int], value: V, most: int) -> None:
    for key in keys:
        latest[key] = value
        latest.move_to_end(key)
    while len(latest) > most:
        latest.popitem(last=False)
