"""`Buffer`: the bytes of a tensor, an array or a byte string, whichever library it comes from."""

from __future__ import annotations

import ctypes
import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from stagewire.units import MiB

# ctypes.memmove releases the GIL, and a busy program takes 5 ms to give it back.
_LONG_COPY = 1 * MiB
_STEP = 4 * MiB  # Python's own copies hold the GIL, so long ones are made in steps
_move_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


@dataclass(slots=True)
class Buffer:
    size: int
    # Where its bytes are, if they are contiguous in host memory.
    address: int | None
    # Writes its bytes to a target of `size` bytes. It also keeps the value alive.
    copy_to: Callable[[memoryview], None]
    # The tensor that holds its bytes, if that is on an accelerator. For pages, the whole cache.
    on_device: Any = None
    # If it has no address: makes a buffer of rows `start` to `end`, each of `row_size` bytes.
    rows: Callable[[int, int], Buffer] | None = None
    row_size: int = 0
    # True if it is some of the pages of a cache.
    is_pages: bool = False
    # For the pages of a tensor: like `copy_to`, but to a tensor of bytes on any device.
    gather_to: Callable[[Any], None] | None = None

    def write(self, target: memoryview) -> None:
        """Copy it to a target of `size` bytes, in the quickest way."""
        if self.address:
            move(address_of(target), self.address, self.size)
        else:
            self.copy_to(target)


class Layout(NamedTuple):
    """Where the elements of a tensor or an array are. The strides are in bytes."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def overlaps_itself(self) -> bool:
        """True unless each axis steps past all of the axes with shorter strides."""
        span = self.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride < span:
                return 0 not in self.shape
            span += stride * (length - 1)
        return False

    @property
    def is_dense(self) -> bool:
        """True if its elements, which must not overlap, fill the bytes from `address` on."""
        last = sum(step * (n - 1) for step, n in zip(self.strides, self.shape, strict=True))
        forwards = min(self.strides, default=0) >= 0
        return forwards and last == self.itemsize * (math.prod(self.shape) - 1)


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def move(target: int, source: int, size: int) -> None:
    """Copy between two addresses. Only a long copy releases the GIL."""
    (_move_with_gil if size < _LONG_COPY else ctypes.memmove)(target, source, size)


def bytes_buffer(data: bytes | bytearray | memoryview) -> Buffer:
    def copy_to(target: memoryview) -> None:
        if len(data) <= _STEP:
            target[:] = data
        else:
            for step in _steps(len(data)):
                target[step] = memoryview(data)[step]

    def rows(start: int, end: int) -> Buffer:
        return bytes_buffer(memoryview(data)[start:end])

    return Buffer(len(data), None, copy_to, None, rows, 1)


def to_bytes(memory: memoryview) -> bytes:
    if len(memory) <= _STEP:
        return bytes(memory)
    copy = io.BytesIO()
    for step in _steps(len(memory)):
        copy.write(memory[step])
    return copy.getvalue()  # which does not copy again


def to_bytearray(memory: memoryview) -> bytearray:
    copy = bytearray()
    for step in _steps(len(memory)):
        copy += memory[step]
    return copy


def _steps(size: int) -> Iterator[slice]:
    return (slice(start, start + _STEP) for start in range(0, size, _STEP))


def slices_of(buffer: Buffer, start: int, end: int) -> list[Buffer]:
    """Buffers that, written one after another, give bytes `start` to `end` of this one.

    Nothing is copied. There are several where the range begins or ends inside a row or a page.
    """
    if start >= end:
        return []
    if end - start == buffer.size:
        return [buffer]
    if buffer.address or buffer.rows is None:
        return [_byte_range(buffer, start, end)]
    slices, row_size = [], buffer.row_size
    while start < end:
        row, within = divmod(start, row_size)
        count = 1 if within else max(1, (end - start) // row_size)
        length = min(end - start, count * row_size - within)
        slices += slices_of(buffer.rows(row, row + count), within, within + length)
        start += length
    return slices


def _byte_range(buffer: Buffer, start: int, end: int) -> Buffer:
    def copy_to(target: memoryview) -> None:
        if buffer.address:
            move(address_of(target), buffer.address + start, end - start)
        else:
            whole = memoryview(bytearray(buffer.size))
            buffer.copy_to(whole)
            target[:] = whole[start:end]

    return Buffer(end - start, buffer.address + start if buffer.address else None, copy_to)
