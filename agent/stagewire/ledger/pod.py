"""The ledger of a whole pod: all its edges, and the calls that its clients make on them."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from stagewire.errors import UnknownEdge
from stagewire.ledger.interfaces import Call, Time
from stagewire.ledger.loans import Loans
from stagewire.ledger.mail import Mail, Mailbox
from stagewire.ledger.receiving.inbox import Inbox
from stagewire.ledger.sending.outbox import Outbox
from stagewire.pool.layout import EdgeEnd, lay_out
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.pool.watches import Watches
from stagewire.protocol import local
from stagewire.protocol.control import Losses, Routes
from stagewire.protocol.figures import Figures, Sightings
from stagewire.protocol.keys import REPLICA_EDGE

_REMOVED = local.Failure.of(
    UnknownEdge, "the edge was removed from the pipeline; restore it, or stop using it"
)


class Ledger:
    def __init__(
        self,
        pool: memoryview,
        edges: tuple[EdgeEnd, ...],
        is_held: Callable[[int, Hold], bool],
        tokens: Iterator[int],
        time: Time,
    ) -> None:
        """Carry on from whatever the pool holds."""
        self.loans = Loans(is_held, tokens, time.now)
        self.mail = Mail()
        self._sleepers: set[Call] = set()  # until a stir
        self._watches = Watches(pool, self._wake_sleepers)
        self.outboxes: dict[str, Outbox] = {}
        self.inboxes: dict[str, Inbox] = {}
        self.draining = False
        self.loads: dict[str, local.Load] = {}  # by reporter
        regions = [Region(pool, layout) for layout in lay_out(edges)]
        for region in regions:
            stage = region.layout.edge.stage
            if region.layout.edge.role == "sender":
                self.outboxes[stage] = Outbox(region, self.loans, self.mail, time)
                self.outboxes[stage].intake.adopt()
            else:
                self.inboxes[stage] = Inbox(region, self.loans, self._watches, time)
        for inbox in self.inboxes.values():  # last, as outbound payloads may lie in their room
            inbox.adopt()
        self.damaged = sum(region.damaged for region in regions)
        # The stages with which there is an edge now, which is all until the first assignment.
        self._senders, self._receivers = list(self.inboxes), list(self.outboxes)

    def assign(self, routes: Routes) -> None:
        for stage in self._receivers:
            if stage not in routes.outbound:
                for key in ("", *self.outboxes[stage].requests):
                    self.mail.announce(replace(_removal(stage), key=key))
        self.mail.set_topology(local.Topology(routes.edges, routes.roles))
        self._senders = [stage for stage in self.inboxes if stage in routes.inbound]
        self._receivers = [stage for stage in self.outboxes if stage in routes.outbound]
        for stage, outbox in self.outboxes.items():
            if stage in routes.outbound:
                outbox.assign(routes.outbound[stage])
            else:
                outbox.remove_edge(_REMOVED)
        for stage, inbox in self.inboxes.items():
            if stage not in routes.inbound:
                inbox.demands.refuse_all(_REMOVED)
            inbox.assign(routes.inbound.get(stage, ()))
            inbox.set_paused(stage in routes.paused)

    def handle(self, call: Call, request: local.EdgeRequest) -> None:
        if isinstance(request, local.Receive):
            if request.stage in self._senders:
                self.inboxes[request.stage].demands.wait(call, request)
            else:
                call.answer(_unknown_edge("receives from", self._senders))
        elif isinstance(request, local.Notify):
            self._notify(request)
            call.answer(local.Noted())
        elif request.stage not in self._receivers:
            call.answer(_unknown_edge("sends to", self._receivers))
        elif isinstance(request, local.Reserve):
            self.outboxes[request.stage].reserve(call, request)
        elif isinstance(request, local.Borrow):
            intake = self.outboxes[request.stage].intake
            call.answer(local.Credits([]) if self.draining else intake.borrow(request))
        elif isinstance(request, local.Allocate):
            self.outboxes[request.stage].intake.allocate(call, request)
        elif isinstance(request, local.AwaitRoom):
            self.outboxes[request.stage].await_room(call, request)
        elif isinstance(request, local.Abort):
            self.outboxes[request.stage].streams.abort(request.notice, request.unwritten)
            call.answer(local.Noted())
        else:
            call.answer(local.Discarded(self.outboxes[request.stage].discard(request.key)))

    def await_stir(self, call: Call, seen: int) -> None:
        def wake() -> local.Noted:
            self._sleepers.remove(call)
            return local.Noted()

        call.withdraw = wake
        self._sleepers.add(call)
        if self._watches.stirs != seen:
            call.give_up()

    def _wake_sleepers(self) -> None:
        for call in list(self._sleepers):
            call.give_up()

    def open_mailbox(self, writer: int) -> tuple[Mailbox, local.News]:
        news = local.News({}, [], whole=True, topology=self.mail.topology)
        news.notices += [_removal(stage) for stage in self.outboxes if stage not in self._receivers]
        for outbox in self.outboxes.values():
            progress, notices = outbox.streams.standing(writer)
            news.progress |= progress
            news.notices += [replace(notice, key="") for notice in notices]
        self.mail.boxes[writer] = Mailbox()
        return self.mail.boxes[writer], news

    def heard(self, notice: local.Notice, stage: str, from_receiver: bool) -> None:
        """From a peer. A request is off on every edge, whether or not its program still runs."""
        if notice.request:
            for outbox in self.outboxes.values():
                outbox.cancel(notice)
        elif from_receiver:
            self.outboxes[stage].streams.refuse(notice)
        if not notice.stream:
            self.mail.announce(replace(notice, stage=stage))

    def _notify(self, request: local.Notify) -> None:
        if request.upstream and request.stage in self.inboxes:
            self.inboxes[request.stage].notify(request.notice, request.sender)
        elif not request.upstream and request.stage in self.outboxes:
            self.outboxes[request.stage].cancel(request.notice)
            self.outboxes[request.stage].notify(request.notice)

    def tick(self) -> dict[str, list[str]]:
        """Let time pass. Returns the keys that expired, by receiving stage."""
        self.loans.sweep()
        for inbox in self.inboxes.values():
            inbox.tick()
        expired = {stage: outbox.tick(self.draining) for stage, outbox in self.outboxes.items()}
        return {stage: keys for stage, keys in expired.items() if keys}

    def recall_unused(self) -> None:
        """Take back what was lent ahead of need. Any client that is left will ask again."""
        for outbox in self.outboxes.values():
            outbox.intake.credits.revoke()
        for inbox in self.inboxes.values():
            inbox.hand_back_ahead()

    def drain(self) -> None:
        self.draining = True
        self.recall_unused()
        for inbox in self.inboxes.values():
            inbox.drain()

    @property
    def awaits_clients(self) -> bool:
        """Whether anyone may be waiting for what a client is about to commit or let go of."""
        return any(outbox.is_awaited for outbox in self.outboxes.values())

    @property
    def drained(self) -> bool:
        """Whether stopping now would neither lose nor repeat a payload."""
        sent = all(self.outboxes[s].is_drained for s in self._receivers if s != REPLICA_EDGE)
        return sent and not any(inbox.unsettled for inbox in self.inboxes.values())

    def losses(self, stopping: bool = False) -> dict[str, Losses]:
        return {
            stage: Losses(
                expired=outbox.tally.counts.expired,
                abandoned=outbox.tally.counts.abandoned + stopping * outbox.undelivered,
                repeated=outbox.tally.counts.repeated,
                corrupted=outbox.tally.counts.corrupted,
                removed=outbox.tally.counts.removed,
            )
            for stage, outbox in self.outboxes.items()
            if stage != REPLICA_EDGE
        }

    def figures(self) -> Figures:
        return Figures(
            outbound={stage: outbox.figures() for stage, outbox in self.outboxes.items()},
            inbound={stage: inbox.figures() for stage, inbox in self.inboxes.items()},
            draining=self.draining,
            queued=sum(load.queued for load in self.loads.values()),
            executing=sum(load.executing for load in self.loads.values()),
            fetching=sum(load.fetching for load in self.loads.values()),
            held=sum(load.held for load in self.loads.values()),
        )

    def trace(self, key: str) -> Sightings:
        return Sightings(
            [found for outbox in self.outboxes.values() for found in outbox.trace(key)],
            [found for inbox in self.inboxes.values() for found in inbox.demands.trace(key)],
        )


def _removal(stage: str) -> local.Notice:
    return local.Notice("", _REMOVED.reason, stage=stage, edge_removed=True)


def _unknown_edge(verb: str, stages: list[str]) -> local.Failure:
    stages = [stage for stage in stages if stage != REPLICA_EDGE]
    known = f"only {', '.join(stages)}" if stages else "no stage"
    reason = f"there is no such edge, as this pod {verb} {known}; add it to the pipeline's edges"
    return local.Failure.of(UnknownEdge, reason)
