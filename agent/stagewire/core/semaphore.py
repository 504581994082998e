"""A semaphore for threads and event loops alike. First come, first served."""

from __future__ import annotations

import threading
from collections import OrderedDict

from stagewire.core.driver import Driver
from stagewire.core.latch import Latch


class Semaphore:
    def __init__(self, count: int) -> None:
        self._free = count
        self._lock = threading.Lock()
        self._waiters: OrderedDict[Latch, None] = OrderedDict()

    async def acquire(self, io: Driver, timeout: float) -> bool:
        """False if the time is up first."""
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            if timeout <= 0:
                return False
            waiter = Latch()
            self._waiters[waiter] = None
        try:
            await io.wait_until_set(waiter, timeout)
        except BaseException:
            if self._stop_waiting(waiter):
                self.release()
            raise
        return self._stop_waiting(waiter)

    def release(self) -> None:
        with self._lock:
            waiter = self._waiters.popitem(last=False)[0] if self._waiters else None
            self._free += waiter is None
        if waiter:
            waiter.set()

    def _stop_waiting(self, waiter: Latch) -> bool:
        """Whether its turn has come."""
        with self._lock:
            return self._waiters.pop(waiter, True) is not None
