"""Choosing the oldest offer among all senders, and claiming small ones ahead for a quick taker.

Each sender's offers come in order, so the oldest of all is at the head of one sender's shelf, or
still with a sender whose shelf is empty. What is not taken within AHEAD_SECONDS goes back.
"""

from collections.abc import Callable
from functools import partial

from stagewire.ledger.interfaces import Time
from stagewire.ledger.receiving.arrivals import Arrival, Asking, Source
from stagewire.protocol import peer
from stagewire.protocol.local import AHEAD_SECONDS

ASK_SECONDS = 0.25  # after this, a silent sender no longer keeps us from asking the others


class Shelves:
    def __init__(self, time: Time, changed: Callable[[], None]) -> None:
        self.draining = False
        self.paused = False  # by the operator, while this pod's revision is to get no work
        self._time = time
        self._changed = changed
        self._offering: dict[Source, None] = {}  # may include some that have nothing any more

    def __bool__(self) -> bool:
        """Whether a call might find an offer."""
        return self._oldest() is not None

    def note(self, source: Source) -> None:
        """`source` may have offers now."""
        self._offering[source] = None

    def next_for_call(self, ahead: int) -> Arrival | None:
        """The oldest offer. If its sender still has it, ask for it and return None."""
        source = self._oldest()
        if source and source.shelf:
            return source.shelf.popleft()
        if source and source.ask is None:
            self._ask(source, needed=True, ahead=ahead)
        return None

    def peek(self) -> Arrival | None:
        """The oldest offer, if it is on a shelf."""
        source = self._oldest()
        return source.shelf[0] if source and source.shelf else None

    def restock(self, ahead: int) -> None:
        if ahead >= len(self._offering):
            for source in self._offering:
                low = len(source.shelf) * len(self._offering) < ahead
                if low and source.oldest_offer is not None and source.ask is None:
                    self._ask(source, needed=False, ahead=ahead)

    def stock(self, source: Source, arrivals: list[Arrival]) -> Arrival | None:
        """Take in the answer to an Ask. Returns the offer that a call was waiting for."""
        ask, source.ask = source.ask, None
        if ask is None or not arrivals:
            return None
        if ask.void or self.draining or self.paused:
            source.shelf.extend(arrivals[1:])
            source.give_back(arrivals[0])
            return None
        if ahead := arrivals[ask.needed :]:
            source.shelf.extend(ahead)
            self._time.later(AHEAD_SECONDS, partial(self._expire, ahead[-1]))
        return arrivals[0] if ask.needed else None

    def clear(self, source: Source) -> None:
        if source.shelf:
            source.give_back(source.shelf.popleft())

    def _expire(self, arrival: Arrival) -> None:
        if arrival in arrival.source.shelf:
            self.clear(arrival.source)
            self._changed()

    def _ask(self, source: Source, needed: bool, ahead: int) -> None:
        if not (self.draining or self.paused):
            source.ask = Asking(self._time.now(), needed)
            source.tell(peer.Ask(needed, ahead // len(self._offering)))

    def _oldest(self) -> Source | None:
        if len(self._offering) == 1 and (only := next(iter(self._offering))).shelf:
            return only
        oldest, oldest_since, empty = None, float("inf"), []
        for source in self._offering:
            since = source.shelf[0].since if source.shelf else source.oldest_offer
            if since is None:
                empty.append(source)
            elif since < oldest_since and (source.shelf or not self._is_silent(source)):
                oldest, oldest_since = source, since
        for source in empty:
            del self._offering[source]
        return oldest

    def _is_silent(self, source: Source) -> bool:
        return source.ask is not None and self._time.now() - source.ask.at >= ASK_SECONDS
