"""What became of a sender's payloads: counts for metrics, and the latest fates for `trace`."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stagewire.ledger.sending.payloads import Payload, Receiver
from stagewire.pool.region import Region
from stagewire.protocol.address import SKIP_QUEUES, Address, Header
from stagewire.protocol.control import OTHER_ZONE, Losses
from stagewire.protocol.figures import LATENCY_BOUNDS, EdgeFigures, Fate, Sighting

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

# Apart, so that a flood of deliveries does not push out the few that went wrong.
_DELIVERIES_KEPT, _OTHERS_KEPT = 8192, 1024
RECENT_SECONDS = 1.0
_Entry = tuple[str, Fate, float, int, str]  # key, fate, when, size, receiver


class Stats:
    def __init__(self, outbox: Outbox, region: Region) -> None:
        self.counts = EdgeFigures(region.edge.stated_budget)
        # The messages of requests that were delivered lately, each with when.
        self.recent: deque[tuple[float, Address, Header]] = deque(maxlen=_DELIVERIES_KEPT)
        self._outbox = outbox
        self._region = region
        self._time = outbox.ledger.time
        self._latencies = [0] * (len(LATENCY_BOUNDS) + 1)
        self._deliveries: deque[_Entry] = deque(maxlen=_DELIVERIES_KEPT)
        self._others: deque[_Entry] = deque(maxlen=_OTHERS_KEPT)

    def delivered(self, payload: Payload, receiver: Receiver, now: float) -> None:
        counts, body, latency = self.counts, payload.body, now - payload.record.stamp
        size = body.size + (remote.size if (remote := body.envelope.remote) else 0)
        counts.delivered += 1
        counts.delivered_bytes += size
        counts.cross_zone_bytes += size if receiver.distance == OTHER_ZONE else 0
        counts.latency_sum += latency
        self._latencies[bisect_left(LATENCY_BOUNDS, latency)] += 1
        self._deliveries.append((payload.address.key, "delivered", now, size, receiver.uid))
        if payload.header and payload.header.note:
            self.recent.append((now, payload.address, payload.header))

    def tick(self) -> None:
        while self.recent and self.recent[0][0] < self._time.now() - RECENT_SECONDS:
            self.recent.popleft()

    def dropped(self, payload: Payload, fate: Fate) -> None:
        self.counts.expired += fate == "expired"
        self.counts.late += fate == "late"
        self.counts.evicted += fate == "evicted"
        self.counts.corrupted += fate == "corrupted"
        self.counts.abandoned += fate == "abandoned"
        self.counts.removed += fate == "removed"
        self._others.append((payload.address.key, fate, self._time.now(), payload.body.size, ""))

    def figures(self) -> EdgeFigures:
        outbox = self._outbox
        outbox.sharing.reclaim()
        oldest, wanted = next(iter(outbox.payloads), None), outbox.subscriptions.wanted_by
        waiting = len(outbox.admission.waiters), outbox.remotes.waiting, outbox.streams.paused_puts
        return replace(
            self.counts,
            latencies=tuple(self._latencies),
            backlog=len(outbox.payloads),
            oldest_age=int(self._time.now() - oldest.record.stamp) if oldest else 0,
            claimed=sum(len(receiver.claims) for receiver in outbox.receivers.values()),
            used=outbox.storage.used + outbox.remotes.used,
            records=self._region.records - outbox.storage.credits - len(outbox.streams.unheard),
            peers=len(outbox.connected),
            ranks=tuple(sorted({each.ranks for each in outbox.receivers.values()} - {0})),
            waiting=sum(waiting),
            subscriptions=len(wanted) - sum(queue in wanted for queue in SKIP_QUEUES),
        )

    def losses(self, stopping: bool) -> Losses:
        """With `stopping`, all that is undelivered counts as abandoned."""
        counts, storage = self.counts, self._outbox.storage
        undelivered = len(self._outbox.payloads) + storage.writers + storage.credits
        return Losses(
            expired=counts.expired,
            abandoned=counts.abandoned + stopping * undelivered,
            repeated=counts.repeated,
            corrupted=counts.corrupted,
            removed=counts.removed,
            late=counts.late,
        )

    def trace(self, key: str) -> Iterator[Sighting]:
        outbox, stage, offset = self._outbox, self._outbox.stage, self._time.unix_offset
        for past_key, fate, when, size, receiver in chain(self._others, self._deliveries):
            if past_key == key:
                yield Sighting(stage, fate, when + offset, size, receiver)
        for payload in (each for each in outbox.payloads if each.address.key == key):
            found = Sighting(stage, "put", payload.record.stamp + offset, payload.body.size)
            if payload.claimant:
                found.state, found.peer = "claimed", payload.claimant.uid
            elif payload.address.kind == "offer":
                found.state = "offered"
            yield found
        paused = ((call, call.request) for call in outbox.streams.paused)
        for call, request in chain(outbox.admission.blocked_puts(), paused):
            if request.address.key == key:
                yield Sighting(stage, "blocked", call.began + offset, request.size)
