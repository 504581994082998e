"""How many requests a worker should claim ahead, judged from its handler and its link.

One is enough for a slow handler, and leaves the others to whichever replica is free first. A quick
handler would then mostly wait for its sender, so it claims what it can run during that wait.
"""

from __future__ import annotations

from collections import deque

from stagewire.units import KiB

LARGEST_AHEAD = 256 * KiB  # larger inputs cost too much to hand back
QUICK_SECONDS = 0.01
_MOST_AHEAD = 64
_SHORTEST_WAIT, _LONGEST_WAIT = 0.01, 0.5
_UNKNOWN_SECONDS = 0.05
_WEIGHT = 1 / 16  # of the latest execution in the average


class Pace:
    def __init__(self, places: int) -> None:
        """`places` is how many requests can execute at once."""
        self._places = places
        self._seconds: float | None = None  # of an execution
        self._waits = deque([0.0], maxlen=3)
        self._wait = _SHORTEST_WAIT
        self._is_small = True

    @property
    def is_quick(self) -> bool:
        return self._seconds is not None and self._seconds < QUICK_SECONDS

    def executed(self, seconds: float) -> None:
        earlier = seconds if self._seconds is None else self._seconds
        self._seconds = earlier + _WEIGHT * (seconds - earlier)

    def received(self, size: int) -> None:
        self._is_small = size <= LARGEST_AHEAD

    def waited(self, seconds: float) -> None:
        """For a request that its sender already had when a slot came free."""
        self._waits.append(seconds)
        self._wait = min(max(min(self._waits), _SHORTEST_WAIT), _LONGEST_WAIT)

    def interval(self, stalled: float) -> float:
        """From one slot's coming free to the next's. Nothing could start for `stalled` seconds."""
        usual = _UNKNOWN_SECONDS if self._seconds is None else self._seconds
        return max(usual, stalled * (stalled > QUICK_SECONDS), 1e-6) / self._places

    def ahead(self, interval: float) -> int:
        is_known = self._is_small and self._seconds is not None
        return min(int(2 * self._wait / interval), _MOST_AHEAD) if is_known else 0
