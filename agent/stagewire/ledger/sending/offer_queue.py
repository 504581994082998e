"""A sender's unclaimed offers, oldest first, and what each receiver has been told of them.

Telling everyone of every offer would make all idle receivers ask for it. So those who think that
there is none are told in turn, until one asks, and the others are brought up to date a little
later: the more receivers, the later, which keeps the cost the same for any number.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

from stagewire.ledger.interfaces import Time
from stagewire.ledger.sending.payloads import Payload, Receiver
from stagewire.protocol.peer import Offering

_REFRESH_SECONDS = 0.001  # for each receiver


class OfferQueue:
    def __init__(self, time: Time) -> None:
        self._time = time
        self._offers: OrderedDict[Payload, None] = OrderedDict()
        self._told: dict[Receiver, float | None] = {}
        self._unaware: OrderedDict[Receiver, None] = OrderedDict()  # last told that there is none
        self._refresh_due = self._in_use = False

    @property
    def is_awaited(self) -> bool:
        return self._in_use and bool(self._unaware)

    def __iter__(self) -> Iterator[Payload]:
        return iter(self._offers)

    def oldest_for(self, receiver: Receiver) -> Payload | None:
        return next(iter(self._offers), None)

    def add(self, payload: Payload) -> None:
        """In its place, which is at the back unless the agent heard of a later offer first."""
        offers, self._in_use = self._offers, True
        later = list(takewhile(lambda other: other.queued > payload.queued, reversed(offers)))
        offers[payload] = None
        for other in reversed(later):
            offers.move_to_end(other)
        self.changed()

    def put_back(self, payload: Payload, by: Receiver | None) -> None:
        """In its place, which is mostly near the front."""
        place = payload.queued, payload.record.id
        ahead = takewhile(lambda other: (other.queued, other.record.id) < place, self._offers)
        for other in reversed([*ahead, payload]):
            self._offers[other] = None
            self._offers.move_to_end(other, last=False)
        self.changed()

    def remove(self, payload: Payload) -> None:
        """The caller says when it has `changed`, so that a batch is told of once."""
        self._offers.pop(payload, None)

    def changed(self, by: Receiver | None = None) -> None:
        if self._unaware and self._offers:
            receiver = next(iter(self._unaware))
            receiver.tell(Offering(self.since_for(receiver), turn=bool(self._unaware)))
        if not self._refresh_due and self._told:
            self._refresh_due = True
            self._time.later(_REFRESH_SECONDS * len(self._told), self._refresh)

    def since_for(self, receiver: Receiver) -> float | None:
        """When the oldest offer was made, which the caller must pass on to `receiver`."""
        since = self._told[receiver] = self._since()
        if since is None:
            self._unaware[receiver] = None
        else:
            self._unaware.pop(receiver, None)
        return since

    def forget(self, receiver: Receiver) -> None:
        self._told.pop(receiver, None)
        self._unaware.pop(receiver, None)

    def _since(self) -> float | None:
        oldest = next(iter(self._offers), None)
        return oldest.queued + self._time.unix_offset if oldest else None

    def _refresh(self) -> None:
        self._refresh_due = False
        since = self._since()
        for receiver, told in self._told.items():
            if told != since:
                receiver.tell(Offering(self.since_for(receiver)))
