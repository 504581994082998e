"""The writing end of a stream.

A chunk goes into the pool at once if the reader has asked for all earlier ones. Otherwise it waits
here until the reader does, or until a batch is full. So a reader that keeps up gets each chunk with
no delay, and one that lags gets many at the cost of one.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import deque
from types import TracebackType

from msgspec.structs import astuple

from stagewire import codec
from stagewire.client import cancelling
from stagewire.client.arguments import seconds
from stagewire.client.cancelling import Cancelled, IsCancelled
from stagewire.client.presence import new_token
from stagewire.client.wording import brief, context_of
from stagewire.errors import (
    AgentUnavailable,
    PoolFull,
    StagewireError,
    Timeout,
    UnknownEdge,
    UnsupportedValue,
)
from stagewire.protocol.keys import batch_key, plain
from stagewire.protocol.local import Abort, Notice, Progress, Terms
from stagewire.streams.batches import FULL, LARGE, MOST_CHUNKS, Batch, Entry, next_batch
from stagewire.streams.merging import Merger
from stagewire.streams.post import Post
from stagewire.streams.tickets import Outcome, State, Ticket
from stagewire.units import MiB

_MOST_BEHIND_A_PLACE = 16 * MiB
_TTL_MARGIN = 1.0  # so that a writer that lives is the first to notice its timeout
_NOTHING = bytearray()
_CANCELLED_MIDWAY = "a send was cancelled before its chunk was copied"


class StreamWriter:
    """Threads may share it. Leaving a `with` block ends it, and an exception aborts it."""

    def __init__(
        self,
        post: Post,
        stage: str,
        key: str,
        timeout: float,
        merge: bool = False,
        deadline: float = float("inf"),
        reader: int = 0,
    ) -> None:
        self.stage, self.key, self.id = stage, key, new_token()
        self.writer = post.start()
        self.written = self._claimed = 0  # batches
        self._post = post
        self._reader = reader
        self._outlet = post.ends.outlet(stage)
        self._timeout, self._deadline = timeout, deadline
        self._merger = Merger(copy=True) if merge else None
        self._outcome = Outcome()
        self._lock = self._outcome.lock
        self._flushing = threading.Lock()
        self._entries: deque[Entry] = deque()  # not yet in the pool
        self._size = self._issued = 0  # their bytes; and how many entries there have been
        self._undelivered: deque[tuple[int, int, float]] = deque()  # batch, entries up to it, due
        self._last: Entry | None = None  # the end marker
        notice = Notice(key, "its writer was dropped before the end", self.id)
        self._forsaken = weakref.finalize(self, post.tell_later, Abort(stage, notice))
        self._forsaken.atexit = False
        post.add(self.id, self)

    def send(self, chunk: object, *, last: bool = False) -> Ticket:
        """Takes a copy, and waits only for room. With `last`, the stream ends here."""
        is_cancelled = cancelling.current.get()
        if self._merger is not None:
            with self._lock:
                self._check_open()
                self._merger.add(chunk)
                if is_cancelled():  # it may have changed meanwhile, and cannot be taken out again
                    self._fail("cancelled", _CANCELLED_MIDWAY)
                ticket = Ticket(self, self._outcome, self._issued)
            if last:
                self.end()
            return ticket
        return self._send(chunk, last, is_cancelled)

    def reserve(self) -> Place:
        """A place in the order, for a chunk that another thread is still computing."""
        if self._merger is not None:
            raise ValueError("a stream that merges has no places to reserve")
        with self._lock:
            ticket = self._append(entry := Entry(self._due()))
        return Place(self, entry, ticket)

    def end_segment(self) -> None:
        """Ends the reader's `segment` or `merged`. The stream goes on."""
        self._send_merged()
        with self._lock:
            self._append(Entry(self._due(), _NOTHING))
        self._flush()

    def end(self) -> None:
        """The end follows every chunk and every reserved place. It does not wait for delivery."""
        if self._last is None and self._outcome.rest != "cancelled":
            self._send_merged()
            with self._lock:
                if self._last is None:
                    self._mark_end()
            self._flush()

    def close(self, timeout: float | None = 5.0) -> None:
        """End it, and wait until the reader has it all. If not in time, abort, and say so."""
        deadline = time.monotonic() + seconds(timeout)
        self._hurry(deadline)
        if stuck := self._wait_delivered(deadline):
            self._fail("failed", "it was closed before it was delivered")
            raise Timeout(f"gave up after {timeout}s on {stuck}")
        if self._outcome.rest == "failed":
            raise self._outcome.kind(self._outcome.reason)

    def abort(self, reason: object = "its writer aborted it") -> None:
        """Frees what has not been read. The reader gets StreamAborted with `reason`."""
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

    # For the post

    def progressed(self, progress: Progress) -> None:
        with self._lock:
            if self._outcome.rest != "pending":
                return
            self._claimed = max(self._claimed, progress.claimed)
            while self._undelivered and self._undelivered[0][0] < progress.delivered:
                self._outcome.delivered = self._undelivered.popleft()[1]
            self._outcome.announce()
        if self._is_delivered():
            self._post.remove(self.id)
        self._flush(wait=False)

    def refused(self, reason: str) -> None:
        self._fail("failed", reason, tell=self.written > 0)

    def edge_removed(self, reason: str) -> None:
        with self._lock:
            if self._outcome.rest == "pending":
                self._outcome.kind = UnknownEdge
            self._fail("failed", reason, tell=False)

    def tick(self, now: float) -> None:
        with self._lock:
            dues = [due for _, _, due in self._undelivered] + [e.due for e in self._entries]
            unfilled = not self._undelivered and self._entries and not self._entries[0].ready
        if dues and now >= min(dues):
            what = "a reserved place was not filled" if unfilled else "a chunk was not delivered"
            limit = "by its deadline" if now >= self._deadline else f"within {self._timeout:g}s"
            self._fail("failed", f"{what} {limit}")
        else:
            self._flush(wait=False)

    def wind_up(self, deadline: float) -> str:
        stuck = self._wait_delivered(deadline if self._last else 0.0)
        if self._last and not self._entries:
            self._fail("failed", "the wire closed first; it may yet be delivered", tell=False)
        else:
            self._fail("cancelled", "its writer's wire was closed")
        return stuck

    def fill(self, entry: Entry, data: bytearray, skipped: bool) -> None:
        """For a Place."""
        with self._lock:
            self._check_well()
            if entry.ready:
                raise ValueError("this place has been filled, or given up")
            entry.data, entry.skipped = data, skipped
            self._size += len(data)
        self._flush()

    def _send(
        self, chunk: object, last: bool = False, is_cancelled: IsCancelled = cancelling.never
    ) -> Ticket:
        entry = Entry(self._due(), _NOTHING, ends_stream=last)
        encoded: codec.Encoded[None] = self._encode(chunk)
        with self._lock:
            if encoded.size > LARGE and all(earlier.ready for earlier in self._entries):
                entry.large, entry.is_cancelled = (chunk,), is_cancelled
            else:
                entry.data = encoded.snapshot()
                if is_cancelled():
                    raise Cancelled
                self._size += encoded.size
            ticket = self._append(entry)
            if last:
                self._mark_end()
            due = self._is_due()
        if due:
            self._flush()
        if self._size > _MOST_BEHIND_A_PLACE:
            self._outcome.wait(lambda: self._size <= _MOST_BEHIND_A_PLACE, None)
            self._check_well()
        return ticket

    def _encode(self, chunk: object) -> codec.Encoded[None]:
        try:
            return codec.encode(chunk)
        except UnsupportedValue as error:
            raise UnsupportedValue(f"{self._name}: {error}") from None

    def _send_merged(self) -> None:
        with self._lock:
            merged = [self._merger.take()] if self._merger else []
        for chunk in merged:
            self._send(chunk)

    def _mark_end(self) -> None:
        self._append(entry := Entry(self._due(), _NOTHING, skipped=True))
        self._last = entry
        self._forsaken.detach()

    def _append(self, entry: Entry) -> Ticket:
        self._check_open()
        self._entries.append(entry)
        self._issued += 1
        return Ticket(self, self._outcome, self._issued - 1)

    def _due(self) -> float:
        return min(time.monotonic() + self._timeout, self._deadline)

    def _is_due(self) -> bool:
        entries = self._entries
        if not (entries and entries[0].ready):
            return False
        full = self._size >= FULL or len(entries) >= MOST_CHUNKS
        return full or self._claimed >= self.written or bool(self._last or entries[-1].large)

    def _flush(self, wait: bool = True) -> None:
        """Write all that is due. Without `wait`, only as far as there is room just now."""
        while self._entries and self._flushing.acquire(wait):
            try:
                while self._write_batch(wait):
                    pass
            except StagewireError as error:
                if not wait and isinstance(error, (PoolFull, AgentUnavailable)):
                    return
                if isinstance(error, UnknownEdge):
                    self.edge_removed(brief(str(error)))
                else:
                    self._fail("failed", brief(str(error)))
                if wait:
                    raise type(error)(self._outcome.reason) from None
            except BaseException as error:  # the batch may or may not be in the pool
                self._fail("failed", brief(error))
                if wait:
                    raise
            finally:
                self._flushing.release()
            with self._lock:
                if not self._is_due():  # or else news came just as we finished
                    break
        if wait:
            self._check_well()

    def _write_batch(self, wait: bool) -> bool:
        with self._lock:
            if not (self._is_due() or any(entry.large for entry in self._entries)):
                return False
            taken, number = next_batch(self._entries), self.written
            parts = [entry.data or _NOTHING for entry in taken if not entry.skipped]
            batch = Batch(self.id, self.writer, taken[-1] is self._last, None, None)
            if large := taken[0].large:
                batch.content = large[0]
            else:
                batch.sizes, batch.content = list(map(len, parts)), bytearray().join(parts)
            # Noted first, as news of its delivery may come before the write returns.
            note = number, self._issued - len(self._entries) + len(taken), taken[0].due
            if not self._undelivered or self._undelivered[-1][0] < number:
                self._undelivered.append(note)
            self._undelivered[-1], keeps_up = note, self._claimed >= number

        left = max(0.0, taken[0].due - time.monotonic())
        terms = Terms(left + _TTL_MARGIN, self.id, number, self.writer, self._reader, batch.last)
        name = batch_key(self.key, self.id, number)
        patience, value = left if wait else 0.0, astuple(batch)
        try:
            with cancelling.watching(taken[0].is_cancelled):
                self._outlet.send(
                    name, value, False, patience, terms, keeps_up, by_engine=bool(large)
                )
        except Cancelled:
            self._skip(taken[0])
            return True
        with self._lock:
            self.written += 1
            if self._outcome.rest == "pending":
                self._size -= sum(len(self._entries.popleft().data or b"") for _ in taken)
                self._outcome.announce()
        return True

    def _skip(self, entry: Entry) -> None:
        """Leave out a large chunk whose send was cancelled. With `last`, the end is off too."""
        with self._lock:
            entry.large, entry.skipped, entry.is_cancelled = None, True, cancelling.never
        if entry.ends_stream:
            self._fail("cancelled", _CANCELLED_MIDWAY)

    def _hurry(self, deadline: float) -> None:
        """End it, giving up on room at `deadline`."""
        with self._lock:
            self._deadline = min(self._deadline, deadline)
            for entry in self._entries:
                entry.due = min(entry.due, deadline)
        with contextlib.suppress(PoolFull):
            self.end()

    def _is_delivered(self) -> bool:
        return self._last is not None and self._outcome.delivered == self._issued

    def _wait_delivered(self, deadline: float) -> str:
        """What is stuck."""
        self._outcome.wait(self._is_delivered, max(0.0, deadline - time.monotonic()))
        with self._lock:
            if self._is_delivered() or self._outcome.rest != "pending":
                return ""
            first = self._outcome.delivered
            if self._entries and not self._entries[0].ready and not self._undelivered:
                return f"{self._name}: the place reserved for chunk {first} is not filled"
            if self._last is None:
                return f"{self._name}: it was not ended"
            return f"{self._name}: no reader has had it from chunk {first} on"

    def _fail(self, rest: State, reason: str, tell: bool = True) -> None:
        with self._lock:
            if self._outcome.rest != "pending" or self._is_delivered():
                return
            self._outcome.rest, self._outcome.reason = rest, f"{self._name}: {reason}"
            self._entries.clear()
            self._undelivered.clear()
            self._size = 0
            self._outcome.announce()
        self._forsaken.detach()
        self._post.remove(self.id)
        if tell:
            self._post.tell(Abort(self.stage, Notice(self.key, reason, self.id), not self.written))

    def _check_well(self) -> None:
        if self._outcome.rest != "pending":
            raise self._outcome.kind(self._outcome.reason)

    def _check_open(self) -> None:
        self._check_well()
        if self._last is not None:
            raise ValueError(f"{self._name} has been ended")

    @property
    def _name(self) -> str:
        here = self._post.ends.connections.welcome.stage
        return context_of("stream", plain(self.key), here, self.stage)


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
        if not self._entry.ready and not self.ticket.done():
            self.ticket.withdrawn = True
            self._stream.fill(self._entry, _NOTHING, skipped=True)
