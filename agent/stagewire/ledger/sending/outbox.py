"""A sender's end of one edge: what its clients, its receivers and the operator ask of it."""

from collections.abc import Iterator
from itertools import chain, takewhile

from msgspec.structs import replace

from stagewire.ledger.interfaces import Call, ReceiverLink
from stagewire.ledger.sending.custody import MAX_TRIES, Custody
from stagewire.ledger.sending.offer_queue import OfferQueue
from stagewire.ledger.sending.payloads import Name, Payload, Receiver
from stagewire.ledger.sending.rotation import Rotation
from stagewire.pool.layout import SMALL
from stagewire.pool.records import State
from stagewire.protocol import peer
from stagewire.protocol.control import Outbound
from stagewire.protocol.figures import EdgeFigures, Sighting
from stagewire.protocol.framing import LARGEST_BATCH
from stagewire.protocol.keys import MARK, OFFER, QUEUES, plain
from stagewire.protocol.local import AwaitRoom, Failure, Notice, Reserve


class Outbox(Custody):
    _turns: tuple[str, ...] = ()  # with RoundRobin, the receivers that may be dealt offers
    _evict_after = 0.0

    @property
    def undelivered(self) -> int:
        return len(self._current) + self.intake.writing

    @property
    def keys(self) -> list[str]:
        """Of the payloads that no receiving program has yet, oldest first."""
        return [plain(payload.envelope.key) for payload in self._current]

    @property
    def requests(self) -> list[str]:
        """The keys of the requests that it holds for a worker."""
        offers = (each for each in self._current if each.envelope.offered)
        return [each.envelope.key for each in offers if MARK in each.envelope.key]

    @property
    def is_drained(self) -> bool:
        """Whether nothing is left that could yet be delivered."""
        return not self.intake.writing and all(map(self.intake.remotes.is_orphan, self._current))

    @property
    def is_awaited(self) -> bool:
        wanted = self._subscriptions or self._subscriptions.announcing
        return bool(wanted or self._offers.is_awaited or self.intake.waiting)

    @property
    def connected(self) -> list[str]:
        return [uid for uid, receiver in self._receivers.items() if receiver.link]

    def figures(self) -> EdgeFigures:
        self._pins.reclaim()
        oldest = next(iter(self._current), None)
        return replace(
            self.tally.figures(),
            backlog=len(self._current),
            oldest_age=int(self._time.now() - oldest.record.stamp) if oldest else 0,
            claimed=sum(len(receiver.claims) for receiver in self._receivers.values()),
            waits=self.intake.waits,
            refused=self.intake.refused,
            used=self.intake.used + self.intake.remotes.used,
            records=self._region.records - self.intake.credits.count,
            peers=len(self.connected),
            waiting=self.intake.waiting,
            subscriptions=len(self._subscriptions)
            - sum(bool(self._subscriptions.first_for(key)) for key in QUEUES),
            shared=self.reads.shared,
        )

    def trace(self, key: str) -> Iterator[Sighting]:
        stage, offset = self._region.layout.edge.stage, self._time.unix_offset
        yield from self.tally.trace(key)
        for payload in (each for each in self._current if plain(each.name[1]) == key):
            found = Sighting(stage, "put", payload.record.stamp + offset, payload.size)
            if payload.claimant:
                found.state, found.peer = "claimed", payload.claimant.uid
            elif payload.envelope.offered:
                found.state = "offered"
            yield found
        paused = ((call, request.key, request.size) for call, request in self.streams.paused())
        for call, name, size in chain(self.intake.blocked(), paused):
            if plain(name) == key:
                yield Sighting(stage, "blocked", call.began + offset, size)

    def assign(self, route: Outbound) -> None:
        self._edge_removed = False
        self._current.ttl, self._evict_after = route.ttl, route.evict_after
        for uid in self._receivers.keys() - route.receivers:
            self.link_down(uid)
            for payload in list(self._receivers.pop(uid).claims.values()):
                self.tally.counts.repeated += 1
                payload.attempts += 1
                self._outlast_read(payload)
                self._unclaim(payload)
        for uid in route.receivers:
            self._receiver(uid)
        self._subscriptions.limit_announcements(route.announce)
        self._dispatch(route.turns)

    def remove_edge(self, failure: Failure) -> None:
        """Refuse the calls that wait, and then drop the payloads, whose room they would get."""
        self.streams.refuse_paused(failure)
        self.intake.refuse_waiters(failure)
        self.intake.credits.revoke()
        for uid in self._receivers:  # so that readers hear of the removal, and not of an abort
            self.link_down(uid)
        self.streams.forget_batches()
        for payload in list(self._current):
            self._withdraw(payload, "removed")
        self.assign(Outbound(ttl=0, receivers=()))
        self._edge_removed = True

    def admits(self, uid: str) -> bool:
        return uid in self._receivers

    def reserve(self, call: Call, request: Reserve) -> None:
        if request.terms and (request.terms.stream or request.terms.modest):
            self.streams.reserve(call, request, request.terms)
        else:
            self.intake.reserve(call, request)

    def await_room(self, call: Call, request: AwaitRoom) -> None:
        self.intake.remotes.wait(call, request)
        self._evict(draining=False)

    def notify(self, notice: Notice) -> None:
        for receiver in self._receivers.values():
            receiver.notify(notice)

    def cancel(self, notice: Notice) -> None:
        """Drop all that is held for a request."""
        self.discard(notice.key)
        self.streams.refuse(notice)
        for payload in [each for key in QUEUES for each in self._current.named((False, key))]:
            if payload.envelope.terms and payload.envelope.terms.request == notice.key:
                self._withdraw(payload, "discarded")

    def discard(self, key: str) -> bool:
        """Withdraw the key's put, and all its offers."""
        found = self._current.named((False, key)) + self._current.named((True, key))
        for payload in found:
            self._withdraw(payload, "discarded")
        return bool(found)

    def tick(self, draining: bool) -> list[str]:
        """Withdraw what has outlived the edge's TTL, and return its keys."""
        self.intake.tick()
        self.streams.tick()
        for payload in (old := self._current.expired(self._clock())):
            self._withdraw(payload, "expired")
        return [plain(payload.envelope.key) for payload in old + self._evict(draining)]

    def _evict(self, draining: bool) -> list[Payload]:
        """Withdraw the oldest that nobody has asked for lately, while they hold something up."""
        intake, evicted = self.intake, list[Payload]()
        if not self._evict_after or not (draining or intake.is_full or intake.remotes):
            return evicted
        cutoff = self._clock() - self._evict_after
        for payload in list(takewhile(lambda p: p.record.stamp < cutoff, self._current)):
            unwanted = payload.claimant is None and payload.asked < cutoff
            if unwanted and (draining or intake.is_full or intake.remotes.is_in_the_way(payload)):
                self._withdraw(payload, "expired")
                evicted.append(payload)
        return evicted

    # From receivers

    def link_up(self, uid: str, link: ReceiverLink) -> None:
        receiver = self._receivers[uid]
        receiver.link = link
        link.send(peer.Offering(self._offers.since_for(receiver)))
        self._subscriptions.link_up(receiver)
        self._seat()
        while receiver.owed:
            link.send(receiver.owed.popleft())

    def link_down(self, uid: str) -> None:
        receiver = self._receivers[uid]
        receiver.link = None
        self._offers.forget(receiver)
        self._subscriptions.link_down(receiver)
        for payload in list(receiver.claims.values()):
            if payload.record.slot.state is State.WITHDRAWN:
                self._outlast_read(payload)
                self._finish(payload)

    def receive(self, uid: str, message: peer.FromReceiver) -> None:
        receiver = self._receivers[uid]
        match message:
            case peer.Want():
                self._want(receiver, message)
            case peer.Consumed():
                now = self._clock()
                for id_ in message.ids:
                    if payload := receiver.claims.get(id_):
                        self._delivered(payload, uid, now)
                receiver.tell(peer.Settled(message.ids))
                self._pins.reclaim()
            case peer.Ask():
                claims = list(self._claim_offers(receiver, message))
                receiver.tell(peer.Offers(claims, self._offers.since_for(receiver)))
                self._offers.changed(receiver)
            case peer.Pass():
                self._offers.changed(receiver)
            case peer.Unwant(key):
                self._subscriptions.unwant(receiver, key)
            case peer.GiveBack(id_, fault) if id_ in receiver.claims:
                self._given_back(receiver.claims[id_], fault)
            case peer.Absent(reader):
                self._search.absent(reader, uid)
            case peer.Holding(ids):
                self._resume(receiver, set(ids))

    def _want(self, receiver: Receiver, want: peer.Want) -> None:
        key = want.key
        if payload := self._next_named((key.startswith(OFFER), key.removeprefix(OFFER))):
            self._stop_advertising(payload)
            receiver.tell(self._claim(payload, receiver, want.number, key))
        else:
            self._subscriptions.want(receiver, key, want.number)
            self._drafts.show(key, receiver)
            if key.startswith(MARK):
                self.streams.wanted(receiver, want)

    def _next_named(self, name: Name) -> Payload | None:
        """The oldest unclaimed. A dead writer's unfinished stream gives way to a later one."""
        while payload := self._current.oldest_unclaimed(name):
            if self._current.is_newest(payload) or not self.streams.drop_if_cut_short(payload):
                return payload
        return None

    def _claim_offers(self, receiver: Receiver, ask: peer.Ask) -> Iterator[peer.Claim]:
        batch = 0
        for index in range(ask.needed + ask.ahead):
            payload = self._offers.oldest_for(receiver)
            if payload is None or (index >= ask.needed and payload.size > SMALL):
                return
            self._offers.remove(payload)
            claim = self._claim(payload, receiver)
            claim.since = payload.queued + self._time.unix_offset
            yield claim
            if (batch := batch + payload.size) >= LARGEST_BATCH:
                return

    def _given_back(self, payload: Payload, fault: str) -> None:
        if fault == "refused":
            payload.queued = self._clock()
        elif fault == "died":
            payload.attempts += 1
        elif fault == "corrupt":
            payload.mismatches += 1
            self.tally.counts.mismatches += 1
        if payload.mismatches < MAX_TRIES and not payload.orphaned:
            self._unclaim(payload, unwanted=fault in ("refused", "died"))
        else:
            self._dropped(payload, "abandoned" if payload.orphaned else "corrupted")
            self._finish(payload)

    def _resume(self, receiver: Receiver, holding: set[int]) -> None:
        for id_ in holding - receiver.claims.keys():
            receiver.tell(peer.Gone(id_))
        for id_ in receiver.claims.keys() - holding:
            self._unclaim(receiver.claims[id_])

    def _dispatch(self, turns: tuple[str, ...] | None) -> None:
        if (turns is None) != isinstance(earlier := self._offers, OfferQueue):
            self._offers = OfferQueue(self._time) if turns is None else Rotation(self._time)
            for payload in earlier:
                self._offers.add(payload)
            for receiver in self._receivers.values():
                earlier.forget(receiver)
                if receiver.link:
                    receiver.tell(peer.Offering(self._offers.since_for(receiver)))
        self._turns = turns or ()
        self._seat()

    def _seat(self) -> None:
        if isinstance(self._offers, Rotation):
            self._offers.seat(
                r for r in self._receivers.values() if r.link and r.uid in self._turns
            )
