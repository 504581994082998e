"""Collecting one request's inputs at a join: all of them, or a quorum. On the progress thread.

A join takes requests from its first source, and asks the others for the same ones. Where that
source is asked on all its replicas, or the join has a quorum, any input can come first. Senders
then choose one replica of the join for all of them. If two have begun on one request all the same,
the senders tell one to hand its inputs back.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection

from stagewire.core import Delivery, Driver
from stagewire.errors import Timeout, UnknownEdge
from stagewire.protocol import reasons
from stagewire.protocol.notices import LateWork
from stagewire.stage.branches import union
from stagewire.stage.graph import graph_of
from stagewire.stage.notes import Missing, StageFailure
from stagewire.stage.serving.claims import Claims
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.inputs import LOOK_SECONDS, Input
from stagewire.stage.serving.tally import Cut, Slot, Tally, slot_of

_JOIN_SECONDS = 300.0  # how long a plain offer, which has no deadline, waits for the others


class Join:
    def __init__(
        self, config: WorkerConfig, sources: tuple[str, ...], first: Input, came: dict[Slot, Input]
    ) -> None:
        """It adds to `came`, which has `first` unless that is a lead."""
        self.sources = sources
        self.is_collecting = True
        self.starts_anywhere = bool(config.quorum or first.note.branch.copy)
        self.namesakes: Collection[Join] = ()  # this worker's, for plain offers with its key
        # These four are its outcome.
        self.by_stage: dict[str, Input | list[Input]] = {}
        self.missing: tuple[Missing, ...] = ()
        self.cut: Cut | None = None
        self.failure: StageFailure | None = None
        self._config, self._here, self._first, self._came = config, config.wire.stage, first, came
        self._is_plain_offer = not first.origin.token
        # A lead's own message must still be fetched, unless that is from one of the sources.
        is_complete_lead = not came and first.stage in sources
        self._skipped = first.note.branch.skipped(self._here) if is_complete_lead else set()
        # An empty message can bring skips on an edge that the join does not serve.
        self._unserved = set(() if self._is_plain_offer else config.unserved)
        self._foreign: list[Input] = []  # plain offers of its key that belong with another
        self._reading: set[Input] = set()  # streams
        self._claims: Claims | None = None
        self._gives_way_at = math.inf

    @property
    def late_work(self) -> LateWork | None:
        """For the parts that it has gone on without."""
        if not ((cut := self.cut) and self.missing):
            return None
        origin, late = self._first.origin, cut.late
        return LateWork(origin.id, origin.token, cut.cutoff, late.stages, late.passed_over)

    async def collect(self, io: Driver, is_wanted: Callable[[], bool]) -> bool:
        """False if the request is no longer wanted, or is for another replica."""
        self._claims = claims = Claims(io, self._first.origin, self._found)
        try:
            while self.is_collecting:
                if not is_wanted() or time.monotonic() >= self._gives_way_at:
                    return False
                tally = self._tally()
                if self._config.quorum:
                    await self._toward_quorum(io, claims, tally)
                else:
                    await self._toward_all(io, claims, tally)
            return True
        finally:
            self.is_collecting, self._claims = False, None
            await claims.close()
            self._release_foreign()

    def take(self, came: Input) -> bool:
        """Add an input, if it belongs with these."""
        if self._is_plain_offer:
            others = self._first, *self._came.values()
            is_taken = slot_of(came.stage, came.note.branch) in self._came
            if is_taken or not all(came.origin.can_join(each.origin) for each in others):
                return False
        if self.is_collecting:
            self._add(came)
        return self.is_collecting

    def give_way(self) -> None:
        """To another replica. If its inputs were handed back before, that one may be stuck."""
        pause = LOOK_SECONDS if self._first.delivery.redelivered else 0.0
        self._gives_way_at = min(self._gives_way_at, time.monotonic() + pause)
        self.wake()

    def stop(self) -> None:
        self.is_collecting = False
        self.wake()

    def wake(self) -> None:
        """Any thread may call it."""
        if claims := self._claims:
            claims.wake()

    # One step each, which ends the collecting or waits for news

    async def _toward_all(self, io: Driver, claims: Claims, tally: Tally) -> None:
        inputs = list(self._came.values())
        # No caller cancels a plain offer's other inputs, so they are fetched all the same.
        if any(each.is_only_failure for each in inputs) and not self._is_plain_offer:
            self.stop()
            return
        self._check_is_joinable(tally)
        if not tally.absent:
            self._arrange(tally)
            return
        self._ask(claims, tally)
        streams = [each for each in inputs if each.is_open]
        for each in streams:  # what has not come may be waiting for this to be read
            await each.read_ahead(io)
        await claims.wait(0.0 if streams else LOOK_SECONDS)

    async def _toward_quorum(self, io: Driver, claims: Claims, tally: Tally) -> None:
        """A streamed input counts once all of it is here, so that none can hold the handler up."""
        self._check_is_joinable(tally)
        came, asked = self._came, tally.asked()
        streams = {each for each in came.values() if each.is_open}
        failures = [why for slot in asked if slot in came and (why := came[slot].note.failure)]
        pending = sum(slot not in came or came[slot].is_open for slot in asked)
        needed = min(self._config.quorum or 1, len(asked))
        has_quorum = len(asked) - len(failures) - pending >= needed
        left = self._first.came_at + self._config.join_timeout - time.monotonic()
        if failures and len(asked) + tally.unforeseen - len(failures) < needed:
            self._fail(failures[0], is_alone=len(asked) == 1)
        elif has_quorum and (left <= 0 or not (pending or streams)):
            self._go_on(tally)
        else:
            self._ask(claims, tally)
            for each in streams - self._reading:
                claims.spawn(each.fetch_all(io))
            self._reading |= streams
            await claims.wait(min(left, LOOK_SECONDS) if has_quorum else LOOK_SECONDS)

    def _ask(self, claims: Claims, tally: Tally) -> None:
        if self._foreign and time.monotonic() > self._foreign[0].came_at + LOOK_SECONDS:
            self._release_foreign()
        claims.ask_for(dict.fromkeys(self._unserved if tally.absent else (), 1) | tally.awaited)

    def _found(self, stage: str, delivery: Delivery) -> None:
        try:
            came = Input(self._config, stage, delivery)
        except BaseException:
            delivery.nack()
            raise
        if stage not in self.sources:
            self._unserved.discard(stage)
            if not (self._config.joins(stage, came.note) and self.take(came)):
                came.settle(consumed=False)
        elif not any(each.take(came) for each in (self, *self.namesakes)):
            self._foreign.append(came)

    def _add(self, came: Input) -> None:
        if self._came.setdefault(slot_of(came.stage, came.note.branch), came) is not came:
            came.settle(consumed=True)  # a worker died after sending it, and another ran it again
            came.abort("it was sent twice")
        self.wake()

    def _release_foreign(self) -> None:
        while self._foreign:
            self._foreign.pop().settle(consumed=False)

    # Deciding

    def _tally(self) -> Tally:
        topology, origin = self._config.wire.client.events.topology, self._first.origin
        self._link()
        graph = graph_of(topology, origin.caller, origin.unread)
        branches = {slot: each.note.branch for slot, each in self._came.items()}
        return Tally(graph, topology, self._here, self.sources, branches, self._skipped)

    def _check_is_joinable(self, tally: Tally) -> None:
        """Raises if waiting for what is absent is of no use."""
        for each in self._came.values():
            if stage := each.note.branch.unjoined_at:
                raise UnknownEdge(
                    f"two of its branches can meet in stage {stage}, and this join takes one input"
                    f" from each edge; run {stage} with Stage(join=True) as well"
                )
            if each.is_copy:
                raise UnknownEdge(
                    f"{each.stage} sent it to all replicas of this join, and each of its other"
                    " inputs goes to only one; put a stage with no `join` in between"
                )
            failure = each.note.failure
            if failure and tally.absent and self._here in each.note.branch.undecided:
                raise failure.error(each.origin.id)  # the skips that it carried are lost
        behind = [] if self._is_plain_offer else tally.behind_itself()
        if behind and len(tally.asked()) - len(behind) < (self._config.quorum or math.inf):
            raise UnknownEdge(
                f"this join waits for {behind[0]}, which gets the request only from {self._here};"
                f" ask {behind[0]} from one stage, and gather its answers in another"
            )
        waited = time.monotonic() - self._first.came_at
        if self._is_plain_offer and tally.absent and waited > _JOIN_SECONDS:
            raise Timeout(
                f"{', '.join(tally.awaited)} offered nothing under its key in {_JOIN_SECONDS:g}s;"
                " offer something on each edge of a join, or submit requests with a Caller"
            ).at(tally.absent[0][0])

    def _fail(self, cause: StageFailure, is_alone: bool) -> None:
        result = f"; so {self._here} cannot reach its quorum of {self._config.quorum}"
        self.failure = cause._replace(message=cause.message + ("" if is_alone else result))
        self.stop()

    def _go_on(self, tally: Tally) -> None:
        """With the inputs that are whole."""
        came = self._came
        dropped = {slot: each for slot, each in came.items() if each.is_open or each.note.failure}
        cut = tally.cut({slot: came[slot].note.branch for slot in came if slot not in dropped})
        late = {each for each in dropped.values() if each.note.branch.is_late_for(cut.cutoff)}
        for each in dropped.values():
            if each.note.failure and not (each in late or each.can_be_passed_over):
                self._fail(each.note.failure, is_alone=True)
                return
        kept = next((came[slot].note for slot in came if slot not in dropped), None)
        for slot, each in dropped.items():
            del came[slot]
            if kept:
                kept.progress += each.note.progress
            each.peers = ()
            each.settle(consumed=each in late)
            if each in late:
                each.abort(reasons.LATE_WORK)
        self.cut, self.missing = cut, tuple(slot for slot in tally.asked() if slot not in came)
        self._arrange(tally)

    def _arrange(self, tally: Tally) -> None:
        """In the order of the sources, and of their replicas."""
        came = self._came
        for slot in filter(came.__contains__, union(tally.slots, came)):
            came[slot] = came.pop(slot)
        self._link()

        def at(slot: Slot) -> Input:
            return came.get(slot) or Input.skipped(self._config, slot[0])

        for source, count in tally.counts.items():
            copies = [at((source, replica)) for replica in range(count or 0)]
            self.by_stage[source] = copies or at((source, None))
        self.stop()

    def _link(self) -> None:
        peers = list(self._came.values())
        for each in peers:
            each.peers = peers
