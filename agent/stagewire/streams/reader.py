"""The reading end of a stream."""

from __future__ import annotations

import os
import time
import weakref
from collections import deque
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from stagewire import core
from stagewire.core import Delivery, Driver, brief
from stagewire.errors import PayloadLost, StagewireError, StreamAborted, UnsupportedValue
from stagewire.protocol.address import Address
from stagewire.protocol.local import Notify
from stagewire.protocol.notices import StreamAbort
from stagewire.streams.batches import SEGMENT_END, Batch
from stagewire.streams.merging import Merger

_WALKED_AWAY = "its reader stopped before the end"
_REASON_SECONDS = 1.0
# Batches are fetched ahead as far as the reader would get in this time, at the pace of its last.
_AHEAD_SECONDS, _MOST_AHEAD = 1.0, 32


class StreamReader:
    """Iterate over it, on one thread. Closing or dropping it before the end aborts the stream.

    After a Timeout it can be read on.
    """

    def __init__(
        self,
        client: core.Client,
        stage: str,
        first: Address,
        timeout: float,
        *,
        sender: str = "",
        writer: int = 0,
    ) -> None:
        """`first` is its first batch's address. That batch gives the sender and the writer."""
        self.merger = Merger()
        self.timeout = timeout
        self.chunks: deque[Any] = deque()  # that have been fetched
        self.note, self.size = b"", 0  # of the latest batch
        self.held: list[Delivery] | None = None  # if a list, batches are held, and put in it
        self._client, self._stage, self._first = client, stage, first
        self._sender, self._stream, self._writer = sender, first.stream, writer
        self._number = 0
        self._received_at = 0.0
        self._received: Delivery | None = None  # and not yet taken apart
        self._is_complete = False
        self._failure: StagewireError | None = None
        self._on_drop: weakref.finalize[..., StreamReader] | None = None

    @property
    def ended(self) -> bool:
        """Whether it has been read to its end."""
        return self._is_complete and not self.chunks

    @property
    def is_open(self) -> bool:
        """Whether more batches are to be fetched."""
        return not (self._is_complete or self._failure)

    def __iter__(self) -> StreamReader:
        return self

    def __next__(self) -> Any:
        while self._fill():
            if (chunk := self.chunks.popleft()) is not SEGMENT_END:
                return chunk
        raise StopIteration

    def segment(self) -> Iterator[Any]:
        """The chunks up to the end of this segment, or of the stream."""
        while self._fill() and (chunk := self.chunks.popleft()) is not SEGMENT_END:
            yield chunk

    def merged(self) -> Any:
        """The same as one value, with no row that an earlier call returned. None if it is empty."""
        for chunk in self.segment():
            self.merger.add(chunk)
        return self.merger.take()

    def abort(self, reason: object = "its reader aborted it") -> None:
        """Frees the rest. The writer gets StreamAborted with `reason`. Any thread may call it."""
        if not self._is_complete and self._failure is None:
            self._failure = StreamAborted(brief(reason))
            self.detach()
            self._client.events.tell(self._refusal(brief(reason)))

    def close(self) -> None:
        self.abort(_WALKED_AWAY)

    def __enter__(self) -> StreamReader:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        self.abort(_WALKED_AWAY if error is None else error)

    # The operations behind those calls, for either driver

    async def fill(self, io: Driver) -> bool:
        """Wait for something to read. False at the end."""
        while self._failure or not (self.chunks or self._is_complete):
            await self.fetch(io, self.timeout)
        return bool(self.chunks)

    async def fetch(self, io: Driver, timeout: float) -> None:
        """One more batch, which may have no chunk."""
        if self._failure:
            raise self._named(self._failure)
        try:
            if self._received is None:
                self._client.events.start()
                self.accept(await self._receive(io, timeout))
            await self._unpack(io)
        except StagewireError as error:
            if isinstance(error, UnsupportedValue):
                self.abort(error)
            if isinstance(error, (StreamAborted, UnsupportedValue)):
                self._failure = error
                self.detach()
            raise self._named(error) from None

    def accept(self, delivery: Delivery) -> None:
        """Take this as the next batch. `fetch` then takes it apart."""
        header, batch = delivery.header, delivery.header and delivery.header.batch
        if self.held is None:
            delivery.ack()
        else:
            self.held.append(delivery)
        if header is None or not batch:
            raise UnsupportedValue("it is not a stream's batch")
        self._sender, self._stream, self._writer = delivery.sender, batch.stream, batch.writer
        self._received, self._number, self.note = delivery, batch.number + 1, header.note
        self.size, self._received_at = delivery.size, time.monotonic()
        if batch.last:
            self.detach()
        elif self._on_drop is None:
            refusal = self._refusal(_WALKED_AWAY)
            self._on_drop = weakref.finalize(
                self, _tell_dropped, self._client, os.getpid(), refusal
            )
            self._on_drop.atexit = False

    def detach(self) -> None:
        """From now on, dropping this reader does not abort the stream."""
        if self._on_drop:
            self._on_drop.detach()

    def _fill(self) -> bool:
        return bool(self.chunks and not self._failure) or core.run(self.fill(self._client.blocking))

    async def _receive(self, io: Driver, timeout: float) -> Delivery:
        address, lost, ahead = self._first, None, 0
        if self._number:
            address = Address("stream", address.key, address.request, self._stream, self._number)
            spent = time.monotonic() - self._received_at
            ahead = int(_AHEAD_SECONDS / max(spent, _AHEAD_SECONDS / _MOST_AHEAD))
        while True:
            try:
                return await core.receive(
                    io,
                    self._stage,
                    address,
                    _REASON_SECONDS if lost else timeout,
                    hold=self.held is not None,
                    ahead=ahead,
                    sender=self._sender,
                    writer=self._writer,
                )
            except (
                PayloadLost
            ) as error:  # mostly it was withdrawn by an abort, whose reason we want
                if lost:
                    raise
                lost = str(error)
            except TimeoutError:
                if lost:
                    raise StreamAborted(lost) from None
                raise

    async def _unpack(self, io: Driver) -> None:
        delivery = self._received
        assert delivery and delivery.header and delivery.header.batch  # noqa: PT018
        if delivery.error:
            raise delivery.error
        batch, place = Batch.read(delivery.value), core.default_placing(io, self._stage)
        if io.blocks or not (place or batch.needs_import()):
            self.chunks += batch.chunks(place)
        else:
            self.chunks += await io.offload(batch.chunks, place)
        delivery.value = self._received = None
        self._is_complete = delivery.header.batch.last

    def _refusal(self, reason: str) -> Notify:
        notice = StreamAbort(self._first, self._stream, reason)
        return Notify(self._stage, notice, upstream=True, sender=self._sender)

    def _named(self, error: StagewireError) -> StagewireError:
        here = self._client.welcome.stage
        return core.named(
            core.context_of("stream", self._first.key, self._stage, here), error, self._stage
        )


def _tell_dropped(client: core.Client, pid: int, refusal: Notify) -> None:
    if pid == os.getpid():
        client.events.tell_later(refusal)
