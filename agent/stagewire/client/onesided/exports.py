"""The sending side: payloads that lie in this process's pool until their descriptors are freed."""

from __future__ import annotations

import contextlib
import itertools
import logging
import multiprocessing.util
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stagewire import codec
from stagewire.client.connection import Connections
from stagewire.client.onesided.digest import digest
from stagewire.client.onesided.empties import Empties
from stagewire.client.onesided.room import Allocation
from stagewire.client.onesided.station import Station, budget_of
from stagewire.codec import Encoded
from stagewire.codec.buffers import Buffer, bytes_buffer
from stagewire.devices.memory import Block
from stagewire.errors import PoolFull, StagewireError
from stagewire.pool.layout import ALIGNMENT, EdgeEnd
from stagewire.pool.records import Record
from stagewire.protocol.descriptor import SEAL_SIZE, Descriptor
from stagewire.protocol.local import AwaitRoom, Noted, Remote
from stagewire.units import KiB, format_size, round_up

log = logging.getLogger("stagewire")

_LOOK_SECONDS = 0.25  # the agent cannot tell us of a tensor from `empty` that is dropped
_BROKEN = bytes_buffer(bytes(SEAL_SIZE))


@dataclass(eq=False)
class _Export:
    room: Allocation  # for its seal, and then its copied buffers
    in_place: list[object]  # what keeps its other buffers where they lie


class Exports:
    """One end of an edge, for all the wires of a process."""

    @classmethod
    def of(cls, station: Station, end: EdgeEnd, socket: Path) -> Exports:
        fresh = cls(station, end)
        if (exports := _all.setdefault((station, end), fresh)) is fresh:
            # Unlike atexit, this also runs in the children of multiprocessing.
            last = multiprocessing.util.Finalize(None, exports.outlast, [socket], exitpriority=0)
            station.before_stop.append(last)
            station.at_stop += partial(_all.pop, (station, end)), exports._free_all
        return exports

    def __init__(self, station: Station, end: EdgeEnd) -> None:
        self._station, self._end = station, end
        self._memory, self._room = station.memory, station.rooms[end]
        self._budget = budget_of(end, station.welcome.place.ranks)
        self._sent: OrderedDict[Record, _Export] = OrderedDict()  # by descriptor, oldest first
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._has_lent = False
        descriptor = self._memory.descriptor
        self._empties = None if descriptor is None else Empties(descriptor, end.stage)

    def allocate(self, size: int, connections: Connections, timeout: float) -> Block:
        """For a tensor from `empty`."""
        self._require_fit(size, size)
        allocation = self._find_room(size, connections, timeout)
        self._has_lent = True
        block = self._empties.lend(allocation) if self._empties else allocation.lend()
        self._memory.zero(block)
        self._memory.synchronize()
        return block

    def send(
        self,
        encoded: Encoded[Any],
        publish: Callable[[Encoded[Any], Remote], Record],
        connections: Connections,
        timeout: float,
        in_place: bool,
    ) -> None:
        """Buffers are copied, except those from `empty` on the host, which turn copy-on-write.

        With `in_place`, any that lies in the pool is sent from there, with no protection.
        """
        peer = self._station.server.name
        buffers, base = [buffer for _, buffer in encoded.copies], self._memory.address
        found = self._locate(buffers, in_place)
        places = [each[0] if each else None for each in found]
        copied = (b for b, place in zip(buffers, places, strict=True) if place is None)
        size = ALIGNMENT + sum(round_up(buffer.size, ALIGNMENT) for buffer in copied)
        self._require_fit(encoded.content, size)
        kept = [each[1] for each in found if each]
        export = _Export(self._find_room(size, connections, timeout), kept)
        try:
            seal, spans = os.urandom(SEAL_SIZE), self._write(export, buffers, places)
            self._memory.write(export.room.offset, bytes_buffer(seal))
            self._memory.synchronize()
            station, welcome = self._station, self._station.welcome
            descriptor = Descriptor(
                station.kind,
                peer,
                welcome.uid,
                export.room.address,
                seal,
                [(base + offset, length) for offset, length in spans],
                self._checksum(spans) if welcome.checksum else None,
            )
            share = min(1.0, encoded.content / self._budget)
            remote = Remote(station.presence.token, encoded.content, share)
            record = publish(codec.encode_remote(descriptor, encoded.header), remote)
        except BaseException:
            self._free([export])
            raise
        with self._lock:
            self._sent[record] = export

    def outlast(self, socket: Path) -> None:
        """Keep the process from ending until its payloads have been read, or drainTimeout."""
        deadline = time.monotonic() + self._station.welcome.drain_timeout
        connections = Connections(socket)
        with contextlib.suppress(StagewireError), contextlib.closing(connections):
            while (left := deadline - time.monotonic()) > 0 and socket.exists():
                self._reclaim(thoroughly=True)
                if not self._sent:
                    return
                self._await_room(connections, left, leaving=True)
        self._reclaim(thoroughly=True)
        if self._sent:
            log.error(
                "%d payloads in this process's %s pool were not read within %gs, and are lost",
                len(self._sent),
                self._station.kind,
                self._station.welcome.drain_timeout,
            )

    def _locate(self, buffers: list[Buffer], in_place: bool) -> list[tuple[int, object] | None]:
        """For each buffer that needs no copy: its offset in the pool, and what keeps it there."""
        found: list[tuple[int, object] | None] = [None] * len(buffers)
        if self._empties:
            found[:] = self._empties.publish(buffers, protect=not in_place)
        for index, buffer in enumerate(buffers):
            if in_place and (address := self._memory.address_of(buffer)) is not None:
                offset = address - self._memory.address
                if 0 <= offset <= self._station.size - buffer.size:
                    found[index] = offset, buffer
        return found

    def _write(
        self, export: _Export, buffers: list[Buffer], places: list[int | None]
    ) -> list[tuple[int, int]]:
        """Returns the spans to read. Buffers that lie here as they will there are joined.

        A gap within a span is read too, so it is only ever one that has been zeroed.
        """
        spans: list[tuple[int, int]] = []
        free, joins_at = export.room.offset + ALIGNMENT, None
        for buffer, place in zip(buffers, places, strict=True):
            gap = -buffer.size % ALIGNMENT
            start = free if place is None else place
            end = start + buffer.size
            if place is None:
                self._memory.write(start, buffer)
                if gap:
                    self._memory.zero(self._memory.block(end, gap))
                free = end + gap
            first = spans.pop()[0] if start == joins_at else start
            spans.append((first, end - first))
            joins_at = end + gap if place is None or not gap else None
        return spans

    def _checksum(self, spans: list[tuple[int, int]]) -> int:
        return digest(self._memory, (self._memory.block(*span) for span in spans))

    def _find_room(self, size: int, connections: Connections, timeout: float) -> Allocation:
        """One call waits at a time, and holds up later ones, so that a large one is not starved."""
        deadline = time.monotonic() + timeout
        if self._turn.acquire(timeout=min(max(timeout, _LOOK_SECONDS), threading.TIMEOUT_MAX)):
            try:
                for attempt in itertools.count():
                    self._reclaim(thoroughly=attempt > 0)
                    if allocation := self._room.take(size):
                        if self._has_lent:  # kernels may still use a tensor that was dropped
                            self._memory.synchronize(every_stream=True)
                        return allocation
                    if attempt and time.monotonic() >= deadline:
                        break
                    if attempt:
                        self._await_room(connections, deadline - time.monotonic())
            finally:
                self._turn.release()
        copies = self._has_lent and not self._empties
        advice = "put those tensors with in_place=True, which copies nothing, " if copies else ""
        raise PoolFull(
            f"no room for {format_size(size)} within {timeout:.3g}s: {len(self._sent)} payloads and"
            f" `empty` tensors use {format_size(self._room.used)} of this rank's"
            f" {format_size(self._budget)}; {advice}have {self._end.stage} consume faster, or raise"
            f" {self._end.setting}"
        )

    def _await_room(self, connections: Connections, timeout: float, leaving: bool = False) -> None:
        owner, wait = self._station.presence.token, min(max(timeout, 0.0), _LOOK_SECONDS)
        request = AwaitRoom(self._end.stage, owner, len(self._sent), wait, leaving)
        # An agent's restart is waited out, but not for ever by a process that is ending.
        connections.call(
            min(timeout, 10.0) if leaving else timeout, lambda c: c.expect(request, Noted)
        )

    def _reclaim(self, thoroughly: bool) -> None:
        with self._lock:
            freed = []
            while self._sent and (oldest := next(iter(self._sent))).is_freed:
                freed.append(self._sent.pop(oldest))
            if thoroughly:
                freed += [self._sent.pop(record) for record in list(self._sent) if record.is_freed]
        self._free(freed)

    def _free_all(self) -> None:
        with self._lock:
            exports = list(self._sent.values())
            self._sent.clear()
        self._free(exports)

    def _free(self, exports: list[_Export]) -> None:
        for export in exports:
            self._memory.write(export.room.offset, _BROKEN)
        if exports:
            self._memory.synchronize()
        for export in exports:
            export.room.give_back()
            export.in_place.clear()

    def _require_fit(self, content: int, size: int) -> None:
        if content <= self._budget and size <= self._room.size:
            return
        end, ranks = self._end, self._station.welcome.place.ranks
        needed = format_size(round_up(-(-max(content, size) * ranks // end.in_flight), KiB))
        fix = f"with inFlight: {end.in_flight} it needs payloadSize: {needed} or more"
        whose = f"each of the {ranks} ranks' share" if ranks > 1 else "the edge's whole budget"
        raise PoolFull(
            f"{format_size(content)} is more than {whose} of {format_size(self._budget)};"
            f" {f'raise {end.setting}' if end.share else fix}"
        )


_all: dict[tuple[Station, EdgeEnd], Exports] = {}
