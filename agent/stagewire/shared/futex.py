"""Sleeping until another process changes shared memory, at no cost to it while nobody sleeps."""

from __future__ import annotations

import ctypes
import os
import platform
import time
from collections.abc import Callable

from stagewire.codec.buffers import address_of
from stagewire.errors import StagewireError
from stagewire.pool.fences import fence, full_fence

SIZE = 8
LONGEST_WAIT_SECONDS = 0.05  # after this, a waiter checks who is still alive

_SYSCALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}
_WAIT, _WAKE, _EVERYONE = 0, 1, (1 << 31) - 1
_sleep, _wake = ctypes.CDLL(None).syscall, ctypes.PyDLL(None).syscall
_Timespec = ctypes.c_long * 2


class Futex:
    def __init__(self, memory: memoryview) -> None:
        self._syscall = _SYSCALLS.get(platform.machine())
        self._words = memory[:SIZE].cast("I")  # a count of wakings, and whether anyone sleeps
        self._address = ctypes.c_void_p(address_of(memory))

    def wake(self) -> None:
        """Wake every sleeper. Call it after changing the memory."""
        words = self._words
        full_fence()
        if words[1]:
            words[1] = 0
            fence()  # or this could clear the flag of a sleeper that has seen the new count
            words[0] = (words[0] + 1) & _EVERYONE
            _wake(self._syscall, self._address, _WAKE, _EVERYONE, None, None, 0)

    def wait(self, unless: Callable[[], object], deadline: float) -> None:
        """Sleep until a `wake` or the deadline, unless `unless()` is true. It may return early."""
        if self._syscall is None:
            raise StagewireError(
                f"waiting on shared memory does not work on {platform.machine()}, only on"
                f" {', '.join(_SYSCALLS)}"
            )
        os.sched_yield()  # often enough for the change to come, which then needs no waking
        if unless():
            return
        count = self._words[0]
        fence()
        self._words[1] = 1
        full_fence()
        seconds = min(deadline - time.monotonic(), LONGEST_WAIT_SECONDS)
        if seconds <= 0 or unless():
            return
        timeout = _Timespec(0, int(seconds * 1e9))
        _sleep(self._syscall, self._address, _WAIT, count, timeout, None, 0)
