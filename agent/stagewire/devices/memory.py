"""A rank's own pool, in host memory or on a device."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from stagewire.codec.buffers import Buffer, address_of, move
from stagewire.errors import EngineUnavailable
from stagewire.pool.fences import fence
from stagewire.shared.pages import back_with_file
from stagewire.units import format_size

Block = Any  # bytes that can be sliced and assigned to: a memoryview, or a device's uint8 tensor


class Memory(Protocol):
    """The memory that a rank registers with an engine."""

    device: str
    address: int
    descriptor: int | None  # of the file behind its first bytes, if they can be mapped again

    def write(self, offset: int, buffer: Buffer) -> None: ...

    def read(self, block: Block) -> memoryview:
        """The block's bytes in host memory, copied there if need be."""

    def zero(self, block: Block) -> None: ...

    def block(self, offset: int, size: int) -> Block: ...

    def lend(self, offset: int, size: int, returned: Callable[[], None]) -> Block:
        """A block for the user. Calls `returned`, on any thread, when no view of it is left."""

    def private(self, size: int) -> Block:
        """Memory of the same kind, outside the pool."""

    def address_of(self, buffer: Buffer) -> int | None:
        """The buffer's address, if it is contiguous and in memory of this kind."""

    def synchronize(self, every_stream: bool = False) -> None:
        """Wait for the work that is queued on the device, as an engine does not wait for it."""


def open_memory(kind: str, rank: int, size: int, mappable: int = 0) -> Memory:
    """Allocate a pool. On the host, a file backs only its first `mappable` bytes."""
    if kind == "cpu":
        return HostMemory(size, mappable)
    try:
        from stagewire.devices.accelerator import DeviceMemory
    except ImportError as error:
        raise EngineUnavailable(f"a pool on {kind} needs torch ({error})") from None
    return DeviceMemory(kind, rank, size)


class HostMemory:
    device = "cpu"

    def __init__(self, size: int, mappable: int = 0) -> None:
        try:
            self._map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
            self._bytes = memoryview(self._map)
            self.address = address_of(self._bytes)
            self.descriptor = back_with_file(self.address, mappable) if mappable else None
        except OSError as error:
            raise EngineUnavailable(
                f"no memory for a pool of {format_size(size)}: {error}"
            ) from None
        self._window_type = ctypes.c_ubyte * size
        if self.descriptor is not None:
            weakref.finalize(self, os.close, self.descriptor).atexit = False

    def write(self, offset: int, buffer: Buffer) -> None:
        if buffer.address:
            move(self.address + offset, buffer.address, buffer.size)
        else:
            buffer.copy_to(self.block(offset, buffer.size))

    def read(self, block: memoryview) -> memoryview:
        return block

    def zero(self, block: memoryview) -> None:
        ctypes.memset(address_of(block), 0, len(block))

    def block(self, offset: int, size: int) -> memoryview:
        return self._bytes[offset : offset + size]

    def lend(self, offset: int, size: int, returned: Callable[[], None]) -> memoryview:
        window = self._window_type.from_buffer(self._map)  # every view of it keeps it alive
        weakref.finalize(window, returned).atexit = False
        return memoryview(window).cast("B")[offset : offset + size]

    def private(self, size: int) -> memoryview:
        """Pages are not populated, as a peer may announce a size that it never sends."""
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))

    def address_of(self, buffer: Buffer) -> int | None:
        return buffer.address

    def synchronize(self, every_stream: bool = False) -> None:
        """Only a fence: nothing is queued, but the engine may run on another processor."""
        fence()
