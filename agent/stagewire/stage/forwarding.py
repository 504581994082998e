"""From what a handler yields and returns to messages on the stage's edges."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Protocol

from stagewire.core import Driver, run
from stagewire.errors import StagewireError
from stagewire.stage.branches import Branch, Fork
from stagewire.stage.notes import StageFailure
from stagewire.stage.outputs import Outputs
from stagewire.stage.spool import Spool
from stagewire.streams.merging import Merger


class Forwarder(Protocol):
    """The calls are any number of `chunk`, and then `finish`, or `fail` at any point."""

    def chunk(self, stage: str, value: object) -> None: ...

    def finish(self, values: Mapping[str, object], came: Branch) -> None:
        """With the last value for some stages, and the input's branch as it stood at its end."""

    def fail(self, failure: StageFailure, came: Branch) -> None: ...

    def abort(self, reason: object) -> None:
        """Any thread may call it."""


class RequestForwarder:
    """Chunks go as streams."""

    def __init__(self, io: Driver, outputs: Outputs, fork: Fork) -> None:
        self._io, self._outputs, self._fork = io, outputs, fork
        self._opened: dict[str, Branch] = {}
        self._spools: dict[str, Spool] = {}
        self._owes_skips = False

    def chunk(self, stage: str, value: object) -> None:
        if stage not in self._opened:
            self._opened[stage] = self._fork.open(stage)
            self._owes_skips = self._fork.owes_skips
            self._send_chunk(stage, value)
        elif self._owes_skips:
            if stage not in self._spools:
                self._spools[stage] = Spool(partial(self._send_chunk, stage))
            self._spools[stage].add(value)
        else:
            self._close_spool(stage, self._opened[stage])
            self._send_chunk(stage, value)

    def finish(self, values: Mapping[str, object], came: Branch) -> None:
        io, outputs = self._io, self._outputs
        for stage, branch in self._spooled_last(self._fork.close(values, came)):
            self._close_spool(stage, branch)
            if stage in values:
                run(outputs.send_last(io, stage, values[stage], branch))
            elif stage in self._opened and self._opened[stage].share is not None:
                run(outputs.end_stream(io, stage))
            else:
                run(outputs.send_empty(io, stage, branch))

    def fail(self, failure: StageFailure, came: Branch) -> None:
        outputs = self._outputs
        streaming = outputs.streaming
        branches = self._fork.fail(streaming, outputs.sent_to - {*streaming}, came)
        for stage, branch in self._spooled_last(branches):
            with contextlib.suppress(StagewireError):  # then the deadline will tell the caller
                self._close_spool(stage, branch)
                could_overtake = branch.is_skip and streaming  # the chunks that came before it
                run(
                    outputs.send_empty(self._io, stage, branch, None if could_overtake else failure)
                )
        outputs.abort(failure.message)

    def abort(self, reason: object) -> None:
        self._outputs.abort(reason)

    def _send_chunk(self, stage: str, value: object) -> None:
        run(self._outputs.send_chunk(self._io, stage, value, self._opened[stage]))

    def _spooled_last(self, branches: dict[str, Branch]) -> list[tuple[str, Branch]]:
        return sorted(branches.items(), key=lambda item: item[0] in self._spools)

    def _close_spool(self, stage: str, branch: Branch) -> None:
        if spool := self._spools.pop(stage, None):
            if branch is not self._opened[stage]:  # a join may read nothing until it has the lead
                run(self._outputs.send_lead(self._io, stage, branch, is_last=True))
            spool.close()


class OfferForwarder:
    """For a plain offer. Each output is a plain offer too, which `take` or a Stage can read."""

    def __init__(self, whole: RequestForwarder) -> None:
        self._whole = whole
        self._chunks: dict[str, Merger] = defaultdict(lambda: Merger(copy=True))

    def chunk(self, stage: str, value: object) -> None:
        self._chunks[stage].add(value)

    def finish(self, values: Mapping[str, object], came: Branch) -> None:
        for stage in self._chunks.keys() & values.keys():
            self.chunk(stage, values[stage])
        merged = {stage: merger.take() for stage, merger in self._chunks.items()}
        self._whole.finish({**values, **merged}, came)

    def fail(self, failure: StageFailure, came: Branch) -> None:
        """There is no caller to tell, but a join may be waiting."""
        self._whole.fail(failure, came)

    def abort(self, reason: object) -> None:
        """Nothing is open."""
