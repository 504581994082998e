"""Batches that a Stage has read, and that their sender keeps in case that Stage dies.

They are kept only as far as there is room to spare. If the Stage dies after some have gone, the
request's Caller replays it.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from stagewire.ledger.sending.payloads import Payload

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox


class KeptBatches:
    def __init__(self, outbox: Outbox, most_bytes: int, most_batches: int) -> None:
        self._outbox = outbox
        self._most_bytes, self._most_batches = most_bytes, most_batches
        self._sizes: OrderedDict[Payload, int] = OrderedDict()  # oldest first
        self._total = 0

    def __contains__(self, batch: Payload) -> bool:
        return batch in self._sizes

    def add(self, batch: Payload, size: int) -> None:
        if batch not in self._sizes:
            self._sizes[batch] = size
            self._total += size
        self.trim()

    def discard(self, batch: Payload) -> None:
        self._total -= self._sizes.pop(batch, 0)

    def trim(self) -> None:
        """Free those that are over the limits, and any that a call is waiting for the room of."""
        outbox = self._outbox
        while self._sizes and (
            self._total > self._most_bytes
            or len(self._sizes) > self._most_batches
            or outbox.admission.waiters
        ):
            self.discard(oldest := next(iter(self._sizes)))
            if oldest.claimant:
                outbox.delivered(oldest, oldest.claimant, outbox.ledger.time.now())
