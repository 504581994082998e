"""The receiving side: reading what a descriptor points to."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from stagewire.client.onesided.room import Room
from stagewire.client.onesided.station import PIECE_SIZE, Station
from stagewire.codec import checksum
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
    def __init__(self, station: Station, end: EdgeEnd) -> None:
        self._station = station
        self._memory, self._room = station.memory, station.rooms[end]
        self._failing: dict[str, _Failure] = {}  # by peer, unless its last read worked

    def read(self, descriptor: Descriptor) -> tuple[Block, float]:
        """The payload's buffers, and the seconds that it took to find room for them.

        Raises ReadFailed if it is worth another try, and PayloadLost if its seal is broken.
        """
        # Each failure costs its room for a while. So a peer that fails is tried seldom, and first
        # with the smallest read, or it would leave no room for the others.
        last = self._failing.get(peer := descriptor.peer)
        if last and time.monotonic() < last.until:
            raise ReadFailed(last.reason)
        try:
            if last:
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
        offset = self._room.take(size)
        self._memory.synchronize(every_stream=True)  # kernels may still use a view that was dropped
        if offset is None:
            block = self._private(size)
            allocating = time.monotonic() - began
            self._bounce(descriptor, block)
        else:
            allocating = time.monotonic() - began
            self._fill(self._room, offset, descriptor, 0, size)
            block = self._memory.lend(offset, size, partial(self._room.give_back, offset, size))
        self._check_seal(descriptor)
        return block, allocating

    def is_intact(self, descriptor: Descriptor, block: Block) -> bool:
        if descriptor.checksum is None:
            return True
        hasher = checksum.new_hasher()
        for start, _, size in _laid_out(descriptor):
            hasher.update(self._memory.read(block[start : start + size]))
        return bool(hasher.intdigest() == descriptor.checksum)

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
            offset = _take(self._station.spare, size)
            self._fill(self._station.spare, offset, descriptor, start, size)
            block[start : start + size] = self._memory.block(offset, size)
            self._memory.synchronize()
            self._station.spare.give_back(offset, size)

    def _fill(self, room: Room, offset: int, descriptor: Descriptor, start: int, size: int) -> None:
        """Read `size` bytes from `start` in the joined buffers."""
        here, copies = self._memory.address + offset - start, []
        for at, there, length in _laid_out(descriptor):
            first, last = max(at, start), min(at + length, start + size)
            if first < last:
                copies.append(Copy(here + first, there + first - at, last - first))
        with _quarantining(room, offset, size):
            self._station.engine.read(descriptor.peer, copies)
        self._memory.synchronize()

    def _check_seal(self, descriptor: Descriptor) -> None:
        seals = self._station.seals
        offset = _take(seals, SEAL_SIZE)
        with _quarantining(seals, offset, SEAL_SIZE):
            copy = Copy(self._memory.address + offset, descriptor.seal_at, SEAL_SIZE)
            self._station.engine.read(descriptor.peer, [copy])
        found = bytes(self._memory.read(self._memory.block(offset, SEAL_SIZE)))
        seals.give_back(offset, SEAL_SIZE)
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


def _take(room: Room, size: int) -> int:
    if (offset := room.take(size)) is None:
        raise ReadFailed("the pool is taken up by other reads, or by ones that failed lately")
    return offset


@contextlib.contextmanager
def _quarantining(room: Room, offset: int, size: int) -> Iterator[None]:
    try:
        yield
    except BaseException:
        room.quarantine(offset, size)
        raise
