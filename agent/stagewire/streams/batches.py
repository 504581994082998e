"""A batch's value. Small chunks are encoded as they come, and joined; a large one goes alone."""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec

from stagewire import codec
from stagewire.errors import UnsupportedValue
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.protocol.address import Count
from stagewire.units import KiB

LARGE = 64 * KiB  # a chunk that is not worth a second copy
FULL = SMALLEST_KEPT - 8 * KiB  # bytes of the others, in one batch
MOST_CHUNKS = 64
SEGMENT_END = object()


class Batch(msgspec.Struct, array_like=True):
    sizes: list[Count] | None  # of the encoded chunks in `content`; 0 is the end of a segment
    content: Any  # with no sizes, one chunk

    @classmethod
    def read(cls, value: Any) -> Batch:
        try:
            return msgspec.convert(value, cls)
        except msgspec.ValidationError as error:
            raise UnsupportedValue(f"it is not a stream's batch: {error}") from None

    def needs_import(self) -> bool:
        may_need = self.sizes is not None and codec.may_need_import(self.content)
        return may_need and any(map(codec.needs_import, self._encoded()))

    def chunks(self, place: codec.Placing | None) -> list[Any]:
        if self.sizes is None:
            return [self.content]
        return [codec.decode(c, True, (), place) if c else SEGMENT_END for c in self._encoded()]

    def _encoded(self) -> list[memoryview]:
        joined, bounds = memoryview(self.content), itertools.accumulate(self.sizes or (), initial=0)
        return [joined[start:end] for start, end in itertools.pairwise(bounds)]


@dataclass(eq=False, slots=True)
class Entry:
    """A place in a writer's order, until it is in the pool."""

    due: float
    data: bytearray | None = None  # None while it is reserved; empty for the end of a segment
    note: bytes = b""  # a batch's header has that of its last entry
    large: tuple[Any] | None = None  # a chunk that its caller is waiting to see written
    skipped: bool = False


def next_batch(entries: deque[Entry]) -> list[Entry]:
    """As many from the front as can go together. The first is not reserved."""
    taken, size = [entries[0]], len(entries[0].data or b"")
    for entry in itertools.islice(entries, 1, MOST_CHUNKS + 1):
        size += len(entry.data or b"")
        apart = taken[0].large or entry.large or size > FULL
        if entry.data is None or (apart and not entry.skipped):
            break
        taken.append(entry)
    return taken
