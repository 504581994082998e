"""One wire's connections to the agent, and its end of each edge."""

from __future__ import annotations

from pathlib import Path

from stagewire.client.arguments import stage_name
from stagewire.client.connection import Connections
from stagewire.client.receiving import Inlet
from stagewire.client.sending import Outlet


class Ends:
    def __init__(self, socket: Path, rank: int) -> None:
        self.socket, self._rank = socket, rank
        self.connections = Connections(socket)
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

    def close(self) -> None:
        self.connections.close()
        self._outlets.clear()
        self._inlets.clear()
