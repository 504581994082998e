"""Dropping unclaimed payloads, oldest first, to make room for a call that waits.

A put that its sender marked as evictable may go at any time, and its readers are told.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import TYPE_CHECKING

from stagewire.ledger.sending.payloads import Body
from stagewire.pool.layout import SMALL
from stagewire.pool.region import Region
from stagewire.protocol import reasons
from stagewire.protocol.address import Address

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

DRAIN_SECONDS = 30.0  # how old an evictable put must be for a stopping pod to drop it


class _Candidates:
    """Evictable bodies that no receiver has claimed, and the bytes that dropping all would free."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[Body, int] = OrderedDict()
        self.total = 0


class Eviction:
    def __init__(self, outbox: Outbox, region: Region) -> None:
        self._outbox = outbox
        self._region = region
        self._by_pool: dict[int, _Candidates] = {}  # by rank; 0 is for the agent's pool
        self._spans = Counter[int]()  # by buffer, how many of its users are candidates
        self._freeable: dict[int, int] = {}  # the sizes of the buffers that have no other user

    def update(self, body: Body, is_candidate: bool) -> None:
        remote, record = body.envelope.remote, body.record
        owner = remote.owner if remote else 0
        candidates = self._by_pool.setdefault(owner, _Candidates())
        change = is_candidate - (body in candidates.sizes)
        candidates.total -= candidates.sizes.pop(body, 0)
        if is_candidate:
            in_bulk = record.size if record.offset >= self._region.layout.bulk else 0
            candidates.sizes[body] = size = remote.size if remote else in_bulk
            candidates.total += size
        for span in () if remote else body.envelope.spans:
            self._spans[span.buffer] += change
            self.update_buffer(span.buffer)
        if not candidates.sizes:
            del self._by_pool[owner]

    def update_buffer(self, token: int) -> None:
        """Its users have changed. One that the program still holds gives no room."""
        if token not in self._spans:
            return
        size = self._outbox.storage.freed_with(token, self._spans[token])
        if change := size - self._freeable.pop(token, 0):
            self._by_pool[0].total += change
        if size:
            self._freeable[token] = size
        if not self._spans[token]:
            del self._spans[token]

    def make_room(self, size: int) -> bool:
        """Evict one from the agent's pool, unless all of them would not make room for `size`."""
        if not self._region.free_records:
            return any(self.evict_from(owner, 0) for owner in list(self._by_pool))
        if size <= SMALL:  # it can also go in the lane
            return self.evict_from(0, 0)
        return self.evict_from(0, max(1, size - self._region.bulk.unused))

    def evict_from(self, owner: int, shortfall: int) -> bool:
        """The same for any pool, which lacks `shortfall` bytes."""
        candidates = self._by_pool.get(owner)
        if candidates is None or candidates.total < shortfall:
            return False
        sizes = candidates.sizes
        for _ in range(len(sizes) if shortfall else 0):
            if self._gives_room(oldest := next(iter(sizes)), sizes[oldest]):
                break
            sizes.move_to_end(oldest)
        self.evict(next(iter(sizes)).envelope.address, reasons.EVICTED)
        return True

    def evict(self, address: Address, reason: str) -> None:
        for payload in self._outbox.payloads.at(address):
            self._outbox.withdraw(payload, "evicted")
        self._outbox.subscriptions.fail(address, reason)

    def evict_for_drain(self) -> None:
        """What nobody came for would otherwise keep the pod, and its devices, for a whole ttl."""
        if self._outbox.ledger.draining:
            cutoff = self._outbox.ledger.time.now() - DRAIN_SECONDS
            for body in [body for pool in self._by_pool.values() for body in pool.sizes]:
                if body.record.stamp < cutoff:
                    self.evict(body.envelope.address, reasons.POD_GONE)

    def _gives_room(self, body: Body, own_size: int) -> bool:
        spans = body.envelope.spans
        return any(span.buffer in self._freeable for span in spans) if spans else own_size > 0
