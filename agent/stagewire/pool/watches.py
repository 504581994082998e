"""Counters in the pool's header, by which a program sees that a poll's answer still stands.

The agent raises a watch's counter when the answer may have changed. Watches share counters, which
at worst costs a poll that finds nothing. One more counts changes to any key that was polled.
"""

import itertools

from stagewire.pool.layout import CHANGES_AT, HEADER_SIZE, WATCHES_AT


class Watches:
    def __init__(self, pool: memoryview) -> None:
        self.counters = pool[WATCHES_AT:HEADER_SIZE].cast("I")
        self._changes = pool[CHANGES_AT:WATCHES_AT].cast("I")
        self._turns = itertools.cycle(range(len(self.counters)))

    @property
    def changes(self) -> int:
        return self._changes[0]

    def count_change(self) -> None:
        self._changes[0] = (self._changes[0] + 1) & 0xFFFF_FFFF

    def choose(self) -> int:
        return next(self._turns)

    def alert(self, index: int) -> None:
        self.counters[index] = (self.counters[index] + 1) & 0xFFFF_FFFF

    def alert_all(self) -> None:
        for index in range(len(self.counters)):
            self.alert(index)
        self.count_change()
