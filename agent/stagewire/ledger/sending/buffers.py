"""Tensors from `empty`. Each stays while the program has it, or a payload has a span of it."""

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

    def record_of(self, span: Span) -> Record:
        return self._by_token[span.buffer].record

    def contains(self, span: Span) -> bool:
        if span.buffer not in self._by_token:
            return False
        record = self.record_of(span)
        return 0 <= span.offset - record.offset <= record.size - span.size

    def use(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self._by_token[span.buffer].users += 1

    def stop_using(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self._let_go(span.buffer)

    def _watch(self, record: Record) -> None:
        self._loans.after(record, Hold.VIEW, partial(self._let_go, record.slot.token))

    def _let_go(self, token: int) -> None:
        self._by_token[token].users -= 1
        if not self._by_token[token].users:
            self._unused(self._by_token.pop(token).record)
