"""A receiver's end of one edge: which senders there are, and what they say."""

from collections.abc import Iterable

from stagewire.errors import ProtocolError
from stagewire.ledger.arrivals import Arrival, Phase, Source
from stagewire.ledger.demands import Demands
from stagewire.ledger.handover import Handover
from stagewire.ledger.loans import Loans
from stagewire.ledger.ports import Clock, SenderLink
from stagewire.pool.region import Region
from stagewire.protocol import peer
from stagewire.protocol.control import Sender
from stagewire.protocol.local import EdgeFigures


class Inbox:
    def __init__(self, region: Region, loans: Loans, clock: Clock) -> None:
        self._region = region
        self._sources: dict[str, Source] = {}
        self._handover = Handover(region, loans)
        self.demands = Demands(region, self._sources, self._handover, clock)

    @property
    def unsettled(self) -> int:
        """Payloads that a sender would have to offer again if this pod stopped now."""
        return sum(len(s.arrivals) + len(s.receipts) for s in self._sources.values())

    @property
    def connected(self) -> list[str]:
        return [uid for uid, source in self._sources.items() if source.link]

    def figures(self) -> EdgeFigures:
        return EdgeFigures(
            budget=self._region.layout.edge.budget,
            used=self._region.used,
            records=self._region.records,
            peers=len(self.connected),
            waiting=self.demands.waiting,
            subscriptions=len(self.demands),
            delivered=self._handover.delivered,
        )

    def adopt(self) -> None:
        for record in self._region.adopt():
            uid = record.slot.peer
            self._handover.adopt(self._sources.setdefault(uid, Source(uid)), record)

    def assign(self, senders: Iterable[Sender]) -> None:
        listed = {sender.uid: sender for sender in senders}
        for uid in self._sources.keys() - listed.keys():
            self._forget(uid)
        for uid, sender in listed.items():
            source = self._sources.setdefault(uid, Source(uid))
            source.pod, source.largest = sender.pod, sender.largest

    def drain(self) -> None:
        self.demands.draining = True
        self.demands.lapse(idle_seconds=0)

    def tick(self) -> None:
        self.demands.lapse()
        self.demands.advance_offers()

    def link_up(self, uid: str, link: SenderLink) -> None:
        source = self._sources[uid]
        source.link = link
        for id_ in source.receipts:
            link.send(peer.Consumed(id_))
        link.send(peer.Holding(list(source.arrivals)))
        self.demands.advance_all()

    def link_down(self, uid: str) -> None:
        if (source := self._sources.get(uid)) and source.link:
            source.link = source.oldest_offer = None
            source.asks.clear()
            self.demands.cut_off(source)

    def receive(self, uid: str, message: peer.FromSender) -> None:
        source = self._sources[uid]
        match message:
            case peer.Claim():
                self._claim(source, message)
            case peer.Offering(since):
                source.oldest_offer = since
                self.demands.advance_offers()
            case peer.NoOffer():
                _answered(source)
                self.demands.advance_offers()
            case peer.Settled(id_):
                self._handover.settle(source, id_)
            case peer.Recall(id_) if id_ in source.arrivals:
                self.demands.recalled(source.arrivals[id_])
            case peer.Gone(id_) if id_ in source.arrivals:
                self.demands.lost(source.arrivals[id_])

    def _claim(self, source: Source, claim: peer.Claim) -> None:
        if claim.size > source.largest or len(claim.data) not in (0, claim.size):
            raise ProtocolError(f"a claim of {claim.size} bytes cannot be this sender's")
        if claim.id in source.arrivals or claim.id in source.receipts:
            raise ProtocolError("a payload was claimed twice")
        if claim.offered:
            _answered(source)
        arrival = Arrival(source, claim.id, claim.key, claim.size, claim.offered)
        source.arrivals[claim.id] = arrival
        self.demands.claimed(arrival, claim.data)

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


def _answered(source: Source) -> None:
    if not source.asks:
        raise ProtocolError("the sender answered an Ask that was not sent")
    source.asks.popleft()
