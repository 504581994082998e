"""Unclaimed offers, highest priority first, and then oldest first."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

from stagewire.ledger.sending.payloads import Payload


class OfferQueue:
    def __init__(self) -> None:
        self.first: Payload | None = None
        self._levels: list[int] = []  # negated priorities, in order
        self._by_level: dict[int, OrderedDict[Payload, None]] = {}

    def __iter__(self) -> Iterator[Payload]:
        return (payload for level in self._levels for payload in self._by_level[level])

    def add(self, payload: Payload) -> None:
        """In its place, which is at the back unless the agent heard of a later offer first."""
        offers = self._level_of(payload)
        later = list(takewhile(lambda other: other.queued > payload.queued, reversed(offers)))
        offers[payload] = None
        for each in reversed(later):
            offers.move_to_end(each)
        self._find_first()

    def put_back(self, payload: Payload) -> None:
        """The same for one whose place is near the front."""
        offers, place = self._level_of(payload), (payload.queued, payload.record.id)
        ahead = takewhile(lambda other: (other.queued, other.record.id) < place, offers)
        for other in reversed([*ahead, payload]):
            offers[other] = None
            offers.move_to_end(other, last=False)
        self._find_first()

    def remove(self, payload: Payload) -> None:
        level = payload.rank[0]
        del self._by_level[level][payload]
        if not self._by_level[level]:
            del self._by_level[level]
            self._levels.remove(level)
        self._find_first()

    def _level_of(self, payload: Payload) -> OrderedDict[Payload, None]:
        if (level := payload.rank[0]) not in self._by_level:
            self._by_level[level] = OrderedDict()
            insort(self._levels, level)
        return self._by_level[level]

    def _find_first(self) -> None:
        self.first = next(iter(self._by_level[self._levels[0]])) if self._levels else None
