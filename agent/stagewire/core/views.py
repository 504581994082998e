"""Tensors that point into the pool, and yet behave as any others do.

A program writes to a tensor from `empty`, or to one that it has received, straight in the pool.
That is right only while nobody else can read those bytes. So when they are sent, or the process
forks, its pages turn copy-on-write: the pool keeps the bytes as they were, and later writes stay in
the process. To send such bytes again, they are compared with the pool's, and copied if they differ.

Each tensor from `empty` takes a mapping, and two more for each separate part that is sent. A
process that runs out of mappings cannot even allocate, so past a limit we copy instead.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from stagewire.codec.buffers import move
from stagewire.protocol.local import Lease
from stagewire.shared.pages import PAGE_SIZE, MappedPages, same_bytes
from stagewire.units import round_up

_MOST_MAPPINGS = 32_000  # about half of the default vm.max_map_count


class _MappingSlot:
    """While it lives, one mapping counts against the limit."""


_mapping_slots: weakref.WeakSet[_MappingSlot] = weakref.WeakSet()


def has_spare_mappings() -> bool:
    return len(_mapping_slots) < _MOST_MAPPINGS


@dataclass(eq=False)
class Pin:
    """While it lives, the agent does not reuse the bytes that were leased under this token."""

    token: int


@dataclass(eq=False)
class View(ABC):
    """Bytes of the pool that the program has at `address`. All offsets are the pool's."""

    pin: Pin | None  # None once the program has its own copy of all the bytes
    address: int
    offset: int
    size: int
    bound_for: str | None  # the receiving stage, or None for what was received

    @abstractmethod
    def publish(self, start: int, end: int, *, protect: bool) -> bool:
        """Whether the pool holds these bytes as the program sees them, so that they can be sent.

        With `protect`, it goes on holding them whatever the program writes.
        """

    @abstractmethod
    def protect_all(self) -> None:
        """Keep all later writes out of the pool."""


class ViewIndex:
    """Finds the live views by address. Callers must hold a lock; finalizers need none."""

    def __init__(self) -> None:
        self._by_address: dict[int, View] = {}
        self._addresses: list[int] = []  # sorted
        self._dropped: deque[int] = deque()  # and still to be taken out of those

    def __iter__(self) -> Iterator[View]:
        return iter(list(self._by_address.values()))

    def add(self, view: View, memory: memoryview) -> memoryview:
        """It is kept for as long as `memory`, or any view of that, lives. Returns `memory`."""
        self._prune()
        insort(self._addresses, view.address)
        self._by_address[view.address] = view
        weakref.finalize(memory.obj, self._drop, view.address).atexit = False
        return memory

    def find(self, address: int, size: int) -> tuple[View | None, int]:
        """The view that has all of these bytes, if there is one, and their offset in the pool."""
        self._prune()
        index = bisect_right(self._addresses, address)
        view = self._by_address.get(self._addresses[index - 1]) if index else None
        if view and address + size <= view.address + view.size:
            return view, view.offset + address - view.address
        return None, 0

    def _drop(self, address: int) -> None:
        self._dropped.append(address)
        del self._by_address[address]

    def _prune(self) -> None:
        while self._dropped:
            del self._addresses[bisect_left(self._addresses, self._dropped.popleft())]


class InboundPages:
    """A mapping of the whole pool for received tensors, so that they need no mapping each.

    It turns copy-on-write as a whole, and a new one then takes its place for later payloads.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        self.pages = MappedPages(descriptor, 0, size, shared=True)
        self.is_shared = True

    def make_private(self) -> None:
        if self.is_shared:
            self.pages.make_private(self.pages.start, self.pages.end)
            self.is_shared = False


class ReceivedView(View):
    def __init__(self, pin: Pin, lease: Lease, inbound: InboundPages, pool_address: int) -> None:
        super().__init__(
            pin, inbound.pages.address_of(lease.offset), lease.offset, lease.size, None
        )
        self._inbound = inbound
        self._pool_address = pool_address

    def publish(self, start: int, end: int, *, protect: bool) -> bool:
        """It is always protected, which vLLM-Omni's connector relies on."""
        if self._inbound.is_shared:
            self._inbound.make_private()
            return True
        ours = self._inbound.pages.address_of(start)
        return same_bytes(ours, self._pool_address + start, end - start)

    def protect_all(self) -> None:
        self._inbound.make_private()


class EmptyView(View):
    """From `empty`. Only the pages of what is sent turn private, so parts can be filled in turn."""

    def __init__(
        self,
        pin: Pin,
        offset: int,
        size: int,
        bound_for: str,
        pages: MappedPages,
        pool_address: int,
    ) -> None:
        super().__init__(pin, pages.address_of(offset), offset, size, bound_for)
        self._pages = pages
        self._pool_address = pool_address
        # The start and end of each protected range, in order. Any page they touch is private.
        self._bounds: list[int] = []
        self._is_all_private = False  # even the unprotected ranges, so that it splits no further
        self._slots: list[_MappingSlot] = []
        self._count_mappings()

    def publish(self, start: int, end: int, *, protect: bool) -> bool:
        protected, open_ = self._split(start, end)
        if not all(self._is_unchanged(*each) for each in protected):
            self.leave_pool()
            return False
        for each in open_:
            self._flush(*each)
        if protect and open_:
            if not has_spare_mappings():
                self._make_all_private()
            for each in open_:
                self._protect(*each)
            self._count_mappings()
        return True

    def protect_all(self) -> None:
        self._make_all_private()
        self._bounds = [self.offset, self.offset + self.size]

    def _make_all_private(self) -> None:
        if not self._is_all_private:
            for each in self._split(self.offset, self.offset + self.size)[1]:
                self._make_private(*each)
            self._is_all_private = True

    def _count_mappings(self) -> None:
        while not self._is_all_private and len(self._slots) <= len(self._bounds):
            self._slots.append(slot := _MappingSlot())
            _mapping_slots.add(slot)

    def _split(self, start: int, end: int) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """The protected ranges between `start` and `end`, and the others."""
        first, last = bisect_right(self._bounds, start), bisect_left(self._bounds, end)
        cuts = [start, *self._bounds[first:last], end]
        ranges = list(pairwise(cuts))
        begins_inside = first % 2
        return ranges[1 - begins_inside :: 2], ranges[begins_inside::2]

    def _shared_pages(self, start: int, end: int) -> tuple[int, int]:
        """The pages of an unprotected range, less any that a protected one also touches."""
        if self._is_all_private:
            return end, end
        first, last = start & -PAGE_SIZE, round_up(end, PAGE_SIZE)
        index = bisect_right(self._bounds, start)
        if index and self._bounds[index - 1] > first:
            first += PAGE_SIZE
        if index < len(self._bounds) and self._bounds[index] < last:
            last -= PAGE_SIZE
        return first, last

    def _flush(self, start: int, end: int) -> None:
        """Write to the pool whatever of an unprotected range lies in private pages."""
        first, last = self._shared_pages(start, end)
        for head, tail in (start, min(first, end)), (max(last, start), end):
            if head < tail:
                move(self._pool_address + head, self._pages.address_of(head), tail - head)

    def _make_private(self, start: int, end: int) -> None:
        first, last = self._shared_pages(start, end)
        if first < last:
            self._pages.make_private(first, last)

    def _protect(self, start: int, end: int) -> None:
        self._make_private(start, end)
        # A bound that is there already is where this range joins its neighbour, and so goes.
        low, high = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
        self._bounds[low:high] = sorted({start, end}.difference(self._bounds[low:high]))

    def _is_unchanged(self, start: int, end: int) -> bool:
        return same_bytes(self._pages.address_of(start), self._pool_address + start, end - start)

    def leave_pool(self) -> None:
        """Become ordinary memory, or a buffer that is refilled could leave no room for its copy."""
        self.protect_all()
        if self._pages.copy_out():
            self.pin = None
