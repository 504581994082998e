"""Lets a generator run ahead of a stream that nobody reads yet.

A join may start only once it has the skip for an unused edge, and that is sent when the generator
ends. And a batch's requests advance together, though the next stage may read one at a time. So the
generator must be able to end while one of its streams is full.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from stagewire import codec
from stagewire.core import Client, Driver
from stagewire.stage.copies import encoded_copy
from stagewire.units import MiB

_STALL_SECONDS = 1.0  # a reader that is only slow still holds the generator back
_POLL_SECONDS = 0.02
_MOST_BYTES = 256 * MiB
_CHUNK_BYTES = 256  # what keeping one costs, beside its own size


class Spool:
    def __init__(self, client: Client, send: Callable[[Driver, object], Awaitable[None]]) -> None:
        self._client, self._send = client, send
        self._lock = threading.Lock()
        self._unsent: deque[bytearray] = deque()  # the first is being sent
        self._size = 0
        self._sending: Future[None] | None = None

    async def add(self, io: Driver, chunk: object) -> None:
        """Raises what sending an earlier chunk has raised."""
        data = await encoded_copy(io, chunk)
        with self._lock:
            self._unsent.append(data)
            self._size += len(data) + _CHUNK_BYTES
            is_first = len(self._unsent) == 1
        if is_first or self._sending is None:
            self._sending = self._client.spawn(self._send_all)
            await io.wait(self._sending, _STALL_SECONDS)
        while self._size > _MOST_BYTES and not self._sending.done():
            await io.sleep(_POLL_SECONDS)
        if self._sending.done():
            self._sending.result()

    async def close(self, io: Driver) -> None:
        """Wait until all is sent."""
        if self._sending:
            await io.wait(self._sending, math.inf)
            self._sending.result()

    async def _send_all(self, io: Driver) -> None:
        while True:
            await self._send(io, codec.decode(memoryview(self._unsent[0]), share=True))
            with self._lock:
                self._size -= len(self._unsent.popleft()) + _CHUNK_BYTES
                if not self._unsent:
                    return
