"""The same calls for asyncio. None of them blocks the loop, and none waits on a thread.

A `get` or `take` that is cancelled consumes nothing. A send that is cancelled has either sent the
value as it was by then, or sends nothing.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from types import TracebackType
from typing import Any

from stagewire.core import DEFAULT_TIMEOUT, Client, Driver, reset_after_fork
from stagewire.operations import header_for
from stagewire.protocol.figures import Figures
from stagewire.streams.batches import SEGMENT_END
from stagewire.streams.reader import StreamReader
from stagewire.streams.tickets import Ticket
from stagewire.streams.writer import StreamWriter
from stagewire.wire import CLOSE_SECONDS, DECLINE_SECONDS, Wire


class connect_async:
    """Like `connect`. Await it, or use it in `async with`."""

    def __init__(
        self,
        *,
        rank: int | None = None,
        socket: str | os.PathLike[str] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._rank, self._socket, self._timeout = rank, socket, timeout

    def __await__(self) -> Generator[Any, None, AsyncWire]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncWire:
        wire = Wire(self._socket, self._rank)
        await wire.operations.connect(wire.client.on_loop(), self._timeout)
        self._wire = AsyncWire(wire)
        return self._wire

    async def __aexit__(self, *exception: object) -> None:
        await self._wire.close()


class AsyncWire:
    """Each call is as in `Wire`."""

    def __init__(self, wire: Wire) -> None:
        self.blocking = wire
        self.rank, self.stage, self.id = wire.rank, wire.stage, wire.id
        self.start_put, self.start_get = wire.start_put, wire.start_get
        self._operations, self._io = wire.operations, wire.client.on_loop

    async def put(
        self,
        stage: str,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        ttl: float | None = None,
        in_place: bool = False,
        readers: int = 1,
        evictable: bool = False,
    ) -> None:
        header = header_for(ttl, readers, evictable)
        await self._operations.put(self._io(), stage, key, value, timeout, header, in_place)

    async def offer(
        self,
        stage: str,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        ttl: float | None = None,
    ) -> None:
        await self._operations.offer(self._io(), stage, key, value, timeout, header_for(ttl))

    async def get(
        self,
        stage: str,
        key: str,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        device: Any = None,
        into: object = None,
        sender: str | None = None,
        type: Any = None,
    ) -> Any:
        receive, io = self._operations.receive, self._io()
        return (await receive(io, "get", stage, key, timeout, device, into, sender, type)).value

    async def take(
        self,
        stage: str,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        device: Any = None,
        type: Any = None,
    ) -> tuple[str, Any]:
        receive = self._operations.receive
        delivery = await receive(self._io(), "take", stage, None, timeout, device, kind=type)
        return delivery.address.key, delivery.value

    async def decline(self, stage: str, key: str, *, ttl: float | None = DECLINE_SECONDS) -> None:
        await self._operations.decline(self._io(), stage, key, ttl)

    async def fail(self, stage: str, key: str, reason: object = "no reason was given") -> None:
        await self._operations.fail(self._io(), stage, key, reason)

    async def discard(self, stage: str, key: str) -> bool:
        return await self._operations.discard(self._io(), stage, key)

    async def empty(
        self,
        stage: str,
        shape: int | Sequence[int],
        dtype: Any,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Any:
        return await self._operations.empty(self._io(), stage, shape, dtype, timeout)

    def open_stream(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT, *, merge: bool = False
    ) -> AsyncStreamWriter:
        writer = self._operations.open_stream(stage, key, timeout, merge)
        return AsyncStreamWriter(self.blocking.client, writer)

    def read_stream(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT
    ) -> AsyncStreamReader:
        reader = self._operations.read_stream(stage, key, timeout)
        return AsyncStreamReader(self.blocking.client, reader)

    async def report_load(self, queued: int = 0, executing: int = 0) -> None:
        await self._operations.report_load(self._io(), queued, executing)

    async def figures(self, timeout: float | None = DEFAULT_TIMEOUT) -> Figures:
        return await self._operations.figures(self._io(), timeout)

    async def close(self, timeout: float | None = CLOSE_SECONDS) -> list[str]:
        return await self._operations.close(self._io(), timeout)


class AsyncStreamWriter:
    """Calls from several tasks take effect in the order in which they began."""

    def __init__(self, client: Client, writer: StreamWriter) -> None:
        self.reserve, self.abort = writer.reserve, writer.abort
        self._writer, self._io = writer, client.on_loop
        self._turn = asyncio.Lock()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._turn = asyncio.Lock()  # one of the parent's tasks may have held it

    async def send(self, chunk: object, *, last: bool = False) -> Ticket:
        async with self._turn:
            return await self._writer.write(self._io(), chunk, last=last)

    async def end_segment(self) -> None:
        async with self._turn:
            await self._writer.write_segment_end(self._io())

    async def end(self) -> None:
        async with self._turn:
            await self._writer.write_end(self._io())

    async def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        await self._writer.end_and_wait(self._io(), timeout)

    async def __aenter__(self) -> AsyncStreamWriter:
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            await self.end()
        else:
            self.abort(error)


class AsyncStreamReader:
    def __init__(self, client: Client, reader: StreamReader) -> None:
        self.abort = reader.abort
        self._reader, self._io = reader, client.on_loop
        self._merging: asyncio.Future[Any] | None = None

    def __aiter__(self) -> AsyncStreamReader:
        return self

    async def __anext__(self) -> Any:
        while await self._reader.fill(self._io()):
            if (chunk := self._reader.chunks.popleft()) is not SEGMENT_END:
                return chunk
        raise StopAsyncIteration

    def segment(self) -> AsyncIterator[Any]:
        return _Segment(self._reader, self._io)

    async def merged(self) -> Any:
        if self._merging is None:
            async for chunk in self.segment():
                self._reader.merger.add(chunk)
            self._merging = asyncio.ensure_future(self._io().offload(self._reader.merger.take))
        merged = await asyncio.shield(self._merging)  # if this is cancelled, the next call gets it
        self._merging = None
        return merged

    @property
    def ended(self) -> bool:
        return self._reader.ended and self._merging is None

    async def __aenter__(self) -> AsyncStreamReader:
        return self

    async def __aexit__(self, _: type | None, error: BaseException | None, __: object) -> None:
        self._reader.__exit__(_, error, None)


class _Segment:
    """No async generator, so that it can be read on after a Timeout."""

    def __init__(self, reader: StreamReader, io: Callable[[], Driver]) -> None:
        self._reader, self._io = reader, io

    def __aiter__(self) -> _Segment:
        return self

    async def __anext__(self) -> Any:
        reader = self._reader
        if await reader.fill(self._io()) and (chunk := reader.chunks.popleft()) is not SEGMENT_END:
            return chunk
        raise StopAsyncIteration
