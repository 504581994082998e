"""A process's mapping of the pool, and the locks by which it holds parts of it."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stagewire.codec.buffers import address_of
from stagewire.pool.records import Slot
from stagewire.pool.tokens import Hold
from stagewire.pool.watches import counters, stirs
from stagewire.protocol.local import Loan, Span
from stagewire.shared.bell import Bell
from stagewire.shared.locks import Locks
from stagewire.shared.poolfile import map_pool, pool_id

_RECORD = Hold.RECORD  # looking up an enum's member costs as much as a call


class Interrupted(Exception):
    """The call had no effect and can be made again: the agent restarted, or revoked a loan."""


class _View(NamedTuple):
    offset: int
    size: int
    bound_for: str | None  # the receiving stage, for a tensor from `empty`


class Mapping:
    """Lives for as long as a wire or a tensor uses it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._map = map_pool(folder)
        self.id = pool_id(self._map)
        self.memory = memoryview(self._map)
        self.address = address_of(self.memory)
        self._window_type = ctypes.c_ubyte * len(self._map)
        self._locks = Locks(folder)
        self.ring = Bell(folder).ring
        self.watches, self.stirs = counters(self.memory), stirs(self.memory)
        self._views: dict[int, _View] = {}
        self._has_buffers = False
        self._child_locks: tuple[Locks, list[int]] | None = None

    @classmethod
    def open(cls, folder: Path, id_: bytes) -> Mapping:
        mapping = _mappings.get(id_) or cls(folder)
        if mapping.id != id_:
            raise Interrupted
        return _mappings.setdefault(id_, mapping)

    def hold(self, token: int, at: int) -> Slot | None:
        """A lent record, which the agent will not touch until `let_go`. None if it was revoked."""
        # We lock and then look; the agent revokes and then looks. One of us sees the other.
        self._locks.acquire(token, _RECORD)
        slot = Slot(self.memory, at)
        return slot if slot.is_lent(token) else None

    def let_go(self, token: int, quietly: bool = False) -> None:
        self._locks.release(token, _RECORD)
        if not quietly:
            self.ring(token)

    @contextmanager
    def borrow(self, loan: Loan) -> Iterator[Slot]:
        try:
            if (slot := self.hold(loan.token, loan.slot)) is None:
                raise Interrupted
            yield slot
        finally:
            self.let_go(loan.token)

    def keep(self, loan: Loan, bound_for: str | None = None) -> memoryview:
        """A borrowed record's bytes, held until nothing refers to them any more."""
        window = self._window_type.from_buffer(self._map)  # every view of it keeps it alive
        weakref.finalize(window, self._drop_view, loan.token).atexit = False
        self._has_buffers |= bound_for is not None
        self._views[loan.token] = _View(loan.offset, loan.size, bound_for)
        self._locks.acquire(loan.token, Hold.VIEW)
        return memoryview(window).cast("B")[loan.offset : loan.offset + loan.size]

    def locator(self, stage: str, received_too: bool) -> Callable[[int, int], Span | None] | None:
        if received_too:
            return partial(self._locate, (stage, None))
        return partial(self._locate, (stage,)) if self._has_buffers else None

    def _locate(self, bound_for: tuple[str | None, ...], address: int, size: int) -> Span | None:
        """Where these bytes lie in a view of one of these kinds, if they do."""
        offset = address - self.address
        if 0 <= offset < len(self.memory):
            for token, view in self._views.copy().items():
                inside = view.offset <= offset and offset + size <= view.offset + view.size
                if inside and view.bound_for in bound_for:
                    return Span(token, offset, size)
        return None

    def _drop_view(self, token: int) -> None:
        self._views.pop(token, None)
        self._locks.release(token, Hold.VIEW)
        self.ring(token)

    # A forked child inherits the parent's tensors, and would share its locks. It gets locks of its
    # own, taken before the fork, so the memory stays until both processes have let go.

    def before_fork(self) -> None:
        locks, tokens = Locks(self._folder), list(self._views)
        for token in tokens:
            locks.acquire(token, Hold.VIEW)
        self._child_locks = locks, tokens

    def after_fork_in_parent(self) -> None:
        self._child_locks = None

    def after_fork_in_child(self) -> None:
        self._locks, tokens = self._child_locks or (Locks(self._folder), [])
        self._child_locks = None
        for token in tokens:
            if token not in self._views:
                self._drop_view(token)
        for token in self._views.keys() - tokens:  # another thread's, made during the fork
            self._locks.acquire(token, Hold.VIEW)


_mappings: weakref.WeakValueDictionary[bytes, Mapping] = weakref.WeakValueDictionary()


def _each_mapping(method: Callable[[Mapping], None]) -> None:
    for mapping in list(_mappings.values()):
        with suppress(FileNotFoundError):  # the pod is gone, and no agent will reuse its pool
            method(mapping)


os.register_at_fork(
    before=lambda: _each_mapping(Mapping.before_fork),
    after_in_parent=lambda: _each_mapping(Mapping.after_fork_in_parent),
    after_in_child=lambda: _each_mapping(Mapping.after_fork_in_child),
)
