"""Keeping a wire's calls on one key in the order in which they were started."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from concurrent.futures import Future
from typing import Protocol

from stagewire.core.driver import Driver
from stagewire.core.forks import reset_after_fork
from stagewire.errors import PoolFull

Name = tuple[str, str]  # a stage and a key


class Cancellable(Protocol):
    """Whichever of the two is called first returns True."""

    def commit(self) -> bool: ...

    def cancel(self) -> bool: ...


class Ticket:
    """The Cancellable of a call that is not a Transfer."""

    __slots__ = ("_calls",)

    def __init__(self) -> None:
        self._calls: list[bool] = []  # appending is atomic

    def commit(self) -> bool:
        self._calls.append(True)
        return self._calls[0]

    def cancel(self) -> bool:
        self._calls.append(False)
        return not self._calls[0]


class KeyOrder:
    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        # Each key's calls, oldest first. All but the oldest have a future for their turn.
        self._queues: dict[Name, OrderedDict[Cancellable, Future[None] | None]] = {}
        self._lock = threading.RLock()

    def join(self, name: Name, call: Cancellable) -> bool:
        """True if it has to wait for its turn."""
        with self._lock:
            if (queue := self._queues.get(name)) is None:
                queue = self._queues[name] = OrderedDict()
            queue[call] = turn = Future[None]() if queue else None
        return turn is not None

    async def wait_for_turn(self, io: Driver, name: Name, call: Cancellable, limit: float) -> float:
        """Until the earlier calls have left, or it has. Returns the time that is left."""
        with self._lock:
            turn = self._queues[name].get(call) if name in self._queues else None
        deadline = time.monotonic() + limit
        if turn:
            await io.wait(turn, limit)
            if not turn.done():
                raise PoolFull("an earlier put of this key is still in flight")
        return max(0.0, deadline - time.monotonic())

    def leave(self, name: Name, call: Cancellable) -> None:
        with self._lock:
            if (queue := self._queues.get(name)) is None or call not in queue:
                return
            own_turn = queue.pop(call)
            if not queue:
                del self._queues[name]
            for turn in own_turn, next(iter(queue.values()), None):
                if turn and not turn.done():
                    turn.set_result(None)

    def cancel_all(self, name: Name) -> bool:
        """Those that have not committed. True if there was one."""
        with self._lock:
            calls = list(self._queues.get(name, ()))
        cancelled = [call for call in reversed(calls) if call.cancel()]  # so that none gets a turn
        for call in cancelled:
            self.leave(name, call)
        return bool(cancelled)
