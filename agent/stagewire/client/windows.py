"""Mapping a payload that lies in the pool of a sender on this node.

The mapping is private, so writes to it stay here. It is not populated, which would copy it. It
keeps the descriptor's lock, and so the sender's bytes, until it is unmapped. Python's own `mmap`
would keep a descriptor open for each payload as well.
"""

import ctypes
import mmap
import os
import weakref

from stagewire.errors import ProtocolError
from stagewire.protocol.local import Extent

_MAP_NORESERVE = 0x4000
_MAP_FAILED = ctypes.c_void_p(-1).value
_Memory = ctypes.c_ubyte * (1 << 46)  # one type for all sizes; only slices of it are handed out

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def map_extents(descriptor: int, extents: list[Extent]) -> list[memoryview]:
    start = min(offset for offset, _ in extents) & -mmap.PAGESIZE
    end = max(offset + size for offset, size in extents)
    if end > os.fstat(descriptor).st_size:
        raise ProtocolError("the sender shared bytes from outside its pool")
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
    address = _libc.mmap(None, end - start, protection, flags, descriptor, start)
    if address == _MAP_FAILED:
        raise MemoryError(f"cannot map the sender's pool: {os.strerror(ctypes.get_errno())}")
    memory = _Memory.from_address(address)  # every view of it keeps it alive
    weakref.finalize(memory, _libc.munmap, address, end - start).atexit = False
    view = memoryview(memory).cast("B")
    return [view[offset - start : offset - start + size] for offset, size in extents]
