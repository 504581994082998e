"""Which of a sender's calls gets room next.

The oldest of the highest priority goes first if it fits, and otherwise the smallest. Once a whole
budget's worth has overtaken the oldest, the others are held back for as long as room keeps coming
free. If it stops, the oldest goes to the back. So a large payload is neither starved nor left to
block the edge.
"""

from __future__ import annotations

import itertools
import sys
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stagewire.errors import PoolFull, UnsupportedValue
from stagewire.ledger.interfaces import Call
from stagewire.pool.region import Region
from stagewire.protocol.address import is_chunk
from stagewire.protocol.envelope import Envelope, body_start, pack
from stagewire.protocol.local import Allocate, Failure, Reserve
from stagewire.units import KiB, format_size, round_up

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

RoomCall = Call[Reserve | Allocate]

_SHORTEST_STALL = 1.0
_ENDED = Failure.of(PoolFull, "its request has ended")


@dataclass(eq=False, slots=True)
class _Waiter:
    call: RoomCall
    place: tuple[int, int, int]  # its negated priority, its size, and its turn
    since: float  # when it began to wait, or went to the back
    overtaken: int = 0  # bytes, since it became the oldest
    overtakers: int = 0
    longest_lull: float | None = None  # set while it holds the others back


class Admission:
    def __init__(self, outbox: Outbox, region: Region) -> None:
        self.waiters: OrderedDict[RoomCall, _Waiter] = OrderedDict()  # oldest first
        self._by_size: list[tuple[tuple[int, int, int], _Waiter]] = []
        self._turns = itertools.count()
        self._outbox = outbox
        self._region = region
        self._edge = region.edge
        self._now = outbox.ledger.time.now
        self._freed_at = self._now()
        self._is_granting = False

    def request(self, call: RoomCall) -> None:
        """Answer with room, now or when there is some."""
        outbox, request = self._outbox, call.request
        if failure := self._refusal(request):
            call.answer(failure)
            return
        outbox.sharing.reclaim()
        if isinstance(request, Reserve):
            outbox.storage.retain_spans(request.spans)
        if not self.waiters and self._grant(call, lane_only=False):
            return
        outbox.storage.revoke_credits()
        priority = _priority_of(call)
        lower = list(
            itertools.takewhile(lambda c: _priority_of(c) < priority, reversed(self.waiters))
        )
        waiter = _Waiter(call, (-priority, request.size, next(self._turns)), call.began)
        self.waiters[call] = waiter
        for other in reversed(lower):
            self.waiters.move_to_end(other)
        insort(self._by_size, (waiter.place, waiter))
        outbox.streams.kept.trim()
        self.grant_waiters()
        outbox.stats.counts.waits += not call.answered

    def room_freed(self, in_bulk: bool) -> None:
        if in_bulk:
            self._freed_at = self._now()
        self.grant_waiters()

    def grant_waiters(self) -> None:
        if self._is_granting:  # an eviction has freed room, and the loop below goes on
            return
        self._is_granting = True
        while self.waiters:
            oldest, smallest = next(iter(self.waiters.values())), self._by_size[0][1]
            if self._admit(oldest, lane_only=False):
                continue
            holds_back = oldest.longest_lull is not None
            if smallest is oldest or not self._admit(smallest, lane_only=holds_back):
                break
            if not holds_back:
                self._overtake(oldest, smallest.call.request.size)
        self._is_granting = False

    def tick(self) -> None:
        oldest = next(iter(self.waiters.values()), None)
        if oldest and oldest.longest_lull and self._now() - self._freed_at > oldest.longest_lull:
            oldest.overtaken, oldest.overtakers, oldest.longest_lull = 0, 0, None
            oldest.since = self._now()
            self.waiters.move_to_end(oldest.call)
        self.grant_waiters()

    def cancel(self, call: RoomCall) -> None:
        region, edge, request = self._region, self._edge, call.request
        reason = (
            f"no room for {format_size(request.size)} within {request.timeout:.3g}s:"
            f" {region.records} payloads and `empty` tensors use {format_size(region.used)} of the"
            f" edge's {format_size(edge.budget)}{self._obstacle(call)}; have {edge.stage} consume"
            f" faster, or raise {edge.setting}"
        )
        # A chunk is tried again, for as long as its timeout allows.
        is_retried = isinstance(request, Reserve) and is_chunk(request.address, request.header)
        self._outbox.stats.counts.refused += bool(request.timeout or not is_retried)
        self._refuse(call, Failure.of(PoolFull, reason))
        self.grant_waiters()

    def refuse_all(self, failure: Failure) -> None:
        self._refuse_each(list(self.waiters), failure)

    def refuse_ended(self) -> None:
        has_ended = self._outbox.requests.has_ended
        if calls := [call for call, put in self.blocked_puts() if has_ended(put.header)]:
            self._refuse_each(calls, _ENDED)
            self.grant_waiters()

    def blocked_puts(self) -> Iterator[tuple[RoomCall, Reserve]]:
        return ((c, c.request) for c in self.waiters if isinstance(c.request, Reserve))

    def _admit(self, waiter: _Waiter, lane_only: bool) -> bool:
        while not self._grant(waiter.call, lane_only):
            if lane_only or not self._outbox.eviction.make_room(waiter.call.request.size):
                return False
        self._remove(waiter.call)
        return True

    def _grant(self, call: RoomCall, lane_only: bool) -> bool:
        storage, request = self._outbox.storage, call.request
        reply = (
            storage.open_body(request, lane_only=lane_only)
            if isinstance(request, Reserve)
            else storage.open_buffer(request.size, lane_only=lane_only)
        )
        if reply is not None:
            call.answer(reply)
        return reply is not None

    def _overtake(self, waiter: _Waiter, size: int) -> None:
        waiter.overtaken += size
        waiter.overtakers += 1
        if waiter.overtaken >= self._edge.budget:
            self._freed_at = self._now()
            pace = (self._freed_at - waiter.since) / waiter.overtakers
            waiter.longest_lull = max(_SHORTEST_STALL, 4 * pace)

    def _remove(self, call: RoomCall) -> None:
        del self._by_size[bisect_left(self._by_size, (self.waiters.pop(call).place,))]

    def _refuse_each(self, calls: list[RoomCall], failure: Failure) -> None:
        self._is_granting = True  # a refused call's tensors may free room
        for call in calls:
            self._refuse(call, failure)
        self._is_granting = False

    def _refuse(self, call: RoomCall, failure: Failure) -> None:
        self._remove(call)
        call.answer(failure)
        if isinstance(call.request, Reserve):
            self._outbox.storage.release_spans(call.request.spans)

    def _obstacle(self, call: RoomCall) -> str:
        """Why there is no room, where the bytes in use do not show it."""
        oldest = next(iter(self.waiters.values()))
        if mapped := len(self._outbox.sharing):
            return f", of which receivers on this node still map {mapped}"
        if not self._region.free_records:
            return ", and that is as many as it can hold"
        if oldest.call is not call and oldest.longest_lull:
            return f", and the rest is kept for an earlier {format_size(oldest.call.request.size)}"
        return ""

    def _refusal(self, request: Reserve | Allocate) -> Failure | None:
        """Why it could never be granted, if so."""
        if isinstance(request, Allocate):
            return self._too_large(request.size) if request.size > self._edge.budget else None
        if self._outbox.requests.has_ended(request.header):
            return _ENDED
        envelope = Envelope(request.address, request.size, request.header, request.spans)
        whole = body_start(len(pack(envelope))) + envelope.payload_size
        if request.content > self._edge.budget or whole > self._edge.capacity:
            return self._too_large(request.content if whole <= self._edge.capacity else whole)
        if not all(map(self._outbox.storage.contains, request.spans)):
            return Failure.of(UnsupportedValue, "a tensor in it lies in freed pool memory")
        return None

    def _too_large(self, size: int) -> Failure:
        counts, edge = self._outbox.stats.counts, self._edge
        counts.refused += 1
        if edge.engine:
            what = f"{format_size(size)} of it is not tensors, arrays or bytes"
            return Failure.of(PoolFull, f"{what}, and only {format_size(edge.budget)} may be")
        counts.oversized, counts.oversize = counts.oversized + 1, min(size, sys.maxsize)
        needed = format_size(round_up(-(-size // edge.in_flight), KiB))
        fix = f"with inFlight: {edge.in_flight} it needs payloadSize: {needed} or more"
        return Failure.of(
            PoolFull,
            f"{format_size(size)} is more than the edge's whole budget of"
            f" {format_size(edge.budget)}; {f'raise {edge.setting}' if edge.share else fix}",
        )


def _priority_of(call: RoomCall) -> int:
    header = call.request.header if isinstance(call.request, Reserve) else None
    return header.priority if header else 0
