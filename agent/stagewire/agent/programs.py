"""What an agent knows of its pod's programs, from which the operator judges their readiness."""

import time
from collections.abc import Callable

from stagewire.ledger.leases import Leases
from stagewire.protocol.local import Load

_RECONNECT_SECONDS = 3.0  # a program that has had no wire for this long has ended


class Programs:
    def __init__(self, leases: Leases, changed: Callable[[], None]) -> None:
        self.connections: set[object] = set()
        self.asking_since = 0.0  # these four as in a Report
        self.refused_protocol = 0
        self.requests_from: set[str] = set()
        self.results_from: set[str] = set()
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
        if not (requests <= self.requests_from and results <= self.results_from):
            self.requests_from |= requests
            self.results_from |= results
            self._changed()

    def tick(self) -> None:
        if self._takers:
            self._taker_seen_at = time.monotonic()
            self._takers = set(filter(self._leases.is_alive, self._takers))
        elif self.asking_since and time.monotonic() >= self._taker_seen_at + _RECONNECT_SECONDS:
            self.asking_since = 0.0
            self._changed()
