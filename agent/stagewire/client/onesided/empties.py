"""Tensors from `empty` in an engine's pool on the host. `client.views` keeps them as they were put.

The engine reads a mapping that stays shared. The program has a mapping of its own for each tensor.
"""

from __future__ import annotations

import os
import threading
import weakref

from stagewire.client.onesided.room import Allocation
from stagewire.client.views import EmptyView, Lease, ViewIndex
from stagewire.codec.buffers import Buffer
from stagewire.shared.pages import Pages

_remapping = threading.RLock()  # held to make or protect a view, and across a fork


class Empties:
    """Those of one edge."""

    def __init__(self, descriptor: int, stage: str) -> None:
        self._descriptor, self._stage = descriptor, stage
        self._views: set[EmptyView] = set()
        with _remapping:
            _all.add(self)

    def lend(self, allocation: Allocation) -> memoryview:
        """It is given back when neither the program nor a payload uses it."""
        room, start, size = allocation
        lease = Lease(token=start)
        weakref.finalize(lease, allocation.give_back).atexit = False
        pages = Pages(self._descriptor, start, start + size, shared=True, populate=True)
        view = EmptyView(lease, start, size, self._stage, pages, room.memory.address)
        memory = pages.view(start, size)
        weakref.finalize(memory.obj, self._forget, view).atexit = False
        with _remapping:
            self._views.add(view)
        return memory

    def publish(self, buffers: list[Buffer], *, protect: bool) -> list[tuple[int, Lease] | None]:
        """For each buffer that can be sent from the pool: its offset, and what keeps it there."""
        with _remapping:
            index = ViewIndex(self._views.copy())
            return [_publish(index, buffer, protect) for buffer in buffers]

    def _forget(self, view: EmptyView) -> None:
        """As its finalizer, this keeps `self` alive for forks after the station has stopped."""
        self._views.discard(view)

    def before_fork(self) -> None:
        """A child's tensors must not change when this process reuses its pool."""
        for view in self._views.copy():
            if view.lease:
                view.leave_pool()
            if view.lease:
                _inherited.add(view.lease)


def _publish(index: ViewIndex, buffer: Buffer, protect: bool) -> tuple[int, Lease] | None:
    if buffer.address and (found := index.find(buffer.address, buffer.size)):
        view, start = found
        lease = view.lease
        if lease and view.publish(start, start + buffer.size, protect=protect):
            return start, lease
    return None


_all: weakref.WeakSet[Empties] = weakref.WeakSet()
_inherited: set[Lease] = set()  # of tensors that the kernel could not copy out; never reused


def _before_fork() -> None:
    _remapping.acquire()
    for empties in list(_all):
        empties.before_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_remapping.release, after_in_child=_remapping.release
)
