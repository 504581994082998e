"""A best-fit allocator over a range of offsets.

Free extents never overlap and never touch: freeing merges an extent with its neighbours.
"""

from bisect import bisect_left, insort


class Allocator:
    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.used = 0
        self._by_size: list[tuple[int, int]] = []  # (size, start) of each free extent, sorted
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._add(start, end)

    @property
    def unused(self) -> int:
        return self.end - self.start - self.used

    @property
    def largest(self) -> int:
        """The size of the largest free extent."""
        return self._by_size[-1][0] if self._by_size else 0

    def allocate(self, size: int) -> int | None:
        """The start of `size` free bytes, or None if no free extent is that large."""
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        length, start = self._by_size.pop(index)
        del self._end_of[start], self._start_of[start + length]
        self._add(start + size, start + length)
        self.used += size
        return start

    def reserve(self, start: int, size: int) -> None:
        """Take a given extent. Quick when extents are reserved in rising order."""
        for free_start, free_end in reversed(self._end_of.items()):
            if free_start <= start and start + size <= free_end:
                self._remove(free_start)
                self._add(free_start, start)
                self._add(start + size, free_end)
                self.used += size
                return
        raise ValueError(f"the {size} bytes at {start} are not free")

    def free(self, start: int, size: int) -> None:
        self.used -= size
        end = start + size
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if end in self._end_of:
            end = self._remove(end)
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        if start < end:
            self._end_of[start], self._start_of[end] = end, start
            insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end
