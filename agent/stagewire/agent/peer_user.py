"""Which user is at the other end of a TCP connection within this host.

TCP carries no credentials, but the kernel lists each socket with its owner. Unlike a secret in a
file, that holds across containers which share a network, and cannot be relayed by a third party.
"""

import asyncio
import os
import socket
import struct
from pathlib import Path

from stagewire.errors import ProtocolError

_ESTABLISHED = "01"  # a socket that has been closed is listed as root's


async def require_own_user(connection: socket.socket) -> None:
    if await asyncio.to_thread(_peer_uid, connection) != os.geteuid():
        raise ProtocolError("the peer is another user's; give both connectors the same `token`")


def _peer_uid(connection: socket.socket) -> int | None:
    """None if the other end is not an open socket of this host."""
    family = connection.family
    theirs, ours = (
        _listed(family, *end[:2]) for end in (connection.getpeername(), connection.getsockname())
    )
    with Path("/proc/net/tcp6" if family == socket.AF_INET6 else "/proc/net/tcp").open() as table:
        for row in map(str.split, table):
            if row[1:4] == [theirs, ours, _ESTABLISHED]:
                uid, inode = int(row[7]), int(row[9])
                return uid if inode else None  # with no inode, no process has it
    return None


def _listed(family: int, host: str, port: int) -> str:
    """An address as the kernel's table has it: 32-bit words in this machine's byte order."""
    words = struct.iter_unpack("=I", socket.inet_pton(family, host))
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"
