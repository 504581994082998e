"""Tensors from `empty` in an engine's pool on the host. `core.views` keeps them as they were put.

The engine reads a mapping that stays shared. The program has a mapping of its own for each tensor.
"""

from __future__ import annotations

import os
import threading
import weakref

from stagewire.codec.buffers import Buffer
from stagewire.core.onesided.arena import Allocation
from stagewire.core.views import EmptyView, Pin, ViewIndex
from stagewire.shared.pages import MappedPages

_remapping = threading.RLock()  # held to make or protect a view, and across a fork


class Empties:
    """Those of one edge."""

    def __init__(self, descriptor: int, stage: str) -> None:
        self._descriptor, self._stage = descriptor, stage
        self._views = ViewIndex()
        with _remapping:
            _all.add(self)

    def lend(self, allocation: Allocation) -> memoryview:
        """It is given back when neither the program nor a payload uses it."""
        arena, start, size = allocation
        pin = Pin(token=start)
        weakref.finalize(pin, allocation.give_back).atexit = False
        pages = MappedPages(self._descriptor, start, start + size, shared=True, populate=True)
        view = EmptyView(pin, start, size, self._stage, pages, arena.memory.address)
        memory = pages.view(start, size)
        vars(memory.obj)["empties"] = self  # for forks after the engine has stopped
        with _remapping:
            return self._views.add(view, memory)

    def publish(self, buffers: list[Buffer], *, protect: bool) -> list[tuple[int, Pin] | None]:
        """For each buffer that can be sent from the pool: its offset, and what keeps it there."""
        with _remapping:
            return [_publish(self._views, buffer, protect) for buffer in buffers]

    def before_fork(self) -> None:
        """A child's tensors must not change when this process reuses its pool."""
        for view in self._views:
            if view.pin and isinstance(view, EmptyView):
                view.leave_pool()
            if view.pin:
                _inherited.add(view.pin)


def _publish(index: ViewIndex, buffer: Buffer, protect: bool) -> tuple[int, Pin] | None:
    view, start = index.find(buffer.address or 0, buffer.size)
    pin = view.pin if view else None
    if view and pin and view.publish(start, start + buffer.size, protect=protect):
        return start, pin
    return None


_all: weakref.WeakSet[Empties] = weakref.WeakSet()
_inherited: set[Pin] = set()  # of tensors that the kernel could not copy out; never reused


def _before_fork() -> None:
    _remapping.acquire()
    for empties in list(_all):
        empties.before_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_remapping.release, after_in_child=_remapping.release
)
