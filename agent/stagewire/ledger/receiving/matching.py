"""Matching a receiver's calls with its senders' payloads.

Every event ends in `_advance`, which does whatever the pending receive now allows: hand over what
has come, find room for what is claimed, and ask for what is still missing.

A pending receive outlives its last call, so that a poll finds what an earlier one asked for. After
LAPSE_SECONDS it hands that back, for any replica. If the program then does come back, that call
waits for the payload to come again, or a slow poller would never get one.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stagewire.errors import StreamAborted
from stagewire.ledger.deadlines import Deadlines
from stagewire.ledger.interfaces import Call
from stagewire.ledger.receiving import failures
from stagewire.ledger.receiving.inbound import Inbound, Pending, Resumed, Sender, Verdict
from stagewire.ledger.receiving.workers import put_freest_first
from stagewire.protocol import MAX_AWAITED, peer
from stagewire.protocol.address import SKIP_QUEUES, Address
from stagewire.protocol.figures import Sighting
from stagewire.protocol.framing import LARGEST_BATCH
from stagewire.protocol.local import Adjust, Decline, Done, Failure, Lease, Receive

if TYPE_CHECKING:
    from stagewire.ledger.receiving.inbox import Inbox

LAPSE_SECONDS = 3.0
_RESUME_SECONDS = 4.0  # the most that a call then waits past its timeout
_ANSWER_SECONDS = 1.0  # how long senders have to say whether they hold a put
_MOST_OFFERS_COMING = 64
# Shorter calls evict nothing, or a loop over two keys could keep evicting each for the other.
_EVICTING_TIMEOUT = 0.5


class Matching:
    def __init__(self, inbox: Inbox) -> None:
        self.pending: dict[Address | None, Pending] = {}
        self._inbox = inbox
        self._senders = inbox.senders
        self._time = inbox.ledger.time
        self._call_count = 0  # of all the pending receives
        self._want_numbers = itertools.count(1)
        self._lapses = Deadlines[Pending](self._time.now())
        self._handed_back: OrderedDict[int, Sender] = OrderedDict()  # by the hash of the address
        self._callers: dict[int, Pending] = {}  # those for replies, which last while a Caller does

    @property
    def figures(self) -> tuple[int, int]:
        """How many calls wait, and for how many addresses.

        Callers and Stages always wait for replies and skips, so those do not count.
        """
        skips = filter(None, map(self.pending.get, SKIP_QUEUES))
        standing = [*self._callers.values(), *skips]
        calls = self._call_count - sum(len(each.calls) for each in standing)
        return calls, len(self.pending) - len(standing)

    def trace(self, key: str) -> Iterator[Sighting]:
        stage = self._inbox.stage
        for address, pending in self.pending.items():
            since = min((call.began for call in pending.calls), default=pending.renewed or 0.0)
            since += self._time.unix_offset
            if address and address.key == key and address.kind not in ("reply", "skip"):
                yield Sighting(stage, "awaited" if pending.calls else "polled", since)
            for each in pending.payloads:
                if each.claim.address.key == key:
                    yield Sighting(stage, "arriving", since, each.claim.size, each.sender.uid)

    # From programs

    def receive(self, call: Call[Receive]) -> None:
        request = call.request
        address, pending = request.address, self.pending.get(request.address)
        if is_new := pending is None:
            if len(self.pending) >= MAX_AWAITED:
                call.answer(failures.TOO_MANY_KEYS)
                return
            pending = self._open(address)
        assert pending is not None
        pending.calls[call], pending.is_ahead = None, False
        pending.is_followed = request.arrived > 0
        self._call_count += 1
        if not is_new and _names_wire(request) != _names_wire(pending.pinned):
            self._unwant_all(pending)  # as a Want names the wire
            pending.pinned = None
        if request.sender:
            pending.pinned = request
        if request.capacity and address is None:
            pending.spare = 0
        if self._handed_back and (sender := self._handed_back.pop(hash(address), None)):
            pending.resumed = Resumed(call, sender if address else None)
        elif is_new and address and not request.sender:
            self._subscribe(pending, address)
            return
        self._lapses.discard(pending)
        if pending.failed_by:  # the key may have been put since, so even a poll waits to hear
            pending.resumed = None if request.timeout else Resumed(call, pending.failed_by)
            pending.failures, pending.failed_by = (), None
        self._advance(pending)
        self._tell_arrived(pending)

    def adjust(self, call: Call[Adjust]) -> None:
        call.answer(Done())
        pending = self.pending.get(None)
        for each in pending.calls if pending else ():
            if (
                earlier := each.request.capacity
            ) and earlier.worker == call.request.capacity.worker:
                each.request.capacity = call.request.capacity
                self.advance(None)
                return

    def decline(self, call: Call[Decline]) -> None:
        address = Address("put", call.request.key)
        if len(self.pending) >= MAX_AWAITED and address not in self.pending:
            call.answer(failures.TOO_MANY_KEYS)
            return
        call.answer(Done())
        pending = self.pending.get(address) or self._open(address)
        insort(pending.declines, call.began + max(call.request.ttl, _ANSWER_SECONDS))
        self._advance(pending)

    def put_off(self, call: Call[Receive]) -> None:
        """At its deadline: let it wait on, if what was handed back is coming again."""
        pending = self.pending.get(call.request.address)
        resumed = pending.resumed if pending else None
        if pending and resumed and resumed.call is call and not resumed.is_overdue:
            resumed.is_overdue = True
            call.deadline += _RESUME_SECONDS * self._is_under_way(pending, resumed)

    def cancel(self, call: Call[Receive]) -> None:
        pending, watches = self.pending[call.request.address], self._inbox.ledger.watches
        del pending.calls[call]
        self._call_count -= 1
        self._renew(pending)
        senders = self._senders.values()
        failure = failures.nothing_came(call.request, pending, senders, self._inbox.offers)
        if call.request.timeout == 0 and not self._has_news(pending):
            if pending.watch is None:
                pending.watch = watches.choose()
            failure.watch = pending.watch, watches.counters[pending.watch]
        call.answer(failure)
        if call.request.capacity and _is_for_join(pending.address) and not pending.calls:
            self._close(pending)  # at once, as another replica may be waiting for them
        elif call.request.capacity:
            self.close_idle_worker()

    def abort(self, address: Address, reason: str) -> None:
        """End a reader's wait for its stream's first batch."""
        if (pending := self.pending.get(address)) and pending.calls:
            pending.failures = (Failure.of(StreamAborted, reason),)
            self._advance(pending)

    def refuse_all(self, failure: Failure) -> None:
        """End every call with `failure`, and make every poll ask again."""
        for pending in list(self.pending.values()):
            while pending.calls:
                self._call_count -= 1
                pending.calls.popitem(last=False)[0].answer(failure)
            self._close(pending)
        self._inbox.ledger.count_change()

    # From senders

    def claimed(self, payload: Inbound) -> None:
        address, sender = payload.wanted_as, payload.sender
        is_reply = address is not None and address.kind == "reply"
        if (pending := self.pending.get(address)) is None:
            if not (is_reply or payload.claim.ahead):
                self.give_back(payload)
                return
            pending = self._open(address)
            if not is_reply:
                pending.is_ahead = True
                self._renew(pending)
        if pending.asked.get(sender) == payload.claim.want:
            del pending.asked[sender]
        if not is_reply:
            pending.failures, pending.failed_by = (), None
        is_only = len(pending.calls) == 1 and not pending.payloads and not pending.declines
        if is_only and self._hand_over(payload, pending):
            self._renew(pending) if pending.expects_more else self._close(pending)
            return
        if not payload.record:  # or it is a preview, which is there already
            for preview in [each for each in pending.payloads if each.is_preview]:
                pending.payloads.remove(preview)
                self.give_back(preview)
            if payload not in pending.payloads:
                pending.payloads.append(payload)
        self._advance(pending)

    def previewed(self, payload: Inbound) -> None:
        pending = self.pending.get(payload.wanted_as)
        is_wanted = pending and not pending.payloads and (pending.calls or not pending.declines)
        if pending and is_wanted and self._inbox.fetching.start(payload):
            pending.payloads.append(payload)
        else:
            payload.forget()

    def recalled(self, payload: Inbound) -> None:
        if (pending := self._holding(payload)) and not pending.calls:
            pending.payloads.remove(payload)
            self.give_back(payload)
            self._advance(pending)

    def lost(self, payload: Inbound) -> None:
        """Its sender no longer has it."""
        if pending := self._holding(payload):
            pending.payloads.remove(payload)
            self._inbox.fetching.vacate(payload)
            payload.forget()
            if _is_for_replies(pending.address):
                pending.failures += (failures.lost(payload),)
            elif not payload.is_preview and len(pending.payloads) < max(len(pending.calls), 1):
                pending.failures, pending.failed_by = (failures.lost(payload),), None
            self._advance(pending)
        elif payload in payload.sender.prefetched:
            self._inbox.offers.give_back(payload.sender)

    def failed(self, sender: Sender, message: peer.Failed) -> None:
        pending = self.pending.get(message.address)
        if not (pending and pending.asked.get(sender) == message.want):
            return
        if message.address.kind != "put" or pending.pinned:
            self._fail(pending, sender, message)
        elif pending.verdict:
            del pending.asked[sender]
            self._answered(pending, sender)
        else:
            others = [each for each in self._senders.values() if each.link and each is not sender]
            pending.verdict = verdict = Verdict(sender, message, set(others))
            for other in others:
                self._want(pending, other, prompt=True)
            if others:
                self._time.later(_ANSWER_SECONDS, self._uphold, pending, verdict)
            else:
                self._uphold(pending, verdict)

    def not_here(self, sender: Sender, address: Address) -> None:
        pending = self.pending.get(address)
        if pending and pending.verdict:
            self._answered(pending, sender)
        elif pending and pending.resumed and pending.resumed.sender is sender:
            pending.resumed.sender = None
            self._advance(pending)

    def cut_off(self, sender: Sender) -> None:
        """The link to it is down. Its transfers start afresh on the next one."""
        for pending in self.pending.values():
            pending.asked.pop(sender, None)
            if pending.verdict and pending.verdict.sender is sender:
                pending.verdict = None
        for payload in list(sender.claimed.values()):
            if payload.is_preview:
                self.lost(payload)
            elif payload.phase == "fetching":
                self._inbox.fetching.vacate(payload)
        self._inbox.bounce.cut_off(sender.uid)
        self.advance_all()

    def put_back(self, payload: Inbound, is_lost: bool) -> None:
        """It was coming to a call in pieces, and is for the next one."""
        pending = self.pending.get(payload.wanted_as) or self._open(payload.wanted_as)
        pending.payloads.insert(0, payload)
        self._renew(pending)
        if is_lost:
            self.lost(payload)
        else:
            self._advance(pending)

    def give_back(self, payload: Inbound, cause: peer.Cause = "") -> None:
        payload.sender.give_back(payload, cause)
        self._inbox.workers.note(payload.sender)
        if payload.wanted_as is None:
            self._inbox.offers.note(payload.sender)

    # From the clock

    def tick(self) -> None:
        for pending in self._lapses.pop_due(self._time.now()):
            sender = pending.payloads[0].sender if pending.payloads else pending.failed_by
            if sender:
                self._handed_back[hash(pending.address)] = sender
                if len(self._handed_back) > MAX_AWAITED:
                    self._handed_back.popitem(last=False)
            self._close(pending)
        for caller, pending in list(self._callers.items()):
            if not self._inbox.ledger.leases.is_alive(caller) and not pending.calls:
                for sender in self._senders.values():
                    sender.notify(peer.CallerGone(caller))
                del self._callers[caller]
                self._close(pending)
        self.advance(None)

    def close_idle(self) -> None:
        """Hand back at once what no call is waiting for."""
        for pending in [each for each in self.pending.values() if not each.calls]:
            self._close(pending)

    def close_idle_worker(self) -> None:
        """The same for the offers of a Stage that may have ended."""
        if (pending := self.pending.get(None)) and pending.spare is not None and not pending.calls:
            self._close(pending)

    # Deciding

    def advance(self, address: Address | None) -> None:
        if pending := self.pending.get(address):
            self._advance(pending)
            self._tell_arrived(pending)

    def advance_all(self) -> None:
        for address in list(self.pending):
            self.advance(address)

    def _advance(self, pending: Pending) -> None:
        address, calls = pending.address, pending.calls
        if pending.declines:
            del pending.declines[: bisect_left(pending.declines, self._time.now())]
        was_awaited = bool(calls or pending.declines)
        if is_for_stage := pending.spare is not None:
            put_freest_first(pending)
        if address is None and calls and not (is_for_stage and pending.has_whole):
            self._find_offers(pending)
        for payload in list(pending.payloads):
            if payload.phase != "leased":  # along with an earlier one
                self._serve(payload, pending)
        if is_for_stage and calls:
            self._find_offers(pending)
        if pin := pending.pinned:
            self._check_sender(pending, pin)
        if pending.failures and calls:
            self._answer_failure(pending)
        if was_awaited and not calls:
            if not (pending.declines or is_for_stage or pending.expects_more):
                self._close(pending)
                return
            self._renew(pending)
        if address and pending.coming < max(len(calls) + len(pending.declines), 1):
            self._subscribe(pending, address)
        resumed = pending.resumed
        is_overdue = resumed is not None and resumed.is_overdue and resumed.call in calls
        if resumed and is_overdue and not self._is_under_way(pending, resumed):
            self.cancel(resumed.call)
        if (pending.watch is not None or not (calls or is_for_stage)) and self._has_news(pending):
            self._alert(pending)
            self._inbox.ledger.count_change()

    def _tell_arrived(self, pending: Pending) -> None:
        if not (pending.is_followed and len(pending.calls) == len(pending.payloads) == 1):
            return
        (call,), (payload,) = pending.calls, pending.payloads
        if reply := self._inbox.fetching.arrived(payload, call.request.arrived):
            del pending.calls[call]
            self._call_count -= 1
            self._renew(pending)
            call.answer(reply)

    def _find_offers(self, pending: Pending) -> None:
        if capacity := next(iter(pending.calls)).request.capacity:
            self._inbox.workers.fill(pending, capacity)
            return
        prefetch = next(iter(pending.calls)).request.prefetch
        while (lacking := min(len(pending.calls), _MOST_OFFERS_COMING) - pending.coming) > 0:
            if (offer := self._inbox.offers.next_for_call(lacking, prefetch)) is None:
                break
            pending.payloads.append(offer)

    def _check_sender(self, pending: Pending, pin: Receive) -> None:
        """For calls that ask one sender. Those for a wire's put do not wait for a link."""
        sender = self._senders.get(pin.sender)
        if _names_wire(pin):
            while pending.calls and not (sender and sender.link):
                self._call_count -= 1
                pending.calls.popitem(last=False)[0].answer(failures.sender_is_out(sender))
        elif sender is None and not pending.payloads:
            pending.failures = (failures.SENDER_GONE,)

    def _serve(self, payload: Inbound, pending: Pending) -> None:
        """Give it to a call or a decline, or else bring its bytes here."""
        if payload.is_preview or (pending.calls and self._hand_over(payload, pending)):
            return
        if pending.declines and pending.payloads.index(payload) >= len(pending.calls):
            del pending.declines[0]
            pending.payloads.remove(payload)
            payload.sender.declined.add(payload.claim.id)
            self.give_back(payload, "declined")
        elif payload.phase == "claimed" and payload.sender.link:
            # A small one for a Caller or a Stage can wait as it is, as credits bound their number.
            is_credited = pending.spare is not None or _is_for_replies(pending.address)
            is_credited |= pending.expects_more
            if not (payload.claim.data and is_credited and not pending.calls):
                self._find_room(payload, pending)

    def _find_room(self, payload: Inbound, pending: Pending) -> None:
        fetching = self._inbox.fetching
        must_wait = pending.is_ahead and payload.claim.size > fetching.spare_room
        if (must_wait or fetching.is_crowded) and not (
            pending.resumed or any(call.request.timeout for call in pending.calls)
        ):
            payload.claim.data = b""  # a later call fetches it
            return
        if fetching.start(payload):
            if payload.phase == "fetched" and pending.calls:
                self._hand_over(payload, pending)
            return
        if len(pending.calls) <= sum(other.record is not None for other in pending.payloads):
            return
        call = next(iter(pending.calls))
        waits = call.request.timeout > 0 or pending.resumed is not None
        if call.request.timeout >= _EVICTING_TIMEOUT and fetching.start_by_evicting(payload):
            return
        # A poll can leave it for later, if payloads that were fetched ahead are about to make way.
        if waits or not fetching.placed:
            pending.payloads.remove(payload)
            del pending.calls[call]
            self._call_count -= 1
            self._inbox.bounce.start(payload, call)

    def _hand_over(self, payload: Inbound, pending: Pending) -> bool:
        """Give it to the first call, if all of it is here."""
        call, acks = next(iter(pending.calls)), self._inbox.acks
        if payload.claim.data:
            lease = acks.lease_bare(payload, call.request.hold)
        elif payload.phase == "fetched":
            lease = acks.lease(payload, self._inbox.fetching.detach(payload), call.request.hold)
        else:
            return False
        if lease is None:
            return False
        del pending.calls[call]
        self._call_count -= 1
        if pending.payloads:
            pending.payloads.remove(payload)
        if (capacity := call.request.capacity) and pending.payloads:
            more = self._inbox.workers.lease_more(pending, call.request, capacity.slots - 1)
            lease.prefetched = tuple(more)
        if capacity and pending.address is None:
            pending.spare = capacity.slots - 1 - len(lease.prefetched)
            put_freest_first(pending)
        elif capacity and _is_for_join(pending.address):
            pending.expects_more = capacity.slots > 1 + len(lease.prefetched)
        elif call.request.prefetch and not (pending.address or pending.calls or pending.payloads):
            lease.prefetched = tuple(self._lease_prefetched(call.request.prefetch))
        shared, payload.shared = payload.shared, None
        call.answer(lease, shared)
        return True

    def _lease_prefetched(self, count: int) -> Iterator[Lease]:
        offers, room = self._inbox.offers, LARGEST_BATCH
        for _ in range(count):
            offer = offers.peek() if room > 0 else None
            if not (offer and offer.claim.data):
                break
            if (lease := self._inbox.acks.lease_bare(offer, False, prefetched=True)) is None:
                break
            offer.sender.prefetched.popleft()
            room -= offer.claim.size + (len(lease.header.note) if lease.header else 0)
            yield lease
        offers.refill(count)

    def _subscribe(self, pending: Pending, address: Address) -> None:
        if address.kind == "reply" or pending.failed_by or pending.is_ahead:
            return
        pin, digest = pending.pinned, hash(address)
        holder = pending.resumed.sender if pending.resumed else None
        for sender in (
            filter(None, [self._senders.get(pin.sender)]) if pin else self._senders.values()
        ):
            is_announced = (
                sender.announced is None or address.kind != "put" or digest in sender.announced
            )
            may_ask = is_announced or sender is holder or _names_wire(pin)
            if may_ask and sender.link and sender not in pending.asked:
                self._want(pending, sender, prompt=sender is holder)

    def _want(self, pending: Pending, sender: Sender, prompt: bool) -> None:
        assert pending.address is not None
        pending.asked[sender] = number = next(self._want_numbers)
        writer, ahead = (pin.writer, pin.prefetch) if (pin := pending.pinned) else (0, 0)
        room = ahead and self._inbox.fetching.spare_room
        sender.tell(peer.Want(pending.address, number, writer, prompt, ahead, room))

    def _unwant_all(self, pending: Pending) -> None:
        while pending.address and pending.asked:
            pending.asked.popitem()[0].tell(peer.Unwant(pending.address))

    def _answered(self, pending: Pending, sender: Sender) -> None:
        """It does not have the put that another sender says will never come."""
        if verdict := pending.verdict:
            verdict.unanswered.discard(sender)
            if not verdict.unanswered:
                self._uphold(pending, verdict)

    def _uphold(self, pending: Pending, verdict: Verdict) -> None:
        if pending.verdict is verdict:
            pending.verdict = None
            self._fail(pending, verdict.sender, verdict.message)

    def _fail(self, pending: Pending, sender: Sender, message: peer.Failed) -> None:
        if self.pending.get(message.address) is not pending:
            return
        if pending.asked.get(sender) != message.want:
            return
        del pending.asked[sender]
        is_put = message.address.kind == "put"
        if is_put and pending.coming >= max(len(pending.calls), 1):  # another sender has it
            return
        pending.failures = (failures.will_not_come(message),)
        if is_put:
            pending.failed_by = sender
            pending.declines.clear()
            self._renew(pending)
        if pending.calls or is_put:
            self._advance(pending)

    def _answer_failure(self, pending: Pending) -> None:
        """A put that will never come fails each call with nothing coming. Other failures, one."""
        is_final = pending.failed_by is not None
        for _ in range(len(pending.calls) - pending.coming if is_final else 1):
            self._call_count -= 1
            pending.calls.popitem(last=is_final)[0].answer(pending.failures[0])
        pending.failures, pending.failed_by = pending.failures[1:], None

    def _is_under_way(self, pending: Pending, resumed: Resumed) -> bool:
        if pending.address is None:
            return bool(pending.coming) or self._inbox.offers.is_asking
        return bool(pending.coming) or resumed.sender in pending.asked

    def _has_news(self, pending: Pending) -> bool:
        """Whether a poll might do anything but miss."""
        has_offers = pending.address is None and self._inbox.offers.has_offers
        return bool(pending.payloads or pending.failures or has_offers)

    def _holding(self, payload: Inbound) -> Pending | None:
        pending = self.pending.get(payload.wanted_as)
        return pending if pending and payload in pending.payloads else None

    def _open(self, address: Address | None) -> Pending:
        pending = self.pending[address] = Pending(address)
        if address and address.kind == "reply":
            self._callers[address.request] = pending
        return pending

    def _renew(self, pending: Pending) -> None:
        pending.renewed = now = self._time.now()
        if not pending.calls and not _is_for_replies(pending.address):
            until = pending.declines[-1] if pending.declines else 0.0
            self._lapses.set(pending, max(now + LAPSE_SECONDS, until))

    def _alert(self, pending: Pending) -> None:
        if pending.watch is not None:
            self._inbox.ledger.watches.alert(pending.watch)
            pending.watch = None

    def _close(self, pending: Pending) -> None:
        address = pending.address
        if address and address.kind == "reply" and address.request in self._callers:
            return
        del self.pending[address]
        if pending.spare is not None:
            self._inbox.workers.close()
        if pending.renewed is not None:
            self._lapses.discard(pending)
            self._alert(pending)
        if pending.asked:
            self._unwant_all(pending)
        for payload in pending.payloads:
            self.give_back(payload)


def _is_for_replies(address: Address | None) -> bool:
    return address is not None and address.kind == "reply"


def _is_for_join(address: Address | None) -> bool:
    return address is not None and address.kind == "offer"


def _names_wire(request: Receive | None) -> bool:
    """Whether it asks for a put that one wire is to make."""
    return bool(request and request.writer and request.address and request.address.kind == "put")
