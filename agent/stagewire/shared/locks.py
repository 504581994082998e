"""Locks on the pool file, which tell the agent what its clients still hold.

They work across containers, outlive the agent, and vanish with their owner. Each is one byte at an
offset that follows from a loan's token, so a lock that comes late cannot be taken for another
loan's. Locks belong to an open file, not to a process or a thread.
"""

import os
import struct
import weakref
from fcntl import F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, fcntl
from pathlib import Path

from stagewire.pool.tokens import Hold
from stagewire.shared import libc
from stagewire.shared.poolfile import POOL_NAME

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_pack = _FLOCK.pack
_AGENT_BYTE = 0  # no token is 0


class Locks:
    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / POOL_NAME, os.O_RDWR)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False

    def acquire(self, token: int, hold: Hold) -> None:
        if libc.fcntl(self._descriptor, F_OFD_SETLK, _pack(F_RDLCK, 0, 2 * token + hold, 1, 0)):
            raise libc.last_error()

    def release(self, token: int, hold: Hold) -> None:
        libc.fcntl(self._descriptor, F_OFD_SETLK, _pack(F_UNLCK, 0, 2 * token + hold, 1, 0))

    def is_held(self, token: int, hold: Hold) -> bool:
        """Whether anyone else has this lock."""
        question = _pack(F_WRLCK, 0, 2 * token + hold, 1, 0)
        answer = fcntl(self._descriptor, F_OFD_GETLK, question)
        return bool(_FLOCK.unpack(answer)[0] != F_UNLCK)

    def become_agent(self) -> bool:
        """Take the pool for this agent alone. False if another is running."""
        try:
            fcntl(self._descriptor, F_OFD_SETLK, _pack(F_WRLCK, 0, _AGENT_BYTE, 1, 0))
        except BlockingIOError:
            return False
        return True


def open_holding(folder: Path, token: int) -> int:
    """A read-only descriptor of the pool that holds a view, until no copy or mapping is left."""
    descriptor = os.open(folder / POOL_NAME, os.O_RDONLY)
    try:
        fcntl(descriptor, F_OFD_SETLK, _pack(F_RDLCK, 0, 2 * token + Hold.VIEW, 1, 0))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
