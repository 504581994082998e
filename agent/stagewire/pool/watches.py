"""Counters in the pool's header, by which a client sees that a poll's answer still stands.

The agent raises a watch's counter when the answer may have changed. Watches share counters, which
at worst costs a poll that finds nothing.
"""

import itertools

from stagewire.pool.layout import HEADER_SIZE, WATCHES_AT


def counters(pool: memoryview) -> memoryview:
    return pool[WATCHES_AT:HEADER_SIZE].cast("I")


class Watches:
    def __init__(self, pool: memoryview) -> None:
        self._counters = counters(pool)
        self._turns = itertools.cycle(range(len(self._counters)))
        for index in range(len(self._counters)):  # an earlier agent's subscriptions are gone
            self.alert(index)

    def choose(self) -> int:
        return next(self._turns)

    def read(self, index: int) -> int:
        return self._counters[index]

    def alert(self, index: int) -> None:
        self._counters[index] = (self._counters[index] + 1) & 0xFFFF_FFFF
