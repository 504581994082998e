"""Filling a Stage's free slots with offers, and a Caller's call with replies.

A Stage's call says how many slots it has. While senders have offers queued, the one with the first
is asked for that many. Otherwise each sender gets a Credit for them, and sends its next offers as
soon as they are made. Several may do so at once, and what then finds no slot is given back.

A Stage calls again as soon as it has been answered. So until then, the slots that it left free can
still be filled.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from stagewire.ledger.interfaces import Call
from stagewire.ledger.receiving.inbound import Inbound, Pending, Sender
from stagewire.protocol.framing import LARGEST_BATCH
from stagewire.protocol.local import MAX_AHEAD, Capacity, Lease, Receive, differ_twofold
from stagewire.protocol.peer import Credit

if TYPE_CHECKING:
    from stagewire.ledger.receiving.inbox import Inbox

# With more senders than this, a Credit is renewed only once it has been used.
_MOST_KEPT_CURRENT = 16
_OF_A_TAKE = Capacity(1, 1)


class Workers:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._used: set[Sender] = set()  # whose Credit may need renewing
        self._is_open = False  # any sender may think that a Stage serves here

    def note(self, sender: Sender) -> None:
        self._used.add(sender)

    def room_in(self, pending: Pending | None, even_if_full: bool) -> int:
        """For how many more offers a slot or a call is waiting."""
        if pending is None or not self._inbox.offers.is_open:
            return 0
        wanted = 0 if pending.calls else pending.spare or 0
        for call in pending.calls:
            capacity = call.request.capacity or _OF_A_TAKE
            wanted += capacity.slots if even_if_full or capacity.above is None else 0
        return min(wanted, MAX_AHEAD) - (pending.coming if pending.payloads else 0)

    def fill(self, pending: Pending, capacity: Capacity) -> None:
        """Ask for offers, or let senders know that they may send some."""
        offers, room = self._inbox.offers, self.room_in(pending, capacity.above is not None)
        self._is_open = True
        while room > 0 and offers.has_offers:
            if (offer := offers.next_for_stage(room, capacity)) is None:
                break
            pending.payloads.append(offer)
            room -= 1
        if not offers.is_open:
            self.close()
        elif capacity.above is not None:
            self._grant(self._inbox.senders.values(), 0, 0, capacity.interval)
        elif room > 0 and not offers.has_offers:
            senders = self._inbox.senders
            due = senders.values() if len(senders) <= _MOST_KEPT_CURRENT else self._used
            self._grant(due, room, max(0, capacity.idle - len(pending.payloads)), capacity.interval)
            self._used.clear()

    def close(self) -> None:
        """No Stage takes offers here any more."""
        if self._is_open:
            self._is_open = False
            self._grant(self._inbox.senders.values(), 0, 0, 0.0)

    def lease_more(self, pending: Pending, request: Receive, count: int) -> Iterator[Lease]:
        """Up to `count` small payloads, for a call that has been given one."""
        room = LARGEST_BATCH
        for payload in [each for each in pending.payloads if each.claim.data][:count]:
            if room <= 0 or (lease := self._inbox.acks.lease_bare(payload, request.hold)) is None:
                return
            pending.payloads.remove(payload)
            room -= payload.claim.size + (len(lease.header.note) if lease.header else 0)
            yield lease

    def accept(self, pending: Pending | None, offers: list[Inbound], was_asked: bool) -> None:
        """Keep those that there is room for, and give back the rest.

        A Stage that has filled up since it asked still gets one. Otherwise it would never serve a
        sender that is slower to answer than another.
        """
        room = max(0, self.room_in(pending, was_asked))
        if pending:
            pending.payloads += offers[:room]
        for surplus in reversed(offers[room:]):
            self._inbox.matching.give_back(surplus)

    def _grant(self, senders: Iterable[Sender], slots: int, idle: int, interval: float) -> None:
        for sender in senders:
            is_stale = differ_twofold(sender.slots, slots) or differ_twofold(sender.idle, idle)
            if sender.link and (is_stale or differ_twofold(sender.interval, interval)):
                sender.slots, sender.idle, sender.interval = slots, idle, interval
                sender.link.send(Credit(slots, idle, sender.offers_seen, interval))
                if not slots:
                    self._used.add(sender)


def put_freest_first(pending: Pending) -> None:
    """Of several Stages in one pod, the one that can start an offer soonest gets the next."""

    def freedom(call: Call[Receive]) -> tuple[bool, int, int]:
        capacity = call.request.capacity or _OF_A_TAKE
        return capacity.above is None, capacity.idle, -(capacity.above or 0)

    if len(pending.calls) > 1:
        pending.calls.move_to_end(max(pending.calls, key=freedom), last=False)
