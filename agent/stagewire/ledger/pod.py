"""The ledger of a whole pod: all its edges, and the calls that its clients make on them."""

from collections.abc import Callable, Iterator

from stagewire.errors import UnknownEdge
from stagewire.ledger.loans import Loans
from stagewire.ledger.ports import Call, Time
from stagewire.ledger.receiving.inbox import Inbox
from stagewire.ledger.sending.outbox import Outbox
from stagewire.pool.layout import EdgeEnd, lay_out
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.pool.watches import Watches
from stagewire.protocol import local
from stagewire.protocol.control import Losses, Outbound, Routes
from stagewire.protocol.figures import Figures, Sightings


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
        watches = Watches(pool)
        self.outboxes: dict[str, Outbox] = {}
        self.inboxes: dict[str, Inbox] = {}
        self.draining = False
        self.loads: dict[str, local.Load] = {}  # by reporter
        for layout in lay_out(edges):
            region, stage = Region(pool, layout), layout.edge.stage
            if layout.edge.role == "sender":
                self.outboxes[stage] = Outbox(region, self.loans, time)
                self.outboxes[stage].intake.adopt()
            else:
                self.inboxes[stage] = Inbox(region, self.loans, watches, time)
                self.inboxes[stage].adopt()
        # The stages with which there is an edge now, which is all until the first assignment.
        self._senders, self._receivers = list(self.inboxes), list(self.outboxes)

    def assign(self, routes: Routes) -> None:
        self._senders = [stage for stage in self.inboxes if stage in routes.inbound]
        self._receivers = [stage for stage in self.outboxes if stage in routes.outbound]
        for stage, outbox in self.outboxes.items():
            outbox.assign(routes.outbound.get(stage, Outbound(ttl=0, receivers=())))
            if stage not in self._receivers:
                outbox.intake.credits.revoke()
        for stage, inbox in self.inboxes.items():
            inbox.assign(routes.inbound.get(stage, ()))

    def handle(self, call: Call, request: local.EdgeRequest) -> None:
        if isinstance(request, local.Receive):
            if request.stage in self._senders:
                call.ahead = request.ahead if request.key is None else 0
                self.inboxes[request.stage].demands.wait(call, request.key)
            else:
                call.answer(_unknown_edge("receives from", self._senders))
        elif request.stage not in self._receivers:
            call.answer(_unknown_edge("sends to", self._receivers))
        elif isinstance(request, local.Reserve):
            self.outboxes[request.stage].intake.reserve(call, request)
        elif isinstance(request, local.Borrow):
            intake = self.outboxes[request.stage].intake
            call.answer(local.Credits([]) if self.draining else intake.borrow(request))
        elif isinstance(request, local.Allocate):
            self.outboxes[request.stage].intake.allocate(call, request)
        else:
            call.answer(local.Discarded(self.outboxes[request.stage].discard(request.key)))

    def tick(self) -> dict[str, list[str]]:
        """Let time pass. Returns the keys that expired, by receiving stage."""
        self.loans.sweep()
        for inbox in self.inboxes.values():
            inbox.tick()
        return {stage: keys for stage, outbox in self.outboxes.items() if (keys := outbox.tick())}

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
        undelivered = any(self.outboxes[stage].undelivered for stage in self._receivers)
        return not undelivered and not any(inbox.unsettled for inbox in self.inboxes.values())

    def losses(self, stopping: bool = False) -> dict[str, Losses]:
        return {
            stage: Losses(
                expired=outbox.tally.counts.expired,
                abandoned=outbox.undelivered if stopping else 0,
                repeated=outbox.tally.counts.repeated,
                corrupted=outbox.tally.counts.corrupted,
            )
            for stage, outbox in self.outboxes.items()
        }

    def figures(self) -> Figures:
        return Figures(
            outbound={stage: outbox.figures() for stage, outbox in self.outboxes.items()},
            inbound={stage: inbox.figures() for stage, inbox in self.inboxes.items()},
            draining=self.draining,
            queued=sum(load.queued for load in self.loads.values()),
            executing=sum(load.executing for load in self.loads.values()),
        )

    def trace(self, key: str) -> Sightings:
        return Sightings(
            [found for outbox in self.outboxes.values() for found in outbox.trace(key)],
            [found for inbox in self.inboxes.values() for found in inbox.demands.trace(key)],
        )


def _unknown_edge(verb: str, stages: list[str]) -> local.Failure:
    known = f"only {', '.join(stages)}" if stages else "no stage"
    reason = f"there is no such edge, as this pod {verb} {known}; add it to the pipeline's edges"
    return local.Failure.of(UnknownEdge, reason)
