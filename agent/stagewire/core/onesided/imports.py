"""The receiving side: reading what a descriptor points to."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from stagewire.codec import Placing, decode_apart
from stagewire.core.onesided.arena import Allocation, Arena
from stagewire.core.onesided.context import PIECE_SIZE, EngineContext
from stagewire.core.onesided.digest import digest
from stagewire.devices.memory import Block
from stagewire.engines.one_sided import Copy
from stagewire.errors import PayloadLost, ReadFailed, UnsupportedValue
from stagewire.pool.layout import ALIGNMENT, EdgeEnd
from stagewire.protocol.descriptor import SEAL_SIZE, Descriptor
from stagewire.units import format_size, round_up

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0


class _Failure(NamedTuple):
    reason: str
    pause: float
    until: float


class Imports:
    def __init__(self, context: EngineContext, end: EdgeEnd) -> None:
        self._context, self._reader = context, context.reader
        self._memory, self._arena = context.memory, context.arenas[end]
        self._failing: dict[str, _Failure] = {}  # by peer, unless its last read worked

    def read(self, descriptor: Descriptor) -> tuple[Block, float]:
        """The payload's buffers, and the seconds that it took to find room for them.

        Raises ReadFailed if it is worth another try, and PayloadLost if its seal is broken.
        """
        # A failed read costs its target. So a peer that has failed is tried seldom, and first with
        # the smallest read. Every peer is, if the target would be lost for good.
        last = self._failing.get(peer := descriptor.peer)
        if last and time.monotonic() < last.until:
            raise ReadFailed(last.reason)
        try:
            if last or self._reader.loses_memory:
                self._check_seal(descriptor)
            found = self._read(descriptor)
        except ReadFailed as failure:
            pause = min(2 * last.pause, _LONGEST_PAUSE) if last else _FIRST_PAUSE
            self._failing[peer] = _Failure(str(failure), pause, time.monotonic() + pause)
            raise
        self._failing.pop(peer, None)
        return found

    def _read(self, descriptor: Descriptor) -> tuple[Block, float]:
        size, began = descriptor.size, time.monotonic()
        target = self._reader.allocate(self._arena, size)
        self._memory.synchronize(every_stream=True)  # kernels may still use a view that was dropped
        if target is None:
            block = self._private(size)
            allocating = time.monotonic() - began
            self._bounce(descriptor, block)
        else:
            allocating = time.monotonic() - began
            self._fill(target, descriptor, start=0)
            block = target.lend()
        for start, _, length in _laid_out(descriptor):
            if gap := -length % ALIGNMENT:  # it held another payload, and a view's storage has it
                self._memory.zero(block[start + length : start + length + gap])
        self._check_seal(descriptor)
        return block, allocating

    def is_intact(self, descriptor: Descriptor, block: Block) -> bool:
        spans = (block[start : start + size] for start, _, size in _laid_out(descriptor))
        return descriptor.checksum is None or descriptor.checksum == digest(self._memory, spans)

    def decode(self, header: bytes, block: Block, place: Placing | None, into: object) -> Any:
        value = decode_apart(header, block, place, into)
        self._memory.synchronize()  # small tensors are copied out, and may be used on any stream
        return value

    def _private(self, size: int) -> Block:
        try:
            return self._memory.private(size)
        except (OSError, OverflowError, RuntimeError) as error:
            raise UnsupportedValue(
                f"the pool is full, and there is no memory for {format_size(size)} beside it"
                f" ({error}); drop some of the tensors that were received"
            ) from None

    def _bounce(self, descriptor: Descriptor, block: Block) -> None:
        """A program that keeps all that it receives pays a second copy, and wedges nothing."""
        for start in range(0, len(block), PIECE_SIZE):
            size = min(PIECE_SIZE, len(block) - start)
            piece = self._allocate(self._context.spare, PIECE_SIZE)  # one size cannot fragment
            self._fill(piece, descriptor, start)
            block[start : start + size] = piece.block[:size]
            self._memory.synchronize()
            piece.give_back()

    def _allocate(self, arena: Arena, size: int) -> Allocation:
        if (target := self._reader.allocate(arena, size)) is None:
            raise ReadFailed("the pool is taken up by other reads, or by ones that have failed")
        return target

    def _fill(self, target: Allocation, descriptor: Descriptor, start: int) -> None:
        """With the bytes from `start` in the joined buffers."""
        here, copies = target.address - start, []
        for at, there, length in _laid_out(descriptor):
            first, last = max(at, start), min(at + length, start + target.size)
            if first < last:
                copies.append(Copy(here + first, there + first - at, last - first))
        self._reader.read(descriptor.peer, copies, target)
        self._memory.synchronize()

    def _check_seal(self, descriptor: Descriptor) -> None:
        target = self._allocate(self._context.seals, SEAL_SIZE)
        copy = Copy(target.address, descriptor.seal_at, SEAL_SIZE)
        self._reader.read(descriptor.peer, [copy], target)
        self._memory.synchronize()
        found = bytes(self._memory.read(target.block))
        target.give_back()
        if found != descriptor.seal:
            raise PayloadLost(
                f"the read from {descriptor.peer} outlived its lease: the payload was withdrawn, or"
                " its rank has restarted; send it again"
            )


def _laid_out(descriptor: Descriptor) -> Iterator[tuple[int, int, int]]:
    """Each span's place in the joined buffers, its address at the sender, and its size."""
    start = 0
    for address, size in descriptor.spans:
        yield start, address, size
        start += round_up(size, ALIGNMENT)
