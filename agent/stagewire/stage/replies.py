"""Reading all the replies to one request, however many branches it took.

Each reply is a stream under the request's key. `branches` explains how their shares add up.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence

from stagewire.aio import AsyncStreamReader
from stagewire.errors import RequestFailed
from stagewire.protocol.keys import plain
from stagewire.stage.branches import WHOLE
from stagewire.stage.calls import Entry, Result, Results
from stagewire.stage.notes import Note, Timing, unpack
from stagewire.streams.reader import StreamReader
from stagewire.wire import Wire


class _Reply:
    """A stage on a loop can reply on each lap. Those replies are one answer, in that order."""

    def __init__(self, source: str, note: Note) -> None:
        self.source, self.id = source, note.branch.id
        self.follows = note.branch.replies.get(source)  # the id of its reply on an earlier lap
        self.answer: int | None = None  # set once that has ended
        self.waiting: list[tuple[Result, bool]] = []
        self.share: int | None = None  # set at its end


class Replies:
    def __init__(self, wire: Wire, key: str, results: Results, gather: bool) -> None:
        self._wire, self._key, self._results, self._gather = wire, key, results, gather
        self._tasks: set[asyncio.Task[None]] = set()
        self._seen: set[int] = set()
        self._open: list[_Reply] = []
        self._ended: dict[int, int | None] = {}  # by id; its answer, until another continues that
        self._first: _Reply | None = None  # to give a result
        self._missing = WHOLE

    async def collect(self, sources: Sequence[str]) -> None:
        """Until none is missing. Raises the first failure."""
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for source in sources:
            self._listen(source)
        try:
            await self._done
        finally:
            for task in self._tasks:
                task.cancel()

    def _listen(self, source: str) -> None:
        self._tasks.add(task := asyncio.ensure_future(self._read(source)))
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not self._done.done():
            self._done.set_exception(error)

    async def _read(self, source: str) -> None:
        reader, reply = StreamReader(self._wire.post, source, self._key, math.inf), None
        async for pair in AsyncStreamReader(reader):
            note, value = unpack(pair, self._wire.stage)
            if note.failure:
                raise note.failure.error(plain(self._key))
            if reply is None:
                if note.branch.share != WHOLE:
                    self._listen(source)
                if note.branch.id in self._seen:  # a worker died, and another ran the request again
                    await self._pass_over(reader)
                    return
                self._seen.add(note.branch.id)
                self._open.append(reply := _Reply(source, note))
            if not note.empty:
                back = Timing(self._wire.stage, 0.0, max(0.0, time.time() - note.sent), 0.0)
                reply.waiting.append((Result(value, (*note.timings, back)), note.whole))
                self._release(reply)
        if reply:
            reply.share = note.branch.share or 0
            while any(map(self._release, self._open)):  # each that ends may free the next lap's
                pass
            if not (self._missing or self._open or self._done.done()):
                self._done.set_result(None)

    async def _pass_over(self, reader: StreamReader) -> None:
        """Aborting it would fail its writer, whose other outputs may be needed."""
        async for _ in AsyncStreamReader(reader):
            pass

    def _release(self, reply: _Reply) -> bool:
        """Hand over its results, unless an earlier lap's are to come. True if that has ended it."""
        if reply.answer is None:
            if reply.follows is None:
                reply.answer = reply.id
            elif reply.follows in self._ended:
                earlier, self._ended[reply.follows] = self._ended[reply.follows], None
                reply.answer = reply.id if earlier is None else earlier
            else:
                return False
        for result, whole in reply.waiting:
            self._check_is_expected(reply)
            self._results.add(Entry(result, reply.answer, whole))
        reply.waiting.clear()
        if reply.share is None:
            return False
        self._open.remove(reply)
        self._ended[reply.id] = reply.answer
        self._missing ^= reply.share
        return True

    def _check_is_expected(self, reply: _Reply) -> None:
        first = self._first = self._first or reply
        if not self._gather and reply.answer != first.answer:
            raise RequestFailed(
                f"request {plain(self._key)!r} was answered by {first.source}, and again by"
                f" {reply.source}; make the Caller with gather=True to get every answer",
                reply.source,
            )
