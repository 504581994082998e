"""Sending a request's input, and keeping a copy of it for replays."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from stagewire import codec, core
from stagewire.core import Driver
from stagewire.errors import PayloadLost, StreamAborted
from stagewire.stage.branches import Branch
from stagewire.stage.copies import encoded_copy
from stagewire.stage.to import To
from stagewire.units import MiB

if TYPE_CHECKING:
    from stagewire.stage.calling.attempts import Attempt

# Gives the branches for these stages, of which the last are asked on all their replicas.
Plan = Callable[[Driver, tuple[str, ...], tuple[str, ...]], Awaitable[Mapping[str, Branch]]]

MOST_KEPT = 64 * MiB  # of chunks; a whole payload is always kept
_CHUNK_BYTES = 128  # what keeping one costs, beside its own size
_IMMUTABLE = bytes, str, int, float, bool, type(None)


class RequestInput:
    def __init__(self, outputs: Sequence[To], plan: Plan, is_stream: bool, is_kept: bool) -> None:
        self.stages, self.is_kept = tuple(each.stage for each in outputs), is_kept
        self._on_all = tuple(each.stage for each in outputs if each.all_replicas)
        self._plan, self._is_stream = plan, is_stream
        # Its chunks, or the value for each stage. Each is immutable, or encoded in a bytearray.
        self._kept: list[object] = []
        self._count = self._size = 0  # of its chunks
        self._has_ended = False
        self._turn = core.Semaphore(1)  # to send, and to add to what is kept

    async def send_whole(
        self, io: Driver, attempt: Attempt, values: Sequence[object], give_up_at: float
    ) -> None:
        await self._turn.acquire(io, math.inf)
        try:
            await self._send_values(io, attempt, values, give_up_at)
            if self.is_kept:  # afterwards, so that the request is on its way meanwhile
                copies = {key: await _copy(io, v) for key, v in {id(v): v for v in values}.items()}
                self._kept += (copies[id(value)] for value in values)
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
                values = [await _original(io, each) for each in self._kept]
                await self._send_values(io, attempt, values, math.inf)
        finally:
            self._turn.release()

    def forget(self) -> None:
        self.is_kept, self._kept = False, []

    async def _begin(self, io: Driver, attempt: Attempt) -> None:
        """Each attempt has its own branches, as a stage may have been scaled since the last."""
        branches = await self._plan(io, self.stages, self._on_all)
        attempt.streaming_to, attempt.branches = [*self.stages] * self._is_stream, branches
        for stage in (each for each in branches if each not in self.stages):
            await attempt.outputs.send_empty(io, stage, branches[stage])

    async def _send_values(
        self, io: Driver, attempt: Attempt, values: Sequence[object], give_up_at: float
    ) -> None:
        await self._begin(io, attempt)
        for stage, value in zip(self.stages, values, strict=True):
            left = max(0.0, give_up_at - time.monotonic())
            await attempt.outputs.send_last(io, stage, value, attempt.branches[stage], left)
        attempt.is_sent = True

    async def _catch_up(self, io: Driver, attempt: Attempt) -> None:
        """Send the chunks that it has not had, and the end if there has been one."""
        if attempt.chunks_sent < self._count and not self.is_kept:
            raise PayloadLost("it was lost, and its chunks were more than a Caller keeps")
        if not attempt.branches:
            await self._begin(io, attempt)
        for kept in self._kept[attempt.chunks_sent :]:
            await self._send_chunk(io, attempt, await _original(io, kept))
        while self._has_ended and attempt.streaming_to:
            stage, outputs = attempt.streaming_to.pop(0), attempt.outputs
            with contextlib.suppress(StreamAborted):
                if stage in outputs.sent_to:
                    await outputs.end_stream(io, stage, attempt.branches[stage])
                else:
                    await outputs.send_empty(io, stage, attempt.branches[stage])
        attempt.is_sent |= self._has_ended

    async def _send_chunk(self, io: Driver, attempt: Attempt, chunk: object) -> None:
        """A stage that stops reading says why in its reply."""
        for stage in attempt.streaming_to.copy():
            try:
                await attempt.outputs.send_chunk(io, stage, chunk, attempt.branches[stage])
            except StreamAborted:
                attempt.streaming_to.remove(stage)
        attempt.chunks_sent, attempt.is_sent = attempt.chunks_sent + 1, True


async def _copy(io: Driver, value: object) -> object:
    return value if type(value) in _IMMUTABLE else await encoded_copy(io, value)


async def _original(io: Driver, kept: object) -> object:
    if not isinstance(kept, bytearray):
        return kept
    return await io.offload(codec.decode, memoryview(kept), True)
