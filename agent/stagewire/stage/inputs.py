"""What one stage sent for a request, and how much of it that stage still keeps."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from stagewire.core import Delivery, run
from stagewire.errors import StagewireError, StreamAborted, Timeout
from stagewire.protocol.address import Address
from stagewire.stage.notes import StageFailure, decode_note, read_header
from stagewire.streams.merging import Merger
from stagewire.streams.reader import StreamReader
from stagewire.wire import Wire

_MOST_KEPT = 64  # batches
_STALL_SECONDS = 1.0
_TURN_SECONDS = 0.02  # in a join, how long one input is waited for before the others are read


class Input:
    """Read it as `payload` or as `chunks`, however it came."""

    def __init__(self, wire: Wire, stage: str, delivery: Delivery, budget: int) -> None:
        """`delivery` is held. Raises UnsupportedValue if its header cannot be read."""
        self.origin, self.note = read_header(delivery, stage, wire.stage)
        self._value, delivery.value = delivery.value, None
        self._share_comes_last = self.note.branch.share is None
        self._is_merged = self._has_value = False  # merging has begun, and has ended
        self._merging = threading.Lock()
        self._is_iterated = False  # to its end
        self.waited = 0.0  # for chunks, while the handler ran
        self.peers: Iterable[Input] = ()  # all the inputs of a join
        self._stage, self._here, self._io = stage, wire.stage, wire.client.blocking
        self._budget = budget
        self._delivery = delivery
        self._pulling = threading.Lock()
        self._ahead: deque[Any] = deque()
        self._pulled_at = time.monotonic()
        self._has_ended = not self.note.stream  # all of it has been fetched
        self._reader: StreamReader | None = None
        if self.note.stream:
            first = Address("stream", self.origin.id, self.origin.token, self.note.stream)
            self._reader = StreamReader(
                wire.client, stage, first, math.inf, sender=delivery.sender, writer=self.note.writer
            )
            self._reader.held = []

    @classmethod
    def skipped(cls, wire: Wire, stage: str) -> Input:
        """For a join's source that sends nothing."""
        nothing = cls(wire, stage, Delivery(Address("skip"), None, None, "", 0, 0), 0)
        nothing.note.empty = True
        return nothing

    @property  # before Python 3.12, a cached_property would hold up every other Input's too
    def payload(self) -> Any:
        """If it came as chunks, all of them merged."""
        if self._reader:
            with self._merging:
                if not self._has_value:
                    self._value, self._has_value = self._merged(), True
        return self._value

    def _merged(self) -> Any:
        if self._is_iterated:
            raise ValueError("`chunks` has used up the input; read either `payload` or `chunks`")
        merger, chunks = Merger(), self.chunks
        self._is_merged = True
        for chunk in chunks:
            merger.add(chunk)
        return merger.take()

    @property
    def chunks(self) -> Iterator[Any]:
        """Its chunks as they come. An input that came whole is one chunk."""
        if self._is_merged:
            raise ValueError("`payload` has used up the chunks; read either `payload` or `chunks`")
        return self._chunks

    @cached_property
    def _chunks(self) -> Iterator[Any]:
        if self._reader:
            yield from self._read()
            self._is_iterated = True
        elif not self.note.empty:
            yield self._value

    # For the worker

    @property
    def is_only_failure(self) -> bool:
        return self.note.failure is not None and not self._ahead

    def has_data(self, timeout: float) -> bool:
        """True if a chunk is buffered, or the input has ended.

        While it waits, a join's other inputs are read ahead. They may all come from one handler,
        which cannot go on with this input until the others have room.
        """
        if self._ahead or self._is_over or self._pull(_TURN_SECONDS if self.peers else timeout):
            return True
        for other in self.peers:
            if other is not self:
                other.read_ahead()
        return False

    def read_ahead(self) -> None:
        for _ in range(_MOST_KEPT):
            if self._is_over or self._pulling.locked() or not self._pull(_TURN_SECONDS):
                return

    def await_share(self) -> None:
        """Read to the end if its share comes there. Raises if it fails first."""
        if self._share_comes_last:
            for _ in self._read():
                pass

    def start(self) -> None:
        self._delivery.start()

    def settle(self, consumed: bool) -> None:
        """Tell the sender that it need keep nothing more, or give it all back."""
        batches: list[Delivery] = []
        if self._reader:
            batches, self._reader.held = self._reader.held or [], None
            if not consumed:
                self._reader.detach()
        for delivery in (*batches, self._delivery):
            delivery.ack() if consumed else delivery.nack()

    def abort(self, reason: object) -> None:
        if self._reader:
            self._reader.abort(reason)

    @property
    def _is_over(self) -> bool:
        return self._has_ended or self.note.failure is not None

    def _read(self) -> Iterator[Any]:
        while True:
            began = time.monotonic()
            while not self.has_data(min(_STALL_SECONDS, self.origin.time_left)):
                if not self.origin.time_left:
                    raise Timeout(f"request {self.origin.id!r} has passed its deadline")
            self.waited += time.monotonic() - began
            if self._ahead:
                yield self._ahead.popleft()
            elif self.note.failure:
                raise self.note.failure.error(self.origin.id)
            elif self._is_over:
                return

    def _pull(self, timeout: float) -> bool:
        """Fetch a batch. False if none came."""
        reader = self._reader
        assert reader is not None
        with self._pulling:
            if self._is_over:  # another thread has just had the last
                return True
            self._make_room(reader)
            try:
                run(reader.fetch(self._io, timeout))
                note = decode_note(reader.note)
                self._ahead += reader.chunks
                self.note.timings, self.note.failure = note.timings, note.failure
                self.note.branch = note.branch
                reader.chunks.clear()
                self._has_ended = reader.ended
            except Timeout:
                return False
            except StagewireError as error:
                at = self._stage if isinstance(error, StreamAborted) else self._here
                self.note.failure = StageFailure(at, str(error))
            self._pulled_at = time.monotonic()
        return True

    def _make_room(self, reader: StreamReader) -> None:
        """Batches stay with their sender, for another try, only while it has room for more."""
        held = reader.held or []
        stalled = time.monotonic() - self._pulled_at > _STALL_SECONDS
        share = self._budget // (64 if stalled else 8)
        if len(held) >= _MOST_KEPT or sum(batch.size for batch in held) >= share:
            while held:
                held.pop(0).ack()
