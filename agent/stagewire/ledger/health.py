"""What figures show only over time: lasting pressure, recent losses and errors, and idleness."""

import math
from collections import deque
from dataclasses import dataclass

from stagewire.protocol.control import BackPressure, HandlerFault
from stagewire.protocol.figures import EdgeFigures, Figures

PRESSURE_SECONDS = 20.0  # senders have kept finding no room for this long,
RELIEF_SECONDS = 10.0  # with no lull as long as this
EXPIRY_SECONDS = 60.0  # how long an expiry, a refusal or an error is held against its cause
UNSERVED_SECONDS = 10.0
IDLE_SECONDS = 10.0
FEWEST_ERRORS = 3  # for a fault, and they must be half of all requests


@dataclass
class _Edge:
    last: EdgeFigures
    blocked_since: float = -math.inf
    blocked_at: float = -math.inf
    expired_at: float = -math.inf
    late_at: float = -math.inf
    oversized_at: float = -math.inf
    unclaimed_at: float = -math.inf
    was_unclaimed: bool = False

    def observe(self, figures: EdgeFigures, now: float) -> BackPressure | None:
        last, self.last = self.last, figures
        was_refused = figures.refused - figures.oversized != last.refused - last.oversized
        if figures.waiting or figures.waits != last.waits or was_refused:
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
        if figures.late != last.late:
            self.late_at = now
        if figures.oversized != last.oversized:
            self.oversized_at = now
        if now - self.oversized_at < EXPIRY_SECONDS:
            return "size"
        if now - self.expired_at < EXPIRY_SECONDS:
            return "expiry"
        if now - self.late_at < EXPIRY_SECONDS:
            return "deadline"
        if not figures.peers and figures.oldest_age >= UNSERVED_SECONDS:
            return "unserved"
        lasting = self.blocked_at - self.blocked_since >= PRESSURE_SECONDS
        if not lasting or now - self.blocked_at >= RELIEF_SECONDS:
            return None
        return "pressure" if now - self.unclaimed_at < RELIEF_SECONDS else "window"


class _Handlers:
    def __init__(self) -> None:
        self.fault: HandlerFault | None = None  # it keeps its first error, so the status is stable
        self._counts = deque([(-math.inf, 0, 0)])  # when; and the requests and errors until then
        self._hang: HandlerFault | None = None
        self._hung_at = -math.inf

    def observe(self, figures: Figures, now: float, latest: HandlerFault | None) -> None:
        counts, totals = self._counts, figures.requests
        counts.append((now, totals.requests - totals.cancelled, totals.errors))
        while counts[1][0] <= now - EXPIRY_SECONDS:
            counts.popleft()
        if latest and latest.is_hung and latest is not self._hang:
            self._hang, self._hung_at = latest, now
        requests, errors = counts[-1][1] - counts[0][1], counts[-1][2] - counts[0][2]
        if now - self._hung_at < EXPIRY_SECONDS:
            self.fault = self._hang
        elif errors < FEWEST_ERRORS or 2 * errors < requests:
            self.fault = None
        elif self.fault is None or self.fault.is_hung:
            self.fault = latest


class Health:
    def __init__(self, now: float) -> None:
        self.back_pressure: dict[str, BackPressure] = {}  # by receiving stage
        self.oversize: dict[str, int] = {}
        self.idle = False
        self._handlers = _Handlers()
        self._edges: dict[str, _Edge] = {}
        self._deliveries = 0
        self._active_at = now

    @property
    def handler_fault(self) -> HandlerFault | None:
        return self._handlers.fault

    @property
    def problems(self) -> object:
        """It changes when the operator is to be told."""
        return self.back_pressure, self.oversize, self.handler_fault

    def observe(self, figures: Figures, now: float, fault: HandlerFault | None = None) -> None:
        """`fault` is the latest that a program has reported."""
        self._handlers.observe(figures, now, fault)
        self.back_pressure, largest, self.oversize = {}, self.oversize, {}
        for stage, edge in figures.outbound.items():
            if cause := self._edges.setdefault(stage, _Edge(EdgeFigures(0))).observe(edge, now):
                self.back_pressure[stage] = cause
            if cause == "size":
                self.oversize[stage] = max(edge.oversize, largest.get(stage, 0))
        ends = *figures.outbound.values(), *figures.inbound.values()
        deliveries = sum(edge.delivered for edge in ends)
        if figures.load or figures.unsent or deliveries != self._deliveries:
            self._deliveries, self._active_at = deliveries, now
        self.idle = now - self._active_at >= IDLE_SECONDS
