"""All of a request's inputs at one stage, and the wait for them. Only a join has several.

A join takes requests from its first source, and asks the others for the same ones. Where that
source is asked on all its replicas, or the join has a quorum, any input can come first. Senders
then choose one replica of the join for all of them. If two have begun on one request all the same,
the senders tell one to hand its inputs back.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator

from stagewire.core import Delivery, Driver
from stagewire.errors import Timeout, UnknownEdge
from stagewire.protocol import reasons
from stagewire.protocol.notices import LateWork
from stagewire.stage import queues
from stagewire.stage.branches import Branch, joined, union
from stagewire.stage.graph import graph_of
from stagewire.stage.notes import Missing, StageFailure
from stagewire.stage.serving.claims import Claims
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.inputs import TURN_SECONDS, Input
from stagewire.stage.serving.tally import Cut, Slot, Tally, slot_of

_LOOK_SECONDS = 0.25  # how often a wait for data looks at whether it is still wanted
_REDELIVERY_SECONDS = 5.0  # a stream's first batch that does not come again by then has been freed
_JOIN_SECONDS = 300.0  # how long a plain offer, which has no deadline, waits for the others


class Inputs:
    def __init__(self, config: WorkerConfig, stage: str, delivery: Delivery) -> None:
        """Raises UnsupportedValue."""
        self.first = first = Input(config, stage, delivery)
        is_skip = delivery.address.kind == "skip"
        self._lead = first if is_skip and delivery.address == queues.LEADS else None
        self.joined = (
            () if is_skip and not self._lead else config.joined_for(first.note, first.is_copy)
        )
        self.received = {} if self._lead else {slot_of(stage, first.note.branch): first}
        # As the handler sees them. A join's are filled in when it has all that it will have.
        self.by_stage: dict[str, Input | list[Input]] = {} if self.joined else {stage: first}
        self.missing: tuple[Missing, ...] = ()
        self.cut: Cut | None = None
        self.is_gathering = bool(self.joined)
        self.namesakes: Collection[Inputs] = ()  # of this worker's other offers with its key
        self._config, self._here, self._began = config, config.wire.stage, time.monotonic()
        self._is_plain_offer = not first.origin.token
        # An empty message can bring skips on an edge that the join does not serve.
        self._unserved = {*(() if self._is_plain_offer else config.unserved)}
        self._foreign: list[Input] = []  # plain offers of its key that belong with another
        self._claims: Claims | None = None
        self._yield_at = math.inf  # when to hand its inputs back, for another replica
        self._verdict: StageFailure | None = None

    def __iter__(self) -> Iterator[Input]:
        """Those that senders keep. Any thread may call it."""
        return iter([*self.received.values(), *filter(None, [self._lead])])

    @property
    def branch(self) -> Branch:
        if self.cut:
            return self.cut.branch
        branches = [each.note.branch for each in self.received.values()]
        return joined(branches, self._here) if self.joined and branches else self.first.note.branch

    @property
    def failure(self) -> StageFailure | None:
        failures = (each.note.failure for each in self.received.values())
        return self._verdict or next(filter(None, failures), None)

    @property
    def has_failed(self) -> bool:
        """Whether one has failed, and has no earlier chunks for the handler to read."""
        return bool(self._verdict) or any(each.is_only_failure for each in self.received.values())

    @property
    def is_empty(self) -> bool:
        return all(each.note.empty for each in self.received.values())

    @property
    def is_new(self) -> bool:
        """Whether it is a join's that has only its first input."""
        return self.is_gathering and len(self.received) == 1

    @property
    def starts_anywhere(self) -> bool:
        """Whether it is a join's, of which any input can be the first to come."""
        return bool(self.joined and (self._config.quorum or self.first.note.branch.copy))

    @property
    def late_work(self) -> LateWork | None:
        """For the parts that it has gone on without."""
        if not ((cut := self.cut) and self.missing):
            return None
        origin = self.first.origin
        return LateWork(origin.id, origin.token, cut.cutoff, cut.stages, cut.passed_over)

    async def gather(self, io: Driver, is_wanted: Callable[[], bool]) -> bool:
        """Until each has data, or one has failed. False if they are no longer wanted."""
        if self.joined:
            self._claims = Claims(io, self.first.origin, self._found)
            collect = self._await_quorum if self._config.quorum else self._await_all
            try:
                if not await collect(io, self._claims, is_wanted):
                    return False
            finally:
                self.is_gathering = False
                await self._claims.close()
                self._claims = None
                self._release_foreign()
        return await self._await_data(io, is_wanted)

    def take(self, came: Input) -> bool:
        """Add an input, if it belongs with these."""
        is_free = slot_of(came.stage, came.note.branch) not in self.received
        if not (self.is_gathering and self._belongs(came) and (is_free or came.origin.token)):
            return False
        self._add(came)
        return True

    def give_way(self) -> None:
        """To another replica. If they were handed back before, that one may be stuck."""
        if self.is_gathering and self.starts_anywhere and self._claims:
            pause = _LOOK_SECONDS if self.first.delivery.redelivered else 0.0
            self._yield_at = min(self._yield_at, time.monotonic() + pause)
            self._claims.wake()

    def pass_over(self) -> None:
        """Make it an empty message, as the join has run without it, and its share is still due."""
        note, branch = self.first.note, self.first.note.branch
        note.branch = Branch(branch.id, branch.share, branch.hops, branch.path)
        note.empty, self.joined, self.is_gathering = True, (), False
        if self._claims:
            self._claims.wake()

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
        if claims := self._claims:
            claims.wake()

    def unlink(self) -> None:
        """A join's refer to each other, which would keep their memory until a collection."""
        for each in self.received.values():
            each.peers = ()

    # Waiting

    async def _await_all(self, io: Driver, claims: Claims, is_wanted: Callable[[], bool]) -> bool:
        while is_wanted() and time.monotonic() < self._yield_at:
            # No caller cancels a plain offer's other inputs, so they are fetched all the same.
            if self.has_failed and not self._is_plain_offer:
                return True
            self._check_is_joinable(tally := self._tally())
            if not tally.absent:
                self._arrange(tally)
                return True
            self._ask(claims, tally)
            streams = [each for each in self.received.values() if each.is_open]
            for each in streams:  # what has not come may be waiting for this to be read
                await each.read_ahead(io)
            await claims.wait(0.0 if streams else _LOOK_SECONDS)
        return False

    async def _await_quorum(
        self, io: Driver, claims: Claims, is_wanted: Callable[[], bool]
    ) -> bool:
        """A streamed input counts once all of it is here, so that none can hold the handler up."""
        due, reading = self._began + self._config.join_timeout, set[Input]()
        while is_wanted() and (now := time.monotonic()) < self._yield_at:
            if not self.joined:  # it has been passed over
                return True
            self._check_is_joinable(tally := self._tally())
            came, asked = self.received, tally.asked()
            streams = [each for each in came.values() if each.is_open]
            failed = [slot for slot in asked if slot in came and came[slot].note.failure]
            pending = [slot for slot in asked if slot not in came or came[slot].is_open]
            needed = min(self._config.quorum or 1, len(asked))
            if len(asked) - len(failed) < needed:
                self._fail(came[failed[0]], is_alone=len(asked) == 1)
                return True
            has_quorum = len(asked) - len(failed) - len(pending) >= needed
            if has_quorum and (now >= due or not (pending or streams)):
                self._go_on(tally)
                return True
            self._ask(claims, tally)
            for each in {*streams} - reading:
                reading.add(each)
                claims.spawn(each.fetch_all(io))
            await claims.wait(min(due - now, _LOOK_SECONDS) if has_quorum else _LOOK_SECONDS)
        return False

    async def _await_data(self, io: Driver, is_wanted: Callable[[], bool]) -> bool:
        since = time.monotonic()
        while is_wanted():
            if self.has_failed and not self._is_plain_offer:
                return True
            if (silent := await self._first_without_data(io)) is None:
                return True
            if silent.delivery.redelivered and time.monotonic() > since + _REDELIVERY_SECONDS:
                message = "a worker died after reading more chunks than could be kept"
                silent.note.failure = StageFailure(self._here, message, True, "PayloadLost")
        return False

    async def _first_without_data(self, io: Driver) -> Input | None:
        for each in self.received.values():
            if not await each.has_data(io, _LOOK_SECONDS):
                return each
        return None

    def _ask(self, claims: Claims, tally: Tally) -> None:
        if self._foreign and time.monotonic() > self._foreign[0].came_at + _LOOK_SECONDS:
            self._release_foreign()
        claims.ask_for(
            {**dict.fromkeys(self._unserved if tally.absent else (), 1), **tally.awaited}
        )

    def _found(self, stage: str, delivery: Delivery) -> None:
        try:
            came = Input(self._config, stage, delivery)
        except BaseException:
            delivery.nack()
            raise
        if stage not in self.joined:
            self._unserved.discard(stage)
            self._add(came) if self._config.joins(stage, came.note) else came.settle(consumed=False)
        elif not any(each.take(came) for each in (self, *self.namesakes)):
            self._foreign.append(came)

    def _belongs(self, came: Input) -> bool:
        return not self._is_plain_offer or all(came.origin.can_join(each.origin) for each in self)

    def _add(self, came: Input) -> None:
        if self.received.setdefault(slot_of(came.stage, came.note.branch), came) is not came:
            came.settle(consumed=True)  # a worker died after sending it, and another ran it again
            came.abort("it was sent twice")
        if self._claims:
            self._claims.wake()

    def _release_foreign(self) -> None:
        while self._foreign:
            self._foreign.pop().settle(consumed=False)

    # Deciding

    def _tally(self) -> Tally:
        topology, origin = self._config.wire.client.events.topology, self.first.origin
        came = {slot: each.note.branch for slot, each in self.received.items()}
        peers = list(self.received.values())
        for each in peers:
            each.peers = peers
        # A lead's own message must still be fetched, unless that is from one of the sources.
        lead = self._lead if self.first.stage in self.joined else None
        skipped = lead.note.branch.skipped(self._here) if lead else ()
        graph = graph_of(topology, origin.caller, origin.unread)
        return Tally(graph, topology, self._here, self.joined, came, skipped)

    def _check_is_joinable(self, tally: Tally) -> None:
        """Raises if waiting for what is absent is of no use."""
        for each in self.received.values():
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
        if self._is_plain_offer and tally.absent and time.monotonic() > self._began + _JOIN_SECONDS:
            raise Timeout(
                f"{', '.join(tally.awaited)} offered nothing under its key in {_JOIN_SECONDS:g}s;"
                " offer something on each edge of a join, or submit requests with a Caller",
                tally.absent[0][0],
            )

    def _fail(self, cause: Input, is_alone: bool) -> None:
        assert cause.note.failure is not None
        failure, quorum = cause.note.failure, self._config.quorum
        message = f"{failure.message}; so {self._here} cannot reach its quorum of {quorum}"
        self._verdict = failure if is_alone else failure._replace(message=message)

    def _go_on(self, tally: Tally) -> None:
        """With the inputs that are whole."""
        came = self.received
        kept = {
            slot: each for slot, each in came.items() if not (each.is_open or each.note.failure)
        }
        cut = tally.cut({slot: each.note.branch for slot, each in kept.items()})
        dropped = [each for slot, each in came.items() if slot not in kept]
        for each in dropped:  # its share would never reach the caller
            if each.note.failure and not each.note.branch.is_late_for(cut.cutoff):
                self._verdict = each.note.failure
                return
        self.missing = tuple(slot for slot in tally.asked() if slot not in kept)
        self.cut, self.received = cut, kept
        for each in dropped:
            each.peers = ()
            is_late = each.note.branch.is_late_for(cut.cutoff)
            each.settle(consumed=is_late)
            if is_late:
                each.abort(reasons.LATE_WORK)
        self._arrange(tally)

    def _arrange(self, tally: Tally) -> None:
        """In the order of the sources, and of their replicas."""
        came, peers = self.received, list(self.received.values())
        self.received = {slot: came[slot] for slot in union(tally.slots, came) if slot in came}
        for each in peers:
            each.peers = peers

        def at(slot: Slot) -> Input:
            return came.get(slot) or Input.skipped(self._config, slot[0])

        for source, count in tally.counts.items():
            self.by_stage[source] = (
                [at((source, n)) for n in range(count)] if count else at((source, None))
            )
