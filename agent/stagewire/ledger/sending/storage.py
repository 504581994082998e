"""The records in which a sender's bytes lie, from when room is granted until it is freed.

A body has one record, with its envelope and the bytes that its program writes. Spans in the
envelope name the rest, which lies in buffers: tensors from `empty`, received tensors that are
passed on, or the parts of a body that found no room in one piece.

Credits are records for small payloads, granted before those exist, so that `put` need not wait for
the agent. They reserve none of the budget: all are revoked as soon as a call finds no room.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from stagewire.ledger.leases import OpenLease
from stagewire.ledger.sending.payloads import Body
from stagewire.pool.layout import ALIGNMENT, SMALLEST_KEPT
from stagewire.pool.records import Record
from stagewire.pool.region import Region
from stagewire.pool.states import ABORTED, BUFFER, CREDIT, READY, WRITING
from stagewire.protocol import local
from stagewire.protocol.envelope import Envelope, body_start, pack, unpack
from stagewire.protocol.local import Extent, Span

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

_MOST_PARTS = 4096  # of a scattered body
_PADDING = memoryview(bytes(ALIGNMENT))


@dataclass(slots=True)
class _Buffer:
    record: Record
    users: int = 1


class Storage:
    def __init__(self, outbox: Outbox, region: Region) -> None:
        self.writers = 0  # bodies that may yet be committed
        self.credits = self.credit_bytes = 0  # of those not yet back, revoked or not
        self._outbox = outbox
        self._region = region
        self._stage = region.edge.stage
        self._leases = outbox.ledger.leases
        self._now = outbox.ledger.time.now
        self._buffers: dict[int, _Buffer] = {}  # by token
        self._open_credits: dict[int, Record] = {}
        self._unrung: list[int] = []

    @property
    def used(self) -> int:
        return self._region.used - self.credit_bytes

    # Granting room

    def open_body(self, request: local.Reserve, *, lane_only: bool) -> local.Lease | None:
        """Room for a payload, leased to its writer. None if there is none."""
        region, tokens, now = self._region, self._leases.tokens, self._now()
        readers = request.header.readers if request.header else 1
        if readers > 1 and region.free_records <= readers:
            return None
        envelope = Envelope(
            request.address, request.size, request.header, request.spans, request.remote
        )
        packed, parts = pack(envelope), list[Record]()
        size = body_start(len(packed)) + request.size
        record = region.open(next(tokens), size, now, lane_only=lane_only)
        if record is None and not lane_only and region.bulk.unused >= size:
            parts = self._open_parts(request.size, spare_records=1 + readers)
            spans = (Span(part.id, part.offset, part.size) for part in parts)
            envelope.size, envelope.scattered, envelope.spans = 0, True, (*spans, *request.spans)
            packed = pack(envelope)
            record = region.open(next(tokens), body_start(len(packed)), now) if parts else None
        if record is None:
            for part in parts:
                region.close(part)
            return None

        body = Body(record, envelope, envelope.payload_size)
        for part in parts:
            part.slot.write(part, BUFFER, part.id)
            self._buffers[part.id] = _Buffer(part)
        if readers > 1:
            body.reader_records = [self._open_reader_record(record, n) for n in range(readers)]
        region.view(record)[: len(packed)], record.envelope_size = packed, len(packed)
        record.slot.write(record, WRITING, record.id)
        self._begin_write(body)
        self._leases.add(record.id, OpenLease("write", self._stage, record, body))
        lease = local.Lease(record.id, record.slot.at, record.offset + body_start(len(packed)))
        lease.size, lease.extents = envelope.size, tuple((p.offset, p.size) for p in parts)
        lease.progress = self._outbox.previews.begin(body)
        return lease

    def open_buffer(self, size: int, *, lane_only: bool) -> local.Lease | local.Done | None:
        """The same for a tensor from `empty`. Done if there is room, but not in one piece."""
        region = self._region
        record = region.open(next(self._leases.tokens), size, self._now(), lane_only=lane_only)
        if record is None:
            is_split = not lane_only and region.free_records and region.bulk.unused >= size
            return local.Done() if is_split else None
        record.slot.write(record, BUFFER, record.id)
        self._buffers[record.id] = _Buffer(record)
        self._leases.add(record.id, OpenLease("buffer", self._stage, record))
        return local.Lease(record.id, record.slot.at, record.offset, size)

    def open_credits(self, size: int, count: int) -> local.Credits:
        region, edge = self._region, self._region.edge
        by_bytes = (edge.lane // 2 - self.credit_bytes) // size
        count = min(count, by_bytes, edge.records // 8 - self.credits)
        crowded = region.used > edge.budget // 2
        records = region.open_credits(self._leases.tokens, size, count, lane_only=crowded)
        for record in records:
            self._open_credits[record.id] = record
            self._leases.by_token[record.id] = OpenLease("credit", self._stage, record)
        self.credits += len(records)
        self.credit_bytes += len(records) * size
        return local.Credits([(record.id, record.slot.at, record.offset) for record in records])

    def revoke_credits(self) -> bool:
        """Take back all unused credits. False if there were none."""
        tokens = list(self._open_credits)
        for token in tokens:
            self._leases.check(token)
        return bool(tokens)

    def sweep_credits(self) -> None:
        """Find those that were spent with no ring.

        Each waits one tick, so that pending rings are answered first, in order.
        """
        for token in self._unrung:
            self._leases.check(token)
        self._unrung = [t for t, record in self._open_credits.items() if record.slot.state is READY]

    # When a program has finished

    def write_ended(self, body: Body) -> None:
        self.writers -= 1
        self._outbox.commit(body)
        self._outbox.previews.end(body)

    def credit_ended(self, record: Record) -> None:
        self._open_credits.pop(record.id, None)
        self.credits -= 1
        self.credit_bytes -= record.size
        if record.slot.state is not READY:
            self._region.close(record)
            self._outbox.admission.grant_waiters()
            return
        record.envelope_size, record.stamp = record.slot.spending()
        envelope = unpack(self._region.pool[record.offset : record.offset + record.envelope_size])
        if (size := body_start(record.envelope_size) + envelope.size) < record.size:
            self._region.trim(record, size)
        body = Body(record, envelope, envelope.size)
        self._outbox.streams.count(body, 1)
        self._outbox.commit(body)

    # Reading and freeing

    def parts(self, body: Body) -> list[memoryview]:
        """Its bytes, in order."""
        record, envelope, pool = body.record, body.envelope, self._region.pool
        start = record.offset + body_start(record.envelope_size)
        parts = [pool[start : start + envelope.size]]
        for span in envelope.spans:
            parts += pool[span.offset : span.offset + span.size], _PADDING[: -span.size % ALIGNMENT]
        return parts

    def extents(self, body: Body) -> list[Extent]:
        """Where its bytes lie, in order and without padding."""
        record, envelope = body.record, body.envelope
        own = record.offset + body_start(record.envelope_size), envelope.size
        return [own, *((span.offset, span.size) for span in envelope.spans)]

    def records_of(self, body: Body) -> set[Record]:
        """All in this edge's room that stay in use for as long as it does."""
        buffers = (self._buffers.get(span.buffer) for span in body.envelope.spans)
        return {body.record, *(buffer.record for buffer in buffers if buffer)}

    def release(self, body: Body) -> None:
        """One of its users has finished."""
        body.users -= 1
        if not body.users and not (body.size >= SMALLEST_KEPT and self._outbox.sharing.keeps(body)):
            self.free(body)

    def free(self, body: Body) -> None:
        outbox, envelope = self._outbox, body.envelope
        was_in_bulk = body.record.offset >= self._region.layout.bulk or envelope.scattered
        self._region.close(body.record)
        outbox.streams.count(body, -1)
        if envelope.spans:
            self.release_spans(envelope.spans)
        if envelope.remote:
            outbox.remotes.remove(envelope.remote, body.record.id)
        if outbox.admission.waiters:
            outbox.admission.room_freed(was_in_bulk)

    # Buffers

    def contains(self, span: Span) -> bool:
        own = self._buffers.get(span.buffer)
        record = own.record if own else self._leases.received(span.buffer)
        return record is not None and 0 <= span.offset - record.offset <= record.size - span.size

    def freed_with(self, token: int, users: int) -> int:
        """The room that a buffer gives when that many of its users end."""
        buffer = self._buffers.get(token)
        return buffer.record.size if buffer and 0 < users == buffer.users else 0

    def retain_spans(self, spans: Iterable[Span]) -> None:
        for span in spans:
            if own := self._buffers.get(span.buffer):
                own.users += 1
                self._outbox.eviction.update_buffer(span.buffer)
            else:
                self._leases.retain(span.buffer)

    def release_spans(self, spans: Iterable[Span]) -> None:
        for span in spans:
            if span.buffer in self._buffers:
                self.release_buffer(span.buffer)
            else:
                self._leases.release(span.buffer)

    def release_buffer(self, token: int) -> None:
        buffer = self._buffers[token]
        buffer.users -= 1
        self._outbox.eviction.update_buffer(token)
        if not buffer.users:
            del self._buffers[token]
            self._region.close(buffer.record)
            self._outbox.admission.room_freed(buffer.record.offset >= self._region.layout.bulk)

    # After a restart

    def adopt(self) -> None:
        """Take over the records that an earlier agent left."""
        bodies: dict[int, Body] = {}
        buffers, credits, of_readers = list[Record](), list[Record](), list[Record]()
        for record in self._region.adopt(self._is_sound):
            if record.slot.state is ABORTED:
                self._outbox.streams.adopt_abort(record)
            elif not record.size:
                of_readers.append(record)
            elif (state := record.slot.state) in (BUFFER, CREDIT):
                (buffers if state is BUFFER else credits).append(record)
            else:
                bodies[record.id] = self._reread(record)
        for record in of_readers:
            body = bodies.get(record.offset)
            if body and body.reader_records is not None:
                record.stamp = body.record.stamp
                body.reader_records = [*body.reader_records, record]
            else:
                self._region.close(record)
        self._buffers = {record.slot.token: _Buffer(record) for record in buffers}
        for body in bodies.values():
            self.retain_spans(body.envelope.spans)
        for token, buffer in list(self._buffers.items()):
            self._leases.end_when_free(token, OpenLease("buffer", self._stage, buffer.record))
        for body in bodies.values():
            self._begin_write(body)
            lease = OpenLease("write", self._stage, body.record, body)
            self._leases.end_when_free(body.record.slot.token, lease)
        for record in credits:
            self.credits += 1
            self.credit_bytes += record.size
            self._leases.end_when_free(record.slot.token, OpenLease("credit", self._stage, record))

    def _is_sound(self, record: Record) -> bool:
        if not record.size or record.slot.state in (BUFFER, CREDIT, ABORTED):
            return True
        try:
            body = self._reread(record)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        spans, size = body.envelope.spans, body.envelope.size
        within = body.size > 0 and 0 <= size <= record.size - body_start(body.record.envelope_size)
        return within and all(span.offset + span.size <= len(self._region.pool) for span in spans)

    def _reread(self, record: Record) -> Body:
        record = record.slot.read()  # a credit may have been spent since the first look
        record.stamp = min(record.stamp, self._now())  # a damaged one must not keep it for ever
        envelope = unpack(self._region.view(record)[: record.envelope_size])
        has_several = envelope.header is not None and envelope.header.readers > 1
        return Body(record, envelope, envelope.payload_size, [] if has_several else None)

    def _begin_write(self, body: Body) -> None:
        self.writers += 1
        self._outbox.streams.count(body, 1)
        if body.envelope.remote:
            self._outbox.remotes.add(body.envelope.remote)

    def _open_parts(self, size: int, spare_records: int) -> list[Record]:
        """The fewest free extents that add up to `size`. Empty if that takes too many."""
        region, parts = self._region, list[Record]()
        while size and len(parts) < _MOST_PARTS and region.free_records > spare_records:
            length = min(size, region.bulk.largest)
            part = region.open(next(self._leases.tokens), length, self._now())
            assert part is not None  # the caller has seen that the bulk has enough
            parts.append(part)
            size -= length
        while size and parts:
            region.close(parts.pop())
        return parts

    def _open_reader_record(self, body: Record, number: int) -> Record:
        record = self._region.open(next(self._leases.tokens), 0, body.stamp)
        assert record is not None  # the caller has counted the free ones
        record.offset, record.envelope_size = body.id, number
        record.slot.write(record, READY)
        return record
