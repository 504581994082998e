"""Lets a generator run ahead of a stream that nobody reads yet.

A join may start only once it has the skip for an unused edge, and that is sent when the generator
ends. So the generator must be able to end while its stream to the join's other source is full.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent import futures

from stagewire import codec
from stagewire.units import MiB

_STALL_SECONDS = 1.0  # a reader that is only slow still holds the generator back
_MOST_BYTES = 256 * MiB
_CHUNK_BYTES = 2048  # what keeping one costs, beside its own size


class Spool:
    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._thread = futures.ThreadPoolExecutor(1, "stagewire-spool")
        self._unsent: deque[tuple[futures.Future[None], int]] = deque()
        self._size = 0

    def add(self, chunk: object) -> None:
        """Raises what sending an earlier chunk has raised."""
        copy = codec.snapshot(chunk)
        size = codec.encode(copy).size + _CHUNK_BYTES
        self._unsent.append((sending := self._thread.submit(self._send, copy), size))
        self._size += size
        if len(self._unsent) == 1:
            futures.wait([sending], _STALL_SECONDS)
        while self._unsent and (self._unsent[0][0].done() or self._size > _MOST_BYTES):
            self._await_oldest()

    def close(self) -> None:
        """Wait until all is sent."""
        self._thread.shutdown()
        while self._unsent:
            self._await_oldest()

    def _await_oldest(self) -> None:
        sending, size = self._unsent.popleft()
        self._size -= size
        sending.result()
