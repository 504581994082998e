"""How each chunk ended. A stream's chunks are delivered in order, so two numbers say it for all."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from concurrent import futures
from typing import Any, Literal

from stagewire.errors import StagewireError, StreamAborted, Timeout

State = Literal["pending", "delivered", "failed", "cancelled"]


class Outcome:
    """One stream's. Change it only with `lock` held, and then call `announce`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.delivered = 0
        self.rest: State = "pending"  # of every later chunk; once it is not, nothing changes
        self.reason = ""
        self.kind: type[StagewireError] = StreamAborted  # of the error that gives the reason
        self._waiters: list[tuple[Callable[[], bool], futures.Future[None]]] = []

    def when(self, condition: Callable[[], bool]) -> futures.Future[None]:
        """Done once `condition` holds, or the stream has failed."""
        future: futures.Future[None] = futures.Future()
        with self.lock:
            self._waiters.append((condition, future))
            self.announce()
        return future

    def announce(self) -> None:
        waiters, self._waiters = self._waiters, []
        for condition, future in waiters:
            if self.rest == "pending" and not condition() and not future.cancelled():
                self._waiters.append((condition, future))
            elif future.set_running_or_notify_cancel():
                future.set_result(None)

    def wait(self, condition: Callable[[], bool], timeout: float | None) -> None:
        future = self.when(condition)
        futures.wait([future], None if timeout is None else min(timeout, threading.TIMEOUT_MAX))
        future.cancel()


class Ticket:
    """It ends exactly once, within the stream's timeout. In asyncio, await it."""

    __slots__ = ("_index", "_outcome", "_stream", "withdrawn")

    def __init__(self, stream: object, outcome: Outcome, index: int) -> None:
        self.withdrawn = False  # its place was reserved, and then given up
        self._stream = stream  # which hears of the delivery only while it lives
        self._outcome = outcome
        self._index = index

    @property
    def state(self) -> State:
        with self._outcome.lock:
            if self.withdrawn:
                return "cancelled"
            return "delivered" if self._index < self._outcome.delivered else self._outcome.rest

    @property
    def error(self) -> StagewireError | None:
        """Why it failed or was cancelled."""
        if self.state in ("pending", "delivered"):
            return None
        if self.withdrawn:
            return StreamAborted("its place was given up")
        return self._outcome.kind(self._outcome.reason)

    def done(self) -> bool:
        return self.state != "pending"

    def wait(self, timeout: float | None = None) -> State:
        """How it ended. Raises Timeout only if `timeout` passes first."""
        self._outcome.wait(self.done, timeout)
        if (state := self.state) == "pending":
            raise Timeout(f"chunk {self._index} is still on its way after {timeout}s")
        return state

    def __await__(self) -> Generator[Any, None, State]:
        import asyncio

        yield from asyncio.wrap_future(self._outcome.when(self.done)).__await__()
        return self.state
