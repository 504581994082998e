"""Payloads that receivers on this node map, and whose room they can keep for as long as they like.

A program that keeps what it receives must not wedge its edge. So a payload is shared only if an
unpinned stretch of half the budget, and of `payloadSize`, remains. Otherwise it is copied.
"""

from collections.abc import Callable
from itertools import chain

from stagewire.ledger.loans import Loans
from stagewire.ledger.sending.payloads import Payload
from stagewire.pool.layout import RegionLayout
from stagewire.pool.tokens import Hold
from stagewire.protocol.local import Extent

MAX_PINS = 1024  # each is a lock, and a lookup is linear in their number


class Pins:
    def __init__(self, layout: RegionLayout, loans: Loans) -> None:
        self._layout = layout
        self._loans = loans
        self._pins: dict[Payload, list[Extent]] = {}
        edge = layout.edge
        self._stretch = max(edge.budget // 2, edge.largest_typical)

    def __len__(self) -> int:
        return len(self._pins)

    def add(self, payload: Payload, room: list[Extent]) -> bool:
        """Pin the room that the payload keeps in use, if that leaves enough."""
        if len(self._pins) >= MAX_PINS or self._longest_stretch(room) < self._stretch:
            return False
        self._pins[payload] = room
        return True

    def after(self, payload: Payload, room: list[Extent], then: Callable[[], None]) -> None:
        """Run `then` once no receiver maps it. One may have since before this agent started."""

        def unpinned() -> None:
            del self._pins[payload]
            then()

        self._pins[payload] = room
        self._loans.after(payload.record, Hold.VIEW, unpinned)

    def reclaim(self) -> None:
        """Another pod's program cannot ring our bell, so look whenever its locks matter."""
        if self._pins:
            self._loans.sweep()

    def _longest_stretch(self, more: list[Extent]) -> int:
        longest, start = 0, self._layout.bulk
        for offset, size in sorted(chain(more, *self._pins.values())):
            longest, start = max(longest, offset - start), max(start, offset + size)
        return max(longest, self._layout.bounce - start)
