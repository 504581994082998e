"""Sleeping until another process changes shared memory, at no cost to it while nobody sleeps."""

from __future__ import annotations

import ctypes
import os
import platform
import time
from collections.abc import Callable

from stagewire.codec.buffers import address_of
from stagewire.pool.fences import fence, full_fence

SIZE = 8
NAP_SECONDS = 0.05  # the longest sleep, after which a waiter looks at who is still alive

_SYSCALL = {"x86_64": 202, "aarch64": 98, "ppc64le": 221, "s390x": 238}.get(platform.machine())
_WAIT, _WAKE, _EVERYONE = 0, 1, (1 << 31) - 1
_sleep, _wake = ctypes.CDLL(None).syscall, ctypes.PyDLL(None).syscall
_Timespec = ctypes.c_long * 2


class Futex:
    def __init__(self, memory: memoryview) -> None:
        self._words = memory[:SIZE].cast("I")  # a count of wakings, and whether anyone sleeps
        self._address = ctypes.c_void_p(address_of(memory))

    def wake(self) -> None:
        """After the change."""
        words = self._words
        full_fence()
        if words[1]:
            words[1] = 0
            fence()  # or this could clear the flag of a sleeper that has seen the new count
            words[0] = (words[0] + 1) & _EVERYONE
            if _SYSCALL:
                _wake(_SYSCALL, self._address, _WAKE, _EVERYONE, None, None, 0)

    def nap(self, unless: Callable[[], object], deadline: float) -> None:
        """Until a `wake`, the deadline or the end of a nap."""
        os.sched_yield()  # often enough for the change to come, which then needs no waking
        if unless():
            return
        count = self._words[0]
        fence()
        self._words[1] = 1
        full_fence()
        seconds = min(deadline - time.monotonic(), NAP_SECONDS)
        if seconds <= 0 or unless():
            return
        if _SYSCALL:
            timeout = _Timespec(0, int(seconds * 1e9))
            _sleep(_SYSCALL, self._address, _WAIT, count, timeout, None, 0)
        else:
            time.sleep(min(seconds, 0.001))
