"""Blocking calls on a bulk connection, for both of its ends."""

import contextlib
import socket
import ssl
from collections.abc import Iterator

from stagewire.units import KiB

_HASHED_AT_ONCE = 512 * KiB


def receive_into(connection: socket.socket, target: memoryview) -> None:
    flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL
    while target:
        count = connection.recv_into(target, min(len(target), 1 << 30), flags)
        if not count:
            raise ConnectionError("the peer closed the connection")
        target = target[count:]


def receive(connection: socket.socket, size: int) -> bytes:
    receive_into(connection, data := memoryview(bytearray(size)))
    return data.tobytes()


def skip(connection: socket.socket, size: int) -> None:
    scratch = memoryview(bytearray(min(size, _HASHED_AT_ONCE)))
    for left in range(size, 0, -_HASHED_AT_ONCE):
        receive_into(connection, scratch[:left])


def blocks(*parts: memoryview) -> Iterator[memoryview]:
    for part in parts:
        for start in range(0, len(part), _HASHED_AT_ONCE):
            yield part[start : start + _HASHED_AT_ONCE]


def shut(connection: socket.socket) -> None:
    """Wake any thread that is blocked on the connection."""
    with contextlib.suppress(OSError):
        # Not SSLSocket's own, after which that thread would go on in plain text.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
