"""Bringing a claimed payload's bytes into the receiver's pool, or a window on the sender's."""

import itertools
from collections.abc import Callable
from functools import partial

from stagewire.ledger.interfaces import Clock, Outcome, SenderLink, Window
from stagewire.ledger.receiving.arrivals import Arrival, Phase
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.protocol.local import progress_mark


class Landing:
    def __init__(
        self, region: Region, clock: Clock, ended: Callable[[Arrival, Outcome], None]
    ) -> None:
        self._region = region
        self._clock = clock
        self._ended = ended
        self.placed: dict[Arrival, None] = {}  # those with room that no call has yet, oldest first

    def open_record(self, arrival: Arrival, size: int) -> Record | None:
        record = self._region.open(arrival.id, size, self._clock())
        if record:
            record.slot.set_peer(arrival.source.uid_bytes)
            record.slot.state = State.ARRIVING
        return record

    def start(self, arrival: Arrival) -> bool:
        """Land the payload, or begin to. False if there is no room."""
        link, size = arrival.source.link, 0 if arrival.shareable else arrival.size
        arrival.began = arrival.began or self._clock()
        record = self.open_record(arrival, size) if link else None
        data, arrival.data = arrival.data, b""
        if link is None or record is None:
            return False
        arrival.record = record
        self.placed[arrival] = None
        arrival.phase = Phase.LANDED if data else Phase.FETCHING
        arrival.damaged &= bool(data)
        if data:
            self._region.view(record)[:] = data
        elif arrival.shareable:
            link.share(arrival.id, partial(self._shared, arrival, record))
        else:
            self._fetch(arrival, record, link, 0)
        return True

    def detach(self, arrival: Arrival) -> Record:
        """Give up responsibility for an arrival's room."""
        record, arrival.record = arrival.record, None
        assert record is not None
        del self.placed[arrival]
        return record

    def vacate(self, arrival: Arrival) -> None:
        """Drop whatever bytes have come. The claim stands."""
        if arrival in self.placed:
            record = self.detach(arrival)
            if arrival.abort:
                arrival.abort()  # its room is freed when the fetch has really stopped
            else:
                self._region.close(record)
            if arrival.window:
                arrival.window.close()
            arrival.phase, arrival.abort, arrival.window = Phase.CLAIMED, None, None

    def _fetch(self, arrival: Arrival, record: Record, link: SenderLink, start: int) -> None:
        """The rest; or while it is still being written, as far as the writer's next mark."""
        end = arrival.size
        if arrival.previewed:
            end = min(end, next(m for m in map(progress_mark, itertools.count(1)) if m > start))
        fetched = partial(self._fetched, arrival, record, link, end)
        arrival.abort = link.fetch(arrival.id, start, self._region.view(record)[start:end], fetched)

    def _fetched(
        self, arrival: Arrival, record: Record, link: SenderLink, end: int, outcome: Outcome
    ) -> None:
        if arrival.record is not record:
            self._region.close(record)
            return
        if outcome is Outcome.DONE and end < arrival.size:
            self._fetch(arrival, record, link, end)
            return
        arrival.phase, arrival.abort = Phase.LANDED, None
        arrival.phases = record.stamp - arrival.began, self._clock() - record.stamp
        if outcome is Outcome.DAMAGED:
            arrival.damaged = True
        elif outcome is not Outcome.DONE:
            self.vacate(arrival)
        self._ended(arrival, outcome)

    def _shared(self, arrival: Arrival, record: Record, window: Window | None) -> None:
        if arrival.record is not record:
            if window:
                window.close()
            return
        arrival.phase, arrival.window = Phase.LANDED, window
        if window is None:
            arrival.shareable = False
            self.vacate(arrival)
        self._ended(arrival, Outcome.DONE if window else Outcome.BROKEN)
