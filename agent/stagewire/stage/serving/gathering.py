"""All of a request's inputs at one stage, and the wait for their data. Only a join has several."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from stagewire.core import Delivery, Driver
from stagewire.stage import queues
from stagewire.stage.branches import Branch, joined
from stagewire.stage.notes import Missing, StageFailure
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.inputs import LOOK_SECONDS, TURN_SECONDS, Input
from stagewire.stage.serving.joining import Join
from stagewire.stage.serving.tally import Cut, slot_of

_REDELIVERY_SECONDS = 5.0  # a stream's first batch that does not come again by then has been freed


class Inputs:
    def __init__(self, config: WorkerConfig, stage: str, delivery: Delivery) -> None:
        """Raises UnsupportedValue."""
        self.first = first = Input(config, stage, delivery)
        is_skip = delivery.address.kind == "skip"
        self._lead = first if is_skip and delivery.address == queues.LEADS else None
        self.received = {} if self._lead else {slot_of(stage, first.note.branch): first}
        sources = () if is_skip and not self._lead else config.joined_for(first.note, first.is_copy)
        self.join = Join(config, sources, first, self.received) if sources else None
        # As the handler sees them.
        self.by_stage: dict[str, Input | list[Input]] = (
            self.join.by_stage if self.join else {stage: first}
        )
        self._here = config.wire.stage

    def __iter__(self) -> Iterator[Input]:
        """Those that senders keep. Any thread may call it."""
        return iter([*self.received.values(), *filter(None, [self._lead])])

    @property
    def cut(self) -> Cut | None:
        return self.join.cut if self.join else None

    @property
    def missing(self) -> tuple[Missing, ...]:
        return self.join.missing if self.join else ()

    @property
    def branch(self) -> Branch:
        if not (self.join and self.received):
            return self.first.note.branch
        branches = [each.note.branch for each in self.received.values()]
        return self.join.cut.branch if self.join.cut else joined(branches, self._here)

    @property
    def failure(self) -> StageFailure | None:
        failures = (each.note.failure for each in self.received.values())
        return (self.join and self.join.failure) or next(filter(None, failures), None)

    @property
    def has_failed(self) -> bool:
        """Whether one has failed, and has no earlier chunks for the handler to read."""
        lacks_quorum = bool(self.join and self.join.failure)
        return lacks_quorum or any(each.is_only_failure for each in self.received.values())

    @property
    def is_empty(self) -> bool:
        return all(each.note.empty for each in self.received.values())

    async def gather(self, io: Driver, is_wanted: Callable[[], bool]) -> bool:
        """Until each has data, or one has failed. False if they are no longer wanted."""
        if (join := self.join) and not await join.collect(io, is_wanted):
            return False
        since = time.monotonic()
        while is_wanted():
            if self.has_failed and (self.first.origin.token or (join and join.failure)):
                return True
            if (silent := await self._first_without_data(io)) is None:
                return True
            if silent.delivery.redelivered and time.monotonic() > since + _REDELIVERY_SECONDS:
                message = "a worker died after reading more chunks than could be kept"
                silent.note.failure = StageFailure(self._here, message, True, "PayloadLost")
        return False

    def pass_over(self) -> None:
        """Make it an empty message, as its join has run without it, and its share is still due."""
        if (join := self.join) and join.is_collecting and len(self.received) == 1:
            note, branch, self.join = self.first.note, self.first.note.branch, None
            note.branch, note.empty = branch.passed_over(), True
            note.failure = None if self.first.can_be_passed_over else note.failure
            join.stop()

    async def read_to_end(self, io: Driver, is_wanted: Callable[[], bool]) -> bool:
        while still_open := [each for each in self.received.values() if each.is_open]:
            if not is_wanted():
                return False
            for each in still_open:
                await each.fetch(io, LOOK_SECONDS if len(still_open) == 1 else TURN_SECONDS)
        return True

    def settle(self, consumed: bool) -> None:
        for each in self:
            each.settle(consumed)

    def abort(self, reason: object) -> None:
        """Any thread may call it."""
        for each in self:
            each.abort(reason)
        if self.join:
            self.join.wake()

    def unlink(self) -> None:
        """A join's refer to each other, which would keep their memory until a collection."""
        for each in self.received.values():
            each.peers = ()

    async def _first_without_data(self, io: Driver) -> Input | None:
        for each in self.received.values():
            if not await each.has_data(io, LOOK_SECONDS):
                return each
        return None
