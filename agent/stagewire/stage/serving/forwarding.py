"""From what a handler yields and returns to messages on the stage's edges."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Protocol

from stagewire.core import Client, Driver
from stagewire.errors import StagewireError
from stagewire.stage.branches import Branch
from stagewire.stage.copies import snapshot
from stagewire.stage.edges import asked_in
from stagewire.stage.forks import Fork
from stagewire.stage.notes import StageFailure
from stagewire.stage.outputs import Outputs
from stagewire.stage.serving.spool import Spool
from stagewire.stage.to import To
from stagewire.streams.merging import Merger


class Forwarder(Protocol):
    """The calls are any number of `chunk`, and then `finish`, or `fail` at any point."""

    @property
    def has_sent(self) -> bool:
        """Whether any chunk has left, so that the handler cannot be run again."""

    async def chunk(self, io: Driver, output: To) -> None: ...

    async def finish(self, io: Driver, last: Mapping[str, To], came: Branch) -> None:
        """With the last value for some stages, and the input's branch as it stood at its end."""

    async def fail(self, io: Driver, failure: StageFailure, came: Branch) -> None: ...


class RequestForwarder:
    """Chunks go as streams. Those for all of a stage's replicas go together, at the end."""

    def __init__(
        self, client: Client, outputs: Outputs, fork: Fork, spooled: Collection[str]
    ) -> None:
        """Chunks for the `spooled` stages must not wait for their reader."""
        self._client, self._outputs, self._fork, self._spooled = client, outputs, fork, spooled
        self._opened: dict[str, Branch] = {}
        self._spools: dict[str, Spool] = {}
        self._owes_skips = False
        self._for_all: dict[str, list[object]] = {}

    @property
    def has_sent(self) -> bool:
        return bool(self._opened)

    async def chunk(self, io: Driver, output: To) -> None:
        stage, value = output.stage, output.value
        if output.all_replicas:
            self._for_all.setdefault(stage, []).append(await snapshot(io, value))
            return
        if stage not in self._opened:
            self._opened[stage] = self._fork.open(stage)
            self._owes_skips = self._fork.owes_skips
        elif self._owes_skips or stage in self._spooled:
            if stage not in self._spools:
                send = partial(_send_chunk, self._outputs, stage, self._opened[stage])
                self._spools[stage] = Spool(self._client, send)
            await self._spools[stage].add(io, value)
            return
        elif self._spools:
            await self._close_spool(io, stage, self._opened[stage])
        await self._outputs.send_chunk(io, stage, value, self._opened[stage])

    async def finish(self, io: Driver, last: Mapping[str, To], came: Branch) -> None:
        outputs, for_all, topology = self._outputs, self._for_all, self._client.events.topology
        on_all = for_all.keys() | [stage for stage in last if last[stage].all_replicas]
        counts = tuple((stage, asked_in(topology, stage).count) for stage in sorted(on_all))
        for stage, branch in self._spooled_last(self._fork.close([*last, *for_all], came, counts)):
            if self._spools:
                await self._close_spool(io, stage, branch)
            if stage in for_all:
                chunks = for_all[stage] + ([last[stage].value] if stage in last else [])
                await outputs.send_chunks(io, stage, chunks, branch)
            elif stage in last:
                await outputs.send_last(io, stage, last[stage].value, branch)
            elif stage in self._opened and self._opened[stage].share is not None:
                await outputs.end_stream(io, stage, self._opened[stage])
            else:
                await outputs.send_empty(io, stage, branch)

    async def fail(self, io: Driver, failure: StageFailure, came: Branch) -> None:
        outputs = self._outputs
        streaming = outputs.streaming
        branches = self._fork.fail(streaming, outputs.sent_to - {*streaming}, came)
        for stage, branch in self._spooled_last(branches):
            with contextlib.suppress(StagewireError):  # then the deadline will tell the caller
                await self._close_spool(io, stage, branch)
                could_overtake = branch.is_skip and streaming  # the chunks that came before it
                await outputs.send_empty(io, stage, branch, None if could_overtake else failure)
        outputs.abort(failure.message)

    def _spooled_last(self, branches: Mapping[str, Branch]) -> list[tuple[str, Branch]]:
        return sorted(branches.items(), key=lambda item: item[0] in self._spools)

    async def _close_spool(self, io: Driver, stage: str, branch: Branch) -> None:
        if spool := self._spools.pop(stage, None):
            if branch is not self._opened[stage]:  # a join may read nothing until it has the lead
                await self._outputs.send_lead(io, stage, branch, is_last=True)
            await spool.close(io)


async def _send_chunk(
    outputs: Outputs, stage: str, branch: Branch, io: Driver, value: object
) -> None:
    await outputs.send_chunk(io, stage, value, branch)


class OfferForwarder:
    """For a plain offer. Each output is a plain offer too, which `take` or a Stage can read."""

    has_sent = False

    def __init__(self, whole: RequestForwarder) -> None:
        self._whole = whole
        self._chunks: dict[str, Merger] = defaultdict(lambda: Merger(copy=True))
        self._on_all: dict[str, bool] = {}

    async def chunk(self, io: Driver, output: To) -> None:
        self._chunks[output.stage].add(output.value)
        self._on_all[output.stage] = output.all_replicas

    async def finish(self, io: Driver, last: Mapping[str, To], came: Branch) -> None:
        for stage in self._chunks.keys() & last.keys():
            self._chunks[stage].add(last[stage].value)
        merged = {
            stage: To(stage, merger.take(), all_replicas=self._on_all[stage])
            for stage, merger in self._chunks.items()
        }
        await self._whole.finish(io, {**last, **merged}, came)

    async def fail(self, io: Driver, failure: StageFailure, came: Branch) -> None:
        """There is no caller to tell, but a join may be waiting."""
        await self._whole.fail(io, failure, came)
