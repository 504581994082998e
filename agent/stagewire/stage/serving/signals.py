"""Stopping a Stage at a signal, and keeping that from the processes that its handler forks."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

from stagewire import core

_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}

_replaced: dict[int, Any] = {}  # the program's own handlers, while a Stage has taken their place
_forking = threading.local()
_process = [object()]


@contextlib.contextmanager
def stopped_by(signums: Iterable[int], stop: Callable[[], None]) -> Iterator[None]:
    """A second Ctrl-C raises KeyboardInterrupt. Off the main thread, this does nothing."""

    def handle(signum: int, _: FrameType | None) -> None:
        if signum == signal.SIGINT:
            signal.signal(signum, signal.default_int_handler)
        stop()

    on_main = threading.current_thread() is threading.main_thread()
    earlier = {signum: signal.signal(signum, handle) for signum in signums if on_main}
    own = earlier.keys() - _replaced.keys()
    _replaced.update({signum: earlier[signum] for signum in own})
    try:
        yield
    finally:
        for signum, handler in earlier.items():
            signal.signal(signum, handler)
        for signum in own:
            _replaced.pop(signum, None)


def process() -> object:
    """It is another object in a forked child."""
    return _process[0]


def exit_forked_child(error: BaseException | None) -> NoReturn:
    """For a child that has left the handler in which it was forked. The request is the parent's."""
    status = 0
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        status = error.code or 0
    elif error and not isinstance(error, (StopIteration, StopAsyncIteration)):
        traceback.print_exception(error)
        status = 1
    exit_now(status)


def exit_now(status: int) -> NoReturn:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()
    os._exit(status)


def _before_fork() -> None:
    """A signal that came before the child had its handlers back would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS) if _replaced else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    _process[0] = object()
    while _replaced:
        signum, handler = _replaced.popitem()
        signal.signal(signum, handler if core.is_own_handler(handler) else _DEFAULTS[signum])
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
