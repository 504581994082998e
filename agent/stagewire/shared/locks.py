"""Locks on the pool file, which tell the agent what its clients still hold.

They work across containers, outlive the agent, and vanish with their owner. Each is one byte at an
offset that follows from a loan's token, so a lock that comes late cannot be taken for another
loan's. Locks belong to an open file, not to a process or a thread.
"""

import fcntl
import os
import struct
import weakref
from pathlib import Path

from stagewire.pool.tokens import Hold
from stagewire.shared.poolfile import POOL_NAME

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_AGENT_BYTE = 0  # no token is 0


class Locks:
    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / POOL_NAME, os.O_RDWR)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def acquire(self, token: int, hold: Hold) -> None:
        self._call(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, 2 * token + hold)

    def release(self, token: int, hold: Hold) -> None:
        self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 2 * token + hold)

    def is_held(self, token: int, hold: Hold) -> bool:
        """Whether anyone else has this lock."""
        return self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 2 * token + hold) != fcntl.F_UNLCK

    def become_agent(self) -> bool:
        """Take the pool for this agent alone. False if another is running."""
        try:
            self._call(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, _AGENT_BYTE)
        except BlockingIOError:
            return False
        return True

    def _call(self, command: int, kind: int, byte: int) -> int:
        answer = fcntl.fcntl(self._descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
        return int(_FLOCK.unpack(answer)[0])
