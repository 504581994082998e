"""A network with nothing but loopback. Mooncake listens on every interface, and trusts anyone."""

import ctypes
import fcntl
import functools
import socket
import struct

import psutil

from dev.shell import Unavailable, succeeds

NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP


def enter() -> bool:
    """Move this thread, and all that it starts, to a new one. False if that is not permitted."""
    if ctypes.CDLL(None).unshare(NEW_NETWORK):
        return False
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return True


def require_permission() -> None:
    """Raises Unavailable unless this process may make namespaces, and mount in them."""
    if not _is_permitted():
        raise Unavailable(
            "it needs root, for namespaces and mounts; use `sudo make test`, and in a container"
            " --privileged"
        )


@functools.cache
def _is_permitted() -> bool:
    return succeeds("unshare", "--net", "--mount", "true")


def is_all_there_is() -> bool:
    return [name for name, stats in psutil.net_if_stats().items() if stats.isup] == ["lo"]
