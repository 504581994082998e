"""A wire's line for what comes unasked: the progress of its streams, and what is called off.

It has a thread, which starts with the first stream and ends with the wire.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from stagewire.client import forks
from stagewire.client.arguments import DEFAULT_TIMEOUT
from stagewire.client.connection import Connection, Connections
from stagewire.client.ends import Ends
from stagewire.client.presence import Presence, new_token
from stagewire.errors import AgentUnavailable, StagewireError
from stagewire.protocol.local import Abort, Listen, News, Noted, Notice, Notify, Progress, Topology

log = logging.getLogger("stagewire")

TICK_SECONDS = 0.25
_MOST_UNTOLD = 4096


class Outgoing(Protocol):
    """A stream that this wire writes."""

    stage: str
    key: str

    @property
    def written(self) -> int: ...

    def progressed(self, progress: Progress) -> None: ...

    def refused(self, reason: str) -> None: ...

    def edge_removed(self, reason: str) -> None: ...

    def tick(self, now: float) -> None: ...

    def wind_up(self, deadline: float) -> str:
        """What is stuck, if anything."""


class Post:
    def __init__(self, ends: Ends) -> None:
        self.ends = ends
        self.on_cancel: Callable[[Notice], None] = lambda _: None  # for requests; on the thread
        self.forget_parent()
        forks.registered.add(self)

    def forget_parent(self) -> None:
        self.on_dropped: dict[str, Callable[[Notice], None]] = {}  # with its edge; by request key
        self._lock = threading.RLock()
        self._line = Connections(self.ends.socket)
        self._presence: Presence | None = None
        self._streams: weakref.WeakValueDictionary[int, Outgoing] = weakref.WeakValueDictionary()
        self._untold: deque[Abort | Notify] = deque(maxlen=_MOST_UNTOLD)
        self._aborts: deque[Abort] = deque(maxlen=256)  # the latest, for an agent that restarts
        self._known: Connection | None = None  # on which the agent has told us everything
        self._next_tick = 0.0
        self._topology = Topology()
        self._has_edges = threading.Event()

    def start(self) -> int:
        """Returns the token by which the agent knows whether this process lives."""
        with self._lock:
            if self._presence is None:
                presence = Presence(self.ends.socket.parent, new_token())
                self._listen(presence.token, DEFAULT_TIMEOUT)
                self._presence = presence
                arguments = weakref.ref(self), self._line, presence.token
                threading.Thread(target=_run, args=arguments, name="stagewire", daemon=True).start()
            return self._presence.token

    def topology(self, timeout: float) -> Topology:
        """The pipeline's, as of now. It waits for the agent's first routes, and else has none."""
        self._has_edges.wait(min(timeout, threading.TIMEOUT_MAX))
        return self._topology

    def add(self, id_: int, stream: Outgoing) -> None:
        with self._lock:
            self._streams[id_] = stream

    def remove(self, id_: int) -> None:
        with self._lock:
            self._streams.pop(id_, None)

    def is_streaming_to(self, stage: str) -> bool:
        with self._lock:
            return bool(self._streams) and any(s.stage == stage for s in self._streams.values())

    def tell(self, message: Abort | Notify) -> bool:
        """Without waiting for an agent that is away, which is told when it is back."""
        try:
            self.ends.connections.call(0.0, lambda on: on.expect(message, Noted))
        except AgentUnavailable:
            self._untold.append(message)
            return False
        except StagewireError:  # the edge is gone, and all that was on it
            return True
        if isinstance(message, Abort):
            self._aborts.append(message)
        return True

    def tell_later(self, message: Abort | Notify) -> None:
        """Safe in a finalizer."""
        self._untold.append(message)

    def close(self, timeout: float) -> list[str]:
        deadline = time.monotonic() + timeout
        stuck = [what for _, stream in self._all() if (what := stream.wind_up(deadline))]
        for what in stuck if timeout else ():
            log.warning("closing with %s", what)
        self._tell_untold()
        self._line.close()
        if self._presence:
            self._presence.leave()
        return stuck

    def attend(self, token: int) -> None:
        """One turn of the thread."""
        try:
            self._listen(token, 0.0, TICK_SECONDS)
        except AgentUnavailable:
            time.sleep(TICK_SECONDS / 5)
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            self._tell_untold()
            for _, stream in self._all():
                stream.tick(now)

    def _listen(self, token: int, timeout: float, wait: float = 0.0) -> None:
        written: dict[int, int] = {}

        def listen(on: Connection) -> News:
            if on is not self._known:
                written.update((id_, stream.written) for id_, stream in self._all())
            self._known = on
            return on.expect(Listen(token, wait), News)

        news = self._line.call(timeout, listen)
        if news.topology is not None:
            self._topology = news.topology
            self._has_edges.set()
        for notice in news.notices:
            self._hear(notice)
        if news.whole:  # what it omits has been delivered, if that was written before we asked
            news.progress = {id_: Progress(n, n) for id_, n in written.items()} | news.progress
            self._untold += [replace(abort, unwritten=False) for abort in self._aborts]
            self._aborts.clear()
        for id_, progress in news.progress.items():
            if stream := self._streams.get(id_):
                stream.progressed(progress)

    def _hear(self, notice: Notice) -> None:
        if notice.request:
            self.on_cancel(notice)
        elif notice.edge_removed and notice.key:
            if dropped := self.on_dropped.get(notice.key):
                dropped(notice)
        elif notice.edge_removed:
            for _, each in self._all():
                if each.stage == notice.stage:
                    each.edge_removed(notice.reason)
        elif stream := self._streams.get(notice.stream):
            stream.refused(notice.reason)
        elif not notice.stream:
            for _, stream in self._all():
                if (stream.stage, stream.key) == (notice.stage, notice.key):
                    stream.refused(notice.reason)

    def _all(self) -> list[tuple[int, Outgoing]]:
        with self._lock:
            return list(self._streams.items())

    def _tell_untold(self) -> None:
        with contextlib.suppress(IndexError):
            while self.tell(self._untold.popleft()):
                pass


def _run(reference: weakref.ref[Post], line: Connections, token: int) -> None:
    while not line.closed and (post := reference()):
        post.attend(token)
        del post
