"""A wire's open streams: passing them their events, keeping their timeouts, and winding them up."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections import Counter
from typing import TYPE_CHECKING

from stagewire import core
from stagewire.protocol.address import Address
from stagewire.protocol.local import AbortStream, Events, Progress
from stagewire.protocol.notices import EdgeRemoval, StreamAbort

if TYPE_CHECKING:
    from stagewire.streams.writer import StreamWriter

log = logging.getLogger("stagewire")

TICK_SECONDS = 0.25


class Writers(core.Listener):
    def __init__(self, client: core.Client) -> None:
        self.client = client
        self.after_fork()
        core.reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._by_id: dict[int, tuple[weakref.ref[StreamWriter], str, Address]] = {}
        self._by_name: dict[tuple[str, Address], set[int]] = {}
        self._by_stage: Counter[str] = Counter()
        self._written: dict[int, int] = {}  # by stream, its batches before the last snapshot
        self._is_subscribed = self._is_ticking = False

    def add(self, writer: StreamWriter) -> None:
        """It is held weakly, and one that has been dropped is removed at the next tick."""
        with self._lock:
            self._by_id[writer.id] = weakref.ref(writer), writer.stage, writer.first
            self._by_name.setdefault((writer.stage, writer.first), set()).add(writer.id)
            self._by_stage[writer.stage] += 1
            if not self._is_subscribed:
                self._is_subscribed = True
                self.client.events.subscribe(self)
            if not self._is_ticking:
                self._is_ticking = True
                self.client.spawn(self._tick)

    def remove(self, id_: int) -> None:
        with self._lock:
            if found := self._by_id.pop(id_, None):
                _, stage, first = found
                self._by_stage[stage] -= 1
                self._by_name[stage, first].remove(id_)
                if not self._by_name[stage, first]:
                    del self._by_name[stage, first]

    def is_streaming_to(self, stage: str) -> bool:
        return self._by_stage.get(stage, 0) > 0

    async def close(self, io: core.Driver, timeout: float) -> list[str]:
        """Wait for the ended streams, abort the others, and name those that are not delivered."""
        deadline = time.monotonic() + timeout
        stuck = [what for writer in self._all() if (what := await writer.wind_up(io, deadline))]
        for what in stuck if timeout else ():
            log.warning("closing with %s", what)
        return stuck

    def before_snapshot(self) -> None:
        self._written = {writer.id: writer.written for writer in self._all()}

    async def on_events(self, io: core.Driver, events: Events) -> None:
        await self._progressed(io, events.progress)  # first, as an abort fails all the rest
        for notice in events.notices:
            if isinstance(notice, StreamAbort):
                self._aborted(notice)
            elif isinstance(notice, EdgeRemoval) and not notice.request:
                for each in self._all():
                    if each.stage == notice.stage:
                        each.edge_removed(notice.reason)
        if events.snapshot:  # what it omits has been delivered, if that was written before we asked
            omitted = (each for each in self._written.items() if each[0] not in events.progress)
            await self._progressed(io, {id_: Progress(n, n) for id_, n in omitted})

    async def _progressed(self, io: core.Driver, progress: dict[int, Progress]) -> None:
        for id_, how_far in progress.items():
            if (writer := self._find(id_)) and writer.progressed(how_far):
                await io.spawn(writer.flush(io, wait=False))

    def _aborted(self, notice: StreamAbort) -> None:
        with self._lock:
            named = list(self._by_name.get((notice.stage, notice.first), ()))
        for writer in map(self._find, [notice.stream] if notice.stream else named):
            if writer and (notice.stream or not writer.has_reader):
                writer.refused(notice.reason, agent_knows=bool(notice.stream))
        if notice.writer == self.client.token:
            self.client.events.tell(AbortStream(notice.stage, notice))

    async def _tick(self, io: core.Driver) -> None:
        while True:
            await io.sleep(TICK_SECONDS)
            with self._lock:
                self._is_ticking = bool(self._by_id) and not self.client.is_closed
                if not self._is_ticking:
                    return
                ids = list(self._by_id)
            now = time.monotonic()
            for id_ in ids:
                if (writer := self._find(id_)) is None:
                    self.remove(id_)
                elif writer.tick(now):
                    await io.spawn(writer.flush(io, wait=False))
            writer = None

    def _find(self, id_: int) -> StreamWriter | None:
        return found[0]() if (found := self._by_id.get(id_)) else None

    def _all(self) -> list[StreamWriter]:
        with self._lock:
            return list(filter(None, map(self._find, list(self._by_id))))
