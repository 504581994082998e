"""A receiver's end of one edge: which senders there are, and what they say."""

from collections.abc import Iterable

from stagewire.errors import ProtocolError
from stagewire.ledger.interfaces import SenderLink, Time
from stagewire.ledger.loans import Loans
from stagewire.ledger.receiving.arrivals import Arrival, Phase, Source
from stagewire.ledger.receiving.demands import Demands
from stagewire.ledger.receiving.express import Express
from stagewire.ledger.receiving.handover import Handover
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.pool.records import State
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.pool.watches import Watches
from stagewire.protocol import peer
from stagewire.protocol.control import MAX_ANNOUNCED, Sender
from stagewire.protocol.figures import EdgeFigures
from stagewire.protocol.keys import batch_key
from stagewire.protocol.local import Notice


class Inbox:
    def __init__(self, region: Region, loans: Loans, watches: Watches, time: Time) -> None:
        self._region = region
        self._loans = loans
        self._sources: dict[str, Source] = {}
        self._handover = Handover(region, loans, self._given_back)
        self._express = Express(region, loans, self._handover, time)
        self.demands = Demands(region, self._sources, self._handover, self._express, watches, time)

    @property
    def unsettled(self) -> int:
        """Payloads that a sender would have to offer again if this pod stopped now."""
        return sum(len(s.arrivals) + len(s.receipts) for s in self._sources.values())

    @property
    def has_unsettled_link(self) -> bool:
        """Whether some of those are a sender's that can be reached."""
        return any(s.link and (s.arrivals or s.receipts) for s in self._sources.values())

    @property
    def connected(self) -> list[str]:
        return [uid for uid, source in self._sources.items() if source.link]

    def figures(self) -> EdgeFigures:
        self._express.collect()
        return EdgeFigures(
            budget=self._region.layout.edge.stated_budget,
            used=self._region.used,
            records=self._region.records,
            peers=len(self.connected),
            waiting=self.demands.waiting,
            subscriptions=len(self.demands),
            delivered=self._handover.deliveries,
            delivered_bytes=self._handover.delivered_bytes,
            mismatches=self._handover.mismatches,
        )

    def adopt(self) -> None:
        for record in self._region.adopt():
            self._handover.adopt(self._source(str(record.slot.peer)), record)

    def assign(self, senders: Iterable[Sender]) -> None:
        listed = {sender.uid: sender for sender in senders}
        for uid in self._sources.keys() - listed.keys():
            self._forget(uid)
        for uid, sender in listed.items():
            source = self._source(uid)
            source.pod, source.largest, source.near = sender.pod, sender.largest, sender.near

    def drain(self) -> None:
        self.demands.shelves.draining = True
        self.hand_back_ahead()
        self.demands.lapse(idle_seconds=0)

    def set_paused(self, paused: bool) -> None:
        """While it is paused, it claims no offers."""
        if paused != self.demands.shelves.paused:
            self.demands.shelves.paused = paused
            self.hand_back_ahead()

    def hand_back_ahead(self) -> None:
        self._express.collect(take_back_ahead=True)
        for source in self._sources.values():
            self.demands.shelves.clear(source)
        self.demands.advance_offers()

    def notify(self, notice: Notice, sender: str) -> None:
        for source in self._sources.values():
            if sender in ("", source.uid):
                source.notify(notice)
        if not (
            notice.request or notice.stream
        ):  # no sender knows yet that this reader waits for its stream
            self.demands.abort(batch_key(notice.key, 0, 0), notice.reason)

    def tick(self) -> None:
        self.demands.lapse()
        self.demands.advance_offers()

    def link_up(self, uid: str, link: SenderLink) -> None:
        source = self._sources[uid]
        source.link = link
        link.send(peer.Consumed(list(source.receipts)))
        link.send(peer.Holding(list(source.arrivals)))
        while source.owed:
            link.send(source.owed.popleft())
        self.demands.advance_all()

    def link_down(self, uid: str) -> None:
        if (source := self._sources.get(uid)) and source.link:
            source.link = source.oldest_offer = source.ask = source.keys = None
            self.demands.cut_off(source)

    def receive(self, uid: str, message: peer.FromSender) -> None:
        source = self._sources[uid]
        match message:
            case peer.Claim():
                self.demands.claimed(self._arrival(source, message, offered=False), message.want)
            case peer.Settled():
                for id_ in message.ids:
                    self._handover.settle(source, id_)
            case peer.Offers():
                self._offers(source, message)
            case peer.Offering():
                self._offering(source, message)
            case peer.Has() | peer.HasNot() | peer.Announcing():
                self._announcement(source, message)
            case peer.Preview(id_, key, size):
                self._preview(source, peer.Claim(id_, key, size))
            case peer.Recall(id_) if id_ in source.arrivals:
                self._recalled(source, id_)
            case peer.Probe(reader) if not self._loans.is_held(reader, Hold.VIEW):
                source.tell(peer.Absent(reader))
            case peer.Ended():
                self.demands.ended(source, message)
            case peer.Gone(id_) if id_ in source.arrivals:
                self.demands.lost(source.arrivals[id_])

    def _arrival(self, source: Source, claim: peer.Claim, offered: bool) -> Arrival:
        id_, size = claim.id, claim.size
        if size > source.largest or len(claim.data) not in (0, size):
            raise ProtocolError(f"a claim of {size} bytes cannot be this sender's")
        arrival = source.arrivals.get(id_)
        if arrival and arrival.previewed and (arrival.key, arrival.size) == (claim.key, size):
            arrival.previewed = False
        elif arrival or id_ in source.receipts:
            raise ProtocolError("a payload was claimed twice")
        else:
            arrival = source.arrivals[id_] = Arrival(
                source, id_, claim.key, size, offered, claim.since, claim.data, claim.last_try
            )
            arrival.attempts, arrival.damaged = claim.attempts, claim.damaged
            arrival.shareable = source.near and size >= SMALLEST_KEPT
        return arrival

    def _preview(self, source: Source, claim: peer.Claim) -> None:
        if claim.id in source.arrivals:
            raise ProtocolError("a payload was previewed twice")
        arrival = self._arrival(source, claim, offered=False)
        arrival.previewed = True
        if arrival.shareable:
            arrival.end()
        else:
            self.demands.previewed(arrival)

    def _recalled(self, source: Source, id_: int) -> None:
        if source.arrivals[id_].offered:
            self.hand_back_ahead()
        if id_ in source.arrivals:
            self.demands.recalled(source.arrivals[id_])

    def _offers(self, source: Source, message: peer.Offers) -> None:
        if source.ask is None or not all(c.data for c in message.claims[source.ask.needed :]):
            raise ProtocolError("the sender sent offers that were not asked for")
        arrivals = [self._arrival(source, claim, offered=True) for claim in message.claims]
        source.oldest_offer = message.since
        self.demands.shelves.note(source)
        if needed := self.demands.shelves.stock(source, arrivals):
            self.demands.claimed(needed)
        else:
            self.demands.advance_offers()

    def _offering(self, source: Source, message: peer.Offering) -> None:
        source.oldest_offer = message.since
        self.demands.shelves.note(source)
        self.demands.advance_offers()
        if message.turn and source.ask is None:
            source.tell(peer.Pass())

    def _announcement(
        self, source: Source, message: peer.Has | peer.HasNot | peer.Announcing
    ) -> None:
        if isinstance(message, peer.Announcing):
            source.keys = set() if message.on else None
            self.demands.advance_all()
        elif source.keys is None or len(source.keys) > MAX_ANNOUNCED:
            raise ProtocolError("the sender announced more keys than it may")
        elif isinstance(message, peer.Has):
            source.keys.add(hash(message.key))
            self.demands.advance(message.key)
        else:
            source.keys.discard(hash(message.key))

    def _given_back(self, arrival: Arrival, state: State) -> None:
        if arrival.offered:
            self.demands.shelves.note(arrival.source)
            if state is State.CORRUPT:
                self._express.collect(take_back_ahead=True)

    def _source(self, uid: str) -> Source:
        if uid not in self._sources:
            self._sources[uid] = Source(uid)
        return self._sources[uid]

    def _forget(self, uid: str) -> None:
        source = self._sources[uid]
        source.listed = False
        self.link_down(uid)
        del self._sources[uid]
        for id_ in list(source.receipts):
            self._handover.settle(source, id_)
        for arrival in list(source.arrivals.values()):
            if arrival.phase is Phase.CLAIMED:
                self.demands.lost(arrival)
        self.demands.advance_all()
