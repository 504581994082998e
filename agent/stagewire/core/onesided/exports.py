"""The sending side: payloads that lie in this process's pool until their descriptors are freed."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing.util
import os
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from stagewire.codec import Encoded
from stagewire.codec.buffers import Buffer, bytes_buffer, slices_of
from stagewire.core.blocking import BlockingDriver, run
from stagewire.core.driver import Driver
from stagewire.core.onesided.arena import Allocation
from stagewire.core.onesided.context import EngineContext, budget_of
from stagewire.core.onesided.digest import digest
from stagewire.core.onesided.empties import Empties
from stagewire.core.semaphore import Semaphore
from stagewire.core.session import Session
from stagewire.devices.memory import Block
from stagewire.errors import AgentUnavailable, PoolFull, StagewireError
from stagewire.pool.layout import ALIGNMENT, EdgeEnd
from stagewire.pool.records import Record
from stagewire.protocol.descriptor import SEAL_SIZE, Descriptor
from stagewire.protocol.local import AwaitRoom, Freed, Remote
from stagewire.units import KiB, format_size, round_up

log = logging.getLogger("stagewire")

_LOOK_SECONDS = 0.25  # the agent cannot tell us of a tensor from `empty` that is dropped
_STALL_SECONDS = 1.0  # with no room coming free, after which the first in line goes to the back
_ANY = Freed([], kept=0)  # which has every payload looked at
_BROKEN = bytes_buffer(bytes(SEAL_SIZE))


@dataclass(eq=False)
class Export:
    room: list[Allocation] = field(default_factory=list)  # for its seal, then its copied buffers
    in_place: list[object] = field(default_factory=list)  # what keeps the others where they lie
    descriptor: Descriptor | None = None
    remote: Remote | None = None


class Exports:
    """One end of an edge, for all the wires of a process."""

    @classmethod
    def of(cls, context: EngineContext, end: EdgeEnd, socket: Path) -> Exports:
        fresh = cls(context, end)
        if (exports := _all.setdefault((context, end), fresh)) is fresh:
            # Unlike atexit, this also runs in the children of multiprocessing.
            last = multiprocessing.util.Finalize(None, exports.outlast, [socket], exitpriority=0)
            context.before_stop.append(last)
            context.at_stop += partial(_all.pop, (context, end)), exports._free_all
        return exports

    def __init__(self, context: EngineContext, end: EdgeEnd) -> None:
        self._context, self._end = context, end
        self._memory, self._arena = context.memory, context.arenas[end]
        self._budget = budget_of(end, context.welcome.place.ranks)
        self._sent: OrderedDict[int, tuple[Record, Export]] = OrderedDict()  # by id, oldest first
        self._lock, self._turn = threading.Lock(), Semaphore(1)
        self._has_lent = False
        descriptor = self._memory.descriptor
        self._empties = None if descriptor is None else Empties(descriptor, end.stage)

    async def allocate(self, io: Driver, size: int, deadline: float) -> Block | None:
        """For a tensor from `empty`. None if the host's pool has the room, but not in one piece."""
        self._require_fit(size, size)
        export = Export()
        try:
            await self._find_room(io, export, size, deadline, may_scatter=bool(self._empties))
            return await io.offload(self._lend, export) if len(export.room) == 1 else None
        finally:
            for allocation in export.room:
                allocation.give_back()

    async def write(
        self, io: Driver, encoded: Encoded[Any], deadline: float, *, in_place: bool
    ) -> Export:
        """Buffers are copied, except those from `empty` on the host, which turn copy-on-write.

        With `in_place`, any that lies in the pool is sent from there, with no protection. The
        caller passes the result to `keep_until_freed`, or else to `free`.
        """
        self._require_fit(encoded.content, 0)
        peer = self._context.server_name or await io.offload_engine(self._context.start_server)
        buffers = [buffer for _, buffer in encoded.copies]
        found = await io.offload(self._locate, buffers, in_place)
        places = [each[0] if each else None for each in found]
        copied = (b for b, place in zip(buffers, places, strict=True) if place is None)
        size = ALIGNMENT + sum(round_up(buffer.size, ALIGNMENT) for buffer in copied)
        self._require_fit(encoded.content, size)
        export = Export(in_place=[each[1] for each in found if each])
        export.remote = self.remote_for(encoded.content)
        try:
            await self._find_room(io, export, size, deadline, may_scatter=True)
            await io.offload(self._fill, export, buffers, places, peer)
        except BaseException:
            self.free([export])
            raise
        return export

    def remote_for(self, content: int) -> Remote:
        return Remote(self._context.presence.token, content, min(1.0, content / self._budget))

    def keep_until_freed(self, export: Export, record: Record) -> None:
        with self._lock:
            self._sent[record.id] = record, export

    def free(self, exports: list[Export]) -> None:
        if sealed := [export for export in exports if export.descriptor]:
            for export in sealed:
                self._memory.write(export.room[0].offset, _BROKEN)
            self._memory.synchronize()
        for export in exports:
            while export.room:
                export.room.pop().give_back()
            export.in_place.clear()

    def outlast(self, socket: Path) -> None:
        """Keep the process from ending until its payloads have been read, or drainTimeout."""
        deadline = time.monotonic() + self._context.welcome.drain_timeout
        session = Session(socket, rank=0)
        with contextlib.suppress(StagewireError), contextlib.closing(session):
            while (left := deadline - time.monotonic()) > 0 and socket.exists():
                self._reclaim(_ANY)
                if not self._sent:
                    return
                run(self._await_room(BlockingDriver(session), 0, min(left, 10.0)))
        self._reclaim(_ANY)
        if self._sent:
            log.error(
                "%d payloads in this process's %s pool were not read within %gs, and are lost",
                len(self._sent),
                self._context.kind,
                self._context.welcome.drain_timeout,
            )

    def _lend(self, export: Export) -> Block:
        allocation, self._has_lent = export.room.pop(), True
        block = self._empties.lend(allocation) if self._empties else allocation.lend()
        self._memory.zero(block)
        self._memory.synchronize()
        return block

    def _locate(self, buffers: list[Buffer], in_place: bool) -> list[tuple[int, object] | None]:
        """For each buffer that needs no copy: its offset in the pool, and what keeps it there."""
        found: list[tuple[int, object] | None] = [None] * len(buffers)
        if self._empties:
            found[:] = self._empties.publish(buffers, protect=not in_place)
        for index, buffer in enumerate(buffers):
            if in_place and (address := self._memory.address_of(buffer)) is not None:
                offset = address - self._memory.address
                if 0 <= offset <= self._context.size - buffer.size:
                    found[index] = offset, buffer
        return found

    def _fill(
        self, export: Export, buffers: list[Buffer], places: list[int | None], peer: str
    ) -> None:
        memory, welcome, seal = self._memory, self._context.welcome, os.urandom(SEAL_SIZE)
        spans = self._write_buffers(export.room, buffers, places)
        where = [(memory.address + offset, length) for offset, length in spans]
        export.descriptor = Descriptor(
            self._context.kind, peer, welcome.uid, export.room[0].address, seal, where
        )
        memory.write(export.room[0].offset, bytes_buffer(seal))
        memory.synchronize()
        if welcome.checksum:
            export.descriptor.checksum = digest(memory, (memory.block(*span) for span in spans))

    def _write_buffers(
        self, room: list[Allocation], buffers: list[Buffer], places: list[int | None]
    ) -> list[tuple[int, int]]:
        """Returns the spans to read. Those that lie here as they will there are joined.

        A gap within a span is read too, so it is only ever one that has been zeroed.
        """
        spans: list[tuple[int, int]] = []
        extents = ((each.offset, each.offset + each.size) for each in room)
        (free, limit), joins_at = next(extents), None
        free += ALIGNMENT
        for buffer, place in zip(buffers, places, strict=True):
            done = 0
            while done < buffer.size:
                start, length = place or 0, buffer.size
                if place is None:
                    free, limit = (free, limit) if free < limit else next(extents)
                    start, length = free, min(buffer.size - done, limit - free)
                    free = self._copy(start, slices_of(buffer, done, done + length))
                done, end = done + length, start + length
                first = spans.pop()[0] if start == joins_at else start
                spans.append((first, end - first))
                joins_at = free if place is None else None if length % ALIGNMENT else end
        return spans

    def _copy(self, offset: int, pieces: list[Buffer]) -> int:
        """Returns the next aligned offset, up to which it has zeroed."""
        for piece in pieces:
            self._memory.write(offset, piece)
            offset += piece.size
        if gap := -offset % ALIGNMENT:
            self._memory.zero(self._memory.block(offset, gap))
        return offset + gap

    async def _find_room(
        self, io: Driver, export: Export, size: int, deadline: float, *, may_scatter: bool
    ) -> None:
        """One call waits at a time, and holds up later ones while room keeps coming free."""
        while await self._turn.acquire(io, max(deadline - time.monotonic(), _LOOK_SECONDS)):
            try:
                least, stalls_at = self._arena.used, time.monotonic() + _STALL_SECONDS
                while not await io.offload(self._take_room, export, size, may_scatter):
                    if (used := self._arena.used) < least:
                        least, stalls_at = used, time.monotonic() + _STALL_SECONDS
                    sent, shortfall = len(self._sent), max(1, size - self._arena.size + used)
                    freed = await self._await_room(io, shortfall, deadline - time.monotonic())
                    await io.offload(self._reclaim, freed)
                    if len(self._sent) >= sent and time.monotonic() >= min(deadline, stalls_at):
                        break
                else:
                    return
            finally:
                self._turn.release()
            if time.monotonic() >= deadline:
                break
        copies = self._has_lent and not self._empties
        advice = "put those tensors with in_place=True, which copies nothing, " if copies else ""
        raise PoolFull(
            f"no room for {format_size(size)} in time: {len(self._sent)} payloads and"
            f" `empty` tensors use {format_size(self._arena.used)} of this rank's"
            f" {format_size(self._budget)}; {advice}have {self._end.stage} consume faster, or raise"
            f" {self._end.setting}"
        )

    def _take_room(self, export: Export, size: int, may_scatter: bool) -> bool:
        self._reclaim()
        allocation = self._arena.take(size)
        if allocation or may_scatter:
            export.room = [allocation] if allocation else self._arena.take_scattered(size)
        if export.room and self._has_lent:  # kernels may still use a tensor that was dropped
            self._memory.synchronize(every_stream=True)
        return bool(export.room)

    async def _await_room(self, io: Driver, shortfall: int, timeout: float) -> Freed:
        """For a short while. An agent's restart is waited out for up to `timeout`."""
        request = AwaitRoom(
            self._end.stage, self._context.presence.token, len(self._sent), shortfall
        )
        deadline = time.monotonic() + timeout
        while True:
            try:
                return await io.call(
                    request, min(deadline - time.monotonic(), _LOOK_SECONDS), Freed
                )
            except AgentUnavailable:
                if time.monotonic() >= deadline or io.session.closed.is_set():
                    raise

    def _reclaim(self, told: Freed | None = None) -> None:
        """Look at the oldest, and at those that the agent has named. If it missed any, at all."""
        sent, freed = self._sent, list[Export]()

        def take_if_freed(id_: int) -> bool:
            if is_freed := id_ in sent and sent[id_][0].is_freed:
                freed.append(sent.pop(id_)[1])
            return is_freed

        with self._lock:
            while sent and take_if_freed(next(iter(sent))):
                pass
            for id_ in told.ids if told else ():
                take_if_freed(id_)
            for id_ in list(sent) if told and len(sent) > told.kept else ():
                take_if_freed(id_)
        self.free(freed)

    def _free_all(self) -> None:
        with self._lock:
            exports = [export for _, export in self._sent.values()]
            self._sent.clear()
        self.free(exports)

    def _require_fit(self, content: int, size: int) -> None:
        if content <= self._budget and size <= self._arena.size:
            return
        end, ranks = self._end, self._context.welcome.place.ranks
        needed = format_size(round_up(-(-max(content, size) * ranks // end.in_flight), KiB))
        fix = f"with inFlight: {end.in_flight} it needs payloadSize: {needed} or more"
        whose = f"each of the {ranks} ranks' share" if ranks > 1 else "the edge's whole budget"
        raise PoolFull(
            f"{format_size(content)} is more than {whose} of {format_size(self._budget)};"
            f" {f'raise {end.setting}' if end.share else fix}"
        )


_all: dict[tuple[EngineContext, EdgeEnd], Exports] = {}
