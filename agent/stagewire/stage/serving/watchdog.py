"""Deciding that a handler has hung. No thread can be stopped, so the cure is to end the process.

By default, a handler that is only slow must not be taken for hung. So it must have been silent
until well after its request's deadline, and for several times as long as it ever was before.
"""

from __future__ import annotations

import math

GRACE_SECONDS = 30.0
BUSY_GRACE_SECONDS = 120.0  # for a process that is computing: it may be compiling a model
_TIMES_LONGEST = 3
_BUSY = 0.3  # of a core
_SUSPENDED_SECONDS = 5.0  # between two ticks
_FEWEST_TIMEOUTS = 3


class Watchdog:
    def __init__(self, timeout: float | None, now: float) -> None:
        """With a `timeout`, any silence that is longer is a hang."""
        self._timeout = timeout
        self._longest = 0.0  # of the handler's silences that have ended
        self._timeouts, self._first_timeout_at, self._last_timeout_at = 0, 0.0, 0.0
        self._ticked_at, self._awake_since, self._busy_at = now, now, -math.inf
        self._cpu_seconds = math.inf

    def gil_limit(self, time_left: float) -> float:
        """How long a handler may hold the GIL, which keeps `tick` from being called."""
        if self._timeout is not None:
            return self._timeout
        return max(time_left + BUSY_GRACE_SECONDS, _TIMES_LONGEST * self._longest)

    def took(self, seconds: float) -> None:
        if seconds > self._longest:
            self._longest = seconds

    def progressed(self) -> None:
        """The handler has given a result."""
        self._timeouts = 0

    def timed_out(self, seconds: float, now: float) -> None:
        """An async handler was cancelled at a deadline, after so long a silence."""
        if seconds >= max(GRACE_SECONDS, _TIMES_LONGEST * self._longest):
            self._first_timeout_at = self._first_timeout_at if self._timeouts else now
            self._timeouts, self._last_timeout_at = self._timeouts + 1, now

    def tick(self, now: float, cpu_seconds: float) -> None:
        if now - self._ticked_at > _SUSPENDED_SECONDS:
            self._awake_since = now
        if cpu_seconds - self._cpu_seconds > _BUSY * (now - self._ticked_at):
            self._busy_at = now
        self._ticked_at, self._cpu_seconds = now, cpu_seconds

    def is_hung(self, silent_since: float, deadline: float) -> bool:
        """Of one call of the handler, as of the last tick."""
        now, since = self._ticked_at, max(silent_since, self._awake_since)
        if self._timeout is not None:
            return now - since > self._timeout
        is_overdue = now - max(since, deadline) > self._grace
        return is_overdue and now - since > _TIMES_LONGEST * self._longest

    def has_only_timeouts(self, oldest_began: float) -> bool:
        """Whether an async handler has long been cancelled at each deadline, with no result.

        A call that is older than those, and still running, may yet give one.
        """
        is_lasting = self._last_timeout_at - self._first_timeout_at > self._grace
        is_lasting &= oldest_began > self._first_timeout_at
        return self._timeout is None and self._timeouts >= _FEWEST_TIMEOUTS and is_lasting

    @property
    def _grace(self) -> float:
        is_busy = self._ticked_at - self._busy_at < _SUSPENDED_SECONDS
        return BUSY_GRACE_SECONDS if is_busy else GRACE_SECONDS
