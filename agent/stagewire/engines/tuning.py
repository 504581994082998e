"""Settings for bulk threads and connections. Each does nothing where it is refused."""

import contextlib
import ctypes
import os
import platform
import socket
import struct

from stagewire.units import KiB

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}.get(platform.machine())
_SCHED_ATTR = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, slice, two unused
_NICENESS = 5
_SLICE_NANOSECONDS = 10_000_000

_MIN_RTT = struct.Struct("148xI")  # in tcp_info, in microseconds
_LAST_DATA = struct.Struct("52xI")  # the same, in milliseconds
_SHORT_RTT = 40e-6
_SHORT_PATH_BUFFER = 512 * KiB


def defer_to_other_threads() -> None:
    """Let whatever wakes go first, so that small payloads do not wait out a bulk copy's turn.

    From Linux 6.12, a thread that asks for a long slice yields to those with short ones.
    """
    with contextlib.suppress(OSError):
        niceness = os.nice(_NICENESS)  # on Linux, of this thread alone
        if _SCHED_SETATTR and os.sched_getscheduler(0) == os.SCHED_OTHER:
            fields = os.SCHED_OTHER, 0, niceness, 0, _SLICE_NANOSECONDS, 0, 0
            attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, *fields)
            ctypes.CDLL(None).syscall(_SCHED_SETATTR, 0, attributes, 0)


def fit_send_buffer(connection: socket.socket) -> None:
    """Keep the bytes in flight within the processor's cache, on a path too short to need more."""
    if 0 < _tcp_info(connection, _MIN_RTT) / 1e6 <= _SHORT_RTT:
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SHORT_PATH_BUFFER)


def silence_of(connection: socket.socket) -> float:
    """The seconds since data last arrived."""
    return _tcp_info(connection, _LAST_DATA) / 1e3


def _tcp_info(connection: socket.socket, field: struct.Struct) -> int:
    """0 if the kernel does not say."""
    with contextlib.suppress(OSError, struct.error):
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, field.size)
        return int(field.unpack(info)[0])
    return 0
