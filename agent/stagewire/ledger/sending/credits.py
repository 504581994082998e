"""Room for small payloads, lent before they exist, so that `put` need not wait for the agent.

A credit is no claim on the budget: all are revoked as soon as a call finds no room, and figures
leave them out.
"""

from collections.abc import Callable
from functools import partial

from stagewire.ledger.loans import Loans
from stagewire.ledger.sending.payloads import Payload
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.protocol.envelope import body_start, unpack

_READY = State.READY


class Credits:
    def __init__(self, region: Region, loans: Loans, spent: Callable[[Payload], None]) -> None:
        self.count = self.room = 0  # of those not yet back, revoked or not
        self._region = region
        self._loans = loans
        self._spent = spent
        self._open: dict[int, Record] = {}  # by token
        self._unrung: list[int] = []

    def grant(self, size: int, count: int) -> list[tuple[int, int, int]]:
        region, edge = self._region, self._region.layout.edge
        count = min(count, (edge.lane // 2 - self.room) // size, edge.records // 8 - self.count)
        crowded = region.used > edge.budget // 2
        records = region.open_credits(self._loans.tokens, size, count, lane_only=crowded)
        for record in records:
            self._open[record.id], self._loans.listeners[record.id] = record, self._rung
        self.count += len(records)
        self.room += len(records) * size
        return [(record.id, record.slot.at, record.offset) for record in records]

    def adopt(self, record: Record) -> None:
        self.count += 1
        self.room += record.size
        self._loans.after(record, Hold.RECORD, partial(self._returned, record))

    def revoke(self) -> bool:
        """False if there were none."""
        tokens = list(self._open)
        for token in tokens:
            self._loans.recall(token)
        return bool(tokens)

    def sweep(self) -> None:
        """Find those that were spent without a ring. Not at first sight: rings keep order."""
        for token in self._unrung:
            self._loans.recall(token)
        self._unrung = [t for t, record in self._open.items() if record.slot.state is State.READY]

    def _rung(self, token: int) -> None:
        del self._loans.listeners[token]
        record = self._open.pop(token)
        if record.slot.state is _READY:  # its client has done with it
            self._returned(record)
        else:
            self._loans.after(record, Hold.RECORD, partial(self._returned, record))

    def _returned(self, record: Record) -> None:
        self.count -= 1
        self.room -= record.size
        if record.slot.state is not _READY:
            self._region.close(record)
            return
        record.envelope_size, record.stamp = record.slot.spending()
        found = unpack(self._region.pool[record.offset : record.offset + record.envelope_size])
        if (size := body_start(record.envelope_size) + found.size) < record.size:
            self._region.trim(record, size)
        self._spent(Payload(record, found, found.size, record.stamp, (found.offered, found.key)))
