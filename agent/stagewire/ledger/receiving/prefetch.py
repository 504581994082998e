"""Choosing the first offer among all senders, and claiming more ahead for a quick taker.

Each sender's offers come in order. So the first of all is the first that was prefetched from one
sender, or is still with a sender of which none was. What is not taken in PREFETCH_SECONDS goes
back. Large ones are fetched into spare room, and stay for as long as the taker keeps up its pace.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from stagewire.ledger.receiving.inbound import Inbound, OpenAsk, Sender
from stagewire.protocol import peer
from stagewire.protocol.local import PREFETCH_SECONDS, Capacity

if TYPE_CHECKING:
    from stagewire.ledger.receiving.inbox import Inbox

ASK_SECONDS = 0.25  # after this, a silent sender no longer keeps us from asking the others
# After large offers have crossed in vain, none is fetched ahead for this long. A taker that works
# in batches would otherwise have them cross again for each.
_BACK_OFF_SECONDS = 30.0


class Prefetch:
    def __init__(self, inbox: Inbox) -> None:
        self.draining = False
        self.paused = False  # by the operator, while this pod is to get no work
        self._inbox = inbox
        self._time = inbox.ledger.time
        self._offering: dict[Sender, None] = {}  # may include some that have nothing any more
        self._taken_at = -math.inf  # by a quick taker
        self._wasted_at = -math.inf

    @property
    def is_open(self) -> bool:
        return not (self.draining or self.paused)

    @property
    def has_offers(self) -> bool:
        """Whether a call might find one."""
        return bool(self._offering) and self._first() is not None

    @property
    def is_asking(self) -> bool:
        return any(sender.ask for sender in self._offering)

    def note(self, sender: Sender) -> None:
        """It may have offers now."""
        self._offering[sender] = None

    def next_for_call(self, calls: int, prefetch: int) -> Inbound | None:
        """The first offer. If its sender still has it, ask for it and return None.

        Where only one sender has any, the next ones are its too, so all `calls` are asked for.
        """
        sender = self._first()
        if sender and sender.prefetched:
            return sender.prefetched.popleft()
        if sender and sender.ask is None:
            self._ask_ahead(sender, calls if len(self._offering) == 1 else 1, prefetch)
        return None

    def next_for_stage(self, count: int, capacity: Capacity) -> Inbound | None:
        """The same, but it asks for `count`, as far as no other sender's come before them."""
        sender, above = self._first(), capacity.above
        if sender and sender.prefetched:
            return sender.prefetched.popleft()
        if sender is None or sender.ask or sender.first_offer is None:
            return None
        if above is None or -sender.first_offer[0] > above:
            rivals = (each for each in self._offering if each is not sender and not each.ask)
            floors = [-each.first_offer[0] - 1 for each in rivals if each.first_offer]
            above = max(floors if above is None else [*floors, above], default=None)
            self._ask(sender, peer.Ask(count, 0, above, capacity.interval))
        return None

    def peek(self) -> Inbound | None:
        """The first offer, if it has been prefetched."""
        sender = self._first()
        return sender.prefetched[0] if sender and sender.prefetched else None

    def refill(self, prefetch: int) -> None:
        self._taken_at = self._time.now()
        if prefetch >= len(self._offering):
            for sender in self._offering:
                low = len(sender.prefetched) * len(self._offering) < prefetch
                if low and sender.first_offer is not None and sender.ask is None:
                    self._ask_ahead(sender, 0, prefetch)

    def answered(self, sender: Sender, offers: list[Inbound]) -> list[Inbound]:
        """Take in the answer to an Ask. Returns the offers that calls were waiting for."""
        ask, sender.ask = sender.ask, None
        if ask is None or not offers:
            return []
        if ask.void or not self.is_open:
            sender.prefetched.extend(offers[1:])
            sender.give_back(offers[0])
            self.note(sender)
            return []
        if ahead := offers[ask.needed :]:
            sender.prefetched.extend(ahead)
            self.note(sender)
            self._time.later(PREFETCH_SECONDS, self._expire, ahead[-1])
            fetching = self._inbox.fetching
            for offer in ahead:
                if not offer.claim.data and offer.claim.size <= fetching.spare_room:
                    fetching.start(offer)
        return offers[: ask.needed]

    def give_back(self, sender: Sender) -> None:
        if sender.prefetched:
            sender.give_back(sender.prefetched.popleft())

    def _expire(self, offer: Inbound) -> None:
        if offer not in (prefetched := offer.sender.prefetched):
            return
        pending = self._inbox.matching.pending.get(None)
        keeps_up = (
            pending and pending.calls
        ) or self._time.now() < self._taken_at + PREFETCH_SECONDS
        has_large = not all(each.claim.data for each in prefetched)
        if keeps_up and has_large:
            self._time.later(PREFETCH_SECONDS, self._expire, offer)
        else:
            self._wasted_at = self._time.now() if has_large else self._wasted_at
            self.give_back(offer.sender)
            self._inbox.matching.advance(None)

    def _ask_ahead(self, sender: Sender, needed: int, prefetch: int) -> None:
        wants_large = prefetch and self._time.now() >= self._wasted_at + _BACK_OFF_SECONDS
        senders, room = len(self._offering), self._inbox.fetching.spare_room if wants_large else 0
        self._ask(sender, peer.Ask(needed, prefetch // senders, room=room // senders))

    def _ask(self, sender: Sender, ask: peer.Ask) -> None:
        if self.is_open:
            sender.ask = OpenAsk(self._time.now(), ask.needed)
            sender.interval = ask.interval or sender.interval
            sender.tell(ask)

    def _first(self) -> Sender | None:
        if len(self._offering) == 1 and (only := next(iter(self._offering))).prefetched:
            return only
        first, first_rank, empty = None, None, []
        for sender in self._offering:
            rank = sender.prefetched[0].rank if sender.prefetched else sender.first_offer
            if rank is None:
                empty.append(sender)
            elif (first_rank is None or rank < first_rank) and not self._is_silent(sender):
                first, first_rank = sender, rank
        for sender in empty:
            del self._offering[sender]
        return first

    def _is_silent(self, sender: Sender) -> bool:
        if sender.prefetched or sender.ask is None:
            return False
        return self._time.now() - sender.ask.at >= ASK_SECONDS
