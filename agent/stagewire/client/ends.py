"""One wire's connections to the agent, and its end of each edge."""

from __future__ import annotations

from pathlib import Path

from stagewire.client.arguments import stage_name
from stagewire.client.connection import Connections
from stagewire.client.receiving import Inlet
from stagewire.client.sending import Outlet
from stagewire.protocol.local import Load, Noted


class Ends:
    def __init__(self, socket: Path, rank: int) -> None:
        self.socket, self._rank = socket, rank
        self.connections = Connections(socket)
        # The agent forgets a load with its connection, so no other call may use and drop that one.
        self._for_loads = Connections(socket)
        self._outlets: dict[str, Outlet] = {}
        self._inlets: dict[str, Inlet] = {}

    def outlet(self, stage: str) -> Outlet:
        if type(stage) is str and (known := self._outlets.get(stage)):
            return known
        stage = stage_name(stage)
        return self._outlets.setdefault(stage, Outlet(self.connections, stage, self._rank))

    def inlet(self, stage: str) -> Inlet:
        if type(stage) is str and (known := self._inlets.get(stage)):
            return known
        stage = stage_name(stage)
        return self._inlets.setdefault(stage, Inlet(self.connections, stage, self._rank))

    def report(self, load: Load, timeout: float) -> None:
        self._for_loads.call(timeout, lambda on: on.expect(load, Noted))

    def close(self) -> None:
        self.connections.close()
        self._for_loads.close()
        self._outlets.clear()
        self._inlets.clear()
