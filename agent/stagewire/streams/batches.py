"""A batch as it is sent.

Small chunks are encoded as they come, and joined; a large one goes alone.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from stagewire import codec
from stagewire.client.cancelling import IsCancelled, never
from stagewire.errors import UnsupportedValue
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.protocol.local import Count, Token
from stagewire.units import KiB

LARGE = 64 * KiB  # a chunk that is not worth a second copy
FULL = SMALLEST_KEPT - 8 * KiB  # bytes of the others, in one batch
MOST_CHUNKS = 64
SEGMENT_END = object()


class Batch(msgspec.Struct, array_like=True):
    stream: Token
    writer: Token
    last: bool
    sizes: list[Count] | None  # of the encoded chunks in `content`; 0 is the end of a segment
    content: Any  # with no sizes, one chunk

    @classmethod
    def read(cls, value: Any) -> Batch:
        try:
            return msgspec.convert(value, cls)
        except msgspec.ValidationError as error:
            raise UnsupportedValue(f"it is not a stream's batch: {error}") from None

    def chunks(self, place: codec.Placing | None) -> Iterator[Any]:
        if self.sizes is None:
            yield self.content
            return
        start, joined = 0, memoryview(self.content)
        for size in self.sizes:
            chunk = joined[start : start + size]
            yield codec.decode(chunk, True, (), place) if size else SEGMENT_END
            start += size


@dataclass(eq=False, slots=True)
class Entry:
    """A place in a writer's order, until it is in the pool."""

    due: float
    data: bytearray | None = None  # None while it is reserved; empty for the end of a segment
    large: tuple[Any] | None = None  # a chunk that its caller is waiting to see written
    skipped: bool = False
    ends_stream: bool = False  # it was sent with `last`
    is_cancelled: IsCancelled = never  # whether the caller of a large one has stopped waiting

    @property
    def ready(self) -> bool:
        return self.data is not None


def next_batch(entries: deque[Entry]) -> list[Entry]:
    """As many from the front as can go together. The first is ready."""
    taken, size = [entries[0]], len(entries[0].data or b"")
    for entry in itertools.islice(entries, 1, MOST_CHUNKS + 1):
        size += len(entry.data or b"")
        apart = taken[0].large or entry.large or size > FULL
        if not entry.ready or (apart and not entry.skipped):
            break
        taken.append(entry)
    return taken
