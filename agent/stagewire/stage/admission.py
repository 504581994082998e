"""A bound on the requests in progress, for threads and event loops alike.

First come, first served.
"""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future


class Admission:
    def __init__(self, places: int) -> None:
        self._free = places
        self._lock = threading.Lock()
        self._waiters: deque[Future[None]] = deque()

    def ask(self) -> Future[None]:
        """Done once the caller has a place."""
        with self._lock:
            self._waiters.append(waiter := Future[None]())
            self._grant()
        return waiter

    def give_up(self, waiter: Future[None]) -> None:
        """Stop waiting, and leave if the place came meanwhile."""
        with self._lock:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            elif not waiter.cancelled():
                self._free += 1
                self._grant()

    def leave(self) -> None:
        with self._lock:
            self._free += 1
            self._grant()

    def _grant(self) -> None:
        while self._free and self._waiters:
            if (waiter := self._waiters.popleft()).set_running_or_notify_cancel():
                self._free -= 1
                waiter.set_result(None)
