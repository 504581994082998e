"""Holding a stage that ignores SIGTERM to its own grace period.

A container's first process ignores SIGTERM unless it has a handler, and is normally killed when the
grace period ends. But a pod has only one such period, and ours includes `drainTimeout`, so the
program would sit on its accelerator for minutes more.
"""

import itertools
import os
import signal
import threading
from functools import partial
from types import FrameType

_KILLED = 128 + signal.SIGKILL
_connections = itertools.count()


def keep_grace_period(seconds: float, pod_is_stopping: bool) -> None:
    """Does nothing in a program that SIGTERM would end anyway."""
    if os.getpid() != 1 or threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        handler = partial(_exit_after, seconds)
        signal.signal(signal.SIGTERM, handler)
        os.register_at_fork(after_in_child=partial(_restore_default, handler))
    if next(_connections) == 0 and pod_is_stopping:  # the signal may have come before any handler
        signal.raise_signal(signal.SIGTERM)


def is_own_handler(handler: object) -> bool:
    """Whether this signal handler is one that the program has set."""
    is_ours = isinstance(handler, partial) and handler.func is _exit_after
    return not (is_ours or handler in (signal.SIG_DFL, signal.default_int_handler))


def _exit_after(seconds: float, signum: int, frame: FrameType | None) -> None:
    timer = threading.Timer(seconds, os._exit, [_KILLED])
    timer.daemon = True
    timer.start()


def _restore_default(handler: object) -> None:
    if signal.getsignal(signal.SIGTERM) is handler:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
