"""Mappings of a file that can turn copy-on-write without moving.

Python's own `mmap` cannot, and would also keep a descriptor open for each mapping.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence

from stagewire.errors import ProtocolError
from stagewire.units import KiB, round_up

PAGE_SIZE = mmap.PAGESIZE

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_POPULATE_WRITE = 23
_MFD_CLOEXEC = 1
_SMALLEST_MAPPED = 256 * KiB
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FAILED = ctypes.c_void_p(-1).value
_PRIVATE = mmap.MAP_PRIVATE | _MAP_NORESERVE  # not populated, which would copy it
_Memory = ctypes.c_ubyte * (1 << 46)  # one type for all sizes; only slices of it are handed out

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class MappedPages:
    """The pages that hold a file's bytes from `start` to `end`. All offsets are the file's."""

    def __init__(
        self, descriptor: int, start: int, end: int, *, shared: bool, populate: bool = False
    ) -> None:
        self._descriptor = descriptor
        self.start, self.end = start & -PAGE_SIZE, round_up(end, PAGE_SIZE)
        flags = (mmap.MAP_SHARED if shared else _PRIVATE) | (mmap.MAP_POPULATE if populate else 0)
        self._address = self._map(None, self.start, self.end, flags)
        weakref.finalize(self, _libc.munmap, self._address, self.end - self.start).atexit = False

    def address_of(self, offset: int) -> int:
        return self._address + offset - self.start

    def view(self, offset: int, size: int) -> memoryview:
        """Its `obj` lives for as long as any view of it does, and keeps the pages mapped."""
        owner = _Memory.from_address(self.address_of(offset))
        vars(owner)["pages"] = self
        return memoryview(owner).cast("B")[:size]

    def make_private(self, start: int, end: int) -> None:
        """Keep later writes to these whole pages out of the file. The descriptor must be open.

        Pages that were private already would lose what has been written to them.
        """
        self._map(self.address_of(start), start, end, _PRIVATE | _MAP_FIXED)

    def copy_out(self) -> bool:
        """Copy every private page now, so that changes to the file no longer show.

        False if that fails, as it does before Linux 5.14.
        """
        return not _libc.madvise(self._address, self.end - self.start, _MADV_POPULATE_WRITE)

    def _map(self, address: int | None, start: int, end: int, flags: int) -> int:
        found: int = _libc.mmap(address, end - start, _READ_WRITE, flags, self._descriptor, start)
        if found == _MAP_FAILED:
            raise MemoryError(f"cannot map shared memory: {os.strerror(ctypes.get_errno())}")
        return found


def private_memory(size: int) -> memoryview:
    """Zeros. Unlike a large bytearray, they are made without holding the GIL."""
    if size < _SMALLEST_MAPPED:
        return memoryview(bytearray(size))
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def map_extents(descriptor: int, extents: Sequence[tuple[int, int]]) -> list[memoryview]:
    """Private views of a file, which keep its descriptor's locks until they are unmapped.

    An extent that overlaps another is copied, so that a write to one changes only that.
    """
    start = min(offset for offset, _ in extents)
    end = max(offset + size for offset, size in extents)
    if end > os.fstat(descriptor).st_size:
        raise ProtocolError("the sender shared bytes from outside its pool")
    whole, used_to = MappedPages(descriptor, start, end, shared=False), 0
    views = {}
    for index, (offset, size) in sorted(enumerate(extents), key=lambda each: each[1]):
        view = whole.view(offset, size)
        if offset < used_to:
            views[index] = memoryview(bytearray(view))
        else:
            views[index], used_to = view, offset + size
    return [views[index] for index in range(len(extents))]


def back_with_file(address: int, size: int) -> int:
    """Put a new file's pages in place of these, and return its descriptor. Raises OSError."""
    descriptor: int = _libc.memfd_create(b"stagewire", _MFD_CLOEXEC)  # not every Python has this
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
    if descriptor >= 0:
        os.ftruncate(descriptor, round_up(size, PAGE_SIZE))
        if _libc.mmap(address, size, _READ_WRITE, flags, descriptor, 0) != _MAP_FAILED:
            return descriptor
        os.close(descriptor)
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def same_bytes(address: int, other: int, size: int) -> bool:
    return not _libc.memcmp(address, other, size)
