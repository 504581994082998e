"""Counters in the pool's header, by which a client sees that a poll's answer still stands.

The agent raises a watch's counter when the answer may have changed. Watches share counters, which
at worst costs a poll that finds nothing. One more counts stirs: news for any key that was polled.
"""

import itertools
from collections.abc import Callable

from stagewire.pool.layout import HEADER_SIZE, STIRS_AT, WATCHES_AT


def counters(pool: memoryview) -> memoryview:
    return pool[WATCHES_AT:HEADER_SIZE].cast("I")


def stirs(pool: memoryview) -> memoryview:
    return pool[STIRS_AT:WATCHES_AT].cast("I")


class Watches:
    def __init__(self, pool: memoryview, stirred: Callable[[], None]) -> None:
        self._stirs = stirs(pool)
        self._stirred = stirred
        self._counters = counters(pool)
        self._turns = itertools.cycle(range(len(self._counters)))
        for index in range(len(self._counters)):  # an earlier agent's subscriptions are gone
            self.alert(index)
        self.stir()

    @property
    def stirs(self) -> int:
        return self._stirs[0]

    def stir(self) -> None:
        self._stirs[0] = (self._stirs[0] + 1) & 0xFFFF_FFFF
        self._stirred()

    def choose(self) -> int:
        return next(self._turns)

    def read(self, index: int) -> int:
        return self._counters[index]

    def alert(self, index: int) -> None:
        self._counters[index] = (self._counters[index] + 1) & 0xFFFF_FFFF
