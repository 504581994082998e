"""An operation that runs in the background, and a way to learn which of many have ended."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Generator
from concurrent import futures
from queue import Empty, SimpleQueue
from typing import Any

from stagewire.core.arguments import seconds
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
        self._pid = os.getpid()
        self._undecided = threading.Lock()
        self._is_observed = False

    def result(self, timeout: float | None = None) -> Any:
        """The value of a get. Raises what the transfer did, or Timeout if it is still in flight."""
        if error := self.exception(timeout):
            raise error
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._pid != os.getpid() and not self.done():
            return AgentUnavailable("the transfer was started before a fork, and is the parent's")
        try:
            error = super().exception(min(seconds(timeout), threading.TIMEOUT_MAX))
        except futures.TimeoutError:
            raise Timeout(f"{self.key!r} is still in flight after {timeout}s") from None
        self._is_observed = True
        return error

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        if self._pid != os.getpid():
            return self.result()
        return (yield from asyncio.wrap_future(self).__await__())

    def commit(self) -> bool:
        """For its operation: from now on it cannot be cancelled. False if it has been."""
        if self._undecided.acquire(blocking=False):
            self.set_running_or_notify_cancel()
        return not self.cancelled()

    def __del__(self) -> None:
        is_unheard = self.is_put and not self._is_observed and self._pid == os.getpid()
        if is_unheard and self.done() and not self.cancelled() and (error := self.exception()):
            log.error("a transfer failed, and its result was never read: %s", error)


class Cancelled(Exception):
    """Raised in an operation whose transfer was cancelled just before it could commit."""


class CompletionQueue:
    """Tells which transfers have ended, at a cost that does not depend on how many have not."""

    def __init__(self) -> None:
        self._ended: SimpleQueue[Any] = SimpleQueue()

    def add(self, transfer: Transfer) -> Transfer:
        """`poll` gives it once, when it has ended in any way. Returns the transfer."""
        transfer.add_done_callback(self._ended.put)
        return transfer

    def poll(self, timeout: float | None = 0) -> list[Transfer]:
        """Those that have ended since the last call. It waits up to `timeout` for the first."""
        ended = []
        with contextlib.suppress(Empty):
            ended.append(
                self._ended.get(timeout=min(max(seconds(timeout), 0), threading.TIMEOUT_MAX))
            )
            while True:
                ended.append(self._ended.get_nowait())
        return ended
