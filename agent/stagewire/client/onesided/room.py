"""One stretch of a rank's pool, shared by its threads."""

from __future__ import annotations

import threading
import time
from collections import deque

from stagewire.pool.allocator import Allocator
from stagewire.units import round_up

GRAIN = 512  # as device allocators align
# A read that has failed may still be writing. Engines drop a silent connection after 30 s at most.
QUARANTINE_SECONDS = 120.0


class Room:
    def __init__(self, start: int, size: int) -> None:
        self.start, self.size = start, size
        self._allocator = Allocator(start, start + size)
        self._lock = threading.Lock()
        self._returned: deque[tuple[int, int]] = deque()
        self._quarantined: deque[tuple[float, int, int]] = deque()

    @property
    def used(self) -> int:
        with self._lock:
            self._collect()
            return self._allocator.used

    def take(self, size: int) -> int | None:
        with self._lock:
            self._collect()
            return self._allocator.allocate(round_up(size, GRAIN))

    def give_back(self, offset: int, size: int) -> None:
        """It takes no lock, so a finalizer can call it."""
        self._returned.append((offset, size))

    def quarantine(self, offset: int, size: int) -> None:
        self._quarantined.append((time.monotonic() + QUARANTINE_SECONDS, offset, size))

    def _collect(self) -> None:
        while self._quarantined and self._quarantined[0][0] <= time.monotonic():
            self.give_back(*self._quarantined.popleft()[1:])
        while self._returned:
            offset, size = self._returned.popleft()
            self._allocator.free(offset, round_up(size, GRAIN))
