"""How many connections carry large fetches, and how much each is given. It does no I/O.

A cloud caps each TCP connection far below the link, while on other networks two are enough and more
only cost CPU. No setting says which this is, so the width is found by trial: it is doubled or
halved for a moment, and the change is kept if throughput justifies it.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from functools import partial

from stagewire.pool.layout import PAGE
from stagewire.units import KiB, MiB, round_up

STRIPE_FROM = 1 * MiB  # less goes in one piece
NARROWEST, WIDEST = 2, 32  # on each interface
LARGEST_PIECE = 128 * MiB

_SAMPLE_SECONDS = 0.05  # of busy time
_LONG_SAMPLE = 0.25  # if it begins or ends while pieces are on their way, which blurs it
# What a trial must make of the throughput so far. Noise must not widen a link that has no cap,
# or keep it wide. Later gains can be small: two of sixteen connections may share a cap.
_FIRST_GAIN, _GAIN, _FIRST_KEPT, _KEPT = 1.4, 1.04, 0.75, 0.96
_SHORTEST_REST, _LONGEST_REST = 2, 64  # samples between trials, which doubles as they fail
_REST_BEFORE_NARROWING = 16  # on a capped link, that trial halves the throughput

_PIECE_SECONDS = 0.05  # so that a connection that slows down holds up little
_FIRST_PIECE = 4 * MiB  # before its rate is known
# On a busy host any piece takes that long, so each smaller one would measure a lower rate still.
_LEAST_LIMIT = 512 * KiB
_PIECE_ROUND_TRIPS = 32  # but each piece costs one
# Of a payload whose front is being used while the rest arrives.
_FOLLOWED_PIECE, _FOLLOWED_ROUND_TRIPS = 4 * MiB, 8
_HALF_LIFE = 0.025  # of a rate, in busy seconds: a short piece may have gone in one burst
_ALIKE = 0.2  # a smaller difference in rate mostly shows whose thread woke first
_SMALLEST_PIECE, _SHORTEST_PIECE_SECONDS = 128 * KiB, 0.001
# Where two connections are enough the processor is the limit, and a thread may just be waiting.
_PATIENCE, _PATIENCE_WHEN_NARROW = 0.01, 0.5


class Width:
    """For one sender."""

    def __init__(self) -> None:
        self.current = self._kept = NARROWEST
        self._rates: deque[float] = deque(maxlen=3)  # the latest, at the kept width
        self._wider_rate = 0.0  # what twice that width gave when it was last in use
        self._is_settled = False  # a sample after a change has pieces from before it
        self._tries_wider = True
        self._rest, self._rested = 1, 0

    def measured(self, rate: float) -> None:
        """The throughput since the last call."""
        was_settled, self._is_settled = self._is_settled, True
        if self.current != self._kept:
            # Pieces from before a narrowing only flatter it, so that trial can fail at once.
            if was_settled or (not self._tries_wider and rate < self._needed):
                self._judge(rate)
        elif was_settled:
            self._rates.append(rate)
            self._rested += 1
            if self._has_fallen_behind:
                self._tries_wider, self._rest = True, _SHORTEST_REST
            elif self._kept in (NARROWEST, WIDEST):
                self._tries_wider = self._kept == NARROWEST
            if self._rested >= max(self._rest, 0 if self._tries_wider else _REST_BEFORE_NARROWING):
                self._begin_trial()

    @property
    def _gain(self) -> float:
        return _FIRST_GAIN if self._kept == NARROWEST else _GAIN

    @property
    def _has_fallen_behind(self) -> bool:
        """Steadily, and so not by noise: as when two of the connections now share a cap."""
        is_steady = len(self._rates) > 2 and max(self._rates) < min(self._rates) * _GAIN
        return is_steady and max(self._rates) * self._gain < self._wider_rate

    @property
    def _needed(self) -> float:
        """For the trial's width to be kept."""
        if self._tries_wider:
            return max(self._rates) * self._gain
        share = _FIRST_KEPT if self.current == NARROWEST else _KEPT
        return statistics.median(self._rates) * share

    def _judge(self, rate: float) -> None:
        if rate < self._needed:
            self._wider_rate = rate if self._tries_wider else self._wider_rate
            self._rest = min(max(2 * self._rest, _SHORTEST_REST), _LONGEST_REST)
            self._tries_wider = not self._tries_wider
            self._change_to(self._kept)
            return
        self._wider_rate = 0.0 if self._tries_wider else min(self._rates)
        self._kept, self._rest = self.current, _SHORTEST_REST
        self._rates.clear()
        self._rates.append(rate)
        if NARROWEST < self._kept < WIDEST:
            self._begin_trial()

    def _begin_trial(self) -> None:
        self._change_to(self._kept * 2 if self._tries_wider else self._kept // 2)

    def _change_to(self, width: int) -> None:
        self.current, self._is_settled, self._rested = width, False, 0


class Meter:
    """Measures throughput over the time in which large fetches are running, for a Width."""

    def __init__(self, width: Width) -> None:
        self._width = width
        self._running = self._bytes = 0  # pieces, and what has ended
        self._seconds = self._since = 0.0
        self._began_idle = True  # the sample

    def began(self, now: float) -> None:
        self._pass(now)
        self._running += 1

    def ended(self, size: int, now: float) -> None:
        self._pass(now)
        self._running, self._bytes = self._running - 1, self._bytes + size
        is_exact = self._began_idle and not self._running
        if self._seconds >= (_SAMPLE_SECONDS if is_exact else _LONG_SAMPLE):
            self._width.measured(self._bytes / self._seconds)
            self._bytes, self._seconds, self._began_idle = 0, 0.0, not self._running

    def _pass(self, now: float) -> None:
        self._seconds += now - self._since if self._running else 0.0
        self._since = now


class Speed:
    """Of one connection, mostly by its latest pieces."""

    def __init__(self) -> None:
        self.rate = 0.0  # until it has carried one
        self._bytes = self._seconds = 0.0

    def carried(self, size: int, seconds: float) -> None:
        kept = 0.5 ** (seconds / _HALF_LIFE)
        self._bytes, self._seconds = self._bytes * kept + size, self._seconds * kept + seconds
        self.rate = self._bytes / max(self._seconds, 1e-9)


def longest_piece(rate: float, round_trip: float, is_followed: bool) -> int:
    """For a connection of that rate, which is 0 if it is not known."""
    size = rate * max(_PIECE_SECONDS, _PIECE_ROUND_TRIPS * round_trip)
    if is_followed:
        size = min(size, max(_FOLLOWED_PIECE, rate * _FOLLOWED_ROUND_TRIPS * round_trip))
    return min(
        round_up(int(max(size, _LEAST_LIMIT)), PAGE) if rate else _FIRST_PIECE, LARGEST_PIECE
    )


def pieces(
    whole: int,
    left: int,
    free: Sequence[float],
    busy: Sequence[tuple[float, float]],
    round_trip: float,
    is_followed: bool = False,
) -> list[int]:
    """The sizes of the next pieces for the first few `free` connections, so that all end together.

    `free` has their rates, with 0 for a new one. `busy` has the rate of each connection that
    carries a piece of this fetch, and the seconds that it still needs. Two that are about
    as fast take half of the `whole` each, as their rates only show which had the processor.
    """
    longest = partial(longest_piece, round_trip=round_trip, is_followed=is_followed)
    known = [rate for rate in (*free, *(rate for rate, _ in busy)) if rate]
    if len(free) + len(busy) == NARROWEST and max(known, default=0) <= 2 * min(known, default=0):
        size = min(round_up(-(-whole // NARROWEST), PAGE), longest(max(free)))
        return [min(size, left - start) for start in range(0, left, size)[: len(free)]]
    usual = statistics.median(known) if known else float(MiB)
    rates = [usual if not rate or abs(rate / usual - 1) < _ALIKE else rate for rate in free]
    on_their_way = sum((rate or usual) * max(seconds, 0.0) for rate, seconds in busy)
    seconds = (left + on_their_way) / (sum(rates) + sum(rate or usual for rate, _ in busy))
    sizes = []
    for rate in rates:
        size = max(int(rate * max(seconds, _SHORTEST_PIECE_SECONDS)), _SMALLEST_PIECE)
        size = min(round_up(size, PAGE), longest(rate))
        sizes.append(left if left < size + _SMALLEST_PIECE // 2 else size)
        if not (left := left - sizes[-1]):
            break
    return sizes


def is_straggling(
    size: int, seconds: float, rate: float, others: Sequence[float], width: int
) -> bool:
    """Whether a piece that has taken so long is better asked for again, on other connections.

    `rate` is its connection's so far. `others` has those that have ended a piece meanwhile and are
    idle. Without any, the whole link may be slow.
    """
    if not (known := [each for each in others if each]):
        return False
    expected = size / min(statistics.median(known), rate or math.inf)
    return seconds > 2 * expected + (_PATIENCE if width > NARROWEST else _PATIENCE_WHEN_NARROW)
