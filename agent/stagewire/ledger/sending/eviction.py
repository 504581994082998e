"""Dropping unclaimed payloads, oldest first, to make room for a call that waits.

A put that its sender marked as evictable may go at any time, and its readers are told. On an edge
with `evict_after`, any payload may go that nobody has asked for in that long.
"""

from __future__ import annotations

from collections import OrderedDict
from itertools import takewhile
from typing import TYPE_CHECKING

from stagewire.ledger.sending.payloads import Body, Payload
from stagewire.pool.region import Region

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

_EVICTED = "its sender evicted it to make room; compute it again"


class _Candidates:
    """Evictable bodies that no receiver has claimed, and the bytes that they take."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[Body, int] = OrderedDict()
        self.total = 0


class Eviction:
    def __init__(self, outbox: Outbox, region: Region) -> None:
        self.evict_after = 0.0
        self._outbox = outbox
        self._region = region
        self._by_pool: dict[int, _Candidates] = {}  # by rank; 0 is for the agent's pool

    def update(self, body: Body, is_candidate: bool) -> None:
        remote = body.envelope.remote
        owner, size = (remote.owner, remote.size) if remote else (0, body.size)
        candidates = self._by_pool.setdefault(owner, _Candidates())
        candidates.total -= candidates.sizes.pop(body, 0)
        if is_candidate:
            candidates.sizes[body] = size
            candidates.total += size
        if not candidates.sizes:
            del self._by_pool[owner]

    def make_room(self, size: int) -> bool:
        """Evict one from the agent's pool, unless all of them would not make room for `size`."""
        if self._region.free_records:
            return self.evict_from(0, size - self._region.bulk.unused)
        return any(self.evict_from(owner, 0) for owner in list(self._by_pool))

    def evict_from(self, owner: int, shortfall: int) -> bool:
        """The same for any pool, which lacks `shortfall` bytes."""
        candidates = self._by_pool.get(owner)
        if candidates is None or candidates.total < shortfall:
            return False
        outbox, address = self._outbox, next(iter(candidates.sizes)).envelope.address
        for payload in outbox.payloads.at(address):
            outbox.withdraw(payload, "evicted")
        outbox.subscriptions.fail(address, _EVICTED)
        return True

    def evict_orphans(self) -> list[Payload]:
        """Those past `evict_after`, for as long as they hold up a call or the drain."""
        outbox, evicted = self._outbox, list[Payload]()

        def holds_up_agent() -> bool:
            return outbox.ledger.draining or bool(outbox.admission.waiters)

        if not self.evict_after or not (holds_up_agent() or outbox.remotes.waiters):
            return evicted
        cutoff = outbox.ledger.time.now() - self.evict_after
        for payload in list(takewhile(lambda each: each.record.stamp < cutoff, outbox.payloads)):
            unwanted = payload.claimant is None and payload.asked < cutoff
            if unwanted and (holds_up_agent() or outbox.remotes.is_in_the_way(payload.body)):
                outbox.withdraw(payload, "expired")
                evicted.append(payload)
        return evicted
