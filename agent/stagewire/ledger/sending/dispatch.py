"""Getting each of a sender's offers to a receiver.

An offer goes at once to a worker that has a credit, if there is one. Otherwise it waits in a queue:
the one for all, one revision's, one replica number's, or one receiver's own. Receivers are told the
rank of the first offer that they may have, and ask for it when a call is waiting.

Telling everyone of every offer would make all idle receivers ask for it. So those who think that
there is none are told in turn, until one asks. The others are brought up to date a little later:
the more receivers, the later, which keeps the cost the same for any number.

Receivers in the sender's zone come first (`zones`). With a canary, each offer is for one revision.
"""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse
from operator import attrgetter
from typing import TYPE_CHECKING

from stagewire.ledger.sending.offer_queue import OfferQueue
from stagewire.ledger.sending.payloads import LARGEST_INLINE, Payload, Receiver
from stagewire.ledger.sending.policies import (
    NOBODY,
    Policy,
    Pull,
    affinity_of,
    affinity_wait,
    policy_for,
    preferred,
    relievers,
    revision_by_share,
)
from stagewire.ledger.sending.zones import HANDICAP, Zones
from stagewire.protocol import peer
from stagewire.protocol.control import OTHER_ZONE, Outbound
from stagewire.protocol.framing import LARGEST_BATCH
from stagewire.protocol.local import Replicas

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

_REFRESH_SECONDS = 0.001  # for each receiver
TOLD_AT_ONCE = 1  # of the receivers that think there is no offer
_CANARY_OFFERS = 1024  # a quarter of the fewest that a pool holds
_ALL = ""

Replica = tuple[str, int]  # a revision, and a number
Audience = Receiver | Replica | str  # who may claim an offer; a str is a revision, or _ALL

_by_rank, _by_idle_slots, _by_distance = map(attrgetter, ("rank", "idle", "distance"))


class Dispatcher:
    def __init__(self, outbox: Outbox, budget: int) -> None:
        self.asked: Replicas | None = None  # whom new offers to all replicas are for
        self._outbox = outbox
        self._budget = budget
        self._time = outbox.ledger.time
        self._policy: Policy = Pull()
        self._revisions: set[str] = set()
        self._shares: dict[str, float] = {}
        self._canary = ""
        self._zones = Zones()
        self._numbers: dict[str, tuple[int, ...]] = {}  # as in the route
        self._by_replica: dict[Replica, list[Receiver]] = {}  # two, while a pod is being replaced
        self._queues: dict[Audience, OfferQueue] = defaultdict(OfferQueue)
        self._audiences: dict[Payload, Audience] = {}
        self._told: dict[Receiver, peer.Rank | None] = {}  # has every linked receiver
        self._unaware: OrderedDict[Receiver, None] = OrderedDict()  # last told that there is none
        self._credited: dict[Receiver, None] = {}  # the one that has waited longest is first
        self._refresh_due = self._reveal_due = False

    # Offers

    def add(self, payload: Payload, to: Receiver | None = None) -> None:
        audience = to or self._audience_of(payload, None)
        worker = self._worker_for(payload, audience) if self._credited else None
        if worker and not self._first_for(worker):
            self._send_on_credit(worker, [self._claim(payload, worker)])
        else:
            self._audiences[payload] = audience
            self._queues[audience].add(payload)
            self._queued(payload, audience)

    def put_back(self, payload: Payload, by: Receiver | None) -> None:
        """It was claimed, and keeps its place. `by` is a receiver that only had it too early."""
        self._audiences[payload] = audience = self._audience_of(payload, by)
        self._queues[audience].put_back(payload)
        self._queued(payload, audience)

    def remove(self, payload: Payload) -> None:
        """`changed` follows, once for all that are removed together."""
        if (audience := self._audiences.pop(payload, None)) is not None:
            self._queues[audience].remove(payload)

    def joined(self, payload: Payload) -> None:
        """Its join has gone on without it, so the worker that it waits for has not stalled."""
        if isinstance(worker := self._audiences.get(payload), Receiver):
            worker.awaited_since = math.inf

    def changed(self) -> None:
        """Tell the receivers."""
        if self._unaware and self._queues[_ALL].first:
            for _ in range(min(TOLD_AT_ONCE, len(self._unaware))):
                self._tell_next()
        if self._zones.near and self._audiences and not self._reveal_due:
            self._reveal_later()
        if not self._refresh_due and self._told:
            self._refresh_due = True
            self._time.later(_REFRESH_SECONDS * len(self._told), self._refresh)

    def stranded(self) -> list[Payload]:
        """The copies that no receiver will ever claim."""
        if (asked := self.asked) is None:
            return []
        revisions, count = {asked.revision, *self._numbers}, max(asked.count, 1)
        replicas = (each for each in self._queues if isinstance(each, tuple))
        gone = {each for each in replicas if each[0] not in revisions or each[1] >= count}
        if not any(self._queues[each].first for each in gone):
            return []
        return [payload for payload, audience in self._audiences.items() if audience in gone]

    # Receivers

    def link_up(self, receiver: Receiver) -> None:
        receiver.offers_sent, receiver.interval = 0, 0.0
        self._tell(receiver)

    def set_receivers(self, linked: Sequence[Receiver], route: Outbound) -> None:
        """Called when a link comes or goes, and with each assignment."""
        gone = self._told.keys() - linked
        for receiver in gone:
            del self._told[receiver]
            self._unaware.pop(receiver, None)
            self.end_credit(receiver)
        revisions = {uid: name for name, uids in route.revisions.items() for uid in uids}
        for receiver in linked:
            receiver.revision = revisions.get(receiver.uid, "")
        self._number(linked, route)
        self._zones.set_receivers(linked, route)
        must_deal = self._revisions != route.revisions.keys() or self._shares != route.shares
        self._revisions, self._shares = set(route.revisions), route.shares
        self._canary = route.canary
        if type(self._policy) is not (kind := policy_for(route)):
            self._policy, must_deal = kind(), True
        must_deal |= self._policy.set_receivers(linked, route)
        self._deal_again(
            [p for p, audience in self._audiences.items() if must_deal or audience in gone]
        )
        for audience in [each for each, queue in self._queues.items() if queue.first is None]:
            del self._queues[audience]

    def ask(self, receiver: Receiver, ask: peer.Ask) -> None:
        receiver.interval = ask.interval or receiver.interval
        claims = list(self._claim_first(receiver, ask))
        if claims and self._zones.near:
            self._zones.asked(receiver, self._time.now())
        receiver.tell(peer.Offers(claims, self._note_told(receiver)))
        self.changed()

    def credit(self, receiver: Receiver, credit: peer.Credit) -> None:
        on_their_way = receiver.offers_sent - credit.seen
        receiver.slots, receiver.idle = credit.slots - on_their_way, credit.idle - on_their_way
        receiver.interval = credit.interval
        if receiver.slots <= 0:
            self.end_credit(receiver)
            return
        self._credited[receiver] = None
        if self._audiences:
            self._use_credit(receiver)

    def end_credit(self, receiver: Receiver) -> None:
        self._credited.pop(receiver, None)

    # Deciding

    def _number(self, linked: Sequence[Receiver], route: Outbound) -> None:
        replicas = {
            uid: (revision, number)
            for revision, numbers in route.numbers.items()
            for uid, number in zip(route.receivers, numbers, strict=False)
            if number >= 0
        }
        self._numbers, self._by_replica = route.numbers, {}
        for receiver in linked:
            earlier, receiver.replica = receiver.replica, replicas.get(receiver.uid)
            if receiver.replica:
                self._by_replica.setdefault(receiver.replica, []).append(receiver)
            if receiver.replica != earlier and self._audiences:
                self.changed()

    def _audience_of(self, payload: Payload, by: Receiver | None) -> Audience:
        if header := payload.header:
            if header.all_replicas:
                return header.revision, payload.address.number
            affinity = affinity_of(payload.address, header)
            may_wait = header.is_for_quorum or not (payload.has_spilled or payload.asked)
            workers = self._workers_for(payload) if affinity and may_wait else ()
            if worker := preferred(affinity, workers):
                payload.has_spilled = False
                return worker
            payload.has_spilled = True
        revision = self._revision_of(payload) if self._revisions else _ALL
        return revision or self._policy.deal(payload, by) or _ALL

    def _revision_of(self, payload: Payload) -> str:
        if payload.header and payload.header.revision in self._revisions:
            return payload.header.revision
        revision = revision_by_share(payload, self._shares) if self._shares else _ALL
        if revision and revision == self._canary and self._would_crowd(payload):
            return max(self._shares, key=lambda each: (each != revision, self._shares[each]))
        return revision

    def _would_crowd(self, payload: Payload) -> bool:
        """Whether the canary has so much of the pool that, if it hung, it would stop the rest."""
        workers = [each for each in self._told if each.revision == self._canary]
        audiences: list[Audience] = [self._canary, *workers]
        waiting = chain(*filter(None, map(self._queues.get, audiences)))
        held = {payload, *waiting, *chain(*(each.claims.values() for each in workers))}
        size = sum(each.body.size for each in held)
        return len(held) > 1 and (2 * size > self._budget or len(held) > _CANARY_OFFERS)

    def _workers_for(self, payload: Payload) -> Iterator[Receiver]:
        revision = self._revision_of(payload)
        return (r for r in self._told if r.interval and revision in (_ALL, r.revision))

    def _worker_for(self, payload: Payload, audience: Audience) -> Receiver | None:
        """Of those with a credit, the one that can start the most requests at once.

        That is among those in this zone, if there are any; and the nearest, if several are alike.
        """
        if isinstance(audience, Receiver):
            return audience if audience in self._credited else None
        workers: Iterable[Receiver] = self._credited
        if isinstance(audience, tuple):
            workers = filter(self._credited.__contains__, self._by_replica.get(audience, ()))
        elif audience:
            workers = (each for each in workers if each.revision == audience)
        if not (self._zones.are_known and isinstance(audience, str)):
            return max(workers, key=_by_idle_slots, default=None)
        best = max(
            workers, key=lambda w: (w.distance < OTHER_ZONE, w.idle, -w.distance), default=None
        )
        is_far = best is not None and best.distance == OTHER_ZONE
        return (
            None if is_far and self._zones.is_hidden(payload, audience, self._time.now()) else best
        )

    def _first_for(self, receiver: Receiver) -> Payload | None:
        if not self._audiences:
            return None
        audiences: list[Audience] = [_ALL, receiver.revision, receiver.replica or _ALL, receiver]
        queues = filter(None, map(self._queues.get, audiences))
        firsts: Iterable[Payload] = (each.first for each in queues if each.first)
        if receiver.distance == OTHER_ZONE:
            firsts = filterfalse(self._is_hidden, firsts)
        return min(firsts, key=_by_rank, default=None)

    def _is_hidden(self, payload: Payload) -> bool:
        """From other zones. Only an offer that several receivers may have is."""
        audience = self._audiences[payload]
        now = self._time.now()
        return isinstance(audience, str) and self._zones.is_hidden(payload, audience, now)

    def _rank_for(self, receiver: Receiver) -> peer.Rank | None:
        if (first := self._first_for(receiver)) is None:
            return None
        if receiver.distance == OTHER_ZONE and isinstance(audience := self._audiences[first], str):
            return first.rank[0], first.queued + HANDICAP * bool(self._zones.wait_for(audience))
        return first.rank

    def _reveal_later(self) -> None:
        now, firsts = (
            self._time.now(),
            (self._queues[each].first for each in (_ALL, *self._revisions)),
        )
        hidden = (each for each in firsts if each and self._is_hidden(each))
        dues = [each.queued + self._zones.wait_for(str(self._audiences[each])) for each in hidden]
        if dues:
            self._reveal_due = True
            self._time.later(max(min(dues) - now, _REFRESH_SECONDS), self._reveal)

    def _reveal(self) -> None:
        """An offer may have waited long enough for this zone."""
        self._reveal_due = False
        for worker in sorted(self._credited, key=_by_idle_slots, reverse=True):
            self._use_credit(worker)
        self.changed()

    def _queued(self, payload: Payload, audience: Audience) -> None:
        if isinstance(audience, Receiver) and audience is not NOBODY:
            if payload.header and not payload.has_spilled:
                self._time.later(affinity_wait(payload, audience), self._spill, payload, audience)
            if audience in self._unaware:
                self._tell(audience)
        elif isinstance(audience, tuple):
            for receiver in filter(self._unaware.__contains__, self._by_replica.get(audience, ())):
                self._tell(receiver)
        self.changed()

    def _spill(self, payload: Payload, worker: Receiver) -> None:
        """Its preferred worker has had no room for it, so another may have it."""
        if self._audiences.get(payload) is not worker or payload.has_spilled:
            return
        if not ((header := payload.header) and header.is_for_quorum):
            payload.has_spilled = True
            self._deal_again([payload])
            return
        now, others = self._time.now(), (r for r in self._workers_for(payload) if r is not worker)
        worker.awaited_since = min(worker.awaited_since, now)
        are_busy = {each: self._queues[each].first is not None for each in others}
        candidates = relievers(worker, now - payload.queued, are_busy, now)
        if reliever := preferred(affinity_of(payload.address, header), candidates):
            self.remove(payload)
            self.add(payload, reliever)
            self.changed()
        else:
            self._time.later(affinity_wait(payload, worker), self._spill, payload, worker)

    def _deal_again(self, payloads: list[Payload]) -> None:
        for payload in payloads:
            self.remove(payload)
        for payload in sorted(payloads, key=lambda each: (each.rank, each.record.id)):
            self.add(payload)
        if payloads:
            self.changed()

    # Sending

    def _claim_first(self, receiver: Receiver, ask: peer.Ask) -> Iterator[peer.Claim]:
        room, pool_room = LARGEST_BATCH, ask.room
        for index in range(ask.needed + ask.prefetch):
            if (payload := self._first_for(receiver)) is None:
                return
            if payload.body.size > LARGEST_INLINE:
                pool_room -= payload.body.size
                if index >= ask.needed and pool_room < 0:
                    return
            if room <= 0 or (ask.above is not None and -payload.rank[0] <= ask.above):
                return
            self.remove(payload)
            yield (claim := self._claim(payload, receiver))
            room -= len(claim.data) + (len(claim.header.note) if claim.header else 0)

    def _claim(self, payload: Payload, receiver: Receiver) -> peer.Claim:
        claim = self._outbox.claim(payload, receiver)
        claim.since = payload.queued
        receiver.offers_sent += 1
        receiver.slots -= 1
        receiver.idle -= 1
        if receiver in self._credited:
            del self._credited[receiver]
            if receiver.slots > 0:
                self._credited[receiver] = None
        return claim

    def _use_credit(self, worker: Receiver) -> None:
        if claims := list(self._claim_first(worker, peer.Ask(worker.slots))):
            self._send_on_credit(worker, claims)
            self.changed()

    def _tell_next(self) -> None:
        """The nearest of those that think that there is no offer."""
        zones, unaware = self._zones, self._unaware
        receiver = min(unaware, key=_by_distance) if zones.are_known else next(iter(unaware))
        if receiver.distance < OTHER_ZONE or self._first_for(receiver):
            self._tell(receiver, may_pass=True)

    def _send_on_credit(self, worker: Receiver, claims: list[peer.Claim]) -> None:
        worker.tell(peer.Offers(claims, self._note_told(worker), on_credit=True))

    def _tell(self, receiver: Receiver, may_pass: bool = False) -> None:
        first = self._note_told(receiver)
        receiver.tell(peer.Offering(first, turn=may_pass and bool(self._unaware)))

    def _note_told(self, receiver: Receiver) -> peer.Rank | None:
        """The rank of its first offer, which the caller must pass on to it."""
        self._told[receiver] = rank = self._rank_for(receiver)
        if rank is None:
            self._unaware[receiver] = None
        else:
            self._unaware.pop(receiver, None)
        return rank

    def _refresh(self) -> None:
        self._refresh_due = False
        for receiver, told in self._told.items():
            if told != self._rank_for(receiver):
                self._tell(receiver)
