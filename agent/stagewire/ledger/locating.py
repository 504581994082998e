"""Finding what is left of a Caller's requests, in every pod, or just which stages have them.

`stage.calling.losses` and `stage.calling.whereabouts` say what for.

A Search spreads from the Caller's pod along the edges, in both directions, and each pod's answer
goes back the way that it came. Either can be lost, which only leaves that search incomplete.
"""

from __future__ import annotations

import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from stagewire.ledger.interfaces import Call
from stagewire.ledger.peers import Peer
from stagewire.ledger.sending.payloads import Payload
from stagewire.protocol.address import Address, Header
from stagewire.protocol.control import Roster
from stagewire.protocol.local import Locate, Located
from stagewire.protocol.notices import Disruption
from stagewire.protocol.parts import Part, Place, share_and_stream
from stagewire.protocol.peer import Found, Search

if TYPE_CHECKING:
    from stagewire.ledger.pod import Ledger

SILENT_SECONDS = 20.0  # a pod that has answered no search for this long is taken to be gone
CUT_OFF_SECONDS = 5.0  # and so is a receiver with no link, as far as its claims go
_SETTLE_SECONDS = 1.5  # for a new agent's Stages to report to it
# Searches for places come with every timeout, so an overloaded pipeline must not feel them.
_SPACING_SECONDS = 0.002  # between two, for each replica that may be making them
_FORWARDERS = 2  # the pods of each stage that pass one on
_MOST_REMEMBERED = 4096  # searches
_MOST_PARTS, _MOST_PLACES = 1 << 16, 1 << 13  # so that they fit in a frame


@dataclass(eq=False)
class _OwnSearch:
    call: Call[Locate]
    parts: list[Part]
    awaited: set[str]
    places: list[Place]


class Locator:
    def __init__(self, ledger: Ledger, stage: str, uid: str) -> None:
        self._ledger, self._stage, self._uid = ledger, stage, uid
        self._now = ledger.time.now
        self._started_at = self._now()
        self._roster = Roster()
        self._own: dict[int, _OwnSearch] = {}
        self._came_from: OrderedDict[int, Peer[Any] | None] = OrderedDict()  # by search
        self._unanswered_since: dict[str, float] = {}
        self._next_for_places = 0.0

    def assign(self, roster: Roster) -> None:
        if roster != self._roster:
            self._roster, since = roster, self._unanswered_since
            self._unanswered_since = {uid: since[uid] for uid in roster.pods if uid in since}
            self._ledger.events.announce(Disruption())

    def locate(self, call: Call[Locate]) -> None:
        id_, requests = next(self._ledger.leases.tokens), call.request.requests
        if only_places := call.request.only_places:
            search = _OwnSearch(call, [], set(), self._places_of(requests))
        else:
            search = _OwnSearch(call, self._parts_of(requests)[0], set(self._roster.pods), [])
        self._own[id_] = search
        for uid in search.awaited:
            self._unanswered_since.setdefault(uid, call.began)
        if only_places and call.began < self._next_for_places:
            return
        if only_places:
            self._next_for_places = call.began + _SPACING_SECONDS * len(self._roster.replicas)
        self._pass_on(Search(id_, requests, (self._stage,), only_places), None)

    def cancel(self, call: Call[Locate]) -> None:
        self._answer(next(id_ for id_, search in self._own.items() if search.call is call))

    def receive(self, peer: Peer[Any], message: Search | Found) -> None:
        if isinstance(message, Found):
            self._found(message)
        elif message.id not in self._came_from:
            self._pass_on(message, peer)
            if not message.only_places:
                peer.tell(Found(message.id, self._uid, *self._parts_of(message.requests)))
            elif places := self._places_of(message.requests):
                peer.tell(Found(message.id, self._uid, [], False, places))

    def _pass_on(self, search: Search, came_from: Peer[Any] | None) -> None:
        self._came_from[search.id] = came_from
        if len(self._came_from) > _MOST_REMEMBERED:
            self._came_from.popitem(last=False)
        stages = [stage for stage in self._ledger.neighbours if stage not in search.asked]
        onward = replace(search, asked=(*search.asked, *stages))
        for stage in () if search.is_last_hop else stages:
            peers = self._ledger.linked_in(stage)
            chosen = (
                random.sample(peers, min(len(peers), _FORWARDERS)) if search.only_places else peers
            )
            for peer in chosen:
                peer.tell(onward)
            for peer in {*peers} - {*chosen}:
                peer.tell(replace(onward, is_last_hop=True))

    def _found(self, found: Found) -> None:
        if search := self._own.get(found.id):
            search.parts += found.parts
            search.places += found.places
            if found.is_current:
                search.awaited.discard(found.pod)
                self._unanswered_since.pop(found.pod, None)
        elif peer := self._came_from.get(found.id):
            peer.tell(found)

    def _answer(self, id_: int) -> None:
        """At the call's timeout and no sooner, as pods that are not on the roster answer too."""
        search, cutoff = self._own.pop(id_), self._now() - SILENT_SECONDS
        since = self._unanswered_since
        awaited = search.awaited.intersection(self._roster.pods)
        is_complete = all(since.get(uid, cutoff + 1) < cutoff for uid in awaited)
        is_complete &= bool(self._roster.checksum) and len(search.parts) < _MOST_PARTS
        is_complete &= self._now() > self._started_at + _SETTLE_SECONDS
        search.call.answer(
            Located(search.parts[:_MOST_PARTS], is_complete, search.places[:_MOST_PLACES])
        )

    def _places_of(self, requests: Iterable[int]) -> list[Place]:
        """Its sender knows of a request until its handler's first output, and then its worker."""
        wanted, (parts, _) = set(requests), self._ledger.loads.parts()
        places = {Place(p.request, self._stage) for p in parts if p.writes and p.request in wanted}
        for outbox in self._ledger.outboxes.values():
            places.update(place for each in wanted for place in outbox.requests.places_of(each))
        return list(islice(places, _MOST_PLACES))

    def _parts_of(self, requests: Iterable[int]) -> tuple[list[Part], bool]:
        """This pod's, and whether they are up to date."""
        wanted = set(requests)
        reported, is_current = self._ledger.loads.parts()
        parts = {part for part in reported if part.request in wanted}
        for outbox in self._ledger.outboxes.values():
            for request in wanted:
                for payload in outbox.payloads.of_request(request):
                    parts.update(self._parts_in(payload))
            # These may have reached a pod just after that answered.
            for _, address, header in outbox.stats.recent:
                if (address.request or header.request) in wanted:
                    parts.add(_part(address, header, is_waiting=False))
        is_current &= self._now() > self._started_at + _SETTLE_SECONDS
        return list(islice(parts, _MOST_PARTS)), is_current

    def _parts_in(self, payload: Payload) -> Iterator[Part]:
        header, claimant = payload.header, payload.claimant
        if header is None:
            return
        if header.batch or claimant is None:
            yield _part(payload.address, header, is_waiting=True)
        elif claimant.link or self._now() < claimant.unlinked_at + CUT_OFF_SECONDS:
            yield _part(payload.address, header, is_waiting=False)


def _part(address: Address, header: Header, is_waiting: bool) -> Part:
    request, (share, stream) = address.request or header.request, share_and_stream(address, header)
    if (batch := header.batch) is None:
        return Part(request, share, reads=stream, needs_other_end=is_waiting and stream > 0)
    reads = batch.stream if address.kind == "reply" else 0  # it starts its Caller's reader
    return Part(request, share if batch.last else 0, reads, batch.stream, is_waiting)
