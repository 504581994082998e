"""What a handler is given."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from stagewire.client.receiving import Delivery
from stagewire.errors import Timeout
from stagewire.protocol.keys import plain
from stagewire.stage.notes import Note, unpack
from stagewire.streams.merging import Merger
from stagewire.streams.reader import StreamReader
from stagewire.wire import Wire

# Chunks stay with their sender, for another try, only while they leave its budget room for more.
_MOST_HELD = 64
_HELD_SECONDS = 1.0


class Input:
    """What one stage sent for a request. Read it as `payload` or as `chunks`, however it came."""

    def __init__(self, wire: Wire, stage: str, key: str, delivery: Delivery, budget: int) -> None:
        self.note, self._value = unpack(delivery.value, wire.stage)
        self.waited = 0.0  # for chunks, while the handler ran
        self._wire = wire
        self._budget = budget
        self._id = plain(key)
        self._held = delivery.held
        self._reader: StreamReader | None = None
        if self.note.stream:
            self._reader = StreamReader(wire.post, stage, key, math.inf)
            self._reader.follow(delivery.sender, self.note.stream, self.note.writer)
            self._reader.held = []

    @cached_property
    def payload(self) -> Any:
        """If it came as chunks, all of them merged."""
        if self._reader is None:
            return self._value
        merger = Merger()
        for chunk in self.chunks:
            merger.add(chunk)
        return merger.take()

    @cached_property
    def chunks(self) -> Iterator[Any]:
        """If it came whole, just that."""
        return self._read(self._reader) if self._reader else iter([self._value][self.note.empty :])

    # For the worker

    def has_data(self, timeout: float) -> bool:
        try:
            if self._reader:
                self._reader.fill(timeout)
        except Timeout:
            return False
        return True

    def start(self) -> None:
        if self._held:
            self._held.start()

    def settle(self, consumed: bool) -> None:
        """Tell the sender that it need keep nothing more, or give it all back."""
        if self._reader:
            held, self._reader.held = self._reader.held or [], None
            for batch in held:
                batch.settle(consumed)
            if not consumed:
                self._reader.let_be()
        if self._held:
            self._held.settle(consumed)

    def abort(self, reason: object) -> None:
        if self._reader:
            self._reader.abort(reason)

    def _read(self, reader: StreamReader) -> Iterator[Any]:
        while self._fill(reader):
            for pair in itertools.islice(reader.segment(), 1):
                note, value = unpack(pair, self._wire.stage)
                self.note.timings = note.timings
                if note.failure:
                    self.note.failure = note.failure
                    raise note.failure.error(self._id)
                yield value

    def _fill(self, reader: StreamReader) -> bool:
        began = time.monotonic()
        try:
            held, size = reader.held or [], sum(batch.size for batch in reader.held or ())
            if held and len(held) < _MOST_HELD and size < self._budget // 8:
                # If the next is slow to come, it may be for want of the room that these take.
                patience = _HELD_SECONDS if size > self._budget // 64 else math.inf
                with contextlib.suppress(Timeout):
                    return reader.fill(min(patience, _time_left(self.note)))
            while held and not reader.has_unread:
                held.pop(0).settle(consumed=True)
            return reader.fill(_time_left(self.note))
        finally:
            self.waited += time.monotonic() - began


def _time_left(note: Note) -> float:
    return math.inf if note.deadline is None else max(0.0, note.deadline - time.time())


class Request:
    def __init__(
        self, wire: Wire, key: str, inputs: dict[str, Input], attempt: int, joined: bool
    ) -> None:
        self.id = plain(key)
        self.wire = wire
        self.inputs = inputs  # by the stage that sent each
        self.attempt = attempt  # 1, unless a worker has died on it
        self.reason: str | None = None  # why it was called off
        self._joined = joined
        self._first = next(iter(inputs.values()))

    @property
    def payload(self) -> Any:
        """Its input, whole. In a join, a dict of them by stage."""
        if self._joined:
            return {stage: each.payload for stage, each in self.inputs.items()}
        return self._first.payload

    @property
    def chunks(self) -> Iterator[Any]:
        """Its input, as it comes. In a join, use those of `inputs`."""
        return self._first.chunks

    @property
    def time_left(self) -> float:
        """The seconds until its deadline, to pass as a `timeout` or a `ttl`."""
        return _time_left(self._first.note)

    @property
    def cancelled(self) -> bool:
        """Whether nobody wants the result any more. A handler that yields is stopped unasked."""
        return self.reason is not None or not self.time_left
