"""The same calls for asyncio.

Waiting for a payload takes no thread, and a `get` or `take` that is cancelled consumes nothing.
Sending runs on a thread, so no copy holds up the loop. One that is cancelled has either sent the
value as it was by then, or sends nothing.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from stagewire.client import cancelling
from stagewire.client.arguments import DEFAULT_TIMEOUT, seconds, user_key
from stagewire.client.wording import context_of, named
from stagewire.devices.streams import current_side_streams
from stagewire.errors import StagewireError
from stagewire.protocol.figures import Figures
from stagewire.protocol.local import Receive
from stagewire.streams.reader import StreamReader
from stagewire.streams.tickets import Ticket
from stagewire.streams.writer import Place, StreamWriter
from stagewire.wire import CLOSE_SECONDS, Wire, connect

T = TypeVar("T")

_MOST_THREADS = 4096  # made as needed: with few, calls that wait for room would hold up the rest


class Threads:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "stagewire")

    async def __call__(self, work: Callable[..., T], *arguments: Any, **options: Any) -> T:
        result: asyncio.Future[T] | None = None
        streams = current_side_streams()

        def run() -> T:
            for stream in streams:
                stream.synchronize()
            # The future knows as soon as `cancel` is called. This task hears only a turn later.
            with cancelling.watching(lambda: result is not None and result.cancelled()):
                return work(*arguments, **options)

        result = asyncio.wrap_future(self._pool.submit(run))
        return await result


class connect_async:
    """Like `connect`. Await it, or use it in `async with`."""

    def __init__(
        self,
        *,
        rank: int | None = None,
        socket: str | os.PathLike[str] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._connect = partial(connect, rank=rank, socket=socket, timeout=timeout)

    def __await__(self) -> Generator[Any, None, AsyncWire]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncWire:
        self._wire = AsyncWire(await asyncio.to_thread(self._connect))
        return self._wire

    async def __aexit__(self, *exception: object) -> None:
        await self._wire.close()


class AsyncWire:
    """Each call is as in `Wire`."""

    def __init__(self, wire: Wire) -> None:
        self.blocking = wire
        self.rank, self.stage = wire.rank, wire.stage
        self._threads = Threads()

    async def put(
        self,
        stage: str,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        ttl: float | None = None,
        in_place: bool = False,
    ) -> None:
        put = partial(self.blocking.put, ttl=ttl, in_place=in_place)
        await self._threads(put, stage, key, value, timeout)

    async def offer(
        self,
        stage: str,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        ttl: float | None = None,
    ) -> None:
        await self._threads(self.blocking.offer, stage, key, value, timeout, ttl=ttl)

    async def get(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT, *, device: Any = None
    ) -> Any:
        return (await self._receive("get", stage, key, timeout, device))[1]

    async def take(
        self, stage: str, timeout: float | None = DEFAULT_TIMEOUT, *, device: Any = None
    ) -> tuple[str, Any]:
        return await self._receive("take", stage, None, timeout, device)

    async def discard(self, stage: str, key: str) -> bool:
        return await self._threads(self.blocking.discard, stage, key)

    async def empty(
        self,
        stage: str,
        shape: int | Sequence[int],
        dtype: Any,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Any:
        return await self._threads(self.blocking.empty, stage, shape, dtype, timeout)

    def open_stream(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT, *, merge: bool = False
    ) -> AsyncStreamWriter:
        writer = self.blocking.open_stream(stage, key, timeout, merge=merge)
        return AsyncStreamWriter(writer, self._threads)

    def read_stream(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT
    ) -> AsyncStreamReader:
        return AsyncStreamReader(self.blocking.read_stream(stage, key, timeout))

    async def report_load(self, queued: int = 0, executing: int = 0) -> None:
        await self._threads(self.blocking.report_load, queued, executing)

    async def figures(self, timeout: float | None = DEFAULT_TIMEOUT) -> Figures:
        return await self._threads(self.blocking.figures, timeout)

    async def close(self, timeout: float | None = CLOSE_SECONDS) -> list[str]:
        return await self._threads(self.blocking.close, timeout)

    async def _receive(
        self, verb: str, stage: str, key: str | None, timeout: float | None, device: Any
    ) -> tuple[str, Any]:
        try:
            inlet = self.blocking.ends.inlet(stage)
            request = Receive(inlet.stage, None if verb == "take" else user_key(key), 0)
            delivery = await inlet.fetch_async(request, seconds(timeout), inlet.placing(device))
        except StagewireError as error:
            raise named(context_of(verb, key, stage, self.stage), error) from None
        return delivery.key, delivery.value


class AsyncStreamWriter:
    def __init__(self, writer: StreamWriter, threads: Threads) -> None:
        self._writer = writer
        self._threads = threads

    async def send(self, chunk: object, *, last: bool = False) -> Ticket:
        return await self._threads(self._writer.send, chunk, last=last)

    def reserve(self) -> Place:
        """Its `send` blocks, as it is for another thread."""
        return self._writer.reserve()

    async def end_segment(self) -> None:
        await self._threads(self._writer.end_segment)

    async def end(self) -> None:
        await self._threads(self._writer.end)

    async def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        await self._threads(self._writer.close, timeout)

    def abort(self, reason: object = "its writer aborted it") -> None:
        self._writer.abort(reason)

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
    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self.abort = reader.abort

    def __aiter__(self) -> AsyncStreamReader:
        return self

    async def __anext__(self) -> Any:
        while not self._reader.ended:
            async for chunk in self.segment():
                return chunk
        raise StopAsyncIteration

    def segment(self) -> AsyncIterator[Any]:
        return _Segment(self._reader)

    async def merged(self) -> Any:
        async for chunk in self.segment():
            self._reader.merger.add(chunk)
        return self._reader.merger.take()

    @property
    def ended(self) -> bool:
        return self._reader.ended

    async def __aenter__(self) -> AsyncStreamReader:
        return self

    async def __aexit__(self, _: type | None, error: BaseException | None, __: object) -> None:
        self._reader.__exit__(_, error, None)


class _Segment:
    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader

    def __aiter__(self) -> _Segment:
        return self

    async def __anext__(self) -> Any:
        await self._reader.fill_async()
        for chunk in self._reader.segment():
            return chunk
        raise StopAsyncIteration
