"""What one stage adds to a request's history: its timing, its revision, and its handler's edits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from stagewire import codec
from stagewire.errors import PoolFull
from stagewire.stage.metadata import decode_metadata, encode_metadata
from stagewire.stage.notes import MOST_TIMINGS, Context, History, Note, Timing
from stagewire.stage.serving.inputs import Input


class Visit(History):
    def __init__(self, here: str, revision: str, first: Input, inputs: Mapping[str, Input]) -> None:
        """A join's `inputs` fill up as they come."""
        super().__init__(first.note.context, first.delivered)
        self.queued = self.transfer = self.computing = 0.0
        self.trace, self.too_large_for = self.context.trace, first.note.too_large_for
        self.metadata: dict[str, Any] | None = None  # these two once the handler has read them
        self.results: list[tuple[str, Any]] | None = None
        self._here, self._revision, self._inputs = here, revision, inputs

    @property
    def handler_seconds(self) -> float:
        """Less its waits for input."""
        return max(0.0, self.computing - sum(each.waited for each in self._inputs.values()))

    def gathered(self) -> None:
        """All of a join's inputs are here."""
        inputs = self._inputs.values()
        self.delivered = next((each.delivered for each in inputs if each.delivered), [])
        causes = (each.note.too_large_for for each in inputs if not self.delivered)
        self.too_large_for = max(causes, default="")
        if len({each.note.context.metadata for each in inputs} - {b""}) > 1:
            self.read_metadata()

    def read_metadata(self) -> dict[str, Any]:
        if self.metadata is None:
            contexts = self.context, *(each.note.context for each in self._inputs.values())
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
        notes = [each.note for each in self._inputs.values()]
        if len(notes) == 1:
            earlier = notes[0].timings
        else:
            earlier = tuple(dict.fromkeys(timing for each in notes for timing in each.timings))
        own = Timing(self._here, self.queued, self.transfer, self.handler_seconds)
        note.timings = (*earlier, own)[-MOST_TIMINGS:]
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
