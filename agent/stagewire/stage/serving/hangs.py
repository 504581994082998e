"""Ending the process of a handler that has hung, so that its container is restarted."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import threading
from typing import NoReturn

from stagewire.core import Driver
from stagewire.protocol.local import Load, Warn
from stagewire.stage.serving.signals import exit_now

log = logging.getLogger("stagewire")

EXIT_STATUS = 70
_STDERR = 2
_RENEW_SECONDS = 2.0
_LONGEST_LIMIT = 1e6


def exit_hung(io: Driver, reporter: str, message: str) -> NoReturn:
    log.critical("%s; exiting, so that it is restarted", message)
    with contextlib.suppress(OSError):
        faulthandler.dump_traceback(_STDERR)
    io.tell(Load(reporter, 0, 0, error=message, is_hung=True))
    io.tell(Warn("HandlerHung", message))
    exit_now(EXIT_STATUS)


class _GilTimer:
    """For a handler that hangs with the GIL held. It runs outside the interpreter, unless renewed.

    A process has only one such timer, so it takes the longest limit of the Stages that have work.
    """

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self.lock = threading.RLock()  # also held across a fork
        self._limits: dict[object, float] = {}
        self._limit = self._set_at = 0.0

    def renew(self, owner: object, limit: float, now: float) -> None:
        with self.lock:
            self._limits[owner] = limit
            limit = min(max(self._limits.values()), _LONGEST_LIMIT)
            if limit > self._limit + _RENEW_SECONDS / 2 or now > self._set_at + _RENEW_SECONDS:
                self._limit, self._set_at = limit, now
                faulthandler.dump_traceback_later(
                    limit + 2 * _RENEW_SECONDS, file=_STDERR, exit=True
                )

    def release(self, owner: object) -> None:
        with self.lock:
            if self._limits.pop(owner, None) is not None and not self._limits:
                self._cancel()

    def before_fork(self) -> None:
        """A child would wait for the timer's thread at its exit. The next tick sets it again."""
        self.lock.acquire()
        if self._limits:
            self._cancel()

    def _cancel(self) -> None:
        self._limit = self._set_at = 0.0
        faulthandler.cancel_dump_traceback_later()


gil_timer = _GilTimer()
os.register_at_fork(
    before=gil_timer.before_fork,
    after_in_parent=lambda: gil_timer.lock.release(),
    after_in_child=gil_timer.after_fork,
)
