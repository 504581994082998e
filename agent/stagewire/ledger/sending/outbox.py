"""The life of each payload at its sender, from `put` until a receiving program has it.

    handle(Reserve) ─► commit ─► _publish ─► claim ─► _deliver ─► _finish
                                    ▲          │
                                    └ _unclaim ┘       withdraw, at any point

- A payload has at most one claimant, which is recorded in the pool before the claimant hears of it.
- A claim ends only when the claimant consumes it, gives it back, or is no longer listed.
- A put replaces the earlier one of its key. Other payloads queue behind theirs.
- A withdrawn payload goes to no other receiver, and no bytes are freed while they are being read.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from stagewire.ledger.interfaces import Call, ReceiverLink
from stagewire.ledger.sending.admission import Admission
from stagewire.ledger.sending.dispatch import Dispatcher
from stagewire.ledger.sending.eviction import Eviction
from stagewire.ledger.sending.payloads import LARGEST_INLINE, Body, Payload, PayloadIndex, Receiver
from stagewire.ledger.sending.previews import Previews
from stagewire.ledger.sending.remotes import READ_SECONDS, Remotes
from stagewire.ledger.sending.replies import Replies
from stagewire.ledger.sending.requests import Requests
from stagewire.ledger.sending.sharing import Sharing
from stagewire.ledger.sending.stats import Stats
from stagewire.ledger.sending.storage import Storage
from stagewire.ledger.sending.streams import Streams
from stagewire.ledger.sending.subscriptions import Subscriptions
from stagewire.pool.region import Region
from stagewire.pool.states import CLAIMED, READY, WITHDRAWN
from stagewire.protocol import local, notices, peer, reasons
from stagewire.protocol.address import Address, ReplyTo
from stagewire.protocol.control import Outbound
from stagewire.protocol.figures import Fate

if TYPE_CHECKING:
    from stagewire.ledger.pod import Ledger

MAX_TRIES = 3  # of a payload whose checksum is wrong
_NO_ROUTE = Outbound(ttl=0, receivers=())


class Read(NamedTuple):
    """Bytes in the pool, which stay put until `Outbox.end_read`."""

    parts: list[memoryview]
    body: Body


class Outbox:
    def __init__(self, ledger: Ledger, region: Region) -> None:
        self.ledger = ledger
        self.stage = region.edge.stage
        self.route: Outbound | None = None  # until the first assignment
        self.receivers: dict[str, Receiver] = {}
        self.payloads = PayloadIndex(ledger.time.now())
        self.storage = Storage(self, region)
        self.admission = Admission(self, region)
        self.eviction = Eviction(self, region)
        self.subscriptions = Subscriptions(self)
        self.offers = Dispatcher(self, region.edge.budget)
        self.replies = Replies(self)
        self.requests = Requests(self)
        self.streams = Streams(self, region)
        self.previews = Previews(self)
        self.sharing = Sharing(self, region.edge)
        self.remotes = Remotes(ledger.leases, region.edge.budget)
        self.stats = Stats(self, region)
        self._region = region
        self._now = ledger.time.now

    @property
    def connected(self) -> list[str]:
        return [uid for uid, receiver in self.receivers.items() if receiver.link]

    @property
    def is_drained(self) -> bool:
        """Whether nothing is left that could yet be delivered."""
        is_writing = self.storage.writers or self.storage.credits
        return not is_writing and all(self.remotes.is_orphan(each.body) for each in self.payloads)

    # From programs

    def handle(self, call: Call[Any]) -> None:
        match call.request:
            case local.Reserve(header=header) if header and (
                header.batch or header.yields_to_streams
            ):
                self.streams.reserve(call)
            case local.Reserve() | local.Allocate():
                self.admission.request(call)
            case local.AskCredits(size=size, count=count):
                is_open = not (self.ledger.draining or self.admission.waiters)
                count = count if is_open and self.streams.has_spare_records else 0
                call.answer(self.storage.open_credits(size, count))
            case local.AwaitRoom(owner=owner, shortfall=shortfall):
                self.remotes.wait(call)
                if shortfall and not call.answered:
                    self.eviction.evict_from(owner, shortfall)
            case local.Discard(key=key):
                found = self._discard(Address("put", key)) | self._discard(Address("offer", key))
                call.answer(local.Discarded(found))
            case local.Fail(key=key, reason=reason):
                self._discard(Address("put", key))
                self.subscriptions.fail(Address("put", key), reason)
                call.answer(local.Done())
            case local.AbortStream(notice=notice, unwritten=unwritten):
                self.streams.writer_aborts(notice, unwritten)
                call.answer(local.Done())

    def cancel(self, call: Call[Any]) -> None:
        if call in self.streams.paused:
            self.streams.cancel(call)
        elif call in self.remotes.waiters:
            self.remotes.end_wait(call)
        else:
            self.admission.cancel(call)

    def commit(self, body: Body) -> None:
        """Its writer has committed it or given up, now or under an earlier agent."""
        envelope, state = body.envelope, body.record.slot.state
        is_written = state is READY or state is CLAIMED
        if is_written and envelope.address.kind == "put":
            is_written = self._replace_earlier(body)
        for record in (body.record,) if body.reader_records is None else body.reader_records:
            payload = Payload(record, body, envelope.address, envelope.header, record.stamp)
            if envelope.header and envelope.header.all_replicas:
                number = 0 if record is body.record else record.envelope_size
                payload.address = replace(envelope.address, number=number)
                self.requests.has_asked_all = True
            body.users += 1
            own_state = state if record is body.record else record.slot.state
            if own_state is CLAIMED:
                self._set_claimant(payload, self._receiver(str(record.slot.peer)))
            if not (is_written and own_state is not WITHDRAWN and self._publish(payload)):
                if own_state is WITHDRAWN:
                    self._outlast_read(payload)
                self._finish(payload)
        self.storage.release(body)

    # From receivers

    def link_up(self, uid: str, link: ReceiverLink) -> None:
        receiver = self.receivers[uid]
        receiver.link = link
        link.send(peer.Ping(now := self._now(), now + self.ledger.time.unix_offset))
        self.offers.link_up(receiver)
        self.subscriptions.link_up(receiver)
        self._update_policy()
        receiver.send_owed()
        self.ledger.lifetimes.link_up(receiver)

    def link_down(self, uid: str) -> None:
        receiver = self.receivers[uid]
        receiver.link, receiver.is_in_step, receiver.unlinked_at = None, False, self._now()
        self._update_policy()
        self.subscriptions.link_down(receiver)
        for payload in list(receiver.claims.values()):
            if payload.record.slot.state is WITHDRAWN:
                self._outlast_read(payload)
                self._finish(payload)

    def receive(self, uid: str, message: peer.FromReceiver) -> None:
        receiver = self.receivers[uid]
        match message:
            case peer.Want():
                self._want(receiver, message)
            case peer.Consumed():
                self._deliver(receiver, message.ids)
            case peer.Ask():
                self.offers.ask(receiver, message)
            case peer.Credit():
                self.offers.credit(receiver, message)
            case peer.Pass():
                self.offers.changed()
            case peer.Unwant(address):
                self.subscriptions.unwant(receiver, address)
            case peer.GiveBack(id_, cause):
                if id_ in receiver.claims:
                    self._given_back(receiver.claims[id_], cause)
                if cause == "declined":
                    receiver.tell(peer.Settled([id_]))
            case peer.Holding(ids):
                self._resume(receiver, set(ids))
            case _:
                self._hear(receiver, message)

    def _hear(self, receiver: Receiver, notice: peer.FromReceiver) -> None:
        match notice:
            case notices.OfferStarted(address):
                for payload in self.payloads.at(address):
                    if payload.claimant is receiver:
                        payload.record.slot.mark_started()
            case peer.Ranks(count):
                receiver.ranks = count
            case peer.CallerGone(caller):
                self.replies.caller_gone(ReplyTo(receiver.uid, caller))
            case notices.StreamAbort():
                self.streams.refuse(notice)
            case notices.RequestCancel():
                self.ledger.cancel_request(notice, self.stage)
            case peer.Search() | peer.Found():
                self.ledger.locator.receive(receiver, notice)
            case peer.Broadcast() | peer.Heard() | notices.RequestProgress():
                self.ledger.relay.receive(receiver, notice)
            case peer.RequestStates():
                self.ledger.lifetimes.receive(receiver, notice)

    def claim_of(self, uid: str, id_: int) -> Payload | None:
        return self.receivers[uid].claims.get(id_) if uid in self.receivers else None

    def begin_read(self, uid: str, id_: int, start: int, length: int) -> Read | None:
        """Bytes of a payload that this receiver has claimed, or is reading along with."""
        payload, end = self.claim_of(uid, id_), start + length
        body = payload.body if payload else self.previews.readable(uid, id_, end)
        if body is None or end > body.size:
            return None
        body.users += 1
        return Read(list(_between(self.storage.parts(body), start, end)), body)

    def end_read(self, read: Read) -> None:
        self.storage.release(read.body)

    # From the operator, and the clock

    def assign(self, route: Outbound) -> None:
        self.route, self.payloads.ttl = route, route.ttl
        for uid in self.receivers.keys() - route.receivers:
            self.link_down(uid)
            lost = list(self.receivers.pop(uid).claims.values())
            self.stats.counts.repeated += len(lost)
            for payload in lost:
                payload.record.slot.end_attempt(died=None)
                self._outlast_read(payload)
            self._unclaim_all(lost)
        for uid in route.receivers:
            self._receiver(uid)
        self.subscriptions.limit_announcements(route.announce)
        self._update_policy()

    def remove_edge(self, failure: local.Failure) -> None:
        """Refuse the calls that wait, and then drop the payloads, whose room they would get."""
        self.streams.remove_edge(failure)
        self.admission.refuse_all(failure)
        self.storage.revoke_credits()
        for uid in self.receivers:  # so that readers hear of the removal, and not of an abort
            self.link_down(uid)
        for payload in list(self.payloads):
            self.withdraw(payload, "removed")
        self.assign(_NO_ROUTE)

    def tick(self) -> list[str]:
        """Withdraw what has outlived its ttl, and return the keys."""
        now = self._now()
        self.storage.sweep_credits()
        self.sharing.reclaim()
        self.admission.tick()
        self.streams.tick()
        self.replies.tick()
        self.requests.drop_stranded()
        self.subscriptions.tick()
        self.stats.tick()
        self.eviction.evict_for_drain()
        expired = []
        for payload in self.payloads.expired(now):
            if payload.is_evictable:  # it can be computed again, so this is no loss to report
                self.eviction.evict(payload.address, reasons.EXPIRED)
            elif payload.address.request:  # it has its request's deadline, and not the edge's ttl
                self.withdraw(payload, "late" if payload.awaits_worker else "discarded")
            elif not self.requests.renew(payload, now):
                self.withdraw(payload, "expired")
                expired.append(payload)
        return [payload.address.key for payload in expired]

    # A payload's life

    def _replace_earlier(self, put: Body) -> bool:
        """False if it is itself the earlier one, as its ring was lost or came late."""
        address = put.envelope.address
        for other in self.payloads.at(address):
            if other.record.stamp > put.record.stamp:
                return False
            self.withdraw(other, "replaced")
        self.subscriptions.note_put(address)
        return True

    def _publish(self, payload: Payload) -> bool:
        """Let receivers find it. False if it is not to be delivered."""
        batch = payload.header.batch if payload.header else None
        if self.route is _NO_ROUTE:  # the edge was removed while it was being written
            self.stats.dropped(payload, "removed")
            return False
        if payload.header and self.requests.has_ended(payload.header):
            self.stats.dropped(payload, "discarded")
            return False
        if batch and not self.streams.published(payload, batch):
            return False
        self.payloads.add(payload)
        if payload.header:
            self._update_evictable(payload)
        if payload.claimant and batch:
            self.streams.advanced(payload, batch, delivered=False)
        if payload.address.kind == "reply":
            self.replies.add(payload)
        elif not payload.claimant and not self._claim_for_subscriber(payload):
            if payload.address.kind == "offer":
                self.offers.add(payload)
            elif payload.address.kind == "put":
                self.subscriptions.advertise(payload.address)
        return True

    def _claim_for_subscriber(self, payload: Payload) -> bool:
        if receiver := self.subscriptions.first_for(payload.address):
            receiver.tell(self.claim(payload, receiver, receiver.wants[payload.address]))
            self.subscriptions.unwant(receiver, payload.address)
        return receiver is not None

    def _want(self, receiver: Receiver, want: peer.Want) -> None:
        address = want.address
        if address.number and address.kind == "stream":
            self.streams.reader_has(receiver, address)
        if address.kind != "reply" and (payload := self._next_at(address)):
            receiver.tell(self.claim(payload, receiver, want.number))
            self._stop_advertising(payload)
            if want.ahead and address.kind == "stream":
                self.streams.claim_ahead(receiver, want, want.room - payload.body.size)
            return
        self.subscriptions.want(receiver, want)
        if self.previews.by_id:
            self.previews.show(address, receiver)
        if address.kind == "stream":
            self.streams.wanted(receiver, want)
        elif address.kind == "offer":
            self.requests.choose_join(address)
        elif self.streams.paused:
            self.streams.resume(address)
        if want.prompt:
            receiver.tell(peer.NotHere(address))

    def _next_at(self, address: Address) -> Payload | None:
        """The oldest unclaimed. A dead writer's unfinished stream gives way to a later one."""
        while payload := self.payloads.oldest_unclaimed(address):
            is_rivalled = address.kind == "stream" and not self.payloads.is_newest(payload)
            if not (is_rivalled and self.streams.drop_if_cut_short(payload)):
                return payload
        return None

    def claim(self, payload: Payload, receiver: Receiver, want: int = 0) -> peer.Claim:
        """Promise it to this receiver. The caller sends the result."""
        record, body, header = payload.record, payload.body, payload.header
        record.slot.claim(receiver.uid_bytes, CLAIMED)
        self._set_claimant(payload, receiver)
        data = b"".join(self.storage.parts(body)) if body.size <= LARGEST_INLINE else b""
        if body.envelope.remote:
            payload.orphaned = self.remotes.is_orphan(body)
        if header:
            self._update_evictable(payload)
            if header.is_for_quorum:
                receiver.awaited_since = math.inf
            if header.batch:
                self.streams.advanced(payload, header.batch, delivered=False)
        last_try = payload.orphaned or payload.mismatches == MAX_TRIES - 1
        claim = peer.Claim(record.id, payload.address, body.size, data, header, want, last_try)
        if header or payload.address.kind == "offer":
            claim.attempts, claim.redelivered = record.slot.attempts, payload.asked > 0
        return claim

    def _deliver(self, receiver: Receiver, ids: list[int]) -> None:
        now = self._now()
        for id_ in ids:
            if payload := receiver.claims.get(id_):
                self.delivered(payload, receiver, now)
        receiver.tell(peer.Settled(ids))
        self.sharing.reclaim()

    def delivered(self, payload: Payload, receiver: Receiver, now: float) -> None:
        self.stats.delivered(payload, receiver, now)
        if batch := payload.header.batch if payload.header else None:
            self.streams.advanced(payload, batch, delivered=True)
        self._finish(payload)
        if payload.is_evictable:
            self._note_read(payload)
        if self.streams.paused:
            self.streams.room_freed(batch.stream if batch else 0)

    def _given_back(self, payload: Payload, cause: peer.Cause) -> None:
        payload.record.slot.end_attempt(died=cause == "died")
        if payload.claimant and payload.address.kind == "offer":
            self.offers.end_credit(payload.claimant)
        if cause == "corrupt":
            payload.mismatches += 1
            self.stats.counts.mismatches += 1
        if cause == "declined":
            self._dropped(payload, "declined")
        elif payload.orphaned or payload.mismatches >= MAX_TRIES:
            self._dropped(payload, "abandoned" if payload.orphaned else "corrupted")
        else:
            self._unclaim(payload, cause)
            return
        self._finish(payload)
        if cause == "declined":
            self._note_read(payload)

    def _note_read(self, payload: Payload) -> None:
        if payload.is_evictable and not self.payloads.at(payload.address):
            self.subscriptions.note_read(payload.address)

    def _resume(self, receiver: Receiver, holding: set[int]) -> None:
        """A new link has said which claims the receiver still holds."""
        for id_ in holding - receiver.claims.keys():
            receiver.tell(peer.Gone(id_))
        returned = [each for id_, each in receiver.claims.items() if id_ not in holding]
        for payload in returned:  # word of a death may have been lost with the last link
            payload.record.slot.end_attempt(died=None)
        self._unclaim_all(returned)
        receiver.is_in_step = True
        self.replies.link_up(receiver.uid)

    def _unclaim_all(self, payloads: list[Payload]) -> None:
        """Offers go back newest first, so that each finds its place at the front at once."""
        offers = [each for each in payloads if each.address.kind == "offer"]
        for payload in [each for each in payloads if each.address.kind != "offer"] + offers[::-1]:
            self._unclaim(payload)

    def _unclaim(self, payload: Payload, cause: peer.Cause = "") -> None:
        if payload.record.slot.state is WITHDRAWN:
            self._finish(payload)
            return
        claimant, kind, payload.asked = payload.claimant, payload.address.kind, self._now()
        self._set_claimant(payload, None)
        payload.record.slot.state = READY
        self._update_evictable(payload)
        self.streams.kept.discard(payload)
        if kind == "reply":
            self.replies.add(payload)
        elif self._claim_for_subscriber(payload):
            pass
        elif kind == "put":
            self.subscriptions.advertise(payload.address)
        elif kind == "offer" and cause == "refused":
            payload.queued = payload.asked
            self.offers.add(payload)
        elif kind == "offer":
            self.offers.put_back(payload, None if cause == "died" else claimant)

    def withdraw(self, payload: Payload, fate: Fate) -> None:
        """Drop it. A claimant that is already reading it may finish."""
        if payload not in self.payloads.by_age:  # withdrawing another has seen to it
            return
        self._unlist(payload)
        self._dropped(payload, fate)
        if payload.claimant and payload.claimant.link:
            payload.record.slot.state = WITHDRAWN
            payload.claimant.tell(peer.Recall(payload.record.id))
            return
        if payload.claimant:
            self._outlast_read(payload)
        self._finish(payload)

    def _discard(self, address: Address) -> bool:
        for payload in (found := self.payloads.at(address)):
            self.withdraw(payload, "discarded")
        return bool(found)

    def _dropped(self, payload: Payload, fate: Fate) -> None:
        self.stats.dropped(payload, fate)
        if payload.header and payload.header.batch:
            self.streams.dropped(payload, payload.header.batch, fate)

    def _outlast_read(self, payload: Payload) -> None:
        """Keep its bytes for a while, as an engine may be reading though its claim is ended."""
        if payload.body.envelope.remote:
            payload.body.users += 1
            self.ledger.time.later(READ_SECONDS, self.storage.release, payload.body)

    def _finish(self, payload: Payload) -> None:
        """It has ended, one way or another."""
        record, body = payload.record, payload.body
        if payload in self.payloads.by_age:
            self._unlist(payload)
        if payload.claimant:
            self._set_claimant(payload, None)
        if record is not body.record:
            self._region.close(record)
            self._update_evictable(payload)
        elif body.users > 1:
            record.slot.state = WITHDRAWN
        self.storage.release(body)

    def _unlist(self, payload: Payload) -> None:
        """No further receiver may find it."""
        self.payloads.remove(payload)
        if payload.address.kind == "reply":
            self.replies.remove(payload)
        elif payload.claimant is None:
            self._stop_advertising(payload)
        if payload.header:
            self._update_evictable(payload)
            self.streams.kept.discard(payload)

    def _stop_advertising(self, payload: Payload) -> None:
        if payload.address.kind == "put":
            self.subscriptions.stop_advertising(payload.address)
        elif payload.address.kind == "offer":
            self.offers.remove(payload)
            self.offers.changed()

    def _set_claimant(self, payload: Payload, receiver: Receiver | None) -> None:
        if receiver:
            receiver.claims[payload.record.id] = payload
        elif payload.claimant:
            del payload.claimant.claims[payload.record.id]
        payload.claimant = receiver
        payload.body.claims += 1 if receiver else -1

    def _update_evictable(self, payload: Payload) -> None:
        if payload.is_evictable:
            body, unclaimed = payload.body, self.payloads.oldest_unclaimed(payload.address)
            self.eviction.update(
                body, bool(unclaimed and unclaimed.body is body and not body.claims)
            )

    def _receiver(self, uid: str) -> Receiver:
        if uid not in self.receivers:
            self.receivers[uid] = Receiver(uid)
        return self.receivers[uid]

    def _update_policy(self) -> None:
        linked = [receiver for receiver in self.receivers.values() if receiver.link]
        self.offers.set_receivers(linked, self.route or _NO_ROUTE)


def _between(parts: Iterable[memoryview], start: int, end: int) -> Iterator[memoryview]:
    for part in parts:
        if selected := part[max(start, 0) : max(end, 0)]:
            yield selected
        start, end = start - len(part), end - len(part)
