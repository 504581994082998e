"""Things that fall due, kept so that adding or removing one costs the same for any number."""

import math
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Deadlines(Generic[T]):
    """A timer wheel, with a slot for each second."""

    def __init__(self, now: float) -> None:
        self._slots: dict[int, dict[T, float]] = {}
        self._second_of: dict[T, int] = {}
        self._current = math.floor(now)

    def set(self, item: T, when: float) -> None:
        self.discard(item)
        if when < math.inf:
            second = self._second_of[item] = max(math.floor(when), self._current)
            self._slots.setdefault(second, {})[item] = when

    def discard(self, item: T) -> None:
        if (second := self._second_of.pop(item, None)) is not None:
            del self._slots[second][item]
            if not self._slots[second]:
                del self._slots[second]

    def pop_due(self, now: float) -> list[T]:
        first, self._current = self._current, math.floor(now)
        slots = (self._slots.get(second, {}) for second in range(first, self._current + 1))
        due = [item for slot in slots for item, when in slot.items() if when <= now]
        for item in due:
            self.discard(item)
        return due
