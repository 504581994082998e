"""What an agent knows of its pod's programs, and passes on to the operator."""

import time
from collections.abc import Callable

from stagewire.ledger.leases import Leases
from stagewire.protocol.control import Warnings
from stagewire.protocol.local import ListServers, Load, Server, Servers, Warn

_RECONNECT_SECONDS = 3.0  # a program that has had no wire for this long has ended
_MOST_REASONS = 16


class Programs:
    def __init__(self, leases: Leases, changed: Callable[[], None]) -> None:
        self.connections: set[object] = set()
        self.asking_since = 0.0  # these nine as in a Report
        self.refused_protocol = 0
        self.requests_from: set[str] = set()
        self.results_from: set[str] = set()
        self.joins_from: set[str] = set()
        self.quorums_from: set[str] = set()
        self.has_reported_load = False
        self.warnings: dict[str, Warnings] = {}
        self.using: tuple[str, ...] | None = None
        self.servers: tuple[Server, ...] = ()  # as in the Routes
        self._leases = leases
        self._changed = changed
        self._takers: set[int] = set()  # the wires that have asked for an offer
        self._taker_seen_at = 0.0

    def connected(self, connection: object) -> None:
        self.connections.add(connection)
        if self.refused_protocol:
            self.refused_protocol = 0
            self._changed()

    def refused(self, protocol: int) -> None:
        """It counts only if no other program is connected: it may be a stray `kubectl exec`."""
        if not self.connections and protocol != self.refused_protocol:
            self.refused_protocol = protocol
            self._changed()

    def asked(self, wire: int) -> None:
        self._takers.add(wire)
        if not self.asking_since:
            self.asking_since = time.time()
            self._changed()

    def reported(self, load: Load) -> None:
        requests, results = set(load.requests_from), set(load.results_from)
        is_known = requests <= self.requests_from and results <= self.results_from
        joins, quorums = (requests if each else set() for each in (load.is_join, load.has_quorum))
        is_known &= joins <= self.joins_from and quorums <= self.quorums_from
        if not (is_known and self.has_reported_load):
            self.has_reported_load = True
            self.requests_from |= requests
            self.results_from |= results
            self.joins_from |= joins
            self.quorums_from |= quorums
            self._changed()

    def warn(self, warning: Warn) -> None:
        earlier = self.warnings.get(warning.reason)
        if earlier or len(self.warnings) < _MOST_REASONS:
            count = earlier.count + 1 if earlier else 1
            self.warnings = self.warnings | {warning.reason: Warnings(count, warning.message)}

    def list_servers(self, request: ListServers) -> Servers:
        """The router may use those in the answer before it can say so."""
        self._set_using(tuple(sorted({*request.using, *(each.uid for each in self.servers)})))
        return Servers(self.servers)

    def tick(self) -> None:
        if not self.connections:
            self._set_using(None)
        if self._takers:
            self._taker_seen_at = time.monotonic()
            self._takers = set(filter(self._leases.is_alive, self._takers))
        elif self.asking_since and time.monotonic() >= self._taker_seen_at + _RECONNECT_SECONDS:
            self.asking_since = 0.0
            self._changed()

    def _set_using(self, using: tuple[str, ...] | None) -> None:
        if using != self.using:
            self.using = using
            self._changed()
