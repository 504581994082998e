"""The events that a wire receives from its agent, and the notices that it sends without waiting.

Both go through the progress thread's connection, so neither can block a caller.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import weakref
from collections import deque
from concurrent.futures import Future

from msgspec.structs import replace

from stagewire.core.driver import Driver
from stagewire.core.session import Session
from stagewire.errors import AgentUnavailable, StagewireError
from stagewire.protocol import local
from stagewire.protocol.local import AbortStream, Notify, PollEvents

log = logging.getLogger("stagewire")

_MOST_UNTOLD = 1 << 14
_RETRY_SECONDS = 0.25
_TOPOLOGY_SECONDS = 5.0

_Told = AbortStream | Notify | local.Relay | local.Load


class Listener:
    """Its methods run on the progress thread, and must neither block nor wait."""

    def before_snapshot(self) -> None:
        """Some events may have been missed, and a snapshot is about to be asked for."""

    async def on_events(self, io: Driver, events: local.Events) -> None: ...


class Events:
    def __init__(self, session: Session) -> None:
        self.topology = local.Topology()  # the pipeline's, once `has_topology` is done
        self._session = session
        self.after_fork()

    def after_fork(self) -> None:
        self.is_ready: Future[None] = Future()  # done after the first snapshot
        self.has_topology: Future[None] = Future()
        self._listeners: list[weakref.ref[Listener]] = []
        self._starting = threading.Lock()  # acquired once, by whoever starts it
        self._untold: deque[_Told] = deque(maxlen=_MOST_UNTOLD)
        self._aborts: deque[AbortStream] = deque(maxlen=256)  # the latest, for the next agent
        self._io: Driver | None = None

    def subscribe(self, listener: Listener) -> None:
        """Pass events to `listener`, which is held weakly."""
        self._listeners.append(weakref.ref(listener))
        self.start()

    def unsubscribe(self, listener: Listener) -> None:
        self._listeners = [each for each in self._listeners if each() is not listener]

    def start(self) -> None:
        if self._starting.acquire(blocking=False):
            from stagewire.core import event_loop  # only a program that needs asyncio loads it

            event_loop.in_background(self._session, self._listen)

    async def wait_until_ready(self, io: Driver, timeout: float) -> None:
        """After this, no event is missed, and a notice is written before `tell` returns."""
        self.start()
        await io.wait(self.is_ready, max(timeout, 1.0))
        if not self.is_ready.done() or self._session.closed.is_set():
            await io.call(local.Ping(), 0.0, local.Done)  # which says why, if the agent is away

    async def current_topology(self, io: Driver) -> local.Topology:
        """The first request can come just before the agent's first routes, so it waits a moment."""
        if not self.has_topology.done():
            self.start()
            await io.wait(self.has_topology, _TOPOLOGY_SECONDS)
        return self.topology

    def tell(self, request: _Told) -> None:
        """Send a notice without waiting. If the agent is away, it is sent on its return."""
        if isinstance(request, AbortStream):
            self._aborts.append(replace(request, unwritten=False))
        self._untold.append(request)
        self.start()
        self._tell_untold()

    def tell_later(self, request: AbortStream | Notify) -> None:
        """The same, but safe in a finalizer. It must have been started."""
        if loop := getattr(self._io, "loop", None):
            loop.call_soon_threadsafe(self.tell, request)
        else:
            self._untold.append(request)

    async def flush(self, io: Driver) -> None:
        """Send the notices that are still queued, before the wire closes."""
        with contextlib.suppress(IndexError, AgentUnavailable):
            while True:
                await io.ask(self._untold.popleft(), 0.0)

    def _tell_untold(self) -> None:
        io = self._io
        with contextlib.suppress(IndexError):
            while io and io.tell(request := self._untold.popleft()):
                pass
            if io:
                self._untold.appendleft(request)

    async def _listen(self, io: Driver) -> None:
        self._io, wants_snapshot = io, False
        while not self._session.closed.is_set():
            try:
                events = await io.ask(PollEvents(wants_snapshot), math.inf)
            except StagewireError:  # the wire is closed, or the agent has refused it
                await io.sleep(_RETRY_SECONDS)
                continue
            wants_snapshot = not isinstance(events, local.Events)
            if wants_snapshot:
                self._untold.extendleft(reversed(self._aborts.copy()))
                self._tell_untold()
            await self._dispatch(io, events if isinstance(events, local.Events) else None)
        for future in (self.is_ready, self.has_topology):
            future.cancel()

    async def _dispatch(self, io: Driver, events: local.Events | None) -> None:
        if events and events.topology is not None:
            self.topology = events.topology
            _set(self.has_topology)
        for reference in list(self._listeners):
            if (listener := reference()) is None:
                self._listeners = [each for each in self._listeners if each is not reference]
                continue
            try:
                if events:
                    await listener.on_events(io, events)
                else:
                    listener.before_snapshot()
            except Exception:
                log.exception("an event could not be handled")
        if events and events.snapshot:
            _set(self.is_ready)


def _set(future: Future[None]) -> None:
    if not future.done():
        future.set_result(None)
