"""What one stage adds to a request's history: its timing, its revision, and its handler's edits."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from msgspec.structs import replace

from stagewire import codec
from stagewire.errors import PoolFull
from stagewire.protocol.notices import ProgressUpdate
from stagewire.stage.branches import union
from stagewire.stage.metadata import decode_metadata, encode_metadata
from stagewire.stage.notes import MOST_TIMINGS, Context, History, Missing, Note, Timing
from stagewire.stage.serving.gathering import Inputs
from stagewire.stage.serving.inputs import Input
from stagewire.stage.serving.progress import ProgressSender, carried
from stagewire.wire import Wire

_making_sender = threading.RLock()


class Visit(History):
    def __init__(self, wire: Wire, revision: str, inputs: Inputs) -> None:
        first = inputs.first
        super().__init__(first.note.context, first.delivered)
        self.queued = self.transfer = self.computing = 0.0
        self.trace, self.too_large_for = self.context.trace, first.note.too_large_for
        self.metadata: dict[str, Any] | None = None  # these two once the handler has read them
        self.results: list[tuple[str, Any]] | None = None
        self._wire, self._here, self._revision, self._all = wire, wire.stage, revision, inputs
        self._sender: ProgressSender | None = None

    @property
    def _inputs(self) -> Collection[Input]:
        return self._all.received.values()

    @property
    def progress(self) -> ProgressSender:
        """Any thread may ask for it."""
        with _making_sender:
            if self._sender is None:
                origin, wire = self._all.first.origin, self.context.progress_to
                earlier = partial(_progress_of, self._all)
                self._sender = ProgressSender(self._wire.client, origin, wire, earlier)
            return self._sender

    @property
    def progressed_at(self) -> float:
        return self._sender.reported_at if self._sender else 0.0

    @property
    def missing(self) -> tuple[Missing, ...]:
        return union(*(each.note.missing for each in self._inputs), self._all.missing)

    def end(self) -> None:
        if self.context.progress_to:
            self.progress.end()

    @property
    def handler_seconds(self) -> float:
        """Less its waits for input."""
        return max(0.0, self.computing - sum(each.waited for each in self._inputs))

    def gathered(self) -> None:
        """All of a join's inputs are here."""
        inputs = self._inputs
        self.delivered = next((each.delivered for each in inputs if each.delivered), [])
        causes = (each.note.too_large_for for each in inputs if not self.delivered)
        self.too_large_for = max(causes, default="")
        if len({each.note.context.metadata for each in inputs} - {b""}) > 1:
            self.read_metadata()

    def read_metadata(self) -> dict[str, Any]:
        if self.metadata is None:
            contexts = self.context, *(each.note.context for each in self._inputs)
            self.metadata = {}
            for context in contexts:
                self.metadata |= decode_metadata(context.metadata)
        return self.metadata

    def read_delivered(self) -> list[tuple[str, Any]]:
        if self.too_large_for:
            raise PoolFull(
                "it cannot be resumed, as the results that its caller has are more than half the"
                f" budget of edge {self.too_large_for}; raise that edge's payloadSize"
            )
        if self.results is None:
            self.results = [(by, codec.decode(memoryview(data))) for by, data in self.delivered]
        return self.results

    def save(self) -> Callable[[], None]:
        """Returns what undoes all that a handler does to it from now on."""
        return partial(self._restore, copy.deepcopy(self.metadata))

    def _restore(self, metadata: dict[str, Any] | None) -> None:
        self.metadata, self.results = metadata, None

    def annotate(self, note: Note) -> None:
        notes = [each.note for each in self._inputs]
        if len(notes) == 1 and not self._all.missing:
            earlier, note.missing = notes[0].timings, notes[0].missing
        else:
            note.missing = self.missing
            earlier = tuple(dict.fromkeys(timing for each in notes for timing in each.timings))
        own = Timing(self._here, self.queued, self.transfer, self.handler_seconds)
        note.timings = (*earlier, own)[-MOST_TIMINGS:]
        if self.context.progress_to:
            note.progress = _progress_of(self._all, self._sender.latest if self._sender else None)
        if self.context.is_resumable:
            note.revisions = {self._here: self._revision}
            note.continued_by = "" if self.results is None else self._here
            for each in notes:
                note.revisions |= each.revisions or {}
                note.continued_by = note.continued_by or each.continued_by

    def onward_context(self) -> Context:
        context = self.context
        if self.metadata is not None:
            context = replace(context, metadata=encode_metadata(self.metadata))
        return context if self.trace is context.trace else replace(context, trace=self.trace)


def _progress_of(inputs: Inputs, own: ProgressUpdate | None = None) -> tuple[ProgressUpdate, ...]:
    earlier = [update for each in inputs for update in each.note.progress]
    return carried([*earlier, own] if own else earlier)
