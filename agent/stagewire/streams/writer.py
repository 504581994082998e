"""The writing end of a stream.

A chunk goes into the pool at once if the reader has asked for all earlier ones. Otherwise it waits
here until the reader does, or until a batch is full. So a reader that keeps up gets each chunk with
no delay, and one that lags gets many at the cost of one.
"""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from collections import deque
from types import TracebackType

from stagewire import codec, core
from stagewire.core import Driver, brief, run
from stagewire.errors import (
    AgentUnavailable,
    PoolFull,
    StagewireError,
    StreamAborted,
    Timeout,
    UnknownEdge,
    UnsupportedValue,
)
from stagewire.protocol.address import Address, BatchInfo, Header, ReplyTo
from stagewire.protocol.local import AbortStream, Progress
from stagewire.protocol.notices import StreamAbort
from stagewire.streams.batches import FULL, LARGE, MOST_CHUNKS, Entry, next_batch
from stagewire.streams.merging import Merger
from stagewire.streams.tickets import Outcome, State, Ticket
from stagewire.streams.writers import Writers
from stagewire.units import MiB

_MOST_BEHIND_A_PLACE = 16 * MiB
_NOTICE_SECONDS = 1.0
_TTL_MARGIN = 1.0  # so that a writer that lives is the first to notice its timeout
_NOTHING = bytearray()
_CANCELLED_MIDWAY = "a send was cancelled before its chunk was copied"


class StreamWriter:
    """Threads may share it. Leaving a `with` block ends it, and an exception aborts it."""

    def __init__(
        self,
        writers: Writers,
        stage: str,
        first: Address,
        timeout: float,
        *,
        merge: bool = False,
        deadline: float = math.inf,
        reply_to: ReplyTo | None = None,
    ) -> None:
        """`first` is the address of its first batch. `reply_to` is for a reply to a Caller."""
        self.stage, self.first, self.key = stage, first, first.key
        self.id = first.stream or core.new_token()
        self.written = self._claimed = 0  # batches
        self._writers, self._client = writers, writers.client
        self._timeout, self._deadline, self._reply_to = timeout, deadline, reply_to
        self._merger = Merger(copy=True) if merge else None
        self._outcome = Outcome()
        self._lock = self._outcome.lock
        self._turn = core.Semaphore(1)  # to write batches
        self._entries: deque[Entry] = deque()  # not yet in the pool
        self._size = self._issued = 0  # their bytes; and how many entries there have been
        self._reserved = 0  # places that are not filled
        self._large: Entry | None = None  # whose caller has the turn
        self._undelivered: deque[tuple[int, int, float]] = deque()  # batch, entries up to it, due
        self._note = b""  # the latest
        self._end: Entry | None = None
        dropped = AbortStream(
            stage, StreamAbort(first, self.id, "its writer was dropped before the end")
        )
        self._on_drop = weakref.finalize(self, _tell_dropped, self._client, self._outcome, dropped)
        self._on_drop.atexit = False
        writers.add(self)

    def send(self, chunk: object, *, last: bool = False) -> Ticket:
        """Takes a copy, and waits only for room. With `last`, the stream ends here."""
        return run(self.write(self._client.blocking, chunk, last=last))

    def reserve(self) -> Place:
        """A place in the order, for a chunk that another thread is still computing."""
        if self._merger is not None:
            raise ValueError("a stream that merges has no places to reserve")
        self._outcome.check_is_own()
        with self._lock:
            ticket = self._append(entry := Entry(self._due()))
            self._reserved += 1
        return Place(self, entry, ticket)

    def end_segment(self) -> None:
        """Ends the reader's `segment` or `merged`. The stream goes on."""
        run(self.write_segment_end(self._client.blocking))

    def end(self) -> None:
        """The end follows every chunk and every reserved place. It does not wait for delivery."""
        run(self.write_end(self._client.blocking))

    def close(self, timeout: float | None = 5.0) -> None:
        """End it, and wait until the reader has it all. If not in time, abort, and say so."""
        run(self.end_and_wait(self._client.blocking, timeout))

    def abort(self, reason: object = "its writer aborted it") -> None:
        """Frees what has not been read. The reader gets StreamAborted with `reason`."""
        if not self._outcome.is_inherited:
            self._fail("cancelled", brief(reason))

    def __enter__(self) -> StreamWriter:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        if error is None:
            self.end()
        else:
            self.abort(error)

    # The operations behind those calls, for either driver

    async def write(
        self, io: Driver, chunk: object, *, last: bool = False, note: bytes = b""
    ) -> Ticket:
        """`note` goes in the header of its batch, unless a later chunk's takes its place."""
        self._outcome.check_is_own()
        if self._merger is None:
            return await self._write(io, chunk, last, note)
        self._check_open()
        try:
            ticket = await io.offload(self._merge, self._merger, chunk)
        except BaseException as error:
            if not isinstance(error, Exception):  # it may have changed, and cannot be taken out
                self._fail("cancelled", _CANCELLED_MIDWAY)
            raise
        if last:
            await self.write_end(io)
        return ticket

    async def write_segment_end(self, io: Driver) -> None:
        await self._write_merged(io)
        with self._lock:
            self._append(Entry(self._due(), _NOTHING))
        await self.flush(io)

    async def write_end(self, io: Driver, note: bytes = b"") -> None:
        if self._end is None and self._outcome.rest != "cancelled":
            await self._write_merged(io)
            with self._lock:
                self._note = note or self._note
                if self._end is None:
                    self._append_end()
            await self.flush(io)

    async def end_and_wait(self, io: Driver, timeout: float | None) -> None:
        self._outcome.check_is_own()
        deadline = time.monotonic() + core.seconds(timeout)
        with self._lock:
            self._deadline = min(self._deadline, deadline)
            for entry in self._entries:
                entry.due = min(entry.due, deadline)
        with contextlib.suppress(PoolFull):
            await self.write_end(io)
        if stuck := await self._wait_delivered(io, deadline):
            self._fail("failed", "it was closed before it was delivered")
            raise Timeout(f"gave up after {timeout}s on {stuck}")
        if self._outcome.rest == "failed":
            raise self._outcome.kind(self._outcome.reason)

    async def flush(self, io: Driver, wait: bool = True) -> None:
        """Write all that is due. Without `wait`, only as far as there is room just now."""
        while self._entries and await self._turn.acquire(io, math.inf if wait else 0.0):
            if not await self._flush_in_turn(io, wait):
                return
            with self._lock:
                if not self._is_due():  # or else progress came just as we finished
                    break
        if wait:
            self._check_well()

    def fill(self, entry: Entry, data: bytearray, skipped: bool) -> None:
        """For a Place. On an event loop, it leaves the writing to the progress thread."""
        self._outcome.check_is_own()
        with self._lock:
            self._check_well()
            if entry.data is not None:
                raise ValueError("this place has been filled, or given up")
            entry.data, entry.skipped = data, skipped
            self._size += len(data)
            self._reserved -= 1
        if core.is_on_event_loop():
            self._client.spawn(lambda io: self.flush(io, wait=False))
        else:
            run(self.flush(self._client.blocking))

    # For `Writers`, and the stage runtime

    @property
    def has_reader(self) -> bool:
        return self._outcome.delivered > 0

    @property
    def has_failed(self) -> bool:
        return self._outcome.rest != "pending"

    def progressed(self, progress: Progress) -> bool:
        """Whether a batch is due now."""
        with self._lock:
            if self._outcome.rest != "pending":
                return False
            self._claimed = max(self._claimed, progress.claimed)
            while self._undelivered and self._undelivered[0][0] < progress.delivered:
                self._outcome.delivered = self._undelivered.popleft()[1]
            self._outcome.announce()
            is_delivered, is_due = self._is_delivered(), self._is_due()
        if is_delivered:
            self._writers.remove(self.id)
        return is_due

    def tick(self, now: float) -> bool:
        """Fail it if its oldest chunk is overdue. Else, whether a batch is due."""
        with self._lock:
            oldest = self._entries[0] if self._entries else None
            due = min(
                self._undelivered[0][2] if self._undelivered else math.inf,
                oldest.due if oldest else math.inf,
            )
            if now < due:
                return self._is_due()
            unfilled = not self._undelivered and oldest and oldest.data is None
        what = "a reserved place was not filled" if unfilled else "a chunk was not delivered"
        limit = "by its deadline" if now >= self._deadline else f"within {self._timeout:g}s"
        self._fail("failed", f"{what} {limit}")
        return False

    def refused(self, reason: str, agent_knows: bool) -> None:
        self._fail("failed", reason, tell=False)
        if not agent_knows:  # even with nothing written, as the first batch may be under way
            notice = StreamAbort(self.first, self.id, reason)
            self._client.events.tell(AbortStream(self.stage, notice))

    def edge_removed(self, reason: str) -> None:
        self._fail("failed", reason, tell=False, kind=UnknownEdge)

    async def wind_up(self, io: Driver, deadline: float) -> str:
        """Before its wire closes. Returns what is stuck, if anything."""
        stuck = await self._wait_delivered(io, deadline if self._end else 0.0)
        if self._end and not self._entries:
            self._fail("failed", "the wire closed first; it may yet be delivered", tell=False)
        else:
            self._fail("cancelled", "its writer's wire was closed")
        return stuck

    # Chunks into entries

    async def _write(self, io: Driver, chunk: object, last: bool, note: bytes) -> Ticket:
        entry, is_light = Entry(self._due(), _NOTHING, note), io.blocks or codec.is_light(chunk)
        try:
            encoded = codec.encode(chunk) if is_light else await io.offload(codec.encode, chunk)
        except UnsupportedValue as error:
            raise UnsupportedValue(f"{self._name}: {error}") from None
        if encoded.size > LARGE and (ticket := await self._write_large(io, entry, chunk, last)):
            return ticket
        entry.data = encoded.snapshot() if is_light else await io.offload(encoded.snapshot)
        with self._lock:
            ticket = self._append(entry, last)
            self._size += encoded.size
            is_due = self._is_due()
        if is_due:
            await self.flush(io)
        if self._size > _MOST_BEHIND_A_PLACE:
            await io.wait(self._outcome.when(lambda: self._size <= _MOST_BEHIND_A_PLACE), math.inf)
            self._check_well()
        return ticket

    async def _write_large(
        self, io: Driver, entry: Entry, chunk: object, last: bool
    ) -> Ticket | None:
        """Write it from the caller's memory. None if it is behind a place, and must be copied."""
        await self._turn.acquire(io, math.inf)
        with contextlib.ExitStack() as undo, self._lock:
            undo.callback(self._turn.release)
            if self._reserved:
                return None
            ticket = self._append(entry, last)
            entry.large, self._large = (chunk,), entry
            undo.pop_all()
        try:
            await self._flush_in_turn(io, wait=True)
        except BaseException:
            if entry.skipped and last:
                self._fail("cancelled", _CANCELLED_MIDWAY)
            raise
        await self.flush(io)
        return ticket

    def _merge(self, merger: Merger, chunk: object) -> Ticket:
        with self._lock:
            self._check_open()
            merger.add(chunk)
            return Ticket(self, self._outcome, self._issued)

    async def _write_merged(self, io: Driver) -> None:
        self._outcome.check_is_own()
        if not self._merger:
            return
        try:
            for chunk in await io.offload(self._take_merged, self._merger):
                await self._write(io, chunk, False, b"")
        except BaseException as error:
            if not isinstance(error, Exception):  # the chunks are no longer in the merger
                self._fail("cancelled", _CANCELLED_MIDWAY)
            raise

    def _take_merged(self, merger: Merger) -> list[object]:
        with self._lock:
            return [merger.take()] if merger else []

    def _append(self, entry: Entry, last: bool = False) -> Ticket:
        self._check_open()
        self._entries.append(entry)
        self._issued += 1
        ticket, self._note = Ticket(self, self._outcome, self._issued - 1), entry.note
        if last:
            self._append_end()
        return ticket

    def _append_end(self) -> None:
        self._append(entry := Entry(self._due(), _NOTHING, self._note, skipped=True))
        self._end = entry
        self._on_drop.detach()

    def _due(self) -> float:
        return min(time.monotonic() + self._timeout, self._deadline)

    # Entries into batches

    def _is_due(self) -> bool:
        entries = self._entries
        if not entries or entries[0].data is None:
            return False
        is_full = self._size >= FULL or len(entries) >= MOST_CHUNKS
        return is_full or self._claimed >= self.written or bool(self._end or self._large)

    async def _flush_in_turn(self, io: Driver, wait: bool) -> bool:
        """Write the due batches, and release `_turn`. False if it found no room, without `wait`."""
        try:
            while await self._write_batch(io, wait):
                pass
        except StagewireError as error:
            if not wait and isinstance(error, (PoolFull, AgentUnavailable)):
                return False
            if isinstance(error, StreamAborted):  # its notice comes behind the last progress
                await io.wait(self._outcome.when(lambda: False), _NOTICE_SECONDS)
            self._fail(
                "failed",
                brief(str(error)),
                kind=UnknownEdge if isinstance(error, UnknownEdge) else None,
            )
            if wait:
                raise type(error)(self._outcome.reason) from None
        except BaseException as error:
            # A cancelled task has sent nothing. After anything else, the batch may be in the pool.
            if io.blocks or isinstance(error, Exception):
                self._fail("failed", brief(error))
            raise
        finally:
            if large := self._large:  # its caller may change it from now on
                large.large, large.skipped, self._large = None, True, None
            self._turn.release()
        return True

    async def _write_batch(self, io: Driver, wait: bool) -> bool:
        with self._lock:
            if not self._is_due():
                return False
            taken, number = next_batch(self._entries), self.written
            parts = [entry.data or _NOTHING for entry in taken if not entry.skipped]
            large, is_last = taken[0].large, taken[-1] is self._end
            value = (None, large[0]) if large else ([*map(len, parts)], bytearray().join(parts))
            # Noted first, as word of its delivery may come before the write returns.
            if self._undelivered and self._undelivered[-1][0] == number:
                self._undelivered.pop()
            entries = self._issued - len(self._entries) + len(taken)
            self._undelivered.append((number, entries, taken[0].due))
            keeps_up = self._claimed >= number

        client, left = self._client, max(0.0, taken[0].due - time.monotonic())
        address = self.first
        if number:
            address = Address("stream", address.key, address.request, self.id, number)
        elif wait and not client.events.is_ready.done():
            await client.events.wait_until_ready(io, left)
        batch = BatchInfo(self.id, number, client.token, is_last)
        header = Header(left + _TTL_MARGIN, batch, self._reply_to, note=taken[-1].note)
        timeout = left if wait else 0.0
        await core.send(
            io,
            self.stage,
            address,
            value,
            timeout,
            header,
            by_credit=keeps_up,
            by_engine=bool(large),
        )
        with self._lock:
            self.written += 1
            if large:
                self._large = None
            if self._outcome.rest == "pending":
                self._size -= sum(len(self._entries.popleft().data or b"") for _ in taken)
                self._outcome.announce()
        return True

    # How it ends

    def _is_delivered(self) -> bool:
        return self._end is not None and self._outcome.delivered == self._issued

    async def _wait_delivered(self, io: Driver, deadline: float) -> str:
        """Wait for delivery. Returns a line that says what is stuck, or an empty one."""
        await io.wait(self._outcome.when(self._is_delivered), deadline - time.monotonic())
        with self._lock:
            if self._is_delivered() or self._outcome.rest != "pending":
                return ""
            first = self._outcome.delivered
            if self._entries and self._entries[0].data is None and not self._undelivered:
                return f"{self._name}: the place reserved for chunk {first} is not filled"
            if self._end is None:
                return f"{self._name}: it was not ended"
            return f"{self._name}: no reader has had it from chunk {first} on"

    def _fail(
        self, rest: State, reason: str, tell: bool = True, kind: type[StagewireError] | None = None
    ) -> None:
        outcome = self._outcome
        with self._lock:
            if outcome.rest != "pending" or self._is_delivered():
                return
            outcome.rest, outcome.reason = rest, f"{self._name}: {reason}"
            outcome.kind, self._size = kind or outcome.kind, 0
            self._entries.clear()
            self._undelivered.clear()
            outcome.announce()
        self._on_drop.detach()
        self._writers.remove(self.id)
        if tell:
            notice = StreamAbort(self.first, self.id, reason)
            self._client.events.tell(AbortStream(self.stage, notice, unwritten=not self.written))

    def _check_well(self) -> None:
        if self._outcome.rest != "pending":
            raise self._outcome.kind(self._outcome.reason)

    def _check_open(self) -> None:
        if self._outcome.rest != "pending" or self._end is not None:
            self._check_well()
            raise ValueError(f"{self._name} has been ended")

    @property
    def _name(self) -> str:
        return core.context_of("stream", self.key, self._client.welcome.stage, self.stage)


def _tell_dropped(client: core.Client, outcome: Outcome, abort: AbortStream) -> None:
    if not outcome.is_inherited:
        client.events.tell_later(abort)


class Place:
    """Fill it with `send`, or give it up with `cancel`. Either may come from any thread."""

    def __init__(self, stream: StreamWriter, entry: Entry, ticket: Ticket) -> None:
        self.ticket = ticket
        self._stream = stream
        self._entry = entry

    def send(self, chunk: object) -> Ticket:
        self._stream.fill(self._entry, codec.encode(chunk).snapshot(), skipped=False)
        return self.ticket

    def cancel(self) -> None:
        if self._entry.data is None and not self.ticket.done():
            self.ticket.withdraw()
            self._stream.fill(self._entry, _NOTHING, skipped=True)
