"""A FIFO on which programs tell the agent that they have finished with a lease.

Ringing never blocks and takes no lock, so a finalizer can do it. One FIFO serves the whole pod, so
the agent hears of events in the order they happened. A ring is only a prompt to look at a record:
if one is lost, the agent's sweep finds the same thing later.
"""

import contextlib
import os
import select
import struct
import weakref
from pathlib import Path

from stagewire.shared import libc

_NAME = "doorbell"
_TOKEN = struct.Struct("Q")
_CAPACITY = 64 << 10


class Doorbell:
    def __init__(self, folder: Path) -> None:
        # Opened for reading too, so that ringing works while the agent restarts.
        self.descriptor = os.open(folder / _NAME, os.O_RDWR | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._poller = select.poll()
        self._poller.register(self.descriptor, select.POLLIN)

    @classmethod
    def install(cls, folder: Path) -> "Doorbell":
        with contextlib.suppress(FileExistsError):
            os.mkfifo(folder / _NAME)
        (folder / _NAME).chmod(0o666)
        return cls(folder)

    def ring(self, token: int) -> None:
        libc.write(self.descriptor, _TOKEN.pack(token), _TOKEN.size)

    def rings(self) -> list[int]:
        """The tokens rung since the last call."""
        if not self._poller.poll(0):  # much cheaper than the exception from an empty read
            return []
        data = os.read(self.descriptor, _CAPACITY)
        return memoryview(data)[: len(data) & -_TOKEN.size].cast("Q").tolist()
