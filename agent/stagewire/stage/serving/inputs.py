"""What one stage sent for a request, and how much of it that stage still keeps."""

from __future__ import annotations

import copy
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from stagewire import core
from stagewire.codec import Converter
from stagewire.core import Delivery, Driver, run
from stagewire.errors import AgentUnavailable, PayloadLost, StagewireError, StreamAborted, Timeout
from stagewire.protocol.address import Address
from stagewire.protocol.parts import Part
from stagewire.stage.notes import Delivered, StageFailure, decode_note, read_header
from stagewire.stage.serving.config import WorkerConfig
from stagewire.streams.merging import Merger
from stagewire.streams.reader import StreamReader

log = logging.getLogger("stagewire")

TURN_SECONDS = 0.02  # in a join, how long one input is waited for before the others are read
LOOK_SECONDS = 0.25  # how often a wait for data looks at whether it is still wanted
_POLL_SECONDS = 1.0
_MOST_READ_AHEAD = 64  # batches, in one turn
_END = object()


class Input:
    """Read it as `payload` or as `chunks`, however it came."""

    def __init__(self, config: WorkerConfig, stage: str, delivery: Delivery) -> None:
        """`delivery` is held. Raises UnsupportedValue if its header cannot be read."""
        self.origin, self.note = origin, note = read_header(delivery, stage, config.wire.stage)
        self.delivery, self.stage, self.came_at = delivery, stage, time.monotonic()
        self.is_copy = bool(delivery.header and delivery.header.all_replicas)  # for this replica
        self._value, delivery.value = delivery.value, None
        self.delivered: Delivered = []
        if note.has_delivered:
            self.delivered, self._value = self._value
        self.waited = 0.0  # for chunks, while the handler ran
        self.polled_at = 0.0  # when the handler last waited for one
        self.peers: Iterable[Input] = ()  # all the inputs of a join
        self._config, self._client = config, config.wire.client
        self._share_comes_last = note.branch.share is None
        self._unread: deque[Any] = deque(() if note.stream or note.empty else [self._value])
        self._is_chunks = bool(note.stream) or (note.is_chunks and not note.failure)
        if self._is_chunks and not note.stream:
            self._unread, self._value = deque(self._value), None
        self._merger: Merger | None = None  # once `payload` has been asked for
        self._has_value = not self._is_chunks
        self._is_iterated = False  # to its end
        self._batches = 0
        self._reader: StreamReader | None = None
        if note.stream:
            first = Address("stream", origin.id, origin.token, note.stream)
            self._reader = StreamReader(
                self._client, stage, first, math.inf, sender=delivery.sender, writer=note.writer
            )
            self._reader.held = []
        if self._is_chunks:
            self._fetching, self._merging = core.Semaphore(1), core.Semaphore(1)

    @classmethod
    def skipped(cls, config: WorkerConfig, stage: str) -> Input:
        """For a join's source that sends nothing."""
        nothing = cls(config, stage, Delivery(Address("skip"), None, None, "", 0, 0))
        nothing.note.empty = True
        nothing._unread.clear()
        return nothing

    @property
    def payload(self) -> Any:
        """If it came as chunks, all of them merged."""
        if self._has_value:
            return self._value
        if self.is_open and core.is_on_event_loop():
            _warn_of_blocking("payload", "await request.read()")
        return run(self._read(self._client.blocking))

    async def read(self) -> Any:
        """The same, for an async handler."""
        return self._value if self._has_value else await self._read(self._client.on_loop())

    @property
    def chunks(self) -> Chunks:
        """Its chunks as they come, for `for` or `async for`. A whole input is one chunk."""
        if self._merger is not None:
            raise ValueError("`payload` has used up the chunks; read either `payload` or `chunks`")
        return Chunks(self, self._client)

    # For the worker

    @property
    def is_open(self) -> bool:
        """Whether more of it is to be fetched."""
        return self._reader is not None and self._reader.is_open and self.note.failure is None

    @property
    def is_whole(self) -> bool:
        """Whether `payload` has no chunks to merge."""
        return self._has_value

    @property
    def is_only_failure(self) -> bool:
        return self.note.failure is not None and not (self._reader and self._unread)

    @property
    def can_be_passed_over(self) -> bool:
        """Whether it has a share to bring to the caller, though its sender may have failed."""
        note = self.note
        return not note.failure or not (note.stream or note.branch.share is None)

    @property
    def can_be_handed_back(self) -> bool:
        """A sender may free each batch as soon as the next is asked for."""
        return self._batches <= 1 and not self.peers

    def part(self) -> Part:
        share, stream = self.note.branch.share or 0, self.note.stream
        return Part(self.origin.token, share, reads=stream, needs_other_end=self.is_open)

    async def has_data(self, io: Driver, timeout: float) -> bool:
        """True if a chunk is buffered, or the input has ended.

        While it waits, a join's other inputs are read ahead. They may all come from one handler,
        which cannot go on with this input until the others have room.
        """
        if self._unread or await self.fetch(io, TURN_SECONDS if self.peers else timeout):
            return True
        for other in self.peers:
            if other is not self:
                await other.read_ahead(io)
        return False

    async def read_ahead(self, io: Driver) -> None:
        for _ in range(_MOST_READ_AHEAD):
            if not (self.is_open and await self.fetch(io, TURN_SECONDS)):
                return

    async def fetch_all(self, io: Driver) -> None:
        while self.is_open:
            await self.fetch(io, _POLL_SECONDS)

    async def fetch(self, io: Driver, timeout: float) -> bool:
        """One more batch. False if none came in time."""
        reader, batches = self._reader, self._batches
        if reader is None or self.note.failure or reader.ended:
            return True
        if not await self._fetching.acquire(io, timeout):
            return False
        try:
            if batches == self._batches:  # or another thread has just fetched one
                await self._fetch(io, reader, timeout)
        except (Timeout, AgentUnavailable) as error:
            if not self._client.is_closed:
                return False
            self.note.failure = StageFailure.of(self._config.wire.stage, error)
        except (StreamAborted, PayloadLost) as error:
            self.note.failure = StageFailure.of(self.stage, error, is_lost=True)
        except StagewireError as error:
            self.note.failure = StageFailure.of(self._config.wire.stage, error)
        finally:
            self._fetching.release()
        return True

    async def next_chunk(self, io: Driver) -> Any:
        """Or _END."""
        while not self._unread:
            if self.note.failure:
                raise self.note.failure.error(self.origin.id)
            if self._reader is None or self._reader.ended:
                self._is_iterated = True
                return _END
            if not self.origin.time_left:
                raise self._timeout()
            self.polled_at = began = time.monotonic()
            await self.has_data(io, min(_POLL_SECONDS, self.origin.time_left))
            self.waited += time.monotonic() - began
        return self._unread.popleft()

    async def await_share(self, io: Driver) -> None:
        """Read to the end if its share comes there. Raises if it fails first."""
        while self._share_comes_last and await self.next_chunk(io) is not _END:
            pass

    def save(self) -> Callable[[], None]:
        """Returns what undoes all that a handler does to it from now on. It must not be open."""
        return partial(self._restore, *copy.deepcopy((self._value, self._unread)))

    def settle(self, consumed: bool) -> None:
        """Tell the sender that it need keep nothing more, or give it all back."""
        if reader := self._reader:
            batches, reader.held = reader.held or [], None
            if not consumed:
                reader.detach()
            for batch in batches:
                batch.ack() if consumed else batch.nack()
        self.delivery.ack() if consumed else self.delivery.nack()

    def abort(self, reason: object) -> None:
        if self._reader:
            self._reader.abort(reason)

    async def _read(self, io: Driver) -> Any:
        if not await self._merging.acquire(io, self.origin.time_left):
            raise self._timeout()
        try:
            if self._merger is None:
                if self._is_iterated:
                    raise ValueError(
                        "`chunks` has used up the input; read either `payload` or `chunks`"
                    )
                self._merger = Merger()
            if not self._has_value:
                while (chunk := await self.next_chunk(io)) is not _END:
                    self._unread.appendleft(chunk)  # one that does not fit fails the next try too
                    self._merger.add(chunk)
                    self._unread.popleft()
                self._value, self._has_value = await io.offload(self._merger.take), True
        finally:
            self._merging.release()
        return self._value

    async def _fetch(self, io: Driver, reader: StreamReader, timeout: float) -> None:
        """Batches stay with their sender, for another try, until there are too many."""
        held, config = reader.held or [], self._config
        if len(held) >= config.most_kept or (
            sum(batch.size for batch in held) >= config.budgets[self.stage] // 8
        ):
            reader.held = None
            for batch in held:
                batch.ack()
        await reader.fetch(io, timeout)
        note, latest = self.note, decode_note(reader.note)
        note.timings, note.failure, note.branch = latest.timings, latest.failure, latest.branch
        note.revisions, note.continued_by = latest.revisions, latest.continued_by
        note.missing, note.progress = latest.missing, latest.progress or note.progress
        self._unread += reader.chunks
        reader.chunks.clear()
        self._batches += 1

    def _timeout(self) -> Timeout:
        message = f"request {self.origin.id!r} passed its deadline in stage {self.stage}"
        return Timeout(message).at(self.stage)

    def _restore(self, value: object, unread: deque[Any]) -> None:
        self._value, self._unread, self._merger = value, unread, None
        self._has_value, self._is_iterated = not self._is_chunks, False


class Chunks:
    def __init__(self, source: Input, client: core.Client) -> None:
        self.convert: Converter | None = None  # for each
        self._source, self._client = source, client

    def __iter__(self) -> Chunks:
        if self._source.is_open and core.is_on_event_loop():
            _warn_of_blocking("chunks", "async for chunk in request.chunks")
        return self

    def __next__(self) -> Any:
        if (chunk := run(self._source.next_chunk(self._client.blocking))) is _END:
            raise StopIteration
        return self.convert(chunk) if self.convert else chunk

    def __aiter__(self) -> Chunks:
        return self

    async def __anext__(self) -> Any:
        if (chunk := await self._source.next_chunk(self._client.on_loop())) is _END:
            raise StopAsyncIteration
        return self.convert(chunk) if self.convert else chunk


@cache
def _warn_of_blocking(name: str, advice: str) -> None:
    log.warning(
        "waiting for a streamed request's `%s` blocks the event loop; use `%s`", name, advice
    )
