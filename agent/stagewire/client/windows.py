"""Mapping a payload that lies in the pool of a sender on this node.

The mapping is private, so writes to it stay here. It keeps the descriptor's lock, and so the
sender's bytes, until it is unmapped.
"""

import os

from stagewire.errors import ProtocolError
from stagewire.protocol.local import Extent
from stagewire.shared.pages import Pages


def map_extents(descriptor: int, extents: list[Extent]) -> list[memoryview]:
    """An extent that overlaps another is copied, so that a write to one changes only that."""
    start = min(offset for offset, _ in extents)
    end = max(offset + size for offset, size in extents)
    if end > os.fstat(descriptor).st_size:
        raise ProtocolError("the sender shared bytes from outside its pool")
    whole, used_to = Pages(descriptor, start, end, shared=False), 0
    views = {}
    for index, (offset, size) in sorted(enumerate(extents), key=lambda each: each[1]):
        view = whole.view(offset, size)
        if offset < used_to:
            views[index] = memoryview(bytearray(view))
        else:
            views[index], used_to = view, offset + size
    return [views[index] for index in range(len(extents))]
