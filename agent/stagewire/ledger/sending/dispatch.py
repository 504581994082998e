"""Dispatch policies: which receiver may claim which of a sender's offers.

A policy keeps the unclaimed offers, and tells receivers when the oldest that they may have was
made. A receiver with a waiting call then asks for it. To add a policy, implement `Policy`, and
return it from `policy_for`.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Protocol

from stagewire.ledger.interfaces import Time
from stagewire.ledger.sending.payloads import Payload, Receiver
from stagewire.protocol.control import Outbound
from stagewire.protocol.peer import Offering

_REFRESH_SECONDS = 0.001  # for each receiver
TOLD_AT_ONCE = 1  # of the receivers that think there is no offer


class Policy(Protocol):
    def __iter__(self) -> Iterator[Payload]:
        """The unclaimed offers, oldest first."""

    def set_receivers(self, linked: Sequence[Receiver], route: Outbound) -> None:
        """Called when a link comes or goes, and with each assignment."""

    def add(self, payload: Payload) -> None: ...

    def put_back(self, payload: Payload, by: Receiver | None) -> None:
        """It was claimed, and keeps its place. `by` is a receiver that only had it too early."""

    def remove(self, payload: Payload) -> None:
        """`changed` follows, once for all that are removed together."""

    def changed(self, by: Receiver | None = None) -> None:
        """Tell the receivers. `by` is one that has just asked or passed."""

    def oldest_for(self, receiver: Receiver) -> Payload | None:
        """The offer that this receiver would claim next."""

    def since_for(self, receiver: Receiver) -> float | None:
        """When that was made, in Unix time. The caller passes this on to the receiver."""


def policy_for(route: Outbound) -> "type[Pull | RoundRobin]":
    return Pull if route.turns is None else RoundRobin


class Pull:
    """One queue, from which any receiver takes the oldest.

    Telling everyone of every offer would make all idle receivers ask for it. So those who think
    that there is none are told in turn, until one asks. The others are brought up to date a little
    later: the more receivers, the later, which keeps the cost the same for any number.
    """

    def __init__(self, time: Time) -> None:
        self._time = time
        self._offers: OrderedDict[Payload, None] = OrderedDict()
        self._told: dict[Receiver, float | None] = {}
        self._unaware: OrderedDict[Receiver, None] = OrderedDict()  # last told that there is none
        self._refresh_due = False

    def __iter__(self) -> Iterator[Payload]:
        return iter(self._offers)

    def set_receivers(self, linked: Sequence[Receiver], route: Outbound) -> None:
        for receiver in self._told.keys() - linked:
            del self._told[receiver]
            self._unaware.pop(receiver, None)

    def add(self, payload: Payload) -> None:
        """In its place, which is at the back unless the agent heard of a later offer first."""
        offers = self._offers
        is_last = not offers or next(reversed(offers)).queued <= payload.queued
        later = takewhile(lambda other: other.queued > payload.queued, reversed(offers))
        for each in (payload,) if is_last else (payload, *reversed(list(later))):
            offers[each] = None
            offers.move_to_end(each)
        self.changed()

    def put_back(self, payload: Payload, by: Receiver | None) -> None:
        place = payload.queued, payload.record.id
        ahead = takewhile(lambda other: (other.queued, other.record.id) < place, self._offers)
        for other in reversed([*ahead, payload]):
            self._offers[other] = None
            self._offers.move_to_end(other, last=False)
        self.changed()

    def remove(self, payload: Payload) -> None:
        self._offers.pop(payload, None)

    def changed(self, by: Receiver | None = None) -> None:
        if self._unaware and self._offers:
            for _ in range(min(TOLD_AT_ONCE, len(self._unaware))):
                receiver = next(iter(self._unaware))
                receiver.tell(Offering(self.since_for(receiver), turn=bool(self._unaware)))
        if not self._refresh_due and self._told:
            self._refresh_due = True
            self._time.later(_REFRESH_SECONDS * len(self._told), self._refresh)

    def oldest_for(self, receiver: Receiver) -> Payload | None:
        return next(iter(self._offers), None)

    def since_for(self, receiver: Receiver) -> float | None:
        since = self._told[receiver] = self._since()
        if since is None:
            self._unaware[receiver] = None
        else:
            self._unaware.pop(receiver, None)
        return since

    def _since(self) -> float | None:
        oldest = next(iter(self._offers), None)
        return oldest.queued + self._time.unix_offset if oldest else None

    def _refresh(self) -> None:
        self._refresh_due = False
        since = self._since()
        for receiver, told in self._told.items():
            if told != since:
                receiver.tell(Offering(self.since_for(receiver)))


class RoundRobin:
    """Offers are dealt to the ready receivers in turn, each of which pulls from its own queue."""

    def __init__(self, time: Time) -> None:
        self._time = time
        self._queues: dict[Receiver, Pull] = {}
        self._undealt = Pull(time)  # while no receiver has a turn
        self._turns: deque[Receiver] = deque()
        self._places: dict[Payload, Pull] = {}

    def __iter__(self) -> Iterator[Payload]:
        return iter(sorted(self._places, key=lambda payload: (payload.queued, payload.record.id)))

    def set_receivers(self, linked: Sequence[Receiver], route: Outbound) -> None:
        """Whenever the turns change, all is dealt again: a newcomer gets part of the backlog."""
        for receiver in self._queues.keys() - linked:
            self._queues.pop(receiver).set_receivers((), route)
        ready = set(route.turns or ())
        turns = [receiver for receiver in linked if receiver.uid in ready]
        if set(turns) != set(self._turns):
            self._turns = deque(turns)
            for payload in (waiting := list(self)):
                self.remove(payload)
            for payload in waiting:
                self.add(payload)
            self.changed()

    def add(self, payload: Payload) -> None:
        self._deal(payload).add(payload)

    def put_back(self, payload: Payload, by: Receiver | None) -> None:
        """To `by` again, or its turn would be lost."""
        queue = self._queue(by) if by and by in self._turns else self._deal(payload)
        self._places[payload] = queue
        queue.put_back(payload, by)

    def remove(self, payload: Payload) -> None:
        if (queue := self._places.pop(payload, None)) is not None:
            queue.remove(payload)

    def changed(self, by: Receiver | None = None) -> None:
        for queue in [self._queue(by)] if by else self._queues.values():
            queue.changed()

    def oldest_for(self, receiver: Receiver) -> Payload | None:
        return self._queue(receiver).oldest_for(receiver)

    def since_for(self, receiver: Receiver) -> float | None:
        return self._queue(receiver).since_for(receiver)

    def _deal(self, payload: Payload) -> Pull:
        queue = self._queue(self._turns[0]) if self._turns else self._undealt
        self._places[payload] = queue
        self._turns.rotate(-1)
        return queue

    def _queue(self, receiver: Receiver) -> Pull:
        if receiver not in self._queues:
            self._queues[receiver] = Pull(self._time)
        return self._queues[receiver]
