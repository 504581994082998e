"""A sender's room: who gets it, who waits for it, and when it comes back.

Calls get room in the order they came. A later one that fits may go first, but only until a whole
budget's worth has overtaken. Then later ones are held back, for as long as room keeps coming free.
So a large payload is neither starved nor left to block the edge.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from stagewire.errors import PoolFull, UnsupportedValue
from stagewire.ledger.envelope import Envelope, body_start
from stagewire.ledger.loans import Loans
from stagewire.ledger.ports import Call, Clock
from stagewire.pool.layout import ALIGNMENT
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.protocol.local import Allocate, Failure, Loan, Reserve, Span
from stagewire.units import KiB, format_size, round_up

_SHORTEST_STALL = 1.0
_PADDING = memoryview(bytes(ALIGNMENT))


@dataclass(eq=False, slots=True)
class _Waiter:
    call: Call
    size: int
    envelope: Envelope | None  # None for a buffer
    since: float  # when the next two were last zero
    overtaken: int = 0  # bytes
    overtakers: int = 0
    patience: float | None = None  # set while it holds others back: how long a lull it waits out


@dataclass(slots=True)
class _Buffer:
    record: Record
    users: int = 1  # the program's tensor, and each span of it in a payload


class Intake:
    def __init__(
        self,
        region: Region,
        loans: Loans,
        clock: Clock,
        publish: Callable[[Record, Envelope], None],
    ) -> None:
        self._region = region
        self._edge = region.layout.edge
        self._loans = loans
        self._clock = clock
        self._publish = publish
        self._waiters: list[_Waiter] = []
        self._buffers: dict[int, _Buffer] = {}
        self._freed_at = clock()
        self.writing = 0

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def adopt(self) -> None:
        records = self._region.adopt()
        buffers = [record for record in records if record.slot.state is State.BUFFER]
        self._buffers = {record.slot.token: _Buffer(record) for record in buffers}
        for record in records:
            if record.slot.state is not State.BUFFER:
                envelope = Envelope.unpack(self._region.view(record)[: record.envelope_size])
                self._use(envelope.spans)
                self.writing += 1
                self._loans.after(record, Hold.RECORD, partial(self._written, record, envelope))
        for record in buffers:
            self._loans.after(record, Hold.RECORD, partial(self._watch_buffer, record))

    def reserve(self, call: Call, request: Reserve) -> None:
        envelope = Envelope(request.key, request.offered, request.spans)
        whole = body_start(len(envelope.pack())) + request.size + envelope.span_bytes
        if request.content > self._edge.budget or whole > self._edge.capacity:
            call.answer(self._too_large(request.content if whole <= self._edge.capacity else whole))
        elif not all(map(self._is_in_buffer, request.spans)):
            call.answer(Failure.of(UnsupportedValue, "a tensor in it lies in freed pool memory"))
        else:
            self._use(request.spans)
            self._wait(_Waiter(call, request.size, envelope, self._clock()))

    def allocate(self, call: Call, request: Allocate) -> None:
        if request.size > self._edge.budget:
            call.answer(self._too_large(request.size))
        else:
            self._wait(_Waiter(call, request.size, None, self._clock()))

    def parts(self, record: Record, envelope: Envelope) -> Iterator[memoryview]:
        """The payload's bytes, in order."""
        yield self._region.view(record)[body_start(record.envelope_size) :]
        for span in envelope.spans:
            yield self._region.pool[span.offset : span.offset + span.size]
            yield _PADDING[: -span.size % ALIGNMENT]

    def tick(self) -> None:
        now = self._clock()
        for waiter in self._waiters:
            if waiter.patience is not None and now - self._freed_at > waiter.patience:
                waiter.since, waiter.overtaken, waiter.overtakers, waiter.patience = now, 0, 0, None
        self._grant_waiters()

    def free(self, record: Record, envelope: Envelope) -> None:
        self._close(record)
        self._stop_using([span.buffer for span in envelope.spans])

    def _wait(self, waiter: _Waiter) -> None:
        waiter.call.withdraw = partial(self._withdraw, waiter)
        self._waiters.append(waiter)
        self._grant_waiters()

    def _withdraw(self, waiter: _Waiter) -> Failure:
        failure = Failure.of(
            PoolFull,
            f"no room for {format_size(waiter.size)} within {waiter.call.timeout:.3g}s:"
            f" {self._region.records} payloads and `empty` tensors use"
            f" {format_size(self._region.used)} of the edge's {format_size(self._edge.budget)}"
            f"{self._obstacle(waiter)}; have {self._edge.stage} consume faster,"
            f" or raise {self._edge.setting}",
        )
        self._waiters.remove(waiter)
        self._stop_using([span.buffer for span in waiter.envelope.spans] if waiter.envelope else [])
        return failure

    def _obstacle(self, waiter: _Waiter) -> str:
        """Why there is no room, where the bytes in use do not show it."""
        if self._region.records == self._edge.records:
            return ", and that is as many as it can hold"
        if self._region.used + waiter.size > self._edge.budget:
            return ""
        for earlier in self._waiters[: self._waiters.index(waiter)]:
            if earlier.patience is not None:
                return f", and the rest is kept for an earlier {format_size(earlier.size)}"
        return ", and split the rest into smaller pieces"

    def _grant_waiters(self) -> None:
        passed: list[_Waiter] = []
        for waiter in self._waiters:
            held_back = any(earlier.patience is not None for earlier in passed)
            if (record := self._grant(waiter, lane_only=held_back)) is None:
                passed.append(waiter)
            elif record.offset >= self._region.layout.bulk:
                for earlier in passed:
                    self._overtake(earlier, record.size)
        self._waiters = passed

    def _overtake(self, waiter: _Waiter, size: int) -> None:
        waiter.overtaken += size
        waiter.overtakers += 1
        if waiter.overtaken >= self._edge.budget:
            pace = (self._clock() - waiter.since) / waiter.overtakers
            waiter.patience = max(_SHORTEST_STALL, 4 * pace)

    def _close(self, record: Record) -> None:
        if record.offset >= self._region.layout.bulk:
            self._freed_at = self._clock()
        self._region.close(record)

    def _grant(self, waiter: _Waiter, lane_only: bool) -> Record | None:
        packed = waiter.envelope.pack() if waiter.envelope else b""
        start = body_start(len(packed))
        id_, now = next(self._loans.tokens), self._clock()
        record = self._region.open(id_, start + waiter.size, now, len(packed), lane_only=lane_only)
        if record is None:
            return None
        if waiter.envelope:
            self._region.view(record)[: len(packed)] = packed
            record.slot.state = State.WRITING
            self.writing += 1
            token = self._loans.lend(record, partial(self._written, record, waiter.envelope))
        else:
            token = self._loans.lend(record, partial(self._watch_buffer, record))
            record.slot.state = State.BUFFER
            self._buffers[token] = _Buffer(record)
        waiter.call.answer(Loan(token, record.slot.at, record.offset + start, waiter.size))
        return record

    def _written(self, record: Record, envelope: Envelope) -> None:
        self.writing -= 1
        if record.slot.state is State.WRITING:
            self.free(record, envelope)
        else:
            self._publish(record, envelope)

    def _watch_buffer(self, record: Record) -> None:
        self._loans.after(record, Hold.VIEW, partial(self._stop_using, [record.slot.token]))

    def _is_in_buffer(self, span: Span) -> bool:
        buffer = self._buffers.get(span.buffer)
        if buffer is None:
            return False
        return 0 <= span.offset - buffer.record.offset <= buffer.record.size - span.size

    def _use(self, spans: list[Span]) -> None:
        for span in spans:
            self._buffers[span.buffer].users += 1

    def _stop_using(self, tokens: list[int]) -> None:
        for token in tokens:
            self._buffers[token].users -= 1
            if not self._buffers[token].users:
                self._close(self._buffers.pop(token).record)
        self._grant_waiters()

    def _too_large(self, size: int) -> Failure:
        edge = self._edge
        needed = format_size(round_up(-(-size // edge.in_flight), KiB))
        fix = f"with inFlight: {edge.in_flight} it needs payloadSize: {needed} or more"
        return Failure.of(
            PoolFull,
            f"{format_size(size)} is more than the edge's whole budget of"
            f" {format_size(edge.budget)}; {f'raise {edge.setting}' if edge.share else fix}",
        )
