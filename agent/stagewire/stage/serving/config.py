"""A Stage's options, as they apply to its pod's edges."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stagewire.codec import Converter
from stagewire.stage.notes import Note
from stagewire.wire import Wire

Handler = Callable[[Any], Any]  # of a Request, or of a list of them

_MOST_KEPT = 1024  # batches of streamed inputs, for all of a worker's requests


@dataclass(frozen=True)
class WorkerConfig:
    wire: Wire
    handler: Handler
    budgets: Mapping[str, int]  # of the inbound edges
    sources: tuple[str, ...]
    is_join: bool
    quorum: int | None
    join_timeout: float
    convert: Converter | None  # to the type that the handler's annotation names
    outbound: tuple[str, ...]
    to: str | None
    concurrency: int
    batch_size: int | None
    batch_wait: float
    prefetch: int | None
    attempts: int
    hang_timeout: float | None

    @cached_property
    def joined(self) -> tuple[str, ...]:
        """A join's sources. With only one, it has nothing to join but the copies of a request."""
        return self.sources if self.is_join and (len(self.sources) > 1 or self.quorum) else ()

    def joined_for(self, note: Note, is_own_copy: bool = False) -> tuple[str, ...]:
        """The same for one message's request."""
        return (
            self.sources if self.is_join and note.branch.copy and not is_own_copy else self.joined
        )

    @cached_property
    def claimed_from(self) -> tuple[str, ...]:
        """A join that needs all its sources claims requests from the first."""
        return self.sources[:1] if self.is_join and not self.quorum else self.sources

    @cached_property
    def unserved(self) -> tuple[str, ...]:
        """The inbound edges that are not among its sources."""
        return tuple(stage for stage in self.budgets if stage not in self.sources)

    @cached_property
    def most_kept(self) -> int:
        """How many batches of one input may stay with their sender after they have been read."""
        return min(max(_MOST_KEPT // (self.concurrency * (self.batch_size or 1)), 2), 64)

    @cached_property
    def is_async(self) -> bool:
        return self._handler_is(inspect.iscoroutinefunction, inspect.isasyncgenfunction)

    @cached_property
    def needs_whole_inputs(self) -> bool:
        """Whether one request that is still being streamed would hold up others' results."""
        is_generator = self._handler_is(inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        return (self.batch_size or 1) > 1 and not is_generator

    def joins(self, stage: str, note: Note) -> bool:
        """Whether a join here will ask `stage` for this empty message, by its offer."""
        joined = self.joined_for(note)
        brings_skips = not note.branch.skipped(self.wire.stage).isdisjoint(joined)
        return note.is_sent_twice and (stage in joined or brings_skips)

    def _handler_is(self, *tests: Callable[[Any], bool]) -> bool:
        functions = self.handler, type(self.handler).__call__
        return any(test(function) for test in tests for function in functions)
