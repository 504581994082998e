"""A batch as it is sent.

Small chunks are encoded as they come, and joined; a large one goes alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from stagewire import codec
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

    def chunks(self) -> Iterator[Any]:
        if self.sizes is None:
            yield self.content
            return
        start, joined = 0, memoryview(self.content)
        for size in self.sizes:
            yield codec.decode(joined[start : start + size], True) if size else SEGMENT_END
            start += size
