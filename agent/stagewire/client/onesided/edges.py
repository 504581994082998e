"""Whether an end of an edge has an engine, and its part of the station once one is needed."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from stagewire.client import forks
from stagewire.client.connection import Connections
from stagewire.pool.layout import EdgeEnd

if TYPE_CHECKING:
    from stagewire.client.onesided.exports import Exports
    from stagewire.client.onesided.imports import Imports
    from stagewire.client.onesided.station import Station


class EngineEnd:
    """Its parts load late, as most programs never need them."""

    def __init__(self, connections: Connections, end: EdgeEnd, rank: int) -> None:
        self.kind, self.rank = end.engine, rank
        self.device = connections.welcome.engines.device
        self._connections, self._end = connections, end
        forks.registered.add(self)

    @classmethod
    def find(cls, connections: Connections, role: str, stage: str, rank: int) -> EngineEnd | None:
        ends = (end for end in connections.welcome.edges if (end.role, end.stage) == (role, stage))
        return next((cls(connections, end, rank) for end in ends if end.engine), None)

    @property
    def station(self) -> Station:
        from stagewire.client.onesided.station import Station

        connections = self._connections
        return Station.of(connections.path.parent, connections.welcome, self.kind, self.rank)

    @cached_property
    def exports(self) -> Exports:
        from stagewire.client.onesided.exports import Exports

        return Exports.of(self.station, self._end, self._connections.path)

    @cached_property
    def imports(self) -> Imports:
        from stagewire.client.onesided.imports import Imports

        return Imports(self.station, self._end)

    def forget_parent(self) -> None:
        vars(self).pop("exports", None)
        vars(self).pop("imports", None)
