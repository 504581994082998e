"""What one stage sends for one request."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stagewire.client.wording import context_of, named
from stagewire.errors import StagewireError
from stagewire.protocol.keys import plain
from stagewire.protocol.local import Terms
from stagewire.stage.notes import Failure, Note, Timing, pack
from stagewire.streams.writer import StreamWriter
from stagewire.wire import Wire

_GRACE = 2.0  # past the deadline, by when the caller has called it off and nothing has to expire


class To(NamedTuple):
    """Return or yield this to send `value` to a named stage."""

    stage: str
    value: Any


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

    @property
    def time_left(self) -> float:
        return self._origin.time_left

    def whole(self, stage: str, value: object, **extra: Any) -> None:
        if stage in self._streams or self._is_reply(stage):
            self._stream(stage).send(pack(self._note(**extra), value), last=True)
            del self._streams[stage]
        else:
            modest = self._wire.post.is_streaming_to(stage)
            self._offer(stage, pack(self._note(**extra), value), self.patience, modest)

    def chunk(self, stage: str, value: object) -> None:
        self._stream(stage).send(pack(self._note(), value))

    def end(self) -> None:
        for stage in list(self._streams):
            self._streams[stage].end()
            del self._streams[stage]

    def fail(self, failure: Failure, stages: Sequence[str], passed: tuple[str, ...]) -> None:
        """After what has been streamed; or if nothing has, to each of `stages`."""
        streaming = list(self._streams)
        for stage in streaming or [stage for stage in stages if stage not in self.sent_to]:
            with contextlib.suppress(StagewireError):  # then the deadline will tell the caller
                self.whole(stage, None, failure=failure, passed=passed)
        self.abort(failure.message)

    def abort(self, reason: object) -> None:
        """Any thread may call it."""
        for stream in list(self._streams.values()):
            stream.abort(reason)

    def _is_reply(self, stage: str) -> bool:
        return stage == self._origin.caller != self._wire.stage

    def _note(self, **extra: Any) -> Note:
        origin = self._origin
        return Note(
            origin.caller, origin.reader, origin.deadline, time.time(), self._timings(), **extra
        )

    def _stream(self, stage: str) -> StreamWriter:
        if (stream := self._streams.get(stage)) is None:
            deadline = time.monotonic() + self.time_left + _GRACE
            reader = self._origin.reader if self._is_reply(stage) else 0
            post = self._wire.post
            stream = StreamWriter(
                post, stage, self._key, math.inf, deadline=deadline, reader=reader
            )
            if self._is_reply(stage):
                self._first(stage)
                self.sent_to.add(stage)
            else:
                self._offer(stage, pack(self._note(stream=stream.id, writer=stream.writer), None))
            self._streams[stage] = stream
        return stream

    def _offer(
        self, stage: str, pair: object, patience: float = math.inf, modest: bool = False
    ) -> None:
        self._first(stage)
        left = self.time_left
        try:
            outlet, terms = self._wire.ends.outlet(stage), Terms(left + _GRACE, modest=modest)
            outlet.send(self._key, pair, True, min(left, patience), terms, by_credit=not modest)
        except StagewireError as error:
            raise named(
                context_of("offer", plain(self._key), self._wire.stage, stage), error
            ) from None
        self.sent_to.add(stage)

    def _first(self, stage: str) -> None:
        if stage in self.sent_to:
            raise ValueError(f"the output for {stage} is complete; yield to send several values")
