"""Tensors that are sent from where they lie: those from `empty`, and received ones passed on.

Each stays while the program has it, or a payload has a span of it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from stagewire.ledger.loans import Loans
from stagewire.pool.records import Record, State
from stagewire.pool.tokens import Hold
from stagewire.protocol.local import Span


@dataclass(slots=True)
class _Buffer:
    record: Record
    users: int = 1


class Buffers:
    def __init__(self, loans: Loans, unused: Callable[[Record], None]) -> None:
        self._loans = loans
        self._unused = unused
        self._by_token: dict[int, _Buffer] = {}

    def lend(self, record: Record) -> int:
        token = self._loans.lend(record, partial(self._watch, record))
        record.slot.state = State.BUFFER
        self._by_token[token] = _Buffer(record)
        return token

    def adopt(self, records: list[Record], spans: Iterable[Span]) -> None:
        self._by_token = {record.slot.token: _Buffer(record) for record in records}
        self.use(spans)
        for record in records:
            self._loans.after(record, Hold.RECORD, partial(self._watch, record))

    def records_of(self, spans: Iterable[Span]) -> list[Record]:
        """Those in this edge's own room."""
        return [self._by_token[s.buffer].record for s in spans if s.buffer in self._by_token]

    def contains(self, span: Span) -> bool:
        own = self._by_token.get(span.buffer)
        record = own.record if own else self._loans.received(span.buffer)
        return record is not None and 0 <= span.offset - record.offset <= record.size - span.size

    def use(self, spans: Iterable[Span]) -> None:
        for span in spans:
            if own := self._by_token.get(span.buffer):
                own.users += 1
            else:
                self._loans.retain(span.buffer)

    def stop_using(self, spans: Iterable[Span]) -> None:
        for span in spans:
            if span.buffer in self._by_token:
                self._let_go(span.buffer)
            else:
                self._loans.release(span.buffer)

    def _watch(self, record: Record) -> None:
        self._loans.after(record, Hold.VIEW, partial(self._let_go, record.slot.token))

    def _let_go(self, token: int) -> None:
        self._by_token[token].users -= 1
        if not self._by_token[token].users:
            self._unused(self._by_token.pop(token).record)
