"""A part of a rank's pool, shared by its threads."""

from __future__ import annotations

import threading
from collections import deque
from typing import NamedTuple

from stagewire.devices.memory import Block, Memory
from stagewire.pool.allocator import Allocator
from stagewire.units import round_up

GRAIN = 512  # as device allocators align


class Arena:
    def __init__(self, memory: Memory, start: int, size: int) -> None:
        self.memory, self.start, self.size = memory, start, size
        self._allocator = Allocator(start, start + size)
        self._lock = threading.Lock()
        self._returned: deque[Allocation] = deque()

    @property
    def used(self) -> int:
        with self._lock:
            self._collect()
            return self._allocator.used

    def take(self, size: int) -> Allocation | None:
        with self._lock:
            self._collect()
            offset = self._allocator.allocate(round_up(size, GRAIN))
        return None if offset is None else Allocation(self, offset, size)

    def take_scattered(self, size: int) -> list[Allocation]:
        """The fewest extents that add up to `size`. Empty if too little is free."""
        parts = []
        with self._lock:
            self._collect()
            while 0 < round_up(size, GRAIN) <= self._allocator.unused:
                length = min(size, self._allocator.largest)
                offset = self._allocator.allocate(round_up(length, GRAIN))
                assert offset is not None
                parts.append(Allocation(self, offset, length))
                size -= length
        return parts

    def give_back(self, allocation: Allocation) -> None:
        """It takes no lock, so a finalizer can call it."""
        self._returned.append(allocation)

    def _collect(self) -> None:
        while self._returned:
            _, offset, size = self._returned.popleft()
            self._allocator.free(offset, round_up(size, GRAIN))


class Allocation(NamedTuple):
    arena: Arena
    offset: int  # in the arena's memory
    size: int

    @property
    def address(self) -> int:
        return self.arena.memory.address + self.offset

    @property
    def block(self) -> Block:
        return self.arena.memory.block(self.offset, self.size)

    def lend(self) -> Block:
        """The allocation is given back once no view of the result is left."""
        return self.arena.memory.lend(self.offset, self.size, self.give_back)

    def give_back(self) -> None:
        self.arena.give_back(self)
