"""A sender's streams.

Each batch is a payload, so delivery needs nothing new. What is kept here is the rest: how far a
writer may run ahead, what it is told of its reader, and why a batch will never come.

A batch that its reader is not waiting for is written only while half the budget stays free, and its
stream has at most a quarter. So a stream whose reader is waiting finds room, however many others
have stalled. Requests that are offered while a stream is open keep to the same half, or they could
starve the stream that they are queued behind. A reply may run further ahead than other streams, so
that a Caller that is held up does not hold up the handler, and with it other Callers.

A framework that streams by putting numbered keys has them keep to that half too.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stagewire.errors import PoolFull, StreamAborted
from stagewire.ledger.interfaces import Call
from stagewire.ledger.sending.kept_batches import KeptBatches
from stagewire.ledger.sending.payloads import Body, Payload, Receiver
from stagewire.pool.layout import SMALL
from stagewire.pool.records import Record
from stagewire.pool.region import Region
from stagewire.pool.states import ABORTED
from stagewire.pool.tokens import TOKEN_LIMIT
from stagewire.protocol import peer
from stagewire.protocol.address import Address, BatchInfo, ReplyTo, is_chunk
from stagewire.protocol.figures import Fate
from stagewire.protocol.local import Events, Failure, Progress, Reserve
from stagewire.protocol.notices import StreamAbort

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

MOST_AHEAD = 64  # batches that a stream's reader has not asked for
REMEMBER_SECONDS = 60.0  # why a stream was aborted
_MOST_REMEMBERED = 2048
_MOST_RETRIED = 1024  # paused writers, at each tick
_WRITER_GONE = "the program that was writing it has died, or closed its wire"
_FORGOTTEN = "it was aborted, and the reason was lost when the agent restarted"
_UNNAMED = Address("stream")  # for an abort that needs no more than the stream's id


@dataclass(eq=False)
class _Stream:
    """A stream that has batches in the pool."""

    writer: int
    reply_to: ReplyTo | None
    progress: Progress
    advanced_at: float  # when its reader last claimed a batch, or else it began to wait
    batches: dict[Payload, BatchInfo] = field(default_factory=dict)
    size: int = 0  # of those


@dataclass
class _Reader:
    """A reader that has asked for a batch that is not here."""

    receiver: Receiver
    want: peer.Want
    orphaned: bool = False  # at the last tick; a last batch may have been on its way then

    @property
    def waits(self) -> bool:
        return self.receiver.wants.get(self.want.address) == self.want.number


class Streams:
    def __init__(self, outbox: Outbox, region: Region) -> None:
        self.paused: OrderedDict[Call[Reserve], None] = OrderedDict()  # by flow control
        # ABORTED records, by stream, until the writer confirms. Without one, a writer would take
        # the missing batches for delivered after a restart of the agent.
        self.unheard: dict[int, Record] = {}
        self.kept = KeptBatches(outbox, region.edge.budget // 8, region.edge.records // 8)
        self._outbox = outbox
        self._region, self._edge = region, region.edge
        self._now = outbox.ledger.time.now
        self._streams: dict[int, _Stream] = {}
        self._readers: dict[int, _Reader] = {}  # by stream
        self._bytes = self._records = 0  # of all batches, written or not
        self._paused_by: dict[Address | int, dict[Call[Reserve], None]] = {}  # address, or stream
        # By stream; and by its first batch's address, if no reader has had that.
        self._aborted: OrderedDict[int | Address, tuple[float, StreamAbort]] = OrderedDict()

    @property
    def has_spare_records(self) -> bool:
        return self._records < self._edge.records // 2

    @property
    def paused_puts(self) -> int:
        return sum(call.request.address.kind == "put" for call in self.paused)

    def count(self, body: Body, change: int) -> None:
        """A body has been given room (1), or freed (-1)."""
        envelope = body.envelope
        if is_chunk(envelope.address, envelope.header):
            self._records += change
            self._bytes += change * self._weight(body)
        elif envelope.remote and envelope.address.kind == "put":  # it may be a chunk's descriptor
            self._records += change

    def adopt_abort(self, record: Record) -> None:
        self.unheard[record.id] = record
        self._remember(record.id, self._notice_for(record))

    def add_to_snapshot(self, events: Events, writer: int) -> None:
        """All that a program needs to know, if it has missed some events."""
        streams, aborted = self._streams.items(), self._aborted.items()
        events.progress |= {id_: each.progress for id_, each in streams if each.writer == writer}
        notices = (notice for name, (_, notice) in aborted if isinstance(name, int))
        events.notices += [replace(notice, first=_UNNAMED) for notice in notices]
        events.notices += map(self._notice_for, self.unheard.values())

    def tick(self) -> None:
        cutoff = self._now() - REMEMBER_SECONDS
        while self._aborted and next(iter(self._aborted.values()))[0] < cutoff:
            self._aborted.popitem(last=False)
        for id_, record in list(self.unheard.items()):
            if not self._outbox.ledger.leases.is_alive(record.offset % TOKEN_LIMIT):
                self._region.close(self.unheard.pop(id_))
        self._abort_those_with_no_writer()
        self._abort_those_with_no_caller()
        self._abort_those_whose_caller_stalls()
        for call in (retried := list(islice(self.paused, _MOST_RETRIED))):
            self.paused.move_to_end(call)
        self._resume(retried)

    # From the writer

    def reserve(self, call: Call[Reserve]) -> None:
        """Pass it on for room once flow control allows."""
        stream = _stream_of(call.request)
        if stream in self._aborted:
            call.answer(Failure.of(StreamAborted, self._aborted[stream][1].reason))
        elif self._may_write(call.request):
            self._outbox.admission.request(call)
        else:
            self.paused[call] = None
            for name in (call.request.address, stream):
                self._paused_by.setdefault(name, {})[call] = None
            if call.request.address.kind == "put":  # or a receiver might never ask for it
                self._outbox.subscriptions.advertise(call.request.address)

    def cancel(self, call: Call[Reserve], failure: Failure | None = None) -> None:
        behind = f"its reader is behind; have it read, or raise {self._edge.setting}"
        self._unpause(call)
        call.answer(failure or Failure.of(PoolFull, behind))

    def published(self, payload: Payload, batch: BatchInfo) -> bool:
        """False if its stream has been aborted meanwhile."""
        if aborted := self._aborted.get(batch.stream):
            # The stream may have had no batch here then, and so left no record of its abort.
            writer = self._record_abort(batch.stream, batch.writer)
            self._outbox.ledger.events.announce(replace(aborted[1], writer=writer))
            return False
        self._aborted.pop(payload.address, None)
        if batch.stream not in self._streams:
            reply_to = payload.header.reply_to if payload.header else None
            progress = Progress(batch.number, batch.number)
            self._streams[batch.stream] = _Stream(batch.writer, reply_to, progress, self._now())
        stream = self._streams[batch.stream]
        stream.batches[payload] = batch
        stream.size += self._weight(payload.body)
        if batch.number < stream.progress.delivered:  # its ring was lost, and a later one's was not
            stream.progress = Progress(batch.number, batch.number)
        return True

    def writer_aborts(self, notice: StreamAbort, unwritten: bool) -> None:
        """A writer also says this once it has heard of another's abort."""
        self.abort(notice, unwritten, by_writer=True)
        if record := self.unheard.pop(notice.stream, None):
            self._region.close(record)

    def abort(
        self,
        notice: StreamAbort,
        unwritten: bool = False,
        *,
        by_reader: bool = False,
        by_writer: bool = False,
    ) -> None:
        """Free its batches, and tell both ends."""
        if (id_ := notice.stream) in self._aborted:
            return
        stream, reader = self._streams.pop(id_, None), self._readers.pop(id_, None)
        self._remember(id_, notice := replace(notice, stage=self._edge.stage, writer=0))
        batches = stream.batches if stream else {}
        writer = self._record_abort(id_, stream.writer) if stream and not by_writer else 0
        self._outbox.ledger.events.announce(replace(notice, writer=writer))
        firsts = [each.address for each, batch in batches.items() if not batch.number]
        first = firsts[0] if firsts else notice.first if unwritten else None
        if stream and stream.reply_to and firsts and (by_reader or by_writer):
            self._outbox.replies.report_loss(stream.reply_to)  # it has no reader to hear of this
        if reader and reader.waits:
            self._fail_want(reader.receiver, reader.want.address, notice)
        elif first and first.kind == "stream" and not first.stream and not by_reader:
            if receiver := self._outbox.subscriptions.first_for(first):
                self._fail_want(receiver, first, notice)
            else:
                self._remember(first, notice)
        for call in list(self._paused_by.get(id_, ())):
            self.cancel(call, Failure.of(StreamAborted, notice.reason))
        for payload in batches:
            self._outbox.withdraw(payload, "discarded")

    def abort_all_of(self, batches: Iterable[Payload], reason: str, by_reader: bool) -> None:
        for payload in batches:
            if payload.header and (batch := payload.header.batch):
                self.abort(StreamAbort(_UNNAMED, batch.stream, reason), by_reader=by_reader)

    def remove_edge(self, failure: Failure) -> None:
        """Before all batches are dropped, so that each is counted, and no stream is aborted."""
        for call in list(self.paused):
            self.cancel(call, failure)
        self._streams.clear()

    # From the reader

    def refuse(self, notice: StreamAbort) -> None:
        if notice.stream:
            self.abort(notice, by_reader=True)
        else:
            self.abort_all_of(self._outbox.payloads.at(notice.first), notice.reason, by_reader=True)
            self._outbox.ledger.events.announce(replace(notice, stage=self._edge.stage))

    def drop_if_cut_short(self, payload: Payload) -> bool:
        """Abort its stream if the writer died before the end, and say whether it did."""
        batch = payload.header.batch if payload.header else None
        if batch is None or self._outbox.ledger.leases.is_alive(batch.writer):
            return False
        if any(each.last for each in self._streams[batch.stream].batches.values()):
            return False
        self.abort_all_of([payload], _WRITER_GONE, by_reader=True)
        return True

    def reader_has(self, receiver: Receiver, next_batch: Address) -> None:
        """It asks for this batch, and so has read those before."""
        stream = self._streams.get(next_batch.stream)
        read = [
            payload
            for payload, batch in (stream.batches.items() if stream else ())
            if batch.number < next_batch.number and payload not in self.kept
        ]
        for payload in read:
            if payload.claimant is receiver:
                self.kept.add(payload, self._weight(payload.body))

    def claim_ahead(self, receiver: Receiver, want: peer.Want, room: int) -> None:
        """The batches after the wanted one, so that they cross while that is being read."""
        outbox, batch = self._outbox, want.address
        for number in range(batch.number + 1, batch.number + 1 + want.ahead):
            payload = outbox.payloads.oldest_unclaimed(replace(batch, number=number))
            if payload is None or (room := room - payload.body.size) < 0:
                return
            claim = outbox.claim(payload, receiver)
            claim.ahead = True
            receiver.tell(claim)

    def wanted(self, receiver: Receiver, want: peer.Want) -> None:
        """It has subscribed to a batch that is not here."""
        address = want.address
        if found := self._aborted.get(address.stream or address):
            self._fail_want(receiver, address, found[1])
            first = replace(address, stream=0, number=0)
            if self._aborted.get(first, (0, None))[1] is found[1]:
                del self._aborted[first]
            return
        if address.stream:
            self._readers[address.stream] = _Reader(receiver, want)
        self.resume(address)

    def resume(self, wanted: Address) -> None:
        self._resume(list(islice(self._paused_by.get(wanted, ()), 1)))

    def advanced(self, payload: Payload, batch: BatchInfo, delivered: bool) -> None:
        """The batch has been claimed, or delivered."""
        if (stream := self._streams.get(batch.stream)) is None:
            return
        progress, stream.advanced_at = stream.progress, self._now()
        progress.claimed = max(progress.claimed, batch.number + 1)
        if delivered:
            progress.delivered = max(progress.delivered, batch.number + 1)
            if stream.batches.pop(payload, None):
                stream.size -= self._weight(payload.body)
            if not stream.batches:
                del self._streams[batch.stream]
        self._outbox.ledger.events.progress(stream.writer, batch.stream, progress)

    def room_freed(self, stream: int) -> None:
        """By one of its batches; or with 0, by a payload that is no batch."""
        self._resume(list(islice(self._paused_by.get(stream, ()), 1)))

    def dropped(self, payload: Payload, batch: BatchInfo, fate: Fate) -> None:
        """A stream with a hole in it is of no use."""
        if stream := self._streams.get(batch.stream):
            stream.batches.pop(payload, None)
            ttl = payload.header.ttl if payload.header else None
            what = f"not delivered within {ttl:.3g}s" if fate == "expired" and ttl else fate
            notice = StreamAbort(payload.address, batch.stream, f"a chunk was {what}")
            self.abort(notice, unwritten=not batch.number)

    # Flow control

    def _may_write(self, request: Reserve) -> bool:
        outbox, budget = self._outbox, self._edge.budget
        size = request.content + outbox.remotes.weight_of(request.remote)
        is_awaited = request.address.kind == "reply" or outbox.subscriptions.first_for(
            request.address
        )
        if size > budget or is_awaited or outbox.requests.has_ended(request.header):
            return True
        batch = request.header.batch if request.header else None
        stream = self._streams.get(batch.stream) if batch else None
        if is_chunk(request.address, request.header) and not self.has_spare_records:
            return False
        ahead = batch.number - stream.progress.claimed if batch and stream else 0
        keeps_up = batch and batch.number and not ahead and size <= SMALL and not request.remote
        if keeps_up and self._bytes + size <= budget // 2:  # whatever plain payloads there are
            return True
        own = stream.size if stream else 0
        most_ahead = self._edge.records // 8 if stream and stream.reply_to else MOST_AHEAD
        within_share = ahead < most_ahead and own + size <= budget // 4
        if own and not within_share and not (batch and batch.last):
            return False
        used = outbox.storage.used + outbox.remotes.weight
        return not used or used + size <= budget // 2

    def _weight(self, body: Body) -> int:
        return body.size + self._outbox.remotes.weight_of(body.envelope.remote)

    def _resume(self, calls: list[Call[Reserve]]) -> None:
        for call in calls:
            if call in self.paused and self._may_write(call.request):
                self._unpause(call)
                self._outbox.admission.request(call)

    def _unpause(self, call: Call[Reserve]) -> None:
        del self.paused[call]
        if call.request.address.kind == "put":
            self._outbox.subscriptions.stop_advertising(call.request.address)
        for name in (call.request.address, _stream_of(call.request)):
            del self._paused_by[name][call]
            if not self._paused_by[name]:
                del self._paused_by[name]

    # Aborts

    def _abort_those_with_no_writer(self) -> None:
        self._readers = {id_: reader for id_, reader in self._readers.items() if reader.waits}
        writers = {reader.want.writer for reader in self._readers.values()}
        gone = {writer for writer in writers if not self._outbox.ledger.leases.is_alive(writer)}
        for id_, reader in list(self._readers.items()):
            if reader.orphaned:
                self.abort(StreamAbort(_UNNAMED, id_, _WRITER_GONE))
            is_gone = reader.want.writer in gone
            reader.orphaned = is_gone and not self._outbox.payloads.at(reader.want.address)

    def _abort_those_with_no_caller(self) -> None:
        waiting = [
            (id_, stream.reply_to, next(iter(stream.batches)).record.stamp)
            for id_, stream in self._streams.items()
            if stream.reply_to and stream.batches
        ]
        for call in self.paused:
            if (header := call.request.header) and header.batch and header.reply_to:
                waiting.append((header.batch.stream, header.reply_to, call.began))
        for id_, reply_to, since in waiting:
            if self._outbox.replies.is_unreadable(reply_to, since):
                self.abort(StreamAbort(_UNNAMED, id_, "its caller is gone"), by_reader=True)

    def _abort_those_whose_caller_stalls(self) -> None:
        """Only those that hold up their own handler, or another that waits for room."""
        limit, is_full = self._outbox.replies.stall_limit, bool(self._outbox.admission.waiters)
        paused = {_stream_of(call.request): call for call in self.paused}
        since = {id_: call.began for id_, call in paused.items() if _is_reply(call.request)}
        for id_, stream in self._streams.items():
            if stream.reply_to and (is_full or id_ in paused):
                since[id_] = stream.advanced_at
        for id_ in [id_ for id_, at in since.items() if self._now() - at > limit]:
            reason = f"its caller read none of it for {limit:g}s, which held up its stage"
            self.abort(StreamAbort(_UNNAMED, id_, reason), by_reader=True)

    def _record_abort(self, stream: int, writer: int) -> int:
        """Keep the abort in the pool, if there is a record for it. Returns `writer`."""
        has_room = stream not in self.unheard and len(self.unheard) < self._edge.records // 8
        if has_room and (record := self._region.open(stream, 0, self._now())):
            record.offset, self.unheard[stream] = writer, record
            record.slot.write(record, ABORTED)
        return writer

    def _notice_for(self, record: Record) -> StreamAbort:
        id_, writer = record.id % TOKEN_LIMIT, record.offset % TOKEN_LIMIT
        return StreamAbort(_UNNAMED, id_, _FORGOTTEN, self._edge.stage, writer)

    def _fail_want(self, receiver: Receiver, address: Address, notice: StreamAbort) -> None:
        self._outbox.subscriptions.fail_want(receiver, address, notice.reason)

    def _remember(self, name: int | Address, notice: StreamAbort) -> None:
        self._aborted.pop(name, None)
        self._aborted[name] = self._now(), notice
        if len(self._aborted) > _MOST_REMEMBERED:
            self._aborted.popitem(last=False)


def _is_reply(request: Reserve) -> bool:
    return bool(request.header and request.header.batch and request.header.reply_to)


def _stream_of(request: Reserve) -> int:
    """0 for a payload that is no batch."""
    return request.header.batch.stream if request.header and request.header.batch else 0
