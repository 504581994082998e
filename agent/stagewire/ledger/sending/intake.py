"""A sender's room: who gets it, who waits for it, and when it comes back.

Calls get room in the order they came. A later one that fits may go first, but only until a whole
budget's worth has overtaken. Then later ones are held back, for as long as room keeps coming free.
So a large payload is neither starved nor left to block the edge.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from stagewire.errors import PoolFull, UnsupportedValue
from stagewire.ledger.interfaces import Call, Clock
from stagewire.ledger.loans import Loans
from stagewire.ledger.sending.buffers import Buffers
from stagewire.ledger.sending.credits import Credits
from stagewire.ledger.sending.payloads import Payload
from stagewire.ledger.sending.pins import Pins
from stagewire.ledger.sending.remotes import Remotes
from stagewire.pool.layout import ALIGNMENT
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.protocol import local
from stagewire.protocol.envelope import Envelope, body_start, pack, unpack
from stagewire.protocol.local import Extent, Failure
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


class Intake:
    def __init__(
        self,
        region: Region,
        loans: Loans,
        clock: Clock,
        pins: Pins,
        begun: Callable[[Payload], int],
        written: Callable[[Payload], None],
    ) -> None:
        """`begun` returns the token for the writer to ring as it goes, or 0."""
        self.waits = self.refused = 0
        self.credits = Credits(region, loans, written)
        self.remotes = Remotes(loans, region.layout.edge.budget)
        self._region = region
        self._edge = region.layout.edge
        self._loans = loans
        self._clock = clock
        self._pins = pins
        self._begun = begun
        self._written = written
        self._buffers = Buffers(loans, self._close)
        self._waiters: list[_Waiter] = []
        self._freed_at = clock()
        self._writers = 0

    @property
    def waiting(self) -> int:
        return len(self._waiters) + self.remotes.waiting

    @property
    def is_full(self) -> bool:
        return bool(self._waiters)

    @property
    def used(self) -> int:
        return self._region.used - self.credits.room

    @property
    def writing(self) -> int:
        """How many payloads may yet be committed."""
        return self._writers + self.credits.count

    def blocked(self) -> list[tuple[Call, str, int]]:
        """The calls that wait for room, with their keys and sizes."""
        return [(w.call, w.envelope.key, w.size) for w in self._waiters if w.envelope]

    def adopt(self) -> None:
        records = [(record.slot.state, record) for record in self._region.adopt(self._is_sound)]
        payloads = [
            self._reread(record)
            for state, record in records
            if state not in (State.BUFFER, State.CREDIT)
        ]
        self._buffers.adopt(
            [record for state, record in records if state is State.BUFFER],
            [span for payload in payloads for span in payload.envelope.spans],
        )
        for payload in payloads:
            # A damaged stamp must not keep it for ever.
            payload.queued = payload.record.stamp = min(payload.record.stamp, self._clock())
            self._count_in(payload)
            self._loans.after(payload.record, Hold.RECORD, partial(self._returned, payload))
        for state, record in records:
            if state is State.CREDIT:
                self.credits.adopt(record)

    def _is_sound(self, record: Record) -> bool:
        if record.slot.state in (State.BUFFER, State.CREDIT):
            return record.size > 0
        try:
            payload = self._reread(record)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        spans, size = payload.envelope.spans, payload.envelope.size
        within = 0 < size <= record.size - body_start(payload.record.envelope_size)
        return within and all(span.offset + span.size <= len(self._region.pool) for span in spans)

    def reserve(self, call: Call, request: local.Reserve) -> None:
        envelope = Envelope(
            request.key, request.offered, request.size, request.spans, request.terms, request.remote
        )
        whole = body_start(len(pack(envelope))) + envelope.payload_size
        if request.content > self._edge.budget or whole > self._edge.capacity:
            call.answer(self._too_large(request.content if whole <= self._edge.capacity else whole))
        elif not all(map(self._buffers.contains, request.spans)):
            call.answer(Failure.of(UnsupportedValue, "a tensor in it lies in freed pool memory"))
        else:
            self._buffers.use(request.spans)
            self._wait(_Waiter(call, request.size, envelope, self._clock()))

    def allocate(self, call: Call, request: local.Allocate) -> None:
        if request.size > self._edge.budget:
            call.answer(self._too_large(request.size))
        else:
            self._wait(_Waiter(call, request.size, None, self._clock()))

    def borrow(self, request: local.Borrow) -> local.Credits:
        count = 0 if self._waiters else request.count
        return local.Credits(self.credits.grant(request.size, count))

    def extents(self, payload: Payload) -> list[Extent]:
        """Where the payload's bytes lie, in order and without padding."""
        record, envelope = payload.record, payload.envelope
        body = record.offset + body_start(record.envelope_size), envelope.size
        return [body, *((span.offset, span.size) for span in envelope.spans)]

    def parts(self, payload: Payload) -> list[memoryview]:
        """The payload's bytes, in order."""
        record, envelope, pool = payload.record, payload.envelope, self._region.pool
        start = record.offset + body_start(record.envelope_size)
        parts = [pool[start : start + envelope.size]]
        for span in envelope.spans:
            parts += pool[span.offset : span.offset + span.size], _PADDING[: -span.size % ALIGNMENT]
        return parts

    def room(self, payload: Payload) -> list[Extent]:
        """All that stays in use for as long as the payload does."""
        records = payload.record, *self._buffers.records_of(payload.envelope.spans)
        return [(record.offset, record.size) for record in records]

    def free(self, payload: Payload) -> None:
        self._close(payload.record)
        if payload.envelope.spans:
            self._buffers.stop_using(payload.envelope.spans)
        if payload.envelope.remote:
            self.remotes.remove(payload.envelope.remote)

    def tick(self) -> None:
        self.credits.sweep()
        now = self._clock()
        for waiter in self._waiters:
            if waiter.patience is not None and now - self._freed_at > waiter.patience:
                waiter.since, waiter.overtaken, waiter.overtakers, waiter.patience = now, 0, 0, None
        self._grant_waiters()

    def refuse_waiters(self, failure: Failure) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            self._buffers.stop_using(waiter.envelope.spans if waiter.envelope else ())
            waiter.call.answer(failure)

    def _reread(self, record: Record) -> Payload:
        record = record.slot.read()  # a credit may have been spent since the first look
        return Payload.of(record, unpack(self._region.view(record)[: record.envelope_size]))

    def _wait(self, waiter: _Waiter) -> None:
        self._pins.reclaim()
        waiter.call.withdraw = partial(self._withdraw, waiter)
        self._waiters.append(waiter)
        self._grant_waiters()
        if self._waiters and self.credits.revoke():
            self._grant_waiters()
        self.waits += not waiter.call.answered

    def _withdraw(self, waiter: _Waiter) -> Failure:
        failure = Failure.of(
            PoolFull,
            f"no room for {format_size(waiter.size)} within {waiter.call.timeout:.3g}s:"
            f" {self._region.records} payloads and `empty` tensors use"
            f" {format_size(self._region.used)} of the edge's {format_size(self._edge.budget)}"
            f"{self._obstacle(waiter)}; have {self._edge.stage} consume faster,"
            f" or raise {self._edge.setting}",
        )
        # A stream's batch is tried again, for as long as its timeout allows.
        self.refused += bool(waiter.call.timeout) or not (waiter.envelope and waiter.envelope.terms)
        self._waiters.remove(waiter)
        self._buffers.stop_using(waiter.envelope.spans if waiter.envelope else ())
        self._grant_waiters()
        return failure

    def _obstacle(self, waiter: _Waiter) -> str:
        """Why there is no room, where the bytes in use do not show it."""
        if self._pins:
            return f", of which receivers on this node still map {len(self._pins)}"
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

    def _grant(self, waiter: _Waiter, lane_only: bool) -> Record | None:
        packed = pack(waiter.envelope) if waiter.envelope else b""
        start = body_start(len(packed))
        id_, now = next(self._loans.tokens), self._clock()
        record = self._region.open(id_, start + waiter.size, now, len(packed), lane_only=lane_only)
        if record is None:
            return None
        loan = local.Loan(0, record.slot.at, record.offset + start, waiter.size)
        if waiter.envelope:
            self._region.view(record)[: len(packed)] = packed
            record.slot.state = State.WRITING
            self._count_in(payload := Payload.of(record, waiter.envelope))
            loan.token = self._loans.lend(record, partial(self._returned, payload))
            loan.progress = self._begun(payload)
        else:
            loan.token = self._buffers.lend(record)
        waiter.call.answer(loan)
        return record

    def _count_in(self, payload: Payload) -> None:
        self._writers += 1
        if payload.envelope.remote:
            self.remotes.add(payload.envelope.remote)

    def _returned(self, payload: Payload) -> None:
        self._writers -= 1
        self._written(payload)

    def _close(self, record: Record) -> None:
        if record.offset >= self._region.layout.bulk:
            self._freed_at = self._clock()
        self._region.close(record)
        if self._waiters:
            self._grant_waiters()

    def _too_large(self, size: int) -> Failure:
        self.refused += 1
        edge = self._edge
        if edge.engine:
            what = f"{format_size(size)} of it is not tensors, arrays or bytes"
            return Failure.of(PoolFull, f"{what}, and only {format_size(edge.budget)} may be")
        needed = format_size(round_up(-(-size // edge.in_flight), KiB))
        fix = f"with inFlight: {edge.in_flight} it needs payloadSize: {needed} or more"
        return Failure.of(
            PoolFull,
            f"{format_size(size)} is more than the edge's whole budget of"
            f" {format_size(edge.budget)}; {f'raise {edge.setting}' if edge.share else fix}",
        )
