"""The ledger of a whole pod. It passes each call, ring and notice to the edge that it concerns."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from stagewire.errors import UnknownEdge
from stagewire.ledger.events import EventQueues
from stagewire.ledger.interfaces import Call, Time
from stagewire.ledger.leases import Leases, OpenLease
from stagewire.ledger.lifetimes import Lifetimes
from stagewire.ledger.loads import Loads
from stagewire.ledger.locating import Locator
from stagewire.ledger.peers import Peer
from stagewire.ledger.receiving.inbox import Inbox
from stagewire.ledger.relay import Relay
from stagewire.ledger.sending.outbox import Outbox
from stagewire.pool.layout import EdgeEnd, lay_out
from stagewire.pool.region import Region
from stagewire.pool.watches import Watches
from stagewire.protocol import local, notices
from stagewire.protocol.address import REPLICA_EDGE
from stagewire.protocol.control import Losses, Routes
from stagewire.protocol.figures import Figures, Sightings

_REMOVED = local.Failure.of(
    UnknownEdge, "the edge was removed from the pipeline; restore it, or stop using it"
)


class Ledger:
    def __init__(
        self,
        pool: memoryview,
        edges: tuple[EdgeEnd, ...],
        is_locked: Callable[[int, int], bool],
        tokens: Iterator[int],
        time: Time,
        stage: str = "",
        uid: str = "",
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """Carry on from whatever the pool holds. `wake` is for programs that await a change."""
        self._wake = wake
        self.time = time
        self.leases = Leases(self, is_locked, tokens, time.now)
        self.events = EventQueues()
        self.watches = Watches(pool)
        self.watches.alert_all()  # an earlier agent's subscriptions are gone
        self.draining = False
        self.loads = Loads(self.leases.is_alive, time.now)
        self.locator = Locator(self, stage, uid)
        self.relay = Relay(self, stage, uid)
        self.lifetimes = Lifetimes(self)
        regions = [Region(pool, layout) for layout in lay_out(edges)]
        self.outboxes = {r.edge.stage: Outbox(self, r) for r in regions if r.edge.role == "sender"}
        self.inboxes = {r.edge.stage: Inbox(self, r) for r in regions if r.edge.role == "receiver"}
        # The stages with which there is an edge now, which is all until the first assignment.
        self._senders, self._receivers = list(self.inboxes), list(self.outboxes)
        for outbox in self.outboxes.values():
            outbox.storage.adopt()
        for inbox in self.inboxes.values():  # last, as outbound payloads may lie in their room
            inbox.adopt()
        self.damaged = sum(region.damaged for region in regions)

    # From programs

    def handle(self, call: Call[Any]) -> None:
        """Answer a LedgerRequest, now or later. At its deadline, call `expire`."""
        request = call.request
        if isinstance(request, local.InboundRequest):
            if request.stage in self._senders:
                self.inboxes[request.stage].handle(call)
            else:
                call.answer(_unknown_edge("receives from", self._senders))
        elif isinstance(request, local.OutboundRequest):
            if request.stage in self._receivers:
                self.outboxes[request.stage].handle(call)
            else:
                call.answer(_unknown_edge("sends to", self._receivers))
        elif isinstance(request, local.PollEvents):
            self._poll_events(call)
        elif isinstance(request, local.Locate):
            self.locator.locate(call)
        elif isinstance(request, local.CancelById):
            self.relay.cancel_by_id(call)
        elif isinstance(request, local.Trace):
            call.answer(self.trace(request.key))
        elif isinstance(request, local.AskRequest):
            call.answer(self.lifetimes.state_of(request.request))
        else:
            self._hear(call.program.wire, request)
            call.answer(local.Done())

    def expire(self, call: Call[Any]) -> None:
        """Its deadline has passed. It is answered, unless that deadline is put off."""
        if isinstance(call.request, local.Receive):
            self.inboxes[call.request.stage].matching.put_off(call)
        if call.deadline <= self.time.now():
            self.cancel(call)

    def cancel(self, call: Call[Any]) -> None:
        """End its wait, with an answer that says why nothing came of it."""
        request = call.request
        if call.answered:
            return
        if isinstance(request, local.InboundRequest):
            self.inboxes[request.stage].cancel(call)
        elif isinstance(request, local.OutboundRequest):
            self.outboxes[request.stage].cancel(call)
        elif isinstance(request, local.PollEvents):
            self.events.withdraw(call)
        elif isinstance(request, local.Locate):
            self.locator.cancel(call)
        else:
            self.relay.give_up(call)

    def lease_ended(self, token: int, lease: OpenLease) -> None:
        """A program has finished with a lease. The record's state says what it did."""
        use, stage, record = lease.use, lease.stage, lease.record
        if record is None:
            if use == "progress":
                self.outboxes[stage].previews.advance(lease)
            else:
                self.inboxes[stage].bounce.abandon(token)
        elif use == "credit":
            self.outboxes[stage].storage.credit_ended(record)
        elif use == "read":
            self.inboxes[stage].acks.read_ended(token, lease.subject, record)
        elif use == "write":
            self.outboxes[stage].storage.write_ended(lease.subject)
        elif use == "view":
            self.inboxes[stage].acks.view_ended(lease.subject, record)
        else:
            self.outboxes[stage].storage.release_buffer(token)

    def count_change(self) -> None:
        """A key that was polled may have arrived."""
        self.watches.count_change()
        self._wake()

    def recall_unused(self) -> None:
        """Take back what was leased ahead of need. Any program that is left will ask again."""
        for outbox in self.outboxes.values():
            outbox.storage.revoke_credits()
        for inbox in self.inboxes.values():
            inbox.return_prefetched()
            inbox.matching.close_idle_worker()

    # From peers and the operator

    def cancel_request(self, notice: notices.RequestCancel, stage: str) -> None:
        """A request is off on every edge, whether or not its program still runs."""
        for outbox in self.outboxes.values():
            outbox.requests.cancel(notice)
        self.events.announce(replace(notice, stage=stage))

    def assign(self, routes: Routes) -> None:
        for stage in self._receivers:
            if stage not in routes.outbound:
                for request in (0, *self.outboxes[stage].payloads.requests):
                    self.events.announce(notices.EdgeRemoval(stage, _REMOVED.reason, request))
        running = tuple(stage for stage, route in routes.outbound.items() if route.receivers)
        self.events.set_topology(
            local.Topology(routes.edges, routes.roles, running, routes.revision, routes.replicas)
        )
        self.locator.assign(routes.roster)
        self.relay.assign(routes)
        self._senders = [stage for stage in self.inboxes if stage in routes.inbound]
        self._receivers = [stage for stage in self.outboxes if stage in routes.outbound]
        for stage, outbox in self.outboxes.items():
            if stage in routes.outbound:
                outbox.offers.asked = next((r for r in routes.replicas if r.stage == stage), None)
                outbox.assign(routes.outbound[stage])
            else:
                outbox.remove_edge(_REMOVED)
        for stage, inbox in self.inboxes.items():
            if stage not in routes.inbound:
                inbox.refuse_all(_REMOVED)
            inbox.assign(routes.inbound.get(stage, ()), paused=stage in routes.paused)

    def tick(self) -> dict[str, list[str]]:
        """Let time pass. Returns the keys that expired, by receiving stage."""
        self.leases.sweep()
        self.relay.tick()
        self.lifetimes.tick()
        for inbox in self.inboxes.values():
            inbox.tick()
        expired = {stage: outbox.tick() for stage, outbox in self.outboxes.items()}
        return {stage: keys for stage, keys in expired.items() if keys}

    def drain(self) -> None:
        self.draining = True
        self.recall_unused()
        for inbox in self.inboxes.values():
            inbox.drain()

    # Its state, for relaying, reports and figures

    @property
    def neighbours(self) -> list[str]:
        """The stages with which it has an edge, in either direction."""
        return [stage for stage in self.inboxes | self.outboxes if stage != REPLICA_EDGE]

    def linked_in(self, stage: str) -> list[Peer[Any]]:
        """The pods of that stage to which it has a link, each once."""
        peers: list[Peer[Any]] = []
        if inbox := self.inboxes.get(stage):
            peers += inbox.senders.values()
        if outbox := self.outboxes.get(stage):
            peers += outbox.receivers.values()
        return list({each.uid: each for each in peers if each.link}.values())

    @property
    def asks_all(self) -> tuple[str, ...]:
        return tuple(stage for stage, box in self.outboxes.items() if box.requests.has_asked_all)

    @property
    def drained(self) -> bool:
        """Whether stopping now would neither lose nor repeat a payload."""
        sent = all(self.outboxes[s].is_drained for s in self._receivers if s != REPLICA_EDGE)
        return sent and not any(inbox.unsettled for inbox in self.inboxes.values())

    def losses(self, stopping: bool = False) -> dict[str, Losses]:
        boxes = self.outboxes.items()
        return {stage: box.stats.losses(stopping) for stage, box in boxes if stage != REPLICA_EDGE}

    def figures(self) -> Figures:
        loads = self.loads.current()
        return Figures(
            outbound={stage: outbox.stats.figures() for stage, outbox in self.outboxes.items()},
            inbound={stage: inbox.figures() for stage, inbox in self.inboxes.items()},
            draining=self.draining,
            queued=sum(load.queued for load in loads),
            executing=sum(load.executing for load in loads),
            fetching=sum(load.fetching for load in loads),
            held=sum(load.held for load in loads),
            requests=self.loads.totals,
        )

    def trace(self, key: str) -> Sightings:
        return Sightings(
            [found for outbox in self.outboxes.values() for found in outbox.stats.trace(key)],
            [found for inbox in self.inboxes.values() for found in inbox.matching.trace(key)],
        )

    def _poll_events(self, call: Call[local.PollEvents]) -> None:
        if self.events.subscribe(call.program):
            call.answer(local.Again())
        elif call.request.snapshot:
            self.leases.check_committed()
            events = local.Events({}, [], self.events.topology, snapshot=True)
            for stage, outbox in self.outboxes.items():
                outbox.streams.add_to_snapshot(events, call.program.wire)
                if stage not in self._receivers:
                    events.notices.append(notices.EdgeRemoval(stage, _REMOVED.reason))
            call.answer(events)
        else:
            self.events.poll(call)

    def _hear(self, wire: int, request: local.PodRequest) -> None:
        if isinstance(request, local.Notify):
            self._notify(request)
        elif isinstance(request, local.Relay):
            self.relay.send(request.notice)
        elif isinstance(request, local.ReportRequests):
            self.lifetimes.report(wire, request)
        elif isinstance(request, local.Load):
            self.loads.report(wire, request)
            for inbox in self.inboxes.values() if request.ranks else ():
                inbox.set_ranks(request.ranks)

    def _notify(self, request: local.Notify) -> None:
        notice = request.notice
        if request.upstream and request.stage in self.inboxes:
            self.inboxes[request.stage].notify(notice, request.sender)
        elif request.stage in self.outboxes and isinstance(notice, notices.RequestCancel):
            outbox = self.outboxes[request.stage]
            outbox.requests.cancel(notice)
            for receiver in outbox.receivers.values():
                receiver.notify(notice)


def _unknown_edge(verb: str, stages: list[str]) -> local.Failure:
    stages = [stage for stage in stages if stage != REPLICA_EDGE]
    known = f"only {', '.join(stages)}" if stages else "no stage"
    reason = f"there is no such edge, as this pod {verb} {known}; add it to the pipeline's edges"
    return local.Failure.of(UnknownEdge, reason)
