"""Room for small payloads, lent before they exist, so that `put` need not wait for the agent.

A credit is no claim on the budget: all are revoked as soon as a call finds no room, and figures
leave them out.
"""

from collections.abc import Callable
from functools import partial

from stagewire.ledger.loans import Loans
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.protocol import envelope
from stagewire.protocol.envelope import Envelope, body_start


class Credits:
    def __init__(
        self, region: Region, loans: Loans, spent: Callable[[Record, Envelope], None]
    ) -> None:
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
        listeners, rung = self._loans.listeners, self._rung
        granted = []
        for _, token in zip(range(count), self._loans.tokens, strict=False):
            if (record := region.open(token, size, 0.0, lane_only=crowded)) is None:
                break
            record.slot.lend(token)
            record.slot.state = State.CREDIT
            self._open[token], listeners[token] = record, rung
            granted.append((token, record.slot.at, record.offset))
        self.count += len(granted)
        self.room += len(granted) * size
        return granted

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
        self._loans.after(record, Hold.RECORD, partial(self._returned, record))

    def _returned(self, record: Record) -> None:
        self.count -= 1
        self.room -= record.size
        if record.slot.state is State.CREDIT:
            self._region.close(record)
            return
        record = record.slot.read()
        packed = self._region.pool[record.offset : record.offset + record.envelope_size]
        found = envelope.unpack(packed)
        self._region.trim(record, body_start(record.envelope_size) + found.size)
        self._spent(record, found)
