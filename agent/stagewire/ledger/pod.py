"""The ledger of a whole pod: all its edges, and the calls that its clients make on them."""

from collections.abc import Callable, Iterator

from stagewire.errors import UnknownEdge
from stagewire.ledger.inbox import Inbox
from stagewire.ledger.loans import Loans
from stagewire.ledger.outbox import Outbox
from stagewire.ledger.ports import Call, Clock
from stagewire.pool.layout import EdgeEnd, lay_out
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.protocol import local
from stagewire.protocol.control import Losses, Outbound, Routes

EdgeRequest = local.Reserve | local.Allocate | local.Discard | local.Receive


class Ledger:
    def __init__(
        self,
        pool: memoryview,
        edges: tuple[EdgeEnd, ...],
        is_held: Callable[[int, Hold], bool],
        tokens: Iterator[int],
        clock: Clock,
        unix_offset: float = 0.0,
    ) -> None:
        """Carry on from whatever the pool holds. `unix_offset` is Unix time less `clock`."""
        self.loans = Loans(is_held, tokens, clock)
        self.outboxes: dict[str, Outbox] = {}
        self.inboxes: dict[str, Inbox] = {}
        self.draining = False
        self._routes: Routes | None = None
        for layout in lay_out(edges):
            region, stage = Region(pool, layout), layout.edge.stage
            if layout.edge.role == "sender":
                self.outboxes[stage] = Outbox(region, self.loans, clock, unix_offset)
                self.outboxes[stage].intake.adopt()
            else:
                self.inboxes[stage] = Inbox(region, self.loans, clock)
                self.inboxes[stage].adopt()

    def assign(self, routes: Routes) -> None:
        self._routes = routes
        for stage, outbox in self.outboxes.items():
            outbox.assign(routes.outbound.get(stage, Outbound(ttl=0, receivers=())))
        for stage, inbox in self.inboxes.items():
            inbox.assign(routes.inbound.get(stage, ()))

    def handle(self, call: Call, request: EdgeRequest) -> None:
        if isinstance(request, local.Receive):
            if request.stage in self._senders:
                self.inboxes[request.stage].demands.wait(call, request.key)
            else:
                call.answer(_unknown_edge("receives from", self._senders))
        elif request.stage not in self._receivers:
            call.answer(_unknown_edge("sends to", self._receivers))
        elif isinstance(request, local.Reserve):
            self.outboxes[request.stage].intake.reserve(call, request)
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

    def drain(self) -> None:
        self.draining = True
        for inbox in self.inboxes.values():
            inbox.drain()

    @property
    def drained(self) -> bool:
        """Whether stopping now would neither lose nor repeat a payload."""
        undelivered = any(self.outboxes[stage].undelivered for stage in self._receivers)
        return not undelivered and not any(inbox.unsettled for inbox in self.inboxes.values())

    def losses(self, stopping: bool = False) -> dict[str, Losses]:
        return {
            stage: Losses(outbox.expired, outbox.undelivered if stopping else 0, outbox.repeated)
            for stage, outbox in self.outboxes.items()
        }

    def figures(self) -> local.Figures:
        return local.Figures(
            outbound={stage: outbox.figures() for stage, outbox in self.outboxes.items()},
            inbound={stage: inbox.figures() for stage, inbox in self.inboxes.items()},
            draining=self.draining,
        )

    @property
    def _senders(self) -> list[str]:
        return [s for s in self.inboxes if self._routes is None or s in self._routes.inbound]

    @property
    def _receivers(self) -> list[str]:
        return [s for s in self.outboxes if self._routes is None or s in self._routes.outbound]


def _unknown_edge(verb: str, stages: list[str]) -> local.Failure:
    known = f"only {', '.join(stages)}" if stages else "no stage"
    reason = f"there is no such edge, as this pod {verb} {known}; add it to the pipeline's edges"
    return local.Failure.of(UnknownEdge, reason)
