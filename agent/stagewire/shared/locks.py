"""Locks on the pool file, which tell the agent what its programs are using, and which are alive.

They work across containers, outlive the agent, and vanish with their owner. Each is one byte at an
offset that follows from a token, so a lock that comes late cannot be taken for another lease's.
Locks belong to an open file, not to a process or a thread.

The kernel keeps a file's locks in a list, so each call costs time in proportion to their number.
What a program keeps for long is therefore marked in its record, under one presence lock.
"""

import os
import struct
import weakref
from fcntl import F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, fcntl
from pathlib import Path

from stagewire.pool.tokens import LOCK_KINDS, VIEW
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

    def acquire(self, token: int, kind: int) -> None:
        lock = _pack(F_RDLCK, 0, LOCK_KINDS * token + kind, 1, 0)
        if libc.fcntl(self._descriptor, F_OFD_SETLK, lock):
            raise libc.last_error()

    def release(self, token: int, kind: int) -> None:
        lock = _pack(F_UNLCK, 0, LOCK_KINDS * token + kind, 1, 0)
        libc.fcntl(self._descriptor, F_OFD_SETLK, lock)

    def is_locked(self, token: int, kind: int) -> bool:
        """Whether anyone else has this lock."""
        question = _pack(F_WRLCK, 0, LOCK_KINDS * token + kind, 1, 0)
        answer = fcntl(self._descriptor, F_OFD_GETLK, question)
        return bool(_FLOCK.unpack(answer)[0] != F_UNLCK)

    def become_agent(self) -> bool:
        """Take the pool for this agent alone. False if another is running."""
        try:
            fcntl(self._descriptor, F_OFD_SETLK, _pack(F_WRLCK, 0, _AGENT_BYTE, 1, 0))
        except BlockingIOError:
            return False
        return True


def open_viewing(folder: Path, token: int) -> int:
    """A read-only descriptor of the pool that locks a view, until no copy or mapping is left."""
    descriptor = os.open(folder / POOL_NAME, os.O_RDONLY)
    try:
        fcntl(descriptor, F_OFD_SETLK, _pack(F_RDLCK, 0, LOCK_KINDS * token + VIEW, 1, 0))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
