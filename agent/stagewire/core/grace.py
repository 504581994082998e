"""Holding a stage that ignores SIGTERM to its own grace period.

A container's first process ignores SIGTERM unless it has a handler, and is normally killed when the
grace period ends. But a pod has only one such period, and ours includes `drainTimeout`, so the
program would sit on its accelerator for minutes more.
"""

import contextlib
import itertools
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from types import FrameType

from stagewire.core.client import Client
from stagewire.errors import StagewireError
from stagewire.protocol import local
from stagewire.protocol.figures import Figures

_KILLED = 128 + signal.SIGKILL
_HOOK_SECONDS = 20  # how long after the stage's SIGTERM the agent may hear that the pod is stopping
_connections = itertools.count()


def keep_grace_period(socket: Path, welcome: local.Welcome) -> None:
    """Does nothing in a program that SIGTERM would end anyway."""
    if os.getpid() != 1 or threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        handler = partial(_exit_after, welcome.stage_grace)
        signal.signal(signal.SIGTERM, handler)
        os.register_at_fork(after_in_child=partial(_restore_default, handler))
    if next(_connections) > 0:
        return
    if welcome.stopping:  # the signal may have come before any handler
        signal.raise_signal(signal.SIGTERM)
    else:
        arguments = socket, welcome.stage_grace
        threading.Thread(target=_repeat_lost_signal, args=arguments, daemon=True).start()


def is_own_handler(handler: object) -> bool:
    """Whether this signal handler is one that the program has set."""
    is_ours = isinstance(handler, partial) and handler.func is _exit_after
    return not (is_ours or handler in (signal.SIG_DFL, signal.default_int_handler))


def _repeat_lost_signal(socket: Path, grace: float) -> None:
    """A stop that the agent hears of just after we connected may have begun before we did.

    Wait out the grace period first: a program that did get the signal must not get two meanwhile.
    """
    client = Client(socket)
    for _ in range(_HOOK_SECONDS):
        time.sleep(1)
        with contextlib.suppress(StagewireError):
            figures = client.call(local.Inspect(), timeout=1)
            if isinstance(figures, Figures) and figures.draining:
                time.sleep(grace)
                os.kill(os.getpid(), signal.SIGTERM)
                return


def _exit_after(seconds: float, signum: int, frame: FrameType | None) -> None:
    timer = threading.Timer(seconds, os._exit, [_KILLED])
    timer.daemon = True
    timer.start()


def _restore_default(handler: object) -> None:
    if signal.getsignal(signal.SIGTERM) is handler:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
