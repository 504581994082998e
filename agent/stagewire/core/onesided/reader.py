"""Reading from peers, and what becomes of the memory of a read that fails.

No engine can cancel a read. After one has failed, its bytes may still arrive at any time: when a
suspended peer resumes, say. So no length of waiting makes its target safe to reuse. There are two
ways to get the budget back, and each waits until the memory is needed:

    RestartingReader  stops the engine, reuses the target, and starts another engine
    ReplacingReader   never reuses the target, and allocates as much fresh memory
"""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from stagewire.core.onesided.arena import GRAIN, Allocation, Arena
from stagewire.devices.memory import Memory
from stagewire.engines.one_sided import Copy, Engine
from stagewire.errors import EngineUnavailable
from stagewire.units import format_size, round_up

log = logging.getLogger(__name__)

# The targets of failed reads. This keeps their memory allocated after their context has stopped.
_quarantined: set[Allocation] = set()


class Reader(Protocol):
    loses_memory: bool  # the target of a failed read is never freed

    def allocate(self, arena: Arena, size: int) -> Allocation | None: ...

    def read(self, peer: str, copies: Sequence[Copy], target: Allocation) -> None:
        """The copies all go into `target`. If this raises, the caller no longer owns that."""

    def stop(self) -> None: ...


@dataclass(eq=False)
class _Generation:
    """One engine, from its start until it has stopped."""

    engine: Engine
    reads: int = 0  # in progress
    failed: list[Allocation] = field(default_factory=list)


class RestartingReader:
    """A restart changes an engine's address, so its engines are not the one that peers read."""

    loses_memory = False

    def __init__(self, start: Callable[[], Engine]) -> None:
        self._start = start
        self._lock = threading.Lock()
        self._current: _Generation | None = None  # an earlier one stops when its reads return

    def allocate(self, arena: Arena, size: int) -> Allocation | None:
        if allocation := arena.take(size):
            return allocation
        if (current := self._current) and any(each.arena is arena for each in current.failed):
            self._retire(current)
        return arena.take(size)

    def read(self, peer: str, copies: Sequence[Copy], target: Allocation) -> None:
        try:
            with self._lock:
                generation = self._current = self._current or _Generation(self._start())
                generation.reads += 1
        except BaseException:
            target.give_back()
            raise
        try:
            generation.engine.read(peer, copies)
        except BaseException:
            _quarantined.add(target)
            generation.failed.append(target)
            raise
        finally:
            with self._lock:
                generation.reads -= 1
                was_last = generation is not self._current and not generation.reads
            if was_last:
                _stop(generation)

    def stop(self) -> None:
        if current := self._current:
            self._retire(current)

    def _retire(self, generation: _Generation) -> None:
        with self._lock:
            if generation is not self._current:
                return
            self._current, is_idle = None, not generation.reads
        if is_idle:
            _stop(generation)


def _stop(generation: _Generation) -> None:
    generation.engine.stop()
    for target in generation.failed:
        _quarantined.remove(target)
        target.give_back()


class ReplacingReader:
    """For an engine that may write even after it has been stopped."""

    loses_memory = True

    def __init__(self, engine: Callable[[], Engine], open_memory: Callable[[int], Memory]) -> None:
        self._engine, self._open_memory = engine, open_memory
        self._lock = threading.Lock()
        self._lost: Counter[Arena] = Counter()  # the bytes that have yet to be replaced
        self._replaces: dict[
            Arena, Arena
        ] = {}  # each arena of fresh memory, and the one it adds to

    def allocate(self, arena: Arena, size: int) -> Allocation | None:
        with self._lock:
            for each in arena, *(new for new, old in self._replaces.items() if old is arena):
                if allocation := each.take(size):
                    return allocation
            fresh = self._replace(arena) if size <= self._lost[arena] else None
            return fresh.take(size) if fresh else None

    def read(self, peer: str, copies: Sequence[Copy], target: Allocation) -> None:
        try:
            engine = self._engine()
        except BaseException:
            target.give_back()
            raise
        try:
            engine.read(peer, copies)
        except BaseException:
            _quarantined.add(target)
            with self._lock:
                arena = self._replaces.get(target.arena, target.arena)
                self._lost[arena] += round_up(target.size, GRAIN)
            raise

    def stop(self) -> None:
        """Its engine is the one that peers read, which the context stops."""

    def _replace(self, arena: Arena) -> Arena | None:
        size = self._lost[arena]
        try:
            memory = self._open_memory(size)
            self._engine().register(memory.address, size)
        except EngineUnavailable as error:
            log.warning(
                "failed reads have taken %s of the pool until this program restarts: %s",
                format_size(size),
                error,
            )
            return None
        fresh = Arena(memory, 0, size)
        self._replaces[fresh], self._lost[arena] = arena, 0
        return fresh
