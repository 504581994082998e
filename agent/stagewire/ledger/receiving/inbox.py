"""A receiver's end of one edge: which senders there are, and what they and its programs say."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from stagewire.errors import ProtocolError
from stagewire.ledger.interfaces import Call, Fetch, Outcome, SenderLink, SharedPool
from stagewire.ledger.receiving.acks import Acks
from stagewire.ledger.receiving.bounce import Bounce
from stagewire.ledger.receiving.fetching import Fetching
from stagewire.ledger.receiving.inbound import Inbound, Sender
from stagewire.ledger.receiving.matching import Matching
from stagewire.ledger.receiving.prefetch import Prefetch
from stagewire.ledger.receiving.workers import Workers
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.pool.region import Region
from stagewire.protocol import control, local, notices, peer
from stagewire.protocol.address import Address
from stagewire.protocol.figures import EdgeFigures

if TYPE_CHECKING:
    from stagewire.ledger.pod import Ledger


class Inbox:
    def __init__(self, ledger: Ledger, region: Region) -> None:
        self.ledger = ledger
        self.stage = region.edge.stage
        self.senders: dict[str, Sender] = {}
        self.matching = Matching(self)
        self.offers = Prefetch(self)
        self.workers = Workers(self)
        self.fetching = Fetching(self, region)
        self.bounce = Bounce(self, region)
        self.acks = Acks(self, region)
        self._region = region
        self._ranks = 0

    @property
    def unsettled(self) -> list[Sender]:
        """The senders that would have to offer something again if this pod stopped now."""
        return [sender for sender in self.senders.values() if sender.claimed or sender.receipts]

    @property
    def connected(self) -> list[str]:
        return [uid for uid, sender in self.senders.items() if sender.link]

    def figures(self) -> EdgeFigures:
        self.acks.collect()
        waiting, subscriptions = self.matching.figures
        return EdgeFigures(
            budget=self._region.edge.stated_budget,
            used=self._region.used,
            records=self._region.records,
            peers=len(self.connected),
            waiting=waiting,
            subscriptions=subscriptions,
            delivered=self.acks.deliveries,
            delivered_bytes=self.acks.delivered_bytes,
            mismatches=self.acks.mismatches,
        )

    def adopt(self) -> None:
        for record in self._region.adopt():
            self.acks.adopt(self._sender(str(record.slot.peer)), record)

    # From programs

    def handle(self, call: Call[Any]) -> None:
        if isinstance(call.request, local.Receive):
            self.matching.receive(call)
        elif isinstance(call.request, local.NextPiece):
            self.bounce.next_piece(call)
        elif isinstance(call.request, local.Adjust):
            self.matching.adjust(call)
        else:
            self.matching.decline(call)

    def cancel(self, call: Call[Any]) -> None:
        if call in self.bounce.by_call:
            self.bounce.cancel(call)
        else:
            self.matching.cancel(call)

    def notify(
        self, notice: notices.StreamAbort | notices.RequestCancel | notices.OfferStarted, uid: str
    ) -> None:
        """For one sender, or with no UID for all."""
        for sender in self.senders.values():
            if uid in ("", sender.uid):
                sender.notify(notice)
        if isinstance(notice, notices.StreamAbort) and not notice.stream:
            self.matching.abort(notice.first, notice.reason)  # no sender knows of this reader

    def set_ranks(self, count: int) -> None:
        if count != self._ranks:
            self._ranks = count
            for sender in self.senders.values():
                sender.tell(peer.Ranks(count))

    def return_prefetched(self) -> None:
        self.acks.collect(revoke_prefetched=True)
        for sender in self.senders.values():
            self.offers.give_back(sender)
        self.matching.advance(None)

    # From the operator, and the clock

    def assign(self, senders: Iterable[control.Sender], paused: bool) -> None:
        """While it is paused, it claims no offers."""
        listed = {sender.uid: sender for sender in senders}
        for uid in self.senders.keys() - listed.keys():
            self._forget(uid)
        for uid, route in listed.items():
            sender = self._sender(uid)
            sender.pod, sender.largest, sender.near = route.pod, route.largest, route.near
        if paused != self.offers.paused:
            self.offers.paused = paused
            self.workers.close()
            self.return_prefetched()

    def refuse_all(self, failure: local.Failure) -> None:
        while self.bounce.by_call:
            self.bounce.cancel(next(iter(self.bounce.by_call)), failure)
        self.matching.refuse_all(failure)

    def drain(self) -> None:
        self.offers.draining = True
        self.workers.close()
        self.return_prefetched()
        self.matching.close_idle()

    def tick(self) -> None:
        self.bounce.tick()
        self.matching.tick()

    # From senders

    def link_up(self, uid: str, link: SenderLink) -> None:
        sender = self.senders[uid]
        sender.link = link
        sender.offers_seen, sender.slots, sender.idle, sender.interval = 0, 0, 0, 0.0
        sender.clock_offsets.clear()
        self.workers.note(sender)
        link.send(peer.Consumed(list(sender.receipts)))
        for id_ in sender.declined:
            link.send(peer.GiveBack(id_, "declined"))
        link.send(peer.Holding(list(sender.claimed)))
        if self._ranks:
            link.send(peer.Ranks(self._ranks))
        sender.send_owed()
        self.ledger.lifetimes.link_up(sender)
        self.matching.advance_all()

    def link_down(self, uid: str) -> None:
        if (sender := self.senders.get(uid)) and sender.link:
            sender.link = sender.first_offer = sender.ask = sender.announced = None
            self.offers.give_back(sender)
            self.matching.cut_off(sender)

    def receive(self, uid: str, message: peer.FromSender) -> None:
        sender = self.senders[uid]
        match message:
            case peer.Claim():
                self.matching.claimed(self._accept(sender, message, _wanted_as(message)))
            case peer.Settled():
                for id_ in message.ids:
                    self.acks.settle(sender, id_)
                if sender.declined:
                    sender.declined.difference_update(message.ids)
            case peer.Offers():
                self._offers(sender, message)
            case peer.Offering():
                self._offering(sender, message)
            case peer.Has() | peer.HasNot() | peer.Announcing():
                self._announcement(sender, message)
            case peer.Written():
                self._written(sender, message)
            case peer.Recall(id_) if id_ in sender.claimed:
                self._recalled(sender, id_)
            case peer.Gone(id_) if id_ in sender.claimed:
                self.matching.lost(sender.claimed[id_])
            case peer.Failed():
                self.matching.failed(sender, message)
            case peer.NotHere(address):
                self.matching.not_here(sender, address)
            case _:
                self._hear(sender, message)

    def _hear(self, sender: Sender, notice: peer.FromSender) -> None:
        match notice:
            case peer.Ping(clock, unix_time):
                time = self.ledger.time
                sender.read_clock(time.now() - clock, unix_time - time.unix_offset - clock)
            case notices.RequestCancel():
                self.ledger.cancel_request(notice, self.stage)
            case notices.Disruption() | notices.JoinedElsewhere():
                self.ledger.events.announce(notice)
            case peer.Search() | peer.Found():
                self.ledger.locator.receive(sender, notice)
            case peer.Broadcast() | peer.Heard() | notices.RequestProgress():
                self.ledger.relay.receive(sender, notice)
            case peer.RequestStates():
                self.ledger.lifetimes.receive(sender, notice)

    def fetch_ended(self, fetch: Fetch, outcome: Outcome) -> None:
        if fetch in self.bounce.running:
            self.bounce.fetch_ended(fetch, outcome)
        else:
            self.fetching.ended(fetch, outcome)

    def fetch_advanced(self, fetch: Fetch, size: int) -> None:
        self.fetching.advanced(fetch, size)

    def share_ended(self, fetch: Fetch, shared: SharedPool | None) -> None:
        self.fetching.share_ended(fetch, shared)

    def _accept(self, sender: Sender, claim: peer.Claim, wanted_as: Address | None) -> Inbound:
        if claim.size > sender.largest or len(claim.data) not in (0, claim.size):
            raise ProtocolError(f"a claim of {claim.size} bytes cannot be this sender's")
        known = sender.claimed.get(claim.id)
        if known is None and claim.id not in sender.receipts:
            payload = sender.claimed[claim.id] = Inbound(sender, claim, wanted_as)
            payload.is_shareable = sender.near and claim.size >= SMALLEST_KEPT
            return payload
        if not (known and known.is_preview and not claim.data) or (
            (known.wanted_as, known.claim.size) != (wanted_as, claim.size)
        ):
            raise ProtocolError("a payload was claimed twice")
        claim.damaged, known.claim, known.is_preview = known.claim.damaged, claim, False
        self.fetching.fetch_more(known)
        return known

    def _written(self, sender: Sender, message: peer.Written) -> None:
        known = sender.claimed.get(message.id)
        if (known and not known.is_preview) or message.written > message.size:
            raise ProtocolError("a payload was previewed after its claim, or beyond its end")
        if known:
            known.written = min(message.written, known.claim.size)
            self.fetching.fetch_more(known)
        elif not sender.near:  # or its pool will be shared, which is quicker
            claim = peer.Claim(message.id, message.address, message.size)
            preview = self._accept(sender, claim, message.address)
            preview.is_preview, preview.written = True, message.written
            self.matching.previewed(preview)

    def _recalled(self, sender: Sender, id_: int) -> None:
        if sender.claimed[id_].wanted_as is None:
            self.return_prefetched()
        if id_ in sender.claimed:
            self.matching.recalled(sender.claimed[id_])

    def _offers(self, sender: Sender, message: peer.Offers) -> None:
        ask, claims = sender.ask, message.claims
        if not (message.on_credit or ask):
            raise ProtocolError("the sender sent offers that were not asked for")
        offers = [self._accept(sender, claim, None) for claim in claims]
        sender.offers_seen += len(offers)
        sender.slots, sender.idle = (
            max(0, sender.slots - len(offers)),
            max(0, sender.idle - len(offers)),
        )
        self._note_first(sender, message.first)
        pending = self.matching.pending.get(None)
        if not message.on_credit:
            offers = self.offers.answered(sender, offers)
        if message.on_credit or (pending and pending.spare is not None):
            self.workers.accept(pending, offers, was_asked=not message.on_credit)
        else:
            for offer in offers:
                self.matching.claimed(offer)
            if offers:
                return
        self.matching.advance(None)

    def _note_first(self, sender: Sender, first: peer.Rank | None) -> None:
        sender.first_offer = first and (first[0], first[1] + sender.rank_offset)
        self.workers.note(sender)
        if first:
            self.offers.note(sender)

    def _offering(self, sender: Sender, message: peer.Offering) -> None:
        self._note_first(sender, message.first)
        self.matching.advance(None)
        if message.turn and sender.ask is None:
            sender.tell(peer.Pass())

    def _announcement(self, sender: Sender, message: peer.Announcement) -> None:
        if isinstance(message, peer.Announcing):
            sender.announced = set() if message.on else None
            self.matching.advance_all()
        elif sender.announced is None or len(sender.announced) > control.MAX_ANNOUNCED:
            raise ProtocolError("the sender announced more keys than it may")
        elif isinstance(message, peer.Has):
            sender.announced.add(hash(message.address))
            self.matching.advance(message.address)
        else:
            sender.announced.discard(hash(message.address))

    def _sender(self, uid: str) -> Sender:
        if uid not in self.senders:
            self.senders[uid] = Sender(uid, vacate=self.fetching.vacate)
        return self.senders[uid]

    def _forget(self, uid: str) -> None:
        sender = self.senders[uid]
        sender.listed = False
        self.link_down(uid)
        del self.senders[uid]
        for id_ in list(sender.receipts):
            self.acks.settle(sender, id_)
        for payload in list(sender.claimed.values()):
            if payload.phase == "claimed" and not payload.claim.data:
                self.matching.lost(payload)
        self.matching.advance_all()


def _wanted_as(claim: peer.Claim) -> Address:
    if claim.address.kind != "reply":
        return claim.address
    if claim.header and claim.header.reply_to:
        return claim.header.reply_to.queue
    raise ProtocolError("a reply names no Caller")
