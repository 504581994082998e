"""Keeps the cores from halting, since a busy host takes milliseconds to wake a halted one."""

import contextlib
import os
from collections.abc import Iterator

from dev.remote import Remote


@contextlib.contextmanager
def cores_awake() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            spinner = stack.enter_context(contextlib.closing(Remote()))
            spinner.start(_spin, core, os.getpid(), reply=False)
        yield


def _spin(core: int, parent: int) -> None:
    """It gives way to any other thread at once."""
    os.sched_setaffinity(0, {core})
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    while os.getppid() == parent:
        os.sched_yield()
