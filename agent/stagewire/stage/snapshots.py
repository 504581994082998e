"""Chunks that exist when they are submitted are sent as they were then."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from stagewire import codec
from stagewire.codec import libraries
from stagewire.errors import UnsupportedValue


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
