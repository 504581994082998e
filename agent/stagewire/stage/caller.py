"""Submitting requests, from threads or from asyncio."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterable, Iterable
from concurrent import futures
from functools import partial
from typing import Any, ClassVar

from stagewire.aio import Threads
from stagewire.stage.calls import AsyncCall, Call
from stagewire.stage.front import Flight, Front
from stagewire.stage.snapshots import snapshot_chunks

DEFAULT_DEADLINE = 300.0


class Caller(Front):
    """Threads may share it."""

    def submit(
        self,
        payload: Any = None,
        *,
        chunks: Iterable[Any] | None = None,
        id: str | None = None,
        timeout: float | None = DEFAULT_DEADLINE,
        wait: float | None = None,
        merge: bool = False,
        to: str | None = None,
    ) -> Call:
        """Send `payload`, or stream `chunks` from a thread. `timeout` bounds the whole request.

        It waits up to `wait` for a place among `max_requests`, and for room. With `merge`, results
        that have gathered since the last was read come as one.
        """
        stage, flight = self._destination(to), self._flight(payload, chunks, id, timeout, merge)
        if isinstance(chunks, Iterable):
            chunks = snapshot_chunks(chunks)
        place = self._admission.ask()
        try:
            if not place.done() and not futures.wait([place], self._patience(flight, wait)).done:
                raise self._not_admitted(flight)
        except BaseException:
            self._admission.give_up(place)
            raise
        self._launch(flight)
        if chunks is not None:
            threading.Thread(target=self._feed, args=(flight, stage, chunks), daemon=True).start()
        else:
            self._send(flight, stage, payload, wait)
        return Call(flight.id, flight.results, partial(self._cancel, flight))

    def close(self, timeout: float | None = 5.0) -> list[str]:
        """Wait for the requests in progress, and cancel and name those that do not end in time."""
        return self._close(timeout)

    def __enter__(self) -> Caller:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncCaller(Front):
    """The same for asyncio. Making one blocks until the agent answers, so do that at start-up."""

    _threads = Threads()
    _feeders: ClassVar[set[asyncio.Future[None]]] = set()

    async def submit(
        self,
        payload: Any = None,
        *,
        chunks: AsyncIterable[Any] | Iterable[Any] | None = None,
        id: str | None = None,
        timeout: float | None = DEFAULT_DEADLINE,
        wait: float | None = None,
        merge: bool = False,
        to: str | None = None,
    ) -> AsyncCall:
        stage, flight = self._destination(to), self._flight(payload, chunks, id, timeout, merge)
        if isinstance(chunks, Iterable):
            chunks = await self._threads(snapshot_chunks, chunks)
        place = self._admission.ask()
        try:
            if not place.done():
                await asyncio.wait(
                    [asyncio.wrap_future(place)], timeout=self._patience(flight, wait)
                )
            if not place.done():
                raise self._not_admitted(flight)
        except BaseException:
            self._admission.give_up(place)
            raise
        self._launch(flight)
        if isinstance(chunks, Iterable):
            threading.Thread(target=self._feed, args=(flight, stage, chunks), daemon=True).start()
        elif chunks is not None:
            self._feeders.add(
                feeder := asyncio.ensure_future(self._feed_async(flight, stage, chunks))
            )
            feeder.add_done_callback(self._feeders.discard)
        else:
            try:
                await self._threads(self._send, flight, stage, payload, wait)
            except asyncio.CancelledError as error:
                self._cancel(flight, error)
                raise
        return AsyncCall(flight.id, flight.results, partial(self._cancel, flight))

    async def close(self, timeout: float | None = 5.0) -> list[str]:
        return await self._threads(self._close, timeout)

    async def __aenter__(self) -> AsyncCaller:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _feed_async(self, flight: Flight, stage: str, chunks: AsyncIterable[Any]) -> None:
        try:
            async for chunk in chunks:
                if not await self._threads(self._send_chunk, flight, stage, chunk):
                    return
            await self._threads(self._end_input, flight, stage)
        except Exception as error:  # noqa: BLE001  (the call raises it)
            self._input_failed(flight, error)
