"""What one stage sends for one request."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from stagewire.client.wording import context_of, named
from stagewire.errors import StagewireError
from stagewire.protocol.keys import branch_key, plain
from stagewire.protocol.local import Terms
from stagewire.stage import queues
from stagewire.stage.branches import Branch
from stagewire.stage.notes import Note, Timing, pack
from stagewire.streams.writer import StreamWriter
from stagewire.wire import Wire

_GRACE = 2.0  # past the deadline, by when the caller has called it off and nothing has to expire


class Outputs:
    def __init__(
        self,
        wire: Wire,
        key: str,
        origin: Note,
        timings: Callable[[], tuple[Timing, ...]],
    ) -> None:
        self.sent_to: set[str] = set()
        self.patience = math.inf  # for room for a whole payload, if less than the deadline allows
        self._wire = wire
        self._key = key
        self._origin = origin
        self._timings = timings
        self._streams: dict[str, StreamWriter] = {}  # that are open
        self._led: dict[str, set[str]] = {}  # by stage, the sources that its leads have named

    @property
    def time_left(self) -> float:
        return self._origin.time_left

    @property
    def streaming(self) -> list[str]:
        return list(self._streams)

    def last(self, stage: str, value: object, branch: Branch, **extra: Any) -> None:
        """The whole output for `stage`, or else the last chunk of its stream."""
        if stage in self._streams or self._is_reply(stage):
            self.send_lead(stage, branch, is_last=True)
            note = self._note(branch, whole=stage not in self._streams, **extra)
            self._stream(stage, branch).send(pack(note, value), last=True)
            del self._streams[stage]
            return
        note = self._note(branch, **extra)
        is_queued = (note.empty or note.failure) and self._wire.stage != note.caller
        note.is_sent_twice = bool(is_queued and branch.may_meet)
        if note.is_sent_twice or not is_queued:
            modest = self._wire.post.is_streaming_to(stage)
            self._offer(stage, pack(note, value), self.patience, modest)
            self.send_lead(stage, branch, is_last=True)
        if is_queued:
            self._enqueue(stage, queues.EMPTY, note)

    def chunk(self, stage: str, value: object, branch: Branch) -> None:
        self._stream(stage, branch).send(pack(self._note(branch), value))

    def send_lead(self, stage: str, branch: Branch, is_last: bool) -> None:
        """Tell `stage` of its skipped sources, once for each, in case it joins from one of them.

        A last message that is still undecided is a failure. Its lead stands for any source.
        """
        skipped = branch.skipped(stage)
        if is_last and stage in branch.undecided:
            skipped.add(queues.ANY_SOURCE)
        if skipped := skipped - self._led.get(stage, set()):
            self._led.setdefault(stage, set()).update(skipped)
            lead = Branch(share=0, skips=tuple((source, stage) for source in sorted(skipped)))
            self._enqueue(stage, queues.LEADS, self._note(lead, empty=True))

    def end(self, stage: str) -> None:
        self._streams[stage].end()
        del self._streams[stage]

    def abort(self, reason: object) -> None:
        """Any thread may call it."""
        for stream in list(self._streams.values()):
            stream.abort(reason)

    def _is_reply(self, stage: str) -> bool:
        return stage == self._origin.caller != self._wire.stage

    def _note(self, branch: Branch, **extra: Any) -> Note:
        origin, now = self._origin, time.time()
        extra |= {"timings": self._timings(), "branch": branch, "unread": origin.unread}
        return Note(origin.caller, origin.reader, origin.deadline, now, **extra)

    def _stream(self, stage: str, branch: Branch) -> StreamWriter:
        if (stream := self._streams.get(stage)) is None:
            deadline, is_reply = time.monotonic() + self.time_left + _GRACE, self._is_reply(stage)
            key = self._key if is_reply else branch_key(self._key, branch.id)
            reader = self._origin.reader if is_reply else 0
            post = self._wire.post
            stream = StreamWriter(post, stage, key, math.inf, deadline=deadline, reader=reader)
            if not is_reply:
                header = self._note(branch, stream=stream.id, writer=stream.writer)
                self._offer(stage, pack(header, None))
                self.send_lead(stage, branch, is_last=False)
            self.sent_to.add(stage)
            self._streams[stage] = stream
        return stream

    def _offer(
        self, stage: str, pair: object, patience: float = math.inf, modest: bool = False
    ) -> None:
        with self._sending_to(stage):
            left, outlet = self.time_left, self._wire.ends.outlet(stage)
            terms = Terms(left + _GRACE, modest=modest)
            outlet.send(self._key, pair, True, min(left, patience), terms, by_credit=not modest)

    def _enqueue(self, stage: str, queue: str, note: Note) -> None:
        with self._sending_to(stage):
            left = self.time_left
            queues.send(self._wire, stage, queue, replace(note, key=self._key), left, left + _GRACE)

    @contextlib.contextmanager
    def _sending_to(self, stage: str) -> Iterator[None]:
        try:
            yield
        except StagewireError as error:
            raise named(
                context_of("offer", plain(self._key), self._wire.stage, stage), error
            ) from None
        self.sent_to.add(stage)
