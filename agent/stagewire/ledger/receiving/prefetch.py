"""Choosing the oldest offer among all senders, and claiming small ones ahead for a quick taker.

Each sender's offers come in order. So the oldest of all is the first that was prefetched from one
sender, or is still with a sender of which none was. What is not taken in PREFETCH_SECONDS goes
back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from stagewire.ledger.receiving.inbound import Inbound, OpenAsk, Sender
from stagewire.protocol import peer
from stagewire.protocol.local import PREFETCH_SECONDS

if TYPE_CHECKING:
    from stagewire.ledger.receiving.inbox import Inbox

ASK_SECONDS = 0.25  # after this, a silent sender no longer keeps us from asking the others


class Prefetch:
    def __init__(self, inbox: Inbox) -> None:
        self.draining = False
        self.paused = False  # by the operator, while this pod's revision is to get no work
        self._inbox = inbox
        self._time = inbox.ledger.time
        self._offering: dict[Sender, None] = {}  # may include some that have nothing any more

    @property
    def has_offers(self) -> bool:
        """Whether a call might find one."""
        return self._oldest() is not None

    @property
    def is_asking(self) -> bool:
        return any(sender.ask for sender in self._offering)

    def note(self, sender: Sender) -> None:
        """It may have offers now."""
        self._offering[sender] = None

    def next_for_call(self, prefetch: int) -> Inbound | None:
        """The oldest offer. If its sender still has it, ask for it and return None."""
        sender = self._oldest()
        if sender and sender.prefetched:
            return sender.prefetched.popleft()
        if sender and sender.ask is None:
            self._ask(sender, needed=True, prefetch=prefetch)
        return None

    def peek(self) -> Inbound | None:
        """The oldest offer, if it has been prefetched."""
        sender = self._oldest()
        return sender.prefetched[0] if sender and sender.prefetched else None

    def refill(self, prefetch: int) -> None:
        if prefetch >= len(self._offering):
            for sender in self._offering:
                low = len(sender.prefetched) * len(self._offering) < prefetch
                if low and sender.oldest_offer is not None and sender.ask is None:
                    self._ask(sender, needed=False, prefetch=prefetch)

    def answered(self, sender: Sender, offers: list[Inbound]) -> Inbound | None:
        """Take in the answer to an Ask. Returns the offer that a call was waiting for."""
        ask, sender.ask = sender.ask, None
        if ask is None or not offers:
            return None
        if ask.void or self.draining or self.paused:
            sender.prefetched.extend(offers[1:])
            sender.give_back(offers[0])
            return None
        if ahead := offers[ask.needed :]:
            sender.prefetched.extend(ahead)
            self._time.later(PREFETCH_SECONDS, self._expire, ahead[-1])
        return offers[0] if ask.needed else None

    def give_back(self, sender: Sender) -> None:
        if sender.prefetched:
            sender.give_back(sender.prefetched.popleft())

    def _expire(self, offer: Inbound) -> None:
        if offer in offer.sender.prefetched:
            self.give_back(offer.sender)
            self._inbox.matching.advance(None)

    def _ask(self, sender: Sender, needed: bool, prefetch: int) -> None:
        if not (self.draining or self.paused):
            sender.ask = OpenAsk(self._time.now(), needed)
            sender.tell(peer.Ask(needed, prefetch // len(self._offering)))

    def _oldest(self) -> Sender | None:
        if len(self._offering) == 1 and (only := next(iter(self._offering))).prefetched:
            return only
        oldest, oldest_since, empty = None, float("inf"), []
        for sender in self._offering:
            since = sender.prefetched[0].claim.since if sender.prefetched else sender.oldest_offer
            if since is None:
                empty.append(sender)
            elif since < oldest_since and (sender.prefetched or not self._is_silent(sender)):
                oldest, oldest_since = sender, since
        for sender in empty:
            del self._offering[sender]
        return oldest

    def _is_silent(self, sender: Sender) -> bool:
        return sender.ask is not None and self._time.now() - sender.ask.at >= ASK_SECONDS
