"""The bulk of a value, in the form that the encoder needs, whichever library it comes from."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stagewire.units import MiB

# ctypes.memmove lets go of the GIL, and a busy program takes 5 ms to give it back.
_LONG_COPY = 1 * MiB
_move_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


@dataclass(slots=True)
class Buffer:
    size: int
    address: int | None  # where its bytes lie, if they lie there in the order they are sent in
    copy_to: Callable[[memoryview], None]  # one copy, whatever its strides; keeps the value alive
    on_device: Any = None  # the tensor, if it lies in an accelerator's memory


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def move(target: int, source: int, size: int) -> None:
    (_move_with_gil if size < _LONG_COPY else ctypes.memmove)(target, source, size)


def bytes_buffer(data: bytes | bytearray) -> Buffer:
    def copy_to(target: memoryview) -> None:
        target[:] = data

    return Buffer(len(data), None, copy_to)
