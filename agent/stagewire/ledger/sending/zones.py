"""Keeping offers in their sender's zone, for as long as its receivers keep up.

An offer that finds them all busy is hidden from other zones for a moment, as one of them will soon
be free. After that any receiver may have it. Other zones are told that it is younger than it is, so
that when every zone has a backlog, each works on its own.
"""

from collections.abc import Sequence

from stagewire.ledger.sending.payloads import Payload, Receiver
from stagewire.protocol.control import OTHER_ZONE, Outbound

HANDICAP = 2.0  # seconds; one zone's backlog can be this much older than another's
_INTERVALS, _SHORTEST_WAIT, _LONGEST_WAIT = 2, 0.02, 2.0
_SMOOTHING = 0.2


class Zones:
    def __init__(self) -> None:
        self.are_known = False  # the receivers' distances
        self.near: list[Receiver] = []  # those in this zone, if there are others too

    def set_receivers(self, linked: Sequence[Receiver], route: Outbound) -> None:
        locations = dict(zip(route.receivers, route.locations, strict=False))
        for receiver in linked:
            where = locations.get(receiver.uid)
            receiver.distance = route.location.distance(where) if where else 0
        near = [receiver for receiver in linked if receiver.distance < OTHER_ZONE]
        self.are_known, self.near = bool(locations), near if len(near) < len(linked) else []

    def wait_for(self, revision: str) -> float:
        """How long an offer for that revision, or for any, is hidden. 0 if no taker is near."""
        intervals = [
            each.interval or each.claim_interval
            for each in self.near
            if (each.interval or each.offers_sent) and revision in ("", each.revision)
        ]
        if not intervals:
            return 0.0
        return min(max(_INTERVALS * min(intervals), _SHORTEST_WAIT), _LONGEST_WAIT)

    def is_hidden(self, payload: Payload, revision: str, now: float) -> bool:
        return bool(self.near) and now < payload.queued + self.wait_for(revision)

    def asked(self, receiver: Receiver, now: float) -> None:
        """It has been given offers that it asked for. A program that takes reports no interval."""
        gap, receiver.claimed_at = min(now - receiver.claimed_at, _LONGEST_WAIT), now
        receiver.claim_interval += _SMOOTHING * (gap - receiver.claim_interval)
