"""The sending side: payloads that lie in this process's pool until their descriptors are freed."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing.util
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stagewire import codec
from stagewire.client.connection import Connections
from stagewire.client.onesided.station import Station, budget_of
from stagewire.codec import Encoded, checksum
from stagewire.codec.buffers import Buffer, bytes_buffer
from stagewire.devices.memory import Block
from stagewire.errors import PoolFull, StagewireError
from stagewire.pool.layout import ALIGNMENT, EdgeEnd
from stagewire.pool.records import Record
from stagewire.protocol.descriptor import SEAL_SIZE, Descriptor
from stagewire.protocol.local import AwaitRoom, Noted, Remote
from stagewire.units import KiB, format_size, round_up

_LOOK_SECONDS = 0.25  # the agent cannot tell us of a tensor from `empty` that is dropped
_BROKEN = bytes_buffer(bytes(SEAL_SIZE))


@dataclass(eq=False)
class _Export:
    offset: int  # of its seal, which its copied buffers follow
    size: int
    in_place: list[Buffer]  # kept alive


class Exports:
    """One end of an edge, for all the wires of a process."""

    @classmethod
    def of(cls, station: Station, end: EdgeEnd, socket: Path) -> Exports:
        fresh = cls(station, end)
        if (exports := _all.setdefault((station, end), fresh)) is fresh:
            # Unlike atexit, this also runs in the children of multiprocessing.
            last = multiprocessing.util.Finalize(None, exports.outlast, [socket], exitpriority=0)
            station.at_stop += last.cancel, partial(_all.pop, (station, end))
        return exports

    def __init__(self, station: Station, end: EdgeEnd) -> None:
        self._station, self._end = station, end
        self._memory, self._room = station.memory, station.rooms[end]
        self._budget = budget_of(end, station.welcome.place.ranks)
        self._sent: OrderedDict[Record, _Export] = OrderedDict()  # by descriptor, oldest first
        self._lock, self._turn = threading.Lock(), threading.Lock()

    def allocate(self, size: int, connections: Connections, timeout: float) -> Block:
        """For a tensor from `empty`."""
        self._require_fit(size, size)
        offset = self._find_room(size, connections, timeout)
        return self._memory.lend(offset, size, partial(self._room.give_back, offset, size))

    def send(
        self,
        encoded: Encoded[Any],
        publish: Callable[[Encoded[Any], Remote], Record],
        connections: Connections,
        timeout: float,
        in_place: bool,
    ) -> None:
        """With `in_place`, received tensors are sent from where they lie too."""
        buffers, base = [buffer for _, buffer in encoded.copies], self._memory.address
        places = [self._place(buffer, in_place) for buffer in buffers]
        copied = (b for b, place in zip(buffers, places, strict=True) if place is None)
        size = ALIGNMENT + sum(round_up(buffer.size, ALIGNMENT) for buffer in copied)
        self._require_fit(encoded.content, size)
        kept = [b for b, place in zip(buffers, places, strict=True) if place is not None]
        export = _Export(self._find_room(size, connections, timeout), size, kept)
        try:
            seal, spans = os.urandom(SEAL_SIZE), _joined(self._write(export, buffers, places))
            self._memory.write(export.offset, bytes_buffer(seal))
            self._memory.synchronize()
            station, welcome = self._station, self._station.welcome
            descriptor = Descriptor(
                station.kind,
                station.engine.name,
                welcome.uid,
                base + export.offset,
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

    def _place(self, buffer: Buffer, received_too: bool) -> int | None:
        """Its offset in the pool, if it can be read from there."""
        if (address := self._memory.address_of(buffer)) is None:
            return None
        offset, room = address - self._memory.address, self._room
        start, size = (0, self._station.size) if received_too else (room.start, room.size)
        return offset if start <= offset <= start + size - buffer.size else None

    def _write(
        self, export: _Export, buffers: list[Buffer], places: list[int | None]
    ) -> Iterator[tuple[int, int]]:
        """Yields where each buffer lies in the end."""
        free = export.offset + ALIGNMENT
        for buffer, place in zip(buffers, places, strict=True):
            if place is None:
                self._memory.write(place := free, buffer)
                free += round_up(buffer.size, ALIGNMENT)
            yield place, buffer.size

    def _checksum(self, spans: list[tuple[int, int]]) -> int:
        hasher = checksum.new_hasher()
        for span in spans:
            hasher.update(self._memory.read(self._memory.block(*span)))
        return int(hasher.intdigest())

    def _find_room(self, size: int, connections: Connections, timeout: float) -> int:
        """One call waits at a time, and holds up later ones, so that a large one is not starved."""
        deadline = time.monotonic() + timeout
        if self._turn.acquire(timeout=min(max(timeout, _LOOK_SECONDS), threading.TIMEOUT_MAX)):
            try:
                for attempt in itertools.count():
                    self._reclaim(thoroughly=attempt > 0)
                    if (offset := self._room.take(size)) is not None:
                        return offset
                    if attempt and time.monotonic() >= deadline:
                        break
                    if attempt:
                        self._await_room(connections, deadline - time.monotonic())
            finally:
                self._turn.release()
        raise PoolFull(
            f"no room for {format_size(size)} within {timeout:.3g}s: {len(self._sent)} payloads and"
            f" `empty` tensors use {format_size(self._room.used)} of this rank's"
            f" {format_size(self._budget)}; have {self._end.stage} consume faster, or raise"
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

    def _free(self, exports: list[_Export]) -> None:
        for export in exports:
            self._memory.write(export.offset, _BROKEN)
        if exports:
            self._memory.synchronize()
        for export in exports:
            self._room.give_back(export.offset, export.size)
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


def _joined(spans: Iterator[tuple[int, int]]) -> list[tuple[int, int]]:
    """Those that lie here as they will at the receiver are read as one."""
    joined: list[tuple[int, int]] = []
    for offset, size in spans:
        start, length = joined[-1] if joined else (-1, 0)
        if start + round_up(length, ALIGNMENT) == offset:
            joined[-1] = start, offset + size - start
        else:
            joined.append((offset, size))
    return joined
