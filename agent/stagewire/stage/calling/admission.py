"""A Caller's places for requests, and the bounded queue for them: by priority, and then in turn."""

from __future__ import annotations

import itertools
import threading
import time
from bisect import bisect, insort
from collections import deque
from itertools import pairwise

from stagewire.core import Driver, Latch
from stagewire.errors import Overloaded

_SAMPLES = 64  # of how quickly the queue moves
_MARGIN = 1.5  # a wait that looks this much too long is refused at once

_Waiter = tuple[int, int, int, Latch]  # its negated priority, its turn, and its request


class Admission:
    def __init__(self, max_requests: int, max_waiting: int) -> None:
        self._max_requests, self._max_waiting = max_requests, max_waiting
        self._lock = threading.RLock()
        self._admitted: set[int] = set()
        self._waiters: list[_Waiter] = []  # in order
        self._turns = itertools.count()
        self._moved_at: deque[float] = deque(maxlen=_SAMPLES)  # since the queue was last empty

    async def enter(self, io: Driver, request: int, priority: int, timeout: float) -> None:
        """Raises Overloaded. However it ends, `leave` must follow."""
        with self._lock:
            if len(self._admitted) < self._max_requests:
                self._admitted.add(request)
                return
            waiter: _Waiter = -priority, next(self._turns), request, Latch()
            ahead = bisect(self._waiters, waiter)
            is_hopeless = timeout <= 0 or ahead * self._interval > _MARGIN * timeout
            if ahead >= self._max_waiting or is_hopeless:
                raise self._refusal()
            insort(self._waiters, waiter)
            if len(self._waiters) > self._max_waiting:
                self._waiters.pop()[3].set()
        await io.wait_until_set(waiter[3], timeout)
        with self._lock:
            if request not in self._admitted:
                self.leave(request)
                raise self._refusal()

    def leave(self, request: int) -> None:
        """It may be called again."""
        with self._lock:
            if request in self._admitted:
                self._admitted.remove(request)
            else:
                for waiter in [each for each in self._waiters if each[2] == request]:
                    self._waiters.remove(waiter)
                    waiter[3].set()
            while self._waiters and len(self._admitted) < self._max_requests:
                _, _, successor, turn = self._waiters.pop(0)
                self._admitted.add(successor)
                turn.set()
                self._moved_at.append(time.monotonic())
            if not self._waiters:
                self._moved_at.clear()

    @property
    def _interval(self) -> float:
        """Between two admissions from the queue, less its longest pause. 0 if it is not known."""
        if len(self._moved_at) < _SAMPLES:
            return 0.0
        gaps = [later - earlier for earlier, later in pairwise(self._moved_at)]
        return (sum(gaps) - max(gaps)) / len(gaps)

    def _refusal(self) -> Overloaded:
        waiting = f" and {len(self._waiters)} wait" if self._waiters else ""
        return Overloaded(
            f"it was not admitted, as {self._max_requests} are in progress{waiting};"
            " try again later, add replicas, or raise max_requests"
        )
