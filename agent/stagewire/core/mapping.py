"""A process's mapping of the pool, and the locks and marks by which it holds parts of it."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stagewire.codec.buffers import address_of
from stagewire.core.presence import new_token
from stagewire.core.views import EmptyView, InboundPages, Pin, ReceivedView, ViewIndex
from stagewire.pool.layout import FUTEX_AT
from stagewire.pool.records import HOLDER_LIMIT, Slot
from stagewire.pool.tokens import PRESENCE, RECORD, VIEW
from stagewire.pool.watches import Watches
from stagewire.protocol.local import Lease, Span
from stagewire.shared.doorbell import Doorbell
from stagewire.shared.futex import Futex
from stagewire.shared.locks import Locks
from stagewire.shared.pages import MappedPages
from stagewire.shared.poolfile import POOL_NAME, map_pool, pool_id

_remapping = threading.RLock()  # held to make or protect a view, and across a fork


class Mapping:
    """Lives for as long as a wire or a tensor uses it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._map = map_pool(folder)
        self.id = pool_id(self._map)
        self.memory = memoryview(self._map)
        self.address = address_of(self.memory)
        self.watches = Watches(self.memory)
        self.futex = Futex(self.memory[FUTEX_AT:])
        self.ring = Doorbell(folder).ring
        self.has_buffers = False  # whether `empty` has been called
        # Not the one with the locks, which a child's inherited mapping would keep from ending.
        self._descriptor = os.open(folder / POOL_NAME, os.O_RDWR)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._locks = Locks(folder)
        self._become_holder()
        self._inbound: InboundPages | None = None
        self._views = ViewIndex()
        # By token, the records that it views. One from before a fork has a lock, and so no slot.
        self._viewed: dict[int, Slot | None] = {}
        self._child_locks: tuple[Locks, list[int]] | None = None

    @staticmethod
    def known(id_: bytes) -> Mapping | None:
        return _mappings.get(id_)

    @classmethod
    def open(cls, folder: Path, id_: bytes) -> Mapping:
        mapping = _mappings.get(id_) or cls(folder)
        if mapping.id != id_:
            raise ConnectionError("its pool has been replaced")
        return _mappings.setdefault(id_, mapping)

    def show_presence(self, token: int) -> None:
        self._locks.acquire(token, PRESENCE)

    def end_presence(self, token: int) -> None:
        self._locks.release(token, PRESENCE)

    def lock(self, token: int, at: int) -> Slot | None:
        """A leased record, which the agent leaves alone until `unlock`. None if it was revoked."""
        # We lock and then look; the agent revokes and then looks. One of us sees the other.
        self._locks.acquire(token, RECORD)
        slot = Slot(self.memory, at)
        return slot if slot.is_leased(token) else None

    def unlock(self, token: int, ring: bool = True) -> None:
        self._locks.release(token, RECORD)
        if ring:
            self.ring(token)

    def keep(self, lease: Lease, slot: Slot) -> memoryview:
        """A locked payload's bytes, held until nothing refers to them any more."""
        with _remapping:
            if self._inbound is None or not self._inbound.is_shared:
                self._inbound = InboundPages(self._descriptor, len(self.memory))
            view = ReceivedView(self._pin(lease.token, slot), lease, self._inbound, self.address)
            return self._views.add(view, self._inbound.pages.view(lease.offset, lease.size))

    def keep_zeroed(self, lease: Lease, slot: Slot, bound_for: str) -> memoryview:
        """The same for `empty`, with nothing left of the payloads that lay there before."""
        start, size = lease.offset, lease.size
        ctypes.memset(self.address + start, 0, size)
        pages = MappedPages(self._descriptor, start, start + size, shared=True, populate=True)
        with _remapping:
            self.has_buffers, pin = True, self._pin(lease.token, slot)
            view = EmptyView(pin, start, size, bound_for, pages, self.address)
            return self._views.add(view, pages.view(start, size))

    def locator(self, stage: str, *, in_place: bool) -> Callable[[int, int], Span | None]:
        """Finds the bytes that can be sent from where they lie. They stay while it lives."""
        kinds = (stage, None) if in_place else (stage,)
        pins: list[Pin] = []

        def locate(address: int, size: int) -> Span | None:
            with _remapping:
                view, start = self._views.find(address, size)
                if view is None or view.bound_for not in kinds or (pin := view.pin) is None:
                    return None
                if not view.publish(start, start + size, protect=not in_place):
                    return None
            pins.append(pin)
            return Span(pin.token, start, size)

        return locate

    def _become_holder(self) -> None:
        self.holder = new_token(HOLDER_LIMIT)  # the presence with which it marks records
        self._locks.acquire(self.holder, PRESENCE)
        self._pid = os.getpid()

    def _pin(self, token: int, slot: Slot) -> Pin:
        pin = Pin(token)
        weakref.finalize(pin, self._unpin, token).atexit = False
        self._viewed[token] = slot
        slot.holder, slot.is_viewed = self.holder, True
        return pin

    def _unpin(self, token: int) -> None:
        slot = self._viewed.pop(token, None)
        if slot and self._pid == os.getpid():  # a child can get here before it has been reset
            slot.is_viewed = False
        else:
            self._locks.release(token, VIEW)
        self.ring(token)

    # A forked child inherits the parent's tensors, which turn copy-on-write for both. A record has
    # only one mark, so the child holds them by locks of its own. Those are taken before the fork,
    # so the memory stays until both processes have let go.

    def before_fork(self) -> None:
        for view in self._views:
            view.protect_all()
        locks, tokens = Locks(self._folder), list(self._viewed)
        for token in tokens:
            locks.acquire(token, VIEW)
        self._child_locks = locks, tokens

    def after_fork_in_parent(self) -> None:
        self._child_locks = None

    def after_fork_in_child(self) -> None:
        self._viewed, self.holder = dict.fromkeys(self._viewed), 0
        self._locks.close()  # or it would keep its parent seeming alive
        self._locks, tokens = self._child_locks or (Locks(self._folder), [])
        self._child_locks = None
        self._become_holder()
        for token in tokens:
            if token not in self._viewed:
                self._unpin(token)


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
