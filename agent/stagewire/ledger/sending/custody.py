"""The life of each payload at its sender, from `put` until a receiving program has them.

- A payload has at most one claimant, which is recorded in the pool before the claimant hears of it.
- A claim ends only when the claimant consumes it, gives it back, or is no longer listed.
- A put replaces the earlier one of its key. Offers and streams queue behind theirs.
- A withdrawn payload goes to no other receiver, and no payload is freed while it is being read.
"""

from stagewire.ledger.interfaces import Time
from stagewire.ledger.loans import Loans
from stagewire.ledger.mail import Mail
from stagewire.ledger.sending.drafts import Drafts
from stagewire.ledger.sending.holdings import Holdings
from stagewire.ledger.sending.intake import Intake
from stagewire.ledger.sending.offer_queue import OfferQueue
from stagewire.ledger.sending.payloads import Payload, Receiver
from stagewire.ledger.sending.pins import Pins
from stagewire.ledger.sending.reads import Reads
from stagewire.ledger.sending.remotes import LEASE_SECONDS
from stagewire.ledger.sending.rotation import Rotation
from stagewire.ledger.sending.search import Search
from stagewire.ledger.sending.streams import Streams
from stagewire.ledger.sending.subscriptions import Subscriptions
from stagewire.ledger.sending.tally import Tally
from stagewire.pool.layout import SMALL
from stagewire.pool.records import State
from stagewire.pool.region import Region
from stagewire.protocol import peer
from stagewire.protocol.figures import Fate
from stagewire.protocol.keys import QUEUES, offer_key

_CLAIMED, _READY = State.CLAIMED, State.READY  # looking up an enum's member costs as much as a call
MAX_TRIES = 3  # of a payload whose checksum is wrong


class Custody:
    def __init__(self, region: Region, loans: Loans, mail: Mail, time: Time) -> None:
        self.tally = Tally(region.layout.edge, time)
        self._region = region
        self._edge_removed = False
        self._time = time
        self._clock = time.now
        self._receivers: dict[str, Receiver] = {}
        self._current = Holdings()
        self._offers: OfferQueue | Rotation = OfferQueue(time)
        self._subscriptions = Subscriptions(self._receivers)
        self._drafts = Drafts(loans, self._subscriptions)
        self._pins = Pins(region.layout, loans)
        self.intake = Intake(region, loans, time.now, self._pins, self._drafts.begin, self._written)
        self.reads = Reads(self._receivers, self.intake, self._drafts, self._pins)
        self._search = Search(self._receivers)
        self.streams = Streams(
            region.layout.edge,
            time.now,
            loans,
            mail,
            self.intake,
            self._subscriptions,
            self._search,
            self._withdraw,
        )

    def _receiver(self, uid: str) -> Receiver:
        if uid not in self._receivers:
            self._receivers[uid] = Receiver(uid)
        return self._receivers[uid]

    def _written(self, payload: Payload) -> None:
        """Its writer has committed or given up, now or under an earlier agent."""
        record = payload.record
        state = record.slot.state
        if state is _CLAIMED:
            payload.claimant = self._receiver(str(record.slot.peer))
            payload.claimant.claims[record.id] = payload
        if state is _READY or state is _CLAIMED:
            self._publish(payload)
        else:
            if state is State.WITHDRAWN:
                self._outlast_read(payload)
            self._finish(payload)
        if draft := self._drafts.by_id.get(record.id):
            self._drafts.end(draft)

    def _publish(self, payload: Payload) -> None:
        if (terms := payload.envelope.terms) and terms.stream:
            is_current = self.streams.published(payload, terms)
        else:
            queues = payload.envelope.offered or payload.envelope.key in QUEUES
            is_current = queues or self._replace_earlier(payload)
        if not is_current:
            self._finish(payload)
            return
        self._current.add(payload)
        if self._edge_removed:  # while it was being written
            self._dropped(payload, "removed")
            self._current.remove(payload)
            self._finish(payload)
        elif payload.claimant:
            self._advanced(payload, delivered=False)
        elif payload.envelope.offered:
            if not (self._subscriptions and self._hand_to_asker(payload)):
                self._offers.add(payload)
        else:
            self._advertise(payload)

    def _replace_earlier(self, put: Payload) -> bool:
        """False if it is itself the earlier one, as its ring was lost or came late."""
        for other in self._current.named(put.name):
            if other.record.stamp > put.record.stamp:
                return False
            self._withdraw(other, "replaced")
        return True

    def _hand_to_asker(self, offer: Payload) -> bool:
        """To a receiver that has asked for this offer by name, if there is one."""
        if receiver := self._subscriptions.first_for(key := offer_key(offer.envelope.key)):
            receiver.tell(self._claim(offer, receiver, receiver.wants[key], key))
            self._subscriptions.unwant(receiver, key)
        return receiver is not None

    def _advertise(self, payload: Payload) -> None:
        key = payload.envelope.key
        if receiver := self._subscriptions.first_for(key):
            receiver.tell(self._claim(payload, receiver, receiver.wants[key]))
            self._subscriptions.unwant(receiver, key)
        else:
            self._subscriptions.add_key(key)

    def _claim(
        self, payload: Payload, receiver: Receiver, want: int = 0, key: str = ""
    ) -> peer.Claim:
        record = payload.record
        record.slot.set_peer(receiver.uid_bytes)
        record.slot.state = _CLAIMED
        payload.claimant = receiver
        receiver.claims[record.id] = payload
        data = b"".join(self.intake.parts(payload)) if payload.size <= SMALL else b""
        if payload.envelope.remote:
            payload.orphaned = self.intake.remotes.is_orphan(payload)
        if payload.envelope.terms:
            self._advanced(payload, delivered=False)
        key = key or payload.envelope.key
        last_try = payload.orphaned or payload.mismatches == MAX_TRIES - 1
        return peer.Claim(record.id, key, payload.size, data, want, 0.0, last_try, payload.attempts)

    def _unclaim(self, payload: Payload, unwanted: bool = False) -> None:
        if payload.record.slot.state is State.WITHDRAWN:
            self._finish(payload)
            return
        claimant, payload.asked = payload.claimant, self._clock()
        _release(payload)
        payload.record.slot.state = State.READY
        if not payload.envelope.offered:
            self._advertise(payload)
        elif not self._hand_to_asker(payload):
            self._offers.put_back(payload, None if unwanted else claimant)

    def _delivered(self, payload: Payload, uid: str, now: float) -> None:
        self.tally.delivered(payload, uid, now)
        if terms := payload.envelope.terms:
            self._advanced(payload, delivered=True)
        self._finish(payload)
        if terms:
            self.streams.room_freed(terms.stream)

    def _advanced(self, payload: Payload, delivered: bool) -> None:
        if (terms := payload.envelope.terms) and terms.stream:
            self.streams.advanced(payload, terms, delivered)

    def _dropped(self, payload: Payload, fate: Fate) -> None:
        self.tally.dropped(payload, fate)
        if (terms := payload.envelope.terms) and terms.stream:
            self.streams.dropped(payload, terms, fate)

    def _withdraw(self, payload: Payload, fate: Fate) -> None:
        if payload not in self._current:  # withdrawing another has seen to it
            return
        self._dropped(payload, fate)
        if payload.claimant and payload.claimant.link:
            self._current.remove(payload)
            payload.record.slot.state = State.WITHDRAWN
            payload.claimant.tell(peer.Recall(payload.record.id))
            return
        if payload.claimant:
            self._outlast_read(payload)
        self._finish(payload)

    def _outlast_read(self, payload: Payload) -> None:
        """Its claim is ended from this side, and an engine reads without the agent's knowledge."""
        if payload.envelope.remote:
            self._time.later(LEASE_SECONDS, self.reads.keep(payload))

    def _finish(self, payload: Payload) -> None:
        if payload in self._current:
            self._current.remove(payload)
            if payload.claimant is None:
                self._stop_advertising(payload)
        _release(payload)
        self.reads.retire(payload)

    def _stop_advertising(self, payload: Payload) -> None:
        if payload.envelope.offered:
            self._offers.remove(payload)
            self._offers.changed()
        else:
            self._subscriptions.remove_key(payload.envelope.key)


def _release(payload: Payload) -> None:
    if payload.claimant:
        del payload.claimant.claims[payload.record.id]
        payload.claimant = None
