"""Ending a library's wait on a socket that has no timeout, by shutting that socket down."""

import contextlib
import ctypes
import os
import socket
import struct
from pathlib import Path

# Not socket objects: making one can switch its descriptor to non-blocking, for its owner too.
_libc = ctypes.CDLL(None)
_SO_PEERNAME = 28  # unlike getpeername, it also answers while the socket is connecting
_ADDRESS_SIZE = 16  # of a sockaddr_in


def disconnect(host: str, port: int) -> None:
    """Shut down all of this process's connections to an IPv4 address. Their owners close them."""
    wanted = struct.pack("=HH", socket.AF_INET, socket.htons(port)) + socket.inet_aton(host)
    for number in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
        if _peer_of(number).startswith(wanted):
            with contextlib.suppress(OSError):
                copy = os.dup(number)  # its owner may have closed it, and the number been reused
                if _peer_of(copy).startswith(wanted):
                    _libc.shutdown(copy, socket.SHUT_RDWR)
                os.close(copy)


def _peer_of(descriptor: int) -> bytes:
    """Zeros for anything but a socket that has a peer."""
    address, size = ctypes.create_string_buffer(_ADDRESS_SIZE), ctypes.c_uint(_ADDRESS_SIZE)
    _libc.getsockopt(descriptor, socket.SOL_SOCKET, _SO_PEERNAME, address, ctypes.byref(size))
    return address.raw
