"""What figures show only over time: lasting pressure, recent expiries, and idleness."""

import math
from dataclasses import dataclass

from stagewire.protocol.control import BackPressure
from stagewire.protocol.figures import EdgeFigures, Figures

PRESSURE_SECONDS = 20.0  # senders have kept finding no room for this long,
RELIEF_SECONDS = 10.0  # with no lull as long as this
EXPIRY_SECONDS = 60.0  # how long an expiry is held against its edge
IDLE_SECONDS = 10.0


@dataclass
class _Edge:
    last: EdgeFigures
    blocked_since: float = -math.inf
    blocked_at: float = -math.inf
    expired_at: float = -math.inf
    unclaimed_at: float = -math.inf
    was_unclaimed: bool = False

    def observe(self, figures: EdgeFigures, now: float) -> BackPressure | None:
        last, self.last = self.last, figures
        if figures.waiting or (figures.waits, figures.refused) != (last.waits, last.refused):
            if now - self.blocked_at >= RELIEF_SECONDS:
                self.blocked_since = now
            self.blocked_at = now
        # A budget that is all claimed is full of work in progress, and more receivers cannot help.
        unclaimed = not 0 < figures.backlog == figures.claimed
        if unclaimed and self.was_unclaimed:
            self.unclaimed_at = now
        self.was_unclaimed = unclaimed
        if figures.expired != last.expired:
            self.expired_at = now
        if now - self.expired_at < EXPIRY_SECONDS:
            return "expiry"
        lasting = self.blocked_at - self.blocked_since >= PRESSURE_SECONDS
        if not lasting or now - self.blocked_at >= RELIEF_SECONDS:
            return None
        return "pressure" if now - self.unclaimed_at < RELIEF_SECONDS else "window"


class Health:
    def __init__(self, now: float) -> None:
        self.back_pressure: dict[str, BackPressure] = {}  # by receiving stage
        self.idle = False
        self._edges: dict[str, _Edge] = {}
        self._deliveries = 0
        self._active_at = now

    def observe(self, figures: Figures, now: float) -> None:
        self.back_pressure = {}
        for stage, edge in figures.outbound.items():
            if cause := self._edges.setdefault(stage, _Edge(EdgeFigures(0))).observe(edge, now):
                self.back_pressure[stage] = cause
        ends = *figures.outbound.values(), *figures.inbound.values()
        deliveries = sum(edge.delivered for edge in ends)
        if figures.load or figures.unsent or deliveries != self._deliveries:
            self._deliveries, self._active_at = deliveries, now
        self.idle = now - self._active_at >= IDLE_SECONDS
