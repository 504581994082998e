"""Holding a stage that ignores SIGTERM to its own grace period.

A container's first process ignores SIGTERM unless it has a handler, and is normally killed when the
grace period ends. But a pod has only one such period, and ours includes `drainTimeout`, so the
program would sit on its accelerator for minutes more.
"""

import os
import signal
import threading
from functools import partial
from types import FrameType

_KILLED = 128 + signal.SIGKILL


def keep_grace_period(seconds: float) -> None:
    """Does nothing in a program that handles SIGTERM, or that SIGTERM would end anyway."""
    first_process = os.getpid() == 1 and threading.current_thread() is threading.main_thread()
    if first_process and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        handler = partial(_exit_after, seconds)
        signal.signal(signal.SIGTERM, handler)
        os.register_at_fork(after_in_child=partial(_restore_default, handler))


def _exit_after(seconds: float, signum: int, frame: FrameType | None) -> None:
    timer = threading.Timer(seconds, os._exit, [_KILLED])
    timer.daemon = True
    timer.start()


def _restore_default(handler: object) -> None:
    if signal.getsignal(signal.SIGTERM) is handler:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
