"""The bulk of a value, in the form that the encoder needs, whichever library it comes from."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Buffer:
    size: int
    address: int | None  # where its bytes lie, if they lie there in the order they are sent in
    copy_to: Callable[[memoryview], None]  # one copy, whatever its strides


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def bytes_buffer(data: bytes | bytearray) -> Buffer:
    def copy_to(target: memoryview) -> None:
        target[:] = data

    return Buffer(len(data), None, copy_to)
