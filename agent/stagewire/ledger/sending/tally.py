"""What became of a sender's payloads: counts for metrics, and the latest fates for `trace`."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from stagewire.ledger.interfaces import Time
from stagewire.ledger.sending.payloads import Payload
from stagewire.pool.layout import EdgeEnd
from stagewire.protocol.figures import LATENCY_BOUNDS, EdgeFigures, Fate, Sighting
from stagewire.protocol.keys import plain

# Apart, so that a flood of deliveries does not push out the few that went wrong.
_DELIVERIES_KEPT, _OTHERS_KEPT = 8192, 1024
_Entry = tuple[str, Fate, float, int, str]  # key, fate, when, size, receiver


class Tally:
    def __init__(self, edge: EdgeEnd, time: Time) -> None:
        self.counts = EdgeFigures(edge.stated_budget)
        self._stage = edge.stage
        self._time = time
        self._latencies = [0] * (len(LATENCY_BOUNDS) + 1)
        self._deliveries: deque[_Entry] = deque(maxlen=_DELIVERIES_KEPT)
        self._others: deque[_Entry] = deque(maxlen=_OTHERS_KEPT)

    def figures(self) -> EdgeFigures:
        return replace(self.counts, latencies=tuple(self._latencies))

    def delivered(self, payload: Payload, receiver: str, now: float) -> None:
        counts, latency = self.counts, now - payload.record.stamp
        size = payload.size + (remote.size if (remote := payload.envelope.remote) else 0)
        counts.delivered += 1
        counts.delivered_bytes += size
        counts.latency_sum += latency
        self._latencies[bisect_left(LATENCY_BOUNDS, latency)] += 1
        self._deliveries.append((payload.name[1], "delivered", now, size, receiver))

    def dropped(self, payload: Payload, fate: Fate) -> None:
        self.counts.expired += fate == "expired"
        self.counts.corrupted += fate == "corrupted"
        self.counts.abandoned += fate == "abandoned"
        self.counts.removed += fate == "removed"
        self._others.append((payload.name[1], fate, self._time.now(), payload.size, ""))

    def trace(self, key: str) -> Iterator[Sighting]:
        for found, fate, when, size, receiver in chain(self._others, self._deliveries):
            if plain(found) == key:
                yield Sighting(self._stage, fate, when + self._time.unix_offset, size, receiver)
