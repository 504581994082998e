"""All of a request's inputs at one stage, and the wait for them. Only a join has several."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from stagewire import core
from stagewire.core import Delivery, Driver
from stagewire.errors import AgentUnavailable, Timeout, UnknownEdge
from stagewire.protocol.address import Address
from stagewire.stage import queues
from stagewire.stage.branches import Branch, joined
from stagewire.stage.notes import Origin, StageFailure
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.inputs import TURN_SECONDS, Input

_LOOK_SECONDS = 0.25  # how often a wait for data looks at whether it is still wanted
_REDELIVERY_SECONDS = 5.0  # a stream's first batch that does not come again by then has been freed
_JOIN_SECONDS = 300.0  # how long a plain offer, which has no deadline, waits for the others


async def claim_offer(io: Driver, stage: str, origin: Origin, timeout: float) -> Delivery:
    """Receive and hold one request's offer, ahead of any older ones."""
    address = Address("offer", origin.id, origin.token)
    return await core.receive(io, stage, address, timeout, hold=True)


class Inputs:
    def __init__(self, config: WorkerConfig, stage: str, delivery: Delivery) -> None:
        """Raises UnsupportedValue."""
        self.first = Input(config, stage, delivery)
        is_skip = delivery.address.kind == "skip"
        self.joined = () if is_skip and delivery.address == queues.EMPTY else config.joined
        self._lead = self.first if is_skip and delivery.address == queues.LEADS else None
        self.received = {} if self._lead else {stage: self.first}  # by sender
        self.by_stage = dict(self.received)  # as the handler sees them
        self._config, self._first_stage = config, stage
        self._is_plain_offer = not self.first.origin.token

    def __iter__(self) -> Iterator[Input]:
        """Those that senders keep. Any thread may call it."""
        return iter([*self.received.values(), *filter(None, [self._lead])])

    @property
    def branch(self) -> Branch:
        branches = [each.note.branch for each in self.received.values()]
        return joined(branches or [self.first.note.branch], self._config.wire.stage)

    @property
    def failure(self) -> StageFailure | None:
        return next(filter(None, (each.note.failure for each in self.received.values())), None)

    @property
    def has_failed(self) -> bool:
        """Whether one has failed, and has no earlier chunks for the handler to read."""
        return any(each.is_only_failure for each in self.received.values())

    @property
    def is_empty(self) -> bool:
        return all(each.note.empty for each in self.received.values())

    async def gather(self, io: Driver, is_wanted: Callable[[], bool]) -> bool:
        """Until each has data, or one has failed. False if they are no longer wanted."""
        began = missing_at = time.monotonic()
        # An empty message can bring skips on an edge that the join does not serve.
        unserved = list(() if self._is_plain_offer else self._config.unserved)
        while is_wanted():
            # No caller cancels a plain offer's other inputs, so they are fetched all the same.
            if self.has_failed and not self._is_plain_offer:
                return True
            if self.joined and await self._ask_for_missing(io, unserved, time.monotonic() - began):
                missing_at = time.monotonic()
            elif (silent := await self._first_without_data(io)) is None:
                self._fill_in_skipped()
                return True
            elif (
                silent.delivery.redelivered and time.monotonic() > missing_at + _REDELIVERY_SECONDS
            ):
                message = "a worker died after reading more chunks than could be kept"
                silent.note.failure = StageFailure(self._config.wire.stage, message, True)
        return False

    async def read_to_end(self, io: Driver, is_wanted: Callable[[], bool]) -> bool:
        while still_open := [each for each in self.received.values() if each.is_open]:
            if not is_wanted():
                return False
            for each in still_open:
                await each.fetch(io, _LOOK_SECONDS if len(still_open) == 1 else TURN_SECONDS)
        return True

    def settle(self, consumed: bool) -> None:
        for each in self:
            each.settle(consumed)

    def abort(self, reason: object) -> None:
        """Any thread may call it."""
        for each in self:
            each.abort(reason)

    def unlink(self) -> None:
        """A join's refer to each other, which would keep their memory until a collection."""
        for each in self.received.values():
            each.peers = ()

    async def _first_without_data(self, io: Driver) -> Input | None:
        for each in self.received.values():
            if not await each.has_data(io, _LOOK_SECONDS):
                return each
        return None

    async def _ask_for_missing(self, io: Driver, unserved: list[str], waited: float) -> bool:
        """One round. True if some are still missing."""
        for stage in (asked := [*missing, *unserved] if (missing := self._missing()) else []):
            if stage in (missing := self._missing()) or (missing and stage in unserved):
                timeout = _LOOK_SECONDS if len(asked) == 1 else TURN_SECONDS
                await self._ask(io, stage, timeout, unserved)
        for each in self.received.values():
            each.peers = list(self.received.values())
            if self._missing():  # what has not come may be waiting for this to be read
                await each.read_ahead(io)
        self._check_is_joinable(missing := self._missing(), waited)
        return bool(missing)

    def _check_is_joinable(self, missing: list[str], waited: float) -> None:
        """Raises if waiting for the `missing` inputs is of no use."""
        for each in self.received.values():
            if stage := each.note.branch.unjoined_at:
                raise UnknownEdge(
                    f"two of its branches can meet in stage {stage}, and this join takes one input"
                    f" from each edge; run {stage} with Stage(join=True) as well"
                )
            failure = each.note.failure
            if failure and missing and self._config.wire.stage in each.note.branch.undecided:
                raise failure.error(each.origin.id)  # the skips that it carried are lost
        if self._is_plain_offer and missing and waited > _JOIN_SECONDS:
            raise Timeout(
                f"{', '.join(missing)} offered nothing under its key in {_JOIN_SECONDS:g}s; offer"
                " something on each edge of a join, or submit requests with a Caller"
            )

    def _missing(self) -> list[str]:
        """The sources of a join that have sent nothing so far, and are not known to be skipped."""
        here, notes = self._config.wire.stage, [each.note for each in self.received.values()]
        if self._first_stage in self.joined:  # else a lead's own message must still be fetched
            notes.append(self.first.note)
        skipped = [note.branch.skipped(here) for note in notes]
        known = set(self.received).union(*skipped)
        return [stage for stage in self.joined if stage not in known]

    async def _ask(self, io: Driver, stage: str, timeout: float, unserved: list[str]) -> None:
        """Take the request's input from `stage`, if it comes in time."""
        if (came := await self._claim(io, stage, timeout)) is None:
            return
        if stage not in unserved:
            self.by_stage[stage] = came
        else:
            unserved.remove(stage)
            if not self._config.joins(stage, came.note):
                came.settle(consumed=False)
                return
        self.received[stage] = came

    async def _claim(self, io: Driver, stage: str, timeout: float) -> Input | None:
        """Plain offers of its key that belong with another are held meanwhile, and handed back."""
        with contextlib.ExitStack() as others, contextlib.suppress(Timeout, AgentUnavailable):
            while True:
                found = await claim_offer(io, stage, self.first.origin, timeout)
                came = Input(self._config, stage, found)
                if all(came.origin.can_join(each.origin) for each in self):
                    return came
                others.callback(came.settle, consumed=False)
        return None

    def _fill_in_skipped(self) -> None:
        """In the order of the sources."""
        for stage in self.joined:
            came = self.by_stage.pop(stage, None)
            self.by_stage[stage] = came or Input.skipped(self._config, stage)
