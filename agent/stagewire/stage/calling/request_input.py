"""Sending a request's input, and keeping a copy of it for replays."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from stagewire import codec, core
from stagewire.core import Driver
from stagewire.errors import PayloadLost, StreamAborted
from stagewire.stage.branches import Branch
from stagewire.stage.copies import encoded_copy
from stagewire.units import MiB

if TYPE_CHECKING:
    from stagewire.stage.calling.attempts import Attempt

MOST_KEPT = 64 * MiB  # of chunks; a whole payload is always kept
_CHUNK_BYTES = 128  # what keeping one costs, beside its own size
_IMMUTABLE = bytes, str, int, float, bool, type(None)


class RequestInput:
    def __init__(self, stage: str, is_stream: bool, is_kept: bool) -> None:
        self.stage, self.is_kept = stage, is_kept
        self.branch = Branch()
        self._is_stream = is_stream
        self._kept: list[object] = []  # each is immutable, or else encoded in a bytearray
        self._count = self._size = 0  # of its chunks
        self._has_ended = False
        self._turn = core.Semaphore(1)  # to send, and to add to what is kept

    async def send_whole(self, io: Driver, attempt: Attempt, value: object, timeout: float) -> None:
        await self._turn.acquire(io, math.inf)
        try:
            await attempt.outputs.send_last(io, self.stage, value, self.branch, timeout)
            attempt.is_sent = True
            if self.is_kept:  # afterwards, so that the request is on its way meanwhile
                self._kept.append(await _copy(io, value))
        finally:
            self._turn.release()

    async def send_chunk(
        self, io: Driver, current: Callable[[], Attempt], chunk: object
    ) -> Attempt:
        """To the attempt that is current when its turn comes, which it returns."""
        await self._turn.acquire(io, math.inf)
        try:
            await self._catch_up(io, attempt := current())
            await self._send_chunk(io, attempt, chunk)
            self._count += 1
            if self.is_kept:
                self._kept.append(kept := await _copy(io, chunk))
                self._size += _CHUNK_BYTES + (len(kept) if hasattr(kept, "__len__") else 0)
                if self._size > MOST_KEPT:
                    self.forget()
        finally:
            self._turn.release()
        return attempt

    async def send_end(self, io: Driver, current: Callable[[], Attempt]) -> None:
        await self._turn.acquire(io, math.inf)
        try:
            self._has_ended = True
            await self._catch_up(io, current())
        finally:
            self._turn.release()

    async def send_again(self, io: Driver, attempt: Attempt) -> None:
        """All that there has been so far."""
        await self._turn.acquire(io, math.inf)
        try:
            if self._is_stream:
                await self._catch_up(io, attempt)
            elif self._kept:  # or it has ended meanwhile
                value = await _original(io, self._kept[0])
                await attempt.outputs.send_last(io, self.stage, value, self.branch)
                attempt.is_sent = True
        finally:
            self._turn.release()

    def forget(self) -> None:
        self.is_kept, self._kept = False, []

    async def _catch_up(self, io: Driver, attempt: Attempt) -> None:
        """Send the chunks that it has not had, and the end if there has been one."""
        if attempt.chunks_sent < self._count and not self.is_kept:
            raise PayloadLost("it was lost, and its chunks were more than a Caller keeps")
        for kept in self._kept[attempt.chunks_sent :]:
            await self._send_chunk(io, attempt, await _original(io, kept))
        if self._has_ended and not attempt.wants_no_chunks:
            attempt.wants_no_chunks, outputs = True, attempt.outputs
            with contextlib.suppress(StreamAborted):
                if outputs.sent_to:
                    await outputs.end_stream(io, self.stage)
                else:
                    await outputs.send_empty(io, self.stage, self.branch)
            attempt.is_sent = True

    async def _send_chunk(self, io: Driver, attempt: Attempt, chunk: object) -> None:
        """A stage that stops reading says why in its reply."""
        try:
            if not attempt.wants_no_chunks:
                await attempt.outputs.send_chunk(io, self.stage, chunk, self.branch)
        except StreamAborted:
            attempt.wants_no_chunks = True
        attempt.chunks_sent, attempt.is_sent = attempt.chunks_sent + 1, True


async def _copy(io: Driver, value: object) -> object:
    return value if type(value) in _IMMUTABLE else await encoded_copy(io, value)


async def _original(io: Driver, kept: object) -> object:
    if not isinstance(kept, bytearray):
        return kept
    return await io.offload(codec.decode, memoryview(kept), True)
