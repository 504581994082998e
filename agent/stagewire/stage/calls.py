"""A request as its caller sees it: results that gather here until they are read."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from stagewire.errors import StagewireError
from stagewire.stage.notes import Timing
from stagewire.streams.merging import Merger


class Result(NamedTuple):
    value: Any
    timings: tuple[Timing, ...]  # at each stage that it passed, and last the way back

    @property
    def stage(self) -> str:
        """The one that sent it to the caller."""
        return self.timings[-2].stage if self.timings else ""


class Results:
    """Filled by one thread, and read by another or by an event loop."""

    def __init__(self, merge: bool) -> None:
        self._merger = Merger() if merge else None
        self._lock = threading.Lock()
        self._unread: deque[Result] = deque()
        self._ended = False
        self._error: StagewireError | None = None
        self._waiter: Future[None] | None = None

    @property
    def ended(self) -> bool:
        return self._ended

    def add(self, result: Result) -> None:
        with self._lock:
            self._unread.append(result)
            self._wake()

    def end(self, error: StagewireError | None) -> bool:
        """False if it had ended already."""
        with self._lock:
            if self._ended:
                return False
            self._ended, self._error = True, error
            self._wake()
        return True

    def awaited(self) -> Future[None] | None:
        """What to wait for before `take`, if anything."""
        with self._lock:
            self._waiter = None if self._unread or self._ended else Future()
            return self._waiter

    def take(self, all_at_once: bool) -> list[Result]:
        """Empty at the end."""
        with self._lock:
            if not self._unread and self._error:
                raise self._error
            count = len(self._unread) if all_at_once or self._merger is not None else 1
            taken = [self._unread.popleft() for _ in range(min(count, len(self._unread)))]
        if self._merger is None or not taken:
            return taken
        for result in taken:
            self._merger.add(result.value)
        return [Result(self._merger.take(), taken[-1].timings)]

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and waiter.set_running_or_notify_cancel():
            waiter.set_result(None)


class _Call:
    def __init__(self, id_: str, results: Results, cancel: Callable[[object], None]) -> None:
        self.id = id_
        self._results = results
        self._cancel = cancel

    def cancel(self, reason: object = "its caller cancelled it") -> None:
        """Call it off in every stage. Does nothing once it has ended."""
        self._cancel(reason)


class Call(_Call):
    """Iterate over it for its results. Leaving that, or a `with` block, early cancels it."""

    def __iter__(self) -> Iterator[Result]:
        return (batch[0] for batch in self._read(all_at_once=False))

    def batches(self) -> Iterator[list[Result]]:
        """Each time, all the results that have come."""
        return self._read(all_at_once=True)

    def result(self) -> Result:
        """All its results, merged. The value is None if there were none."""
        return _merged(list(self))

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _read(self, all_at_once: bool) -> Iterator[list[Result]]:
        with self:
            while True:
                if waiter := self._results.awaited():
                    waiter.result()
                if not (batch := self._results.take(all_at_once)):
                    return
                yield batch


class AsyncCall(_Call):
    """The same for asyncio. Cancelling the task that reads it cancels it."""

    async def __aiter__(self) -> AsyncIterator[Result]:
        async with self:
            while batch := await self._next(all_at_once=False):
                yield batch[0]

    async def batches(self) -> AsyncIterator[list[Result]]:
        async with self:
            while batch := await self._next(all_at_once=True):
                yield batch

    async def result(self) -> Result:
        return _merged([result async for result in self])

    async def __aenter__(self) -> AsyncCall:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    async def _next(self, all_at_once: bool) -> list[Result]:
        if waiter := self._results.awaited():
            await asyncio.wrap_future(waiter)
        return self._results.take(all_at_once)


def _merged(results: list[Result]) -> Result:
    if len(results) == 1:
        return results[0]
    merger = Merger()
    for result in results:
        merger.add(result.value)
    return Result(merger.take(), results[-1].timings if results else ())
