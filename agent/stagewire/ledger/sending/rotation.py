"""RoundRobin: offers are dealt to receivers in turn, each of which sees only its own queue."""

from collections import deque
from collections.abc import Iterable, Iterator

from stagewire.ledger.interfaces import Time
from stagewire.ledger.sending.offer_queue import OfferQueue
from stagewire.ledger.sending.payloads import Payload, Receiver


class Rotation:
    """Stands in for an OfferQueue."""

    def __init__(self, time: Time) -> None:
        self._time = time
        self._queues: dict[Receiver, OfferQueue] = {}
        self._undealt = OfferQueue(time)  # while no receiver has a turn
        self._turns: deque[Receiver] = deque()
        self._places: dict[Payload, OfferQueue] = {}

    def __iter__(self) -> Iterator[Payload]:
        return iter(sorted(self._places, key=lambda payload: (payload.queued, payload.record.id)))

    @property
    def is_awaited(self) -> bool:
        return bool(self._turns) and self._queue(self._turns[0]).is_awaited

    def seat(self, receivers: Iterable[Receiver]) -> None:
        """Whenever they change, all is dealt again: a newcomer gets its share of the backlog."""
        if set(receivers := list(receivers)) != set(self._turns):
            self._turns = deque(receivers)
            for payload in (waiting := list(self)):
                self.remove(payload)
            for payload in waiting:
                self.add(payload)
            self.changed()

    def oldest_for(self, receiver: Receiver) -> Payload | None:
        return self._queue(receiver).oldest_for(receiver)

    def since_for(self, receiver: Receiver) -> float | None:
        return self._queue(receiver).since_for(receiver)

    def add(self, payload: Payload) -> None:
        self._deal(payload).add(payload)

    def put_back(self, payload: Payload, by: Receiver | None) -> None:
        """To the same receiver if that only fetched it too early, or its turn would be lost."""
        queue = self._queue(by) if by and by in self._turns else self._deal(payload)
        self._places[payload] = queue
        queue.put_back(payload, by)

    def remove(self, payload: Payload) -> None:
        if (queue := self._places.pop(payload, None)) is not None:
            queue.remove(payload)

    def changed(self, by: Receiver | None = None) -> None:
        for queue in [self._queue(by)] if by else self._queues.values():
            queue.changed()

    def forget(self, receiver: Receiver) -> None:
        self.seat(each for each in self._turns if each is not receiver)
        if (queue := self._queues.pop(receiver, None)) is not None:
            queue.forget(receiver)

    def _deal(self, payload: Payload) -> OfferQueue:
        queue = self._places[payload] = (
            self._queue(self._turns[0]) if self._turns else self._undealt
        )
        self._turns.rotate(-1)
        return queue

    def _queue(self, receiver: Receiver) -> OfferQueue:
        if receiver not in self._queues:
            self._queues[receiver] = OfferQueue(self._time)
        return self._queues[receiver]
