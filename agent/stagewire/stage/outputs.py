"""What one stage sends for one request: offers, streams, replies and skips."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Collection
from typing import Any

from msgspec.structs import replace

from stagewire import codec, core
from stagewire.core import Driver
from stagewire.errors import StagewireError, StreamAborted, UnsupportedValue
from stagewire.protocol import reasons
from stagewire.protocol.address import Address, Header
from stagewire.protocol.parts import Part
from stagewire.stage import queues
from stagewire.stage.branches import Branch, Copy
from stagewire.stage.edges import asked_in, edges_of
from stagewire.stage.notes import History, Note, Origin, StageFailure, encode_note
from stagewire.streams.writer import StreamWriter
from stagewire.wire import Wire

_GRACE = 2.0  # past the deadline, by when the caller has cancelled it and nothing has to expire
_NOTE_SECONDS = 0.001  # chunks that come quicker than this share their timings


class Outputs:
    def __init__(
        self,
        wire: Wire,
        origin: Origin,
        history: History,
        only_values: Collection[str] = (),
    ) -> None:
        """The stages in `only_values` may not run a Stage, and so get no other message."""
        self._only_values = only_values
        self.sent_to: set[str] = set()
        self._here, self._writers = wire.stage, wire.operations.writers
        self._events = wire.client.events
        self._origin = origin
        self._history = history
        self._streams: dict[str, StreamWriter] = {}  # that are open
        self._chunk_notes: dict[str, tuple[float, bytes]] = {}  # by stage, the latest and its time
        self._unwanted: set[str] = set()  # the stages that a join has gone on without
        self._led: dict[str, set[str]] = {}  # by stage, the sources that its leads have named

    @property
    def streaming(self) -> list[str]:
        return list(self._streams)

    def parts(self) -> list[Part]:
        """The writing ends of its streams. Any thread may call it."""
        token = self._origin.token
        return [
            Part(token, writes=each.id, needs_other_end=each.written > 0 and not each.has_failed)
            for each in list(self._streams.values())
        ]

    async def send_last(
        self, io: Driver, stage: str, value: object, branch: Branch, timeout: float = math.inf
    ) -> None:
        """The whole output for `stage`, or else the last chunk of its stream."""
        await self._finish(io, stage, value, self._note(branch), timeout)

    async def send_chunks(self, io: Driver, stage: str, chunks: list[Any], branch: Branch) -> None:
        """All the chunks for a stage that is asked on all its replicas."""
        await self._finish(io, stage, chunks, self._note(branch, is_chunks=True), math.inf)

    async def send_empty(
        self, io: Driver, stage: str, branch: Branch, failure: StageFailure | None = None
    ) -> None:
        """The same with no value."""
        note = self._note(branch, failure=failure, empty=failure is None)
        await self._finish(io, stage, None, note, math.inf)

    async def send_chunk(self, io: Driver, stage: str, value: object, branch: Branch) -> None:
        if stage in self._unwanted:
            return
        stream = self._streams.get(stage) or await self._open_stream(io, stage, branch)
        noted_at, note = self._chunk_notes.get(stage, (0.0, b""))
        if (
            now := time.monotonic()
        ) > noted_at + _NOTE_SECONDS or self._history.context.is_resumable:
            self._chunk_notes[stage] = now, (note := encode_note(self._note(branch)))
        try:
            await stream.write(io, value, note=note)
        except StreamAborted as error:
            self._drop_if_late(stage, error)

    async def send_lead(self, io: Driver, stage: str, branch: Branch, is_last: bool) -> None:
        """Tell `stage` of its skipped sources, once for each, in case it joins from one of them.

        A last message that is still undecided is a failure. Its lead stands for any source.
        """
        if branch.copy and branch.copy.replica:  # the first replica's will do
            return
        skipped = branch.skipped(stage)
        if is_last and stage in branch.undecided:
            skipped.add(queues.ANY_SOURCE)
        if skipped := skipped - self._led.get(stage, set()):
            self._led.setdefault(stage, set()).update(skipped)
            lead = Branch(share=0, skips=tuple((source, stage) for source in sorted(skipped)))
            await self._send(io, stage, queues.LEADS, None, self._note(lead, empty=True))

    async def end_stream(self, io: Driver, stage: str, branch: Branch) -> None:
        """Its note is new only if there may have been progress since the last chunk."""
        if stream := self._streams.get(stage):
            note = encode_note(self._note(branch)) if self._history.context.progress_to else b""
            await self._end_with(stage, stream.write_end(io, note))

    def abort(self, reason: object) -> None:
        """Any thread may call it."""
        for stream in list(self._streams.values()):
            stream.abort(reason)

    async def _finish(
        self, io: Driver, stage: str, value: object, note: Note, timeout: float
    ) -> None:
        branch, has_value = note.branch, not (note.empty or note.failure)
        may_lead = branch.skips or branch.undecided
        if stage in self._unwanted:
            pass
        elif stream := self._streams.get(stage):
            await self.send_lead(io, stage, branch, is_last=True)
            data = encode_note(note)
            last = (
                stream.write(io, value, last=True, note=data)
                if has_value
                else stream.write_end(io, data)
            )
            await self._end_with(stage, last)
        elif self._is_reply(stage):
            await self._send(io, stage, self._address("reply"), value, note)
        else:
            is_queued = not has_value and self._here != note.caller
            note.is_sent_twice = is_queued and branch.may_meet
            if note.is_sent_twice or not is_queued:
                yields = self._writers.is_streaming_to(stage)
                offer = self._address("offer")
                await self._send(io, stage, offer, value, note, timeout, yields_to_streams=yields)
                if may_lead:
                    await self.send_lead(io, stage, branch, is_last=True)
            if is_queued:
                await self._send(io, stage, queues.EMPTY, None, note)

    async def _end_with(self, stage: str, last_write: Awaitable[object]) -> None:
        try:
            await last_write
        except StreamAborted as error:
            self._drop_if_late(stage, error)
        self._streams.pop(stage, None)

    def _drop_if_late(self, stage: str, error: StreamAborted) -> None:
        """Raises it, unless the request goes on without that stage."""
        if reasons.LATE_WORK not in str(error):
            raise error
        self._unwanted.add(stage)
        self._streams.pop(stage, None)

    async def _open_stream(self, io: Driver, stage: str, branch: Branch) -> StreamWriter:
        """A reply's first batch finds its Caller. Any other stream is named by an offer."""
        origin, is_reply = self._origin, self._is_reply(stage)
        stream = StreamWriter(
            self._writers,
            stage,
            self._address("reply") if is_reply else self._address("stream", core.new_token()),
            math.inf,
            deadline=time.monotonic() + origin.time_left + _GRACE,
            reply_to=origin.reply_to if is_reply else None,
        )
        if not is_reply:
            note = self._note(branch, stream=stream.id, writer=self._writers.client.token)
            await self._send(io, stage, self._address("offer"), None, note)
            await self.send_lead(io, stage, branch, is_last=False)
        self.sent_to.add(stage)
        self._streams[stage] = stream
        return stream

    async def _send(
        self,
        io: Driver,
        stage: str,
        address: Address,
        value: object,
        note: Note,
        timeout: float = math.inf,
        yields_to_streams: bool = False,
    ) -> None:
        origin, left, is_skip = self._origin, self._origin.time_left, address.kind == "skip"
        is_empty = note.empty or note.failure is not None
        if is_empty and stage in self._only_values:
            return
        history, pins, own_value = self._history, self._history.context.pins, value
        if address.kind != "reply":
            note.context = history.onward_context()
        if address.kind == "offer" and history.context.replays and not is_empty:
            value = self._with_delivered(stage, value, note)
        note.id, copy = origin.id if is_skip else "", note.branch.copy
        header = Header(
            ttl=left + _GRACE if origin.token else None,
            reply_to=origin.reply_to,
            deadline=origin.deadline,
            note=encode_note(note),
            yields_to_streams=yields_to_streams,
            request=origin.token if is_skip else 0,
            is_empty=is_empty,
            priority=origin.priority,
            affinity=origin.affinity,
            revision=pins.get(stage, "") if pins else "",
        )
        if copy or note.branch.may_meet:
            header = self._for_branch(header, stage, copy)
        timeout = min(left, timeout)
        try:
            await core.send(
                io, stage, address, value, timeout, header, by_credit=not yields_to_streams
            )
        except StagewireError as error:
            if note.has_delivered and isinstance(error, UnsupportedValue):
                codec.encode(own_value)  # which names the place in that, and not in the pair
            raise core.named(
                core.context_of("request", origin.id, self._here, stage), error
            ) from None
        self.sent_to.add(stage)

    def _for_branch(self, header: Header, stage: str, copy: Copy | None) -> Header:
        """Address it to all replicas, or to the one that joins its request's other branches."""
        topology, edge = self._events.topology, (self._here, stage)
        if copy and (copy.sender, copy.stage) == edge:
            revision = asked_in(topology, stage).revision
            return replace(header, all_replicas=True, readers=copy.count, revision=revision)
        has_quorum = edge in topology.roles.quorums
        is_for_join = has_quorum or (copy is not None and edge in topology.roles.joins)
        return replace(header, is_for_join=is_for_join, is_for_quorum=has_quorum)

    def _with_delivered(self, stage: str, value: object, note: Note) -> object:
        """Where it would crowd the edge, it is left out: no handler may need it."""
        delivered, welcome = self._history.delivered, self._writers.client.welcome
        note.too_large_for = self._history.too_large_for
        if sum(len(data) for _, data in delivered) > edges_of(welcome, "sender")[stage] // 2:
            note.too_large_for = f"{self._here} -> {stage}"
        note.has_delivered = bool(delivered) and not note.too_large_for
        return (delivered, value) if note.has_delivered else value

    def _is_reply(self, stage: str) -> bool:
        return stage == self._origin.caller != self._here and bool(self._origin.token)

    def _address(self, kind: Any, stream: int = 0) -> Address:
        return Address(kind, self._origin.id, self._origin.token, stream)

    def _note(self, branch: Branch, **extra: Any) -> Note:
        origin = self._origin
        note = Note(origin.caller, time.monotonic(), branch=branch, **extra)
        note.unread, note.forks = origin.unread, origin.forks
        self._history.annotate(note)
        return note
