"""One process's engine of one kind, with the pool that it has registered.

    pool  spare | seals | room for each end of an edge that has this engine

It starts with the first large payload, so a process that moves none pays nothing, and it lasts as
long as the process, as peers may be reading, unless it is stopped.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from stagewire.client.onesided.room import GRAIN, Room
from stagewire.client.presence import Presence, new_token
from stagewire.devices.memory import open_memory
from stagewire.engines import one_sided
from stagewire.errors import EngineUnavailable
from stagewire.pool.layout import EdgeEnd
from stagewire.protocol.local import Welcome
from stagewire.units import KiB, MiB, round_up

PIECE_SIZE = 4 * MiB
_SPARE, _SEALS = 4 * PIECE_SIZE, 1 * MiB
_RETRY_SECONDS = 5.0  # each try allocates the whole pool, and callers may be polling


def budget_of(end: EdgeEnd, ranks: int) -> int:
    return end.engine_budget // ranks


def room_for(end: EdgeEnd, ranks: int) -> int:
    """The budget, and on top what alignment and seals take."""
    budget = budget_of(end, ranks)
    return round_up(budget + budget // 64 + 64 * KiB, GRAIN)


class Station:
    def __init__(self, folder: Path, welcome: Welcome, kind: str, rank: int) -> None:
        self.kind, self.welcome = kind, welcome
        self.spare = Room(0, _SPARE)  # for payloads on their way to private memory
        self.seals = Room(_SPARE, _SEALS)  # for reading peers' seals into
        self.rooms: dict[EdgeEnd, Room] = {}
        size = _SPARE + _SEALS
        for end in (end for end in welcome.edges if end.engine == kind):
            self.rooms[end] = Room(size, room_for(end, welcome.place.ranks))
            size += self.rooms[end].size
        setup = welcome.engines
        self.memory = memory = open_memory(setup.device, rank, size)
        self.size = size
        port = setup.ports[rank] if 0 <= rank < len(setup.ports) else 0
        site = one_sided.Site(
            welcome.address[0],
            port,
            setup.protocol,
            memory.device,
            setup.nics,
            memory.address,
            size,
        )
        self.engine = one_sided.start(kind, site, {end.engine for end in welcome.edges})
        self.presence = Presence(folder, new_token())
        self.at_stop: list[Callable[[], object]] = []

    @classmethod
    def of(cls, folder: Path, welcome: Welcome, kind: str, rank: int) -> Station:
        """Raises EngineUnavailable."""
        name = os.getpid(), welcome.pool_id, kind, rank  # an engine's threads do not survive a fork
        with _starting.setdefault(os.getpid(), threading.Lock()):
            reason, until = _failures.get(name, ("", 0.0))
            if time.monotonic() < until:
                raise EngineUnavailable(reason)
            try:
                _stations[name] = _stations.get(name) or cls(folder, welcome, kind, rank)
            except EngineUnavailable as error:
                _failures[name] = str(error), time.monotonic() + _RETRY_SECONDS
                raise
            return _stations[name]

    @staticmethod
    def stop_all(pool_id: bytes) -> None:
        """Those of one agent's edges. What they hold is lost; received tensors stay valid."""
        with _starting.setdefault(os.getpid(), threading.Lock()):
            own = [name for name, each in _stations.items() if each.welcome.pool_id == pool_id]
            stations = [_stations.pop(name) for name in own]
        for station in stations:
            station.presence.leave()
            station.engine = one_sided.Stopped(station.engine.name)  # before its memory goes
            while station.at_stop:
                station.at_stop.pop()()


_stations: dict[object, Station] = {}
_failures: dict[object, tuple[str, float]] = {}
_starting: dict[int, threading.Lock] = {}
