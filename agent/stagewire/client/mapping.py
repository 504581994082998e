"""A process's mapping of the pool, and the locks by which it holds parts of it."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stagewire.client.views import EmptyView, Inbound, Lease, ReceivedView, View, ViewIndex
from stagewire.codec.buffers import address_of
from stagewire.pool.records import Slot
from stagewire.pool.tokens import Hold
from stagewire.pool.watches import counters, stirs
from stagewire.protocol.local import Loan, Span
from stagewire.shared.bell import Bell
from stagewire.shared.locks import Locks
from stagewire.shared.pages import Pages
from stagewire.shared.poolfile import POOL_NAME, map_pool, pool_id

_RECORD = Hold.RECORD  # looking up an enum's member costs as much as a call
_remapping = threading.RLock()  # held to make or protect a view, and across a fork


class Interrupted(Exception):
    """The call had no effect and can be made again: the agent restarted, or revoked a loan."""


class Mapping:
    """Lives for as long as a wire or a tensor uses it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._map = map_pool(folder)
        self.id = pool_id(self._map)
        self.memory = memoryview(self._map)
        self.address = address_of(self.memory)
        # Not the one with the locks, which a child's inherited mapping would keep from ending.
        self._descriptor = os.open(folder / POOL_NAME, os.O_RDWR)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._locks = Locks(folder)
        self.ring = Bell(folder).ring
        self.watches, self.stirs = counters(self.memory), stirs(self.memory)
        self._inbound: Inbound | None = None
        self._views: set[View] = set()
        self._leased: set[int] = set()  # tokens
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

    def keep(self, loan: Loan) -> memoryview:
        """A received payload's bytes, held until nothing refers to them any more."""
        with _remapping:
            if self._inbound is None or not self._inbound.is_shared:
                self._inbound = Inbound(self._descriptor, len(self.memory))
            view = ReceivedView(self._lease(loan.token), loan, self._inbound, self.address)
            return self._track(view, self._inbound.pages.view(loan.offset, loan.size))

    def keep_zeroed(self, loan: Loan, bound_for: str) -> memoryview:
        """The same for `empty`, with nothing left of the payloads that lay there before."""
        start, size = loan.offset, loan.size
        ctypes.memset(self.address + start, 0, size)
        pages = Pages(self._descriptor, start, start + size, shared=True, populate=True)
        with _remapping:
            self._has_buffers = True
            view = EmptyView(self._lease(loan.token), start, size, bound_for, pages, self.address)
            return self._track(view, pages.view(start, size))

    def locator(self, stage: str, *, in_place: bool) -> Callable[[int, int], Span | None] | None:
        """Finds the bytes that can be sent from where they lie. They stay while it lives."""
        if not (in_place or self._has_buffers):
            return None
        kinds = (stage, None) if in_place else (stage,)
        index = ViewIndex(view for view in self._views.copy() if view.bound_for in kinds)
        leases: list[Lease] = []

        def locate(address: int, size: int) -> Span | None:
            if found := index.find(address, size):
                view, start = found
                with _remapping:
                    lease = view.lease
                    if lease and view.publish(start, start + size, protect=not in_place):
                        leases.append(lease)
                        return Span(lease.token, start, size)
            return None

        return locate

    def _track(self, view: View, memory: memoryview) -> memoryview:
        self._views.add(view)
        weakref.finalize(memory.obj, self._views.discard, view).atexit = False
        return memory

    def _lease(self, token: int) -> Lease:
        lease = Lease(token)
        weakref.finalize(lease, self._end_lease, token).atexit = False
        self._leased.add(token)
        self._locks.acquire(token, Hold.VIEW)
        return lease

    def _end_lease(self, token: int) -> None:
        self._leased.discard(token)
        self._locks.release(token, Hold.VIEW)
        self.ring(token)

    # A forked child inherits the parent's tensors, which turn copy-on-write for both. It would also
    # share the parent's locks. It gets locks of its own, taken before the fork, so the memory stays
    # until both processes have let go.

    def before_fork(self) -> None:
        for view in self._views.copy():
            view.protect_all()
        locks, tokens = Locks(self._folder), list(self._leased)
        for token in tokens:
            locks.acquire(token, Hold.VIEW)
        self._child_locks = locks, tokens

    def after_fork_in_parent(self) -> None:
        self._child_locks = None

    def after_fork_in_child(self) -> None:
        self._locks, tokens = self._child_locks or (Locks(self._folder), [])
        self._child_locks = None
        for token in tokens:
            if token not in self._leased:
                self._end_lease(token)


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
os.register_at_fork(  # the last to be registered is the first to run before a fork
    before=_remapping.acquire, after_in_parent=_remapping.release, after_in_child=_remapping.release
)
