"""An operation that runs in the background, and a way to learn which of many have ended."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Generator
from concurrent import futures
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from stagewire.core.arguments import seconds
from stagewire.core.forks import reset_after_fork
from stagewire.core.threads import threads
from stagewire.errors import AgentUnavailable, Timeout

log = logging.getLogger("stagewire")


class Transfer(futures.Future[Any]):
    """A `concurrent.futures.Future` for a put or a get. It can also be awaited.

    `cancel` returns True if it was in time. Then nothing has been sent or consumed, and nothing is
    written to the destination. Once a transfer is done, its memory is the program's again.
    """

    def __init__(self, stage: str, key: str, is_put: bool) -> None:
        super().__init__()
        self.stage, self.key, self.is_put = stage, key, is_put
        self._undecided = threading.Lock()
        self._is_observed = False
        reset_after_fork(self)

    def result(self, timeout: float | None = None) -> Any:
        """The value of a get. Raises what the transfer did, or Timeout if it is still in flight."""
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # or its error would keep this frame in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            error = super().exception(min(seconds(timeout), threading.TIMEOUT_MAX))
        except futures.TimeoutError:
            raise Timeout(f"{self.key!r} is still in flight after {timeout}s") from None
        self._is_observed = True
        return error

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Callbacks take turns on a thread of their own, so one that waits holds up no transfer.

        One runs on the calling thread if the transfer has ended already, or is ended by `cancel`.
        """
        super().add_done_callback(partial(_call_back, fn))

    def __await__(self) -> Generator[Any, None, Any]:
        """If the task is cancelled, so is the transfer. If it is too late, it keeps its result."""
        import asyncio

        from stagewire.core import event_loop

        yield from event_loop.wait_or_cancel(self).__await__()
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def commit(self) -> bool:
        """For its operation: from now on it cannot be cancelled. False if it has been."""
        if self._undecided.acquire(blocking=False):
            self.set_running_or_notify_cancel()
        return not self.cancelled()

    def after_fork(self) -> None:
        """One that is in flight goes on in the parent, and here fails with no callback."""
        self._condition, self._is_observed = threading.Condition(), True
        if not self.done():
            super().__init__()
            reason = f"the transfer of {self.key!r} was started before a fork, and is the parent's"
            self.set_exception(AgentUnavailable(reason))

    def __del__(self) -> None:
        is_unheard = self.is_put and not self._is_observed
        if is_unheard and self.done() and not self.cancelled() and (error := self.exception()):
            log.error("a transfer failed, and its result was never read: %s", error)


def _call_back(callback: Callable[[Any], object], transfer: Any) -> None:
    if threading.current_thread() is threads().progress_thread:
        add = futures.Future.add_done_callback  # which now calls it, and logs what it raises
        threads().callbacks.submit(partial(add, transfer, callback))
    else:
        callback(transfer)


class Cancelled(Exception):
    """Raised in an operation that was cancelled before it could commit."""


class CompletionQueue:
    """Tells which transfers have ended, at a cost that does not depend on how many have not."""

    def __init__(self) -> None:
        self._ended: SimpleQueue[Transfer] = SimpleQueue()
        self._unreported: dict[Transfer, None] = {}
        reset_after_fork(self)

    def add(self, transfer: Transfer) -> Transfer:
        """`poll` gives it once, when it has ended in any way. Returns the transfer."""
        if not isinstance(transfer, Transfer):
            kind = type(transfer).__name__
            raise TypeError(f"add what start_get or start_put returns, and not a {kind}")
        if transfer not in self._unreported:
            self._unreported[transfer] = None
            futures.Future.add_done_callback(transfer, self._has_ended)
        return transfer

    def poll(self, timeout: float | None = 0) -> list[Transfer]:
        """Those that have ended since the last call. It waits up to `timeout` for the first."""
        ended, wait = [], min(max(seconds(timeout), 0), threading.TIMEOUT_MAX)
        with contextlib.suppress(Empty):
            ended.append(self._ended.get(timeout=wait))
            while True:
                ended.append(self._ended.get_nowait())
        for transfer in ended:
            self._unreported.pop(transfer, None)
        return ended

    def after_fork(self) -> None:
        """All its transfers have ended, as far as the child is concerned."""
        self._ended = SimpleQueue()
        for transfer in self._unreported:
            self._ended.put(transfer)

    def _has_ended(self, transfer: Any) -> None:
        self._ended.put(transfer)
