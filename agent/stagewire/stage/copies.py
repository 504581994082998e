"""Copies of values that are sent later, or again, and that the program may change meanwhile."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from stagewire import codec
from stagewire.codec import libraries
from stagewire.core import Driver
from stagewire.errors import UnsupportedValue


def encoded(value: object) -> bytearray:
    return codec.encode(value).snapshot()


async def encoded_copy(io: Driver, value: object) -> bytearray:
    return (
        encoded(value) if io.blocks or codec.is_light(value) else await io.offload(encoded, value)
    )


async def snapshot(io: Driver, value: object) -> object:
    is_quick = io.blocks or codec.is_light(value)
    return codec.snapshot(value) if is_quick else await io.offload(codec.snapshot, value)


def snapshot_chunks(chunks: Iterable[Any]) -> Iterable[Any]:
    """A copy of a list or the like, for a thread to send. An iterator is read as it is sent."""
    is_rows = libraries.is_tensor(chunks) or libraries.is_array(chunks)
    if is_rows or isinstance(chunks, (list, tuple, deque)):
        return list(map(_snapshot, chunks))
    return chunks


def _snapshot(chunk: object) -> object:
    try:
        return codec.snapshot(chunk)
    except UnsupportedValue:  # sending it fails the request, and says why
        return chunk
