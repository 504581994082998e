"""Bringing a claimed payload's bytes into the pool, or mapping them from a sender on this node."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from stagewire.ledger.interfaces import Fetch, Outcome, SharedPool
from stagewire.ledger.receiving.inbound import Inbound
from stagewire.pool.records import Record
from stagewire.pool.region import Region
from stagewire.pool.states import ARRIVING
from stagewire.protocol.local import Arrived

if TYPE_CHECKING:
    from stagewire.ledger.receiving.inbox import Inbox


class Fetching:
    def __init__(self, inbox: Inbox, region: Region) -> None:
        self.running: dict[Fetch, tuple[Inbound, Record]] = {}
        self.placed = 0  # how many have room that no call has yet
        self._fetched: OrderedDict[Inbound, None] = OrderedDict()  # those that are whole
        self._inbox = inbox
        self._region = region
        self._now = inbox.ledger.time.now

    @property
    def is_crowded(self) -> bool:
        """Whether polls must leave the remaining records to calls that wait."""
        return self.placed >= self._region.edge.records // 2

    @property
    def spare_room(self) -> int:
        """For fetching ahead. It leaves room for one payload that a call is waiting for."""
        edge = self._region.edge
        spare = edge.capacity - edge.largest_typical - self._region.bulk.used
        return 0 if self.is_crowded else max(spare, 0)

    def start(self, payload: Inbound) -> bool:
        """Give it room, and fill that or begin to. False if there is none."""
        claim, link = payload.claim, payload.sender.link
        payload.began = payload.began or self._now()
        size, data, claim.data = 0 if payload.is_shareable else claim.size, claim.data, b""
        record = self._region.open(claim.id, size, self._now()) if link else None
        if link is None or record is None:
            return False
        record.slot.write(record, ARRIVING, peer=payload.sender.uid_bytes)
        payload.record, payload.phase, payload.fetched = record, "fetching", 0
        payload.arrived = payload.arrival = 0
        self.placed += 1
        claim.damaged &= bool(data)
        if data:
            self._region.view(record)[:] = data
            self._complete(payload)
        elif payload.is_shareable:
            payload.fetch = fetch = Fetch(claim.id, 0, self._region.view(record))
            self.running[fetch] = payload, record
            link.share(fetch)
        else:
            self.fetch_more(payload)
        return True

    def start_by_evicting(self, payload: Inbound) -> bool:
        """The same, with the room of whole payloads that no call has come for."""
        for _ in range(len(self._fetched)):
            other = next(iter(self._fetched))
            self._fetched.move_to_end(other)
            if other.sender.link:  # or it could not be fetched again
                self.vacate(other)
                if self.start(payload):
                    return True
        return False

    def fetch_more(self, payload: Inbound) -> None:
        """Whatever its sender has written and we lack, unless a fetch is under way."""
        record, link = payload.record, payload.sender.link
        end = payload.written if payload.is_preview else payload.claim.size
        if not (record and link and payload.phase == "fetching" and payload.fetch is None):
            return
        if payload.fetched < end:
            into = self._region.view(record)[payload.fetched : end]
            pending = self._inbox.matching.pending.get(payload.wanted_as)
            is_followed = pending is not None and pending.is_followed
            payload.fetch = fetch = Fetch(payload.claim.id, payload.fetched, into, is_followed)
            self.running[fetch] = payload, record
            link.fetch(fetch)
        elif not payload.is_preview:
            self._complete(payload)

    def advanced(self, fetch: Fetch, size: int) -> None:
        """So many of its first bytes have come, and their checksums are right."""
        payload, _ = self.running[fetch]
        if payload.fetch is fetch:
            payload.arrived = fetch.start + size
            self._inbox.matching.advance(payload.wanted_as)

    def arrived(self, payload: Inbound, least: int) -> Arrived | None:
        """For a program that wants to read along, if there are so many bytes for it."""
        record, claim = payload.record, payload.claim
        if not (record and 0 < least <= payload.arrived < claim.size) or claim.damaged:
            return None
        payload.arrival = payload.arrival or next(self._inbox.ledger.leases.tokens)
        return Arrived(payload.arrival, record.offset, payload.arrived, claim.size)

    def ended(self, fetch: Fetch, outcome: Outcome) -> None:
        payload, record = self.running.pop(fetch)
        if payload.fetch is not fetch:  # it has been vacated
            self._region.close(record)
            return
        payload.fetch = None
        if outcome is Outcome.GONE:
            self._inbox.matching.lost(payload)
            return
        if outcome is Outcome.BROKEN:
            self.vacate(payload)
        else:
            payload.claim.damaged |= outcome is Outcome.DAMAGED
            payload.arrived = payload.fetched = payload.fetched + len(fetch.into)
            self.fetch_more(payload)
        self._inbox.matching.advance(payload.wanted_as)

    def share_ended(self, fetch: Fetch, shared: SharedPool | None) -> None:
        payload, record = self.running.pop(fetch)
        if payload.fetch is not fetch:
            self._region.close(record)
            if shared:
                shared.close()
            return
        payload.fetch, payload.shared = None, shared
        if shared:
            self._complete(payload)
        else:
            payload.is_shareable = False
            self.vacate(payload)
        self._inbox.matching.advance(payload.wanted_as)

    def detach(self, payload: Inbound) -> Record:
        """Take its record from it. The caller must lease or close that."""
        record, payload.record = payload.record, None
        assert record is not None
        self.placed -= 1
        self._fetched.pop(payload, None)
        return record

    def vacate(self, payload: Inbound) -> None:
        """Drop whatever bytes have come. The claim stands."""
        if payload.record is None:
            return
        record, fetch, shared = self.detach(payload), payload.fetch, payload.shared
        payload.phase, payload.fetch, payload.shared = "claimed", None, None
        if fetch is None:
            self._region.close(record)
        elif payload.sender.link:  # its room is freed when the fetch has really stopped
            payload.sender.link.abort(fetch)
        if shared:
            shared.close()

    def _complete(self, payload: Inbound) -> None:
        assert payload.record is not None
        granted = payload.record.stamp
        payload.phase, payload.phases = "fetched", (granted - payload.began, self._now() - granted)
        self._fetched[payload] = None
