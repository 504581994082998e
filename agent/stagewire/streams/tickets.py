"""How each chunk ended. A stream's chunks are delivered in order, so two numbers say it for all."""

from __future__ import annotations

import heapq
import os
import threading
from collections.abc import Callable, Generator
from concurrent import futures
from typing import Any, Literal

from stagewire.core import seconds
from stagewire.errors import StagewireError, StreamAborted, Timeout

State = Literal["pending", "delivered", "failed", "cancelled"]


class Outcome:
    """A stream's outcome. Change it only with `lock` held, and then call `announce`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.delivered = 0
        self.rest: State = "pending"  # of every later chunk; once it is not, nothing changes
        self.reason = ""
        self.kind: type[StagewireError] = StreamAborted  # of the error that gives the reason
        self._pid = os.getpid()
        self._waiters: list[tuple[Callable[[], bool], futures.Future[None]]] = []
        self._by_chunk: dict[int, futures.Future[None]] = {}
        self._awaited: list[int] = []  # a heap of those chunks

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def check_is_own(self) -> None:
        if self.is_inherited:
            raise StreamAborted("the stream was opened before a fork, and is the parent's")

    def when(self, condition: Callable[[], bool]) -> futures.Future[None]:
        """Done once `condition` holds, or the stream has failed."""
        future: futures.Future[None] = futures.Future()
        with self.lock:
            self._waiters.append((condition, future))
            self.announce()
        return future

    def when_ended(self, chunk: int) -> futures.Future[None]:
        """The same for a chunk's delivery, at a cost that is the same for any number."""
        with self.lock:
            if chunk not in self._by_chunk:
                heapq.heappush(self._awaited, chunk)
            future = self._by_chunk.setdefault(chunk, futures.Future())
            future.running() or future.done() or future.set_running_or_notify_cancel()
            self.announce()
        return future

    def wake(self, chunk: int) -> None:
        if (future := self._by_chunk.get(chunk)) and not future.done():
            future.set_result(None)

    def announce(self) -> None:
        while self._awaited and (self._awaited[0] < self.delivered or self.rest != "pending"):
            self.wake(chunk := heapq.heappop(self._awaited))
            del self._by_chunk[chunk]
        waiters, self._waiters = self._waiters, []
        for condition, future in waiters:
            if self.rest == "pending" and not condition():
                self._waiters.append((condition, future))
            else:
                future.set_result(None)


class Ticket:
    """It ends exactly once, within the stream's timeout. In asyncio, await it."""

    __slots__ = ("_index", "_is_withdrawn", "_outcome", "_stream")

    def __init__(self, stream: object, outcome: Outcome, index: int) -> None:
        self._stream = stream  # which hears of the delivery only while it lives
        self._outcome = outcome
        self._index = index
        self._is_withdrawn = False

    @property
    def state(self) -> State:
        with self._outcome.lock:
            if self._is_withdrawn:
                return "cancelled"
            return "delivered" if self._index < self._outcome.delivered else self._outcome.rest

    @property
    def error(self) -> StagewireError | None:
        """Why it failed or was cancelled."""
        if self.state in ("pending", "delivered"):
            return None
        if self._is_withdrawn:
            return StreamAborted("its place was given up")
        return self._outcome.kind(self._outcome.reason)

    def done(self) -> bool:
        return self.state != "pending"

    def wait(self, timeout: float | None = None) -> State:
        """How it ended. Raises Timeout only if `timeout` passes first."""
        futures.wait(self._pending(), min(seconds(timeout), threading.TIMEOUT_MAX))
        if (state := self.state) == "pending":
            raise Timeout(f"chunk {self._index} is still on its way after {timeout}s")
        return state

    def __await__(self) -> Generator[Any, None, State]:
        import asyncio

        for future in self._pending():
            yield from asyncio.wrap_future(future).__await__()
        return self.state

    def withdraw(self) -> None:
        """Mark it cancelled, as its reserved place has been given up."""
        with self._outcome.lock:
            self._is_withdrawn = True
            self._outcome.wake(self._index)

    def _pending(self) -> list[futures.Future[None]]:
        self._outcome.check_is_own()
        with self._outcome.lock:
            return [] if self.done() else [self._outcome.when_ended(self._index)]
