"""One socket to the agent, and the messages that come on it."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import weakref
from collections import deque

from stagewire.core.session import Session
from stagewire.protocol.framing import FrameReader
from stagewire.protocol.local import FromAgent, Lease
from stagewire.units import KiB

_READ_SIZE = 120 * KiB  # more would be allocated by mapping fresh pages
_ONE_DESCRIPTOR = socket.CMSG_LEN(struct.calcsize("i"))


class FileDescriptor:
    """It is closed when nothing refers to it. Its number is -1 if the process had none free."""

    def __init__(self, number: int) -> None:
        self.number = number
        if number >= 0:
            weakref.finalize(self, os.close, number).atexit = False


class Connection:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.socket = socket.socket(socket.AF_UNIX)
        self.takes_descriptors = False
        self._reader = FrameReader[FromAgent](FromAgent)
        self._descriptors: deque[FileDescriptor] = deque()
        weakref.finalize(self, self.socket.close).atexit = False
        session.connections.add(self)

    def read(self) -> list[FromAgent]:
        """The messages that one read completes. Raises OSError."""
        data = (
            self._receive_with_descriptor()
            if self.takes_descriptors
            else self.socket.recv(_READ_SIZE)
        )
        if not data:
            raise ConnectionError("it closed the connection")
        messages = self._reader.feed(data)
        for message in messages if self._descriptors else ():
            reply = message[1] if isinstance(message, tuple) else None
            if isinstance(reply, Lease) and reply.extents and reply.address:
                reply.shared_pool = self._descriptors.popleft()
        return messages

    def interrupt(self) -> None:
        """End the calls that are using it, from any thread."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(ValueError):
            self.session.idle.remove(self)
            self.close()

    def close(self) -> None:
        self.session.connections.discard(self)
        self.socket.close()

    def forget(self) -> None:
        """In a forked child, leaving the parent's use of it as it is."""
        self.socket.close()

    def _receive_with_descriptor(self) -> bytes:
        data, extras, flags, _ = self.socket.recvmsg(
            _READ_SIZE, _ONE_DESCRIPTOR, socket.MSG_CMSG_CLOEXEC
        )
        numbers = [number for _, _, each in extras for number in memoryview(each).cast("i")]
        self._descriptors += map(FileDescriptor, numbers or [-1] * bool(flags & socket.MSG_CTRUNC))
        return data
