"""One process's engines of one kind, with the pool that they have registered.

    pool  room for each outbound edge | spare | seals | room for each inbound edge

An engine starts with the first large payload, so a process that moves none pays nothing. The
context lasts as long as the process, as peers may be reading, unless it is stopped.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from stagewire.core.onesided.arena import GRAIN, Arena
from stagewire.core.onesided.reader import Reader, ReplacingReader, RestartingReader
from stagewire.core.presence import Presence, new_token
from stagewire.devices.memory import open_memory
from stagewire.engines import one_sided
from stagewire.errors import EngineUnavailable
from stagewire.pool.layout import EdgeEnd
from stagewire.protocol.local import Welcome
from stagewire.units import KiB, MiB, round_up

PIECE_SIZE = 4 * MiB
_SPARE, _SEALS = 4 * PIECE_SIZE, 1 * MiB
_RETRY_SECONDS = 5.0  # each try allocates or registers the whole pool, and callers may be polling


def budget_of(end: EdgeEnd, ranks: int) -> int:
    return end.engine_budget // ranks


def room_for(end: EdgeEnd, ranks: int) -> int:
    """The budget, and on top what alignment and seals take."""
    budget = budget_of(end, ranks)
    return round_up(budget + budget // 64 + 64 * KiB, GRAIN)


class EngineContext:
    def __init__(self, folder: Path, welcome: Welcome, kind: str, rank: int) -> None:
        self.kind, self.welcome = kind, welcome
        self._module = one_sided.load(kind, {end.engine for end in welcome.edges})
        ends = [end for end in welcome.edges if end.engine == kind]
        sizes = {end: room_for(end, welcome.place.ranks) for end in ends}
        outbound = sum(size for end, size in sizes.items() if end.role == "sender")
        self.size, setup = sum(sizes.values()) + _SPARE + _SEALS, welcome.engines
        self.memory = memory = open_memory(setup.device, rank, self.size, mappable=outbound)
        self.spare = Arena(memory, outbound, _SPARE)  # for payloads on their way to private memory
        self.seals = Arena(memory, outbound + _SPARE, _SEALS)  # for reading peers' seals into
        self.arenas: dict[EdgeEnd, Arena] = {}
        free = {"sender": 0, "receiver": outbound + _SPARE + _SEALS}
        for end, size in sizes.items():
            self.arenas[end] = Arena(memory, free[end.role], size)
            free[end.role] += size
        port = setup.ports[rank] if 0 <= rank < len(setup.ports) else 0
        self._site = one_sided.EngineConfig(
            welcome.address[0],
            port,
            setup.protocol,
            memory.device,
            setup.nics,
            memory.address,
            self.size,
        )
        self.reader: Reader = (
            RestartingReader(self._start_reader)
            if self._module.stop_ends_writes(self._site)
            else ReplacingReader(lambda: self.server, partial(open_memory, setup.device, rank))
        )
        self.presence = Presence(folder, new_token())
        self.before_stop: list[Callable[[], object]] = []  # while peers can still read
        self.at_stop: list[Callable[[], object]] = []
        self._server: one_sided.Engine | None = None
        self._stopped = False

    @property
    def server(self) -> one_sided.Engine:
        """The engine from which peers read. Raises EngineUnavailable."""
        if server := self._server:
            return server
        with _starting():
            self._server = self._server or self._start_engine(self._site)
            return self._server

    @property
    def server_name(self) -> str | None:
        """None until that has started."""
        return self._server.name if self._server else None

    def start_server(self) -> str:
        return self.server.name

    @classmethod
    def of(cls, folder: Path, welcome: Welcome, kind: str, rank: int) -> EngineContext:
        """Raises EngineUnavailable."""
        name = os.getpid(), welcome.pool_id, kind, rank  # an engine's threads do not survive a fork
        with _starting():
            if name not in _contexts:
                with _backing_off(name):
                    _contexts[name] = cls(folder, welcome, kind, rank)
            return _contexts[name]

    @staticmethod
    def stop_all(pool_id: bytes) -> None:
        """Those of one agent's edges. They drain first, and received tensors stay valid."""
        with _starting():
            own = [name for name in _contexts if name[:2] == (os.getpid(), pool_id)]
            contexts = [_contexts.pop(name) for name in own]
        for context in contexts:
            context._stop()

    def _stop(self) -> None:
        while self.before_stop:
            self.before_stop.pop()()
        with _starting():
            server, self._server, self._stopped = self._server, None, True
        self.presence.leave()
        self.reader.stop()
        while self.at_stop:
            self.at_stop.pop()()
        if server:
            server.stop()

    def _start_reader(self) -> one_sided.Engine:
        with _starting():
            return self._start_engine(self._site._replace(port=0))

    def _start_engine(self, site: one_sided.EngineConfig) -> one_sided.Engine:
        if self._stopped:
            raise EngineUnavailable("the engine has been stopped")
        with _backing_off(self.presence.token):
            return self._module.start(site)


_contexts: dict[tuple[int, bytes, str, int], EngineContext] = {}
_failures: dict[object, tuple[str, float]] = {}
_locks: dict[int, threading.Lock] = {}


def _starting() -> threading.Lock:
    """A forked child has its own, as its parent's may have been held."""
    return _locks.setdefault(os.getpid(), threading.Lock())


@contextlib.contextmanager
def _backing_off(name: object) -> Iterator[None]:
    """For a while after a start has failed, raises the same error without trying again."""
    reason, until = _failures.get(name, ("", 0.0))
    if time.monotonic() < until:
        raise EngineUnavailable(reason)
    try:
        yield
    except EngineUnavailable as error:
        _failures[name] = str(error), time.monotonic() + _RETRY_SECONDS
        raise
