"""Replies, each of which is claimed for its Caller's pod as soon as that Caller has a credit."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stagewire.ledger.sending.payloads import Payload
from stagewire.protocol.address import ReplyTo
from stagewire.protocol.notices import Disruption
from stagewire.protocol.peer import REPLY_CREDITS

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

_MOST_REMEMBERED = 4096  # Callers that are gone
_LISTING_SECONDS = 5.0  # a new pod's first reply can come before the assignment that lists it
# How long a Caller that reads nothing may hold up a stage that has other Callers, and one without.
STALL_SECONDS, _LONE_STALL_SECONDS = 8.0, 60.0
_NOBODY = ReplyTo("", 0)


@dataclass(eq=False)
class _Queue:
    advanced_at: float  # when a reply last left it, or it was last empty
    waiting: OrderedDict[Payload, None] = field(default_factory=OrderedDict)
    claimed: set[Payload] = field(default_factory=set)


class Replies:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._queues: dict[ReplyTo, _Queue] = {}
        self._gone: OrderedDict[ReplyTo, None] = OrderedDict()
        self._now = outbox.ledger.time.now
        self._callers: set[ReplyTo] = set()  # the first two

    @property
    def stall_limit(self) -> float:
        outbox = self._outbox
        most = max(map(len, (self._callers, outbox.receivers, outbox.ledger.outboxes)))
        return STALL_SECONDS if most > 1 else _LONE_STALL_SECONDS

    def add(self, reply: Payload) -> None:
        """One that is new, was given back, or was claimed under an earlier agent."""
        to = _caller_of(reply)
        if (queue := self._queues.get(to)) is None:
            queue = self._queues[to] = _Queue(self._now())
            if len(self._callers) < 2:
                self._callers.add(to)
        if reply.claimant:
            queue.claimed.add(reply)
        else:
            queue.claimed.discard(reply)
            queue.waiting[reply] = None
            self._send(to, queue)

    def remove(self, reply: Payload) -> None:
        queue = self._queues[to := _caller_of(reply)]
        queue.waiting.pop(reply, None)
        if reply in queue.claimed:
            queue.advanced_at = self._now()
        queue.claimed.discard(reply)
        self._send(to, queue)
        if not queue.waiting and not queue.claimed:
            del self._queues[to]

    def link_up(self, uid: str) -> None:
        for to, queue in self._queues.items():
            if to.pod == uid:
                self._send(to, queue)

    def caller_gone(self, to: ReplyTo) -> None:
        self._gone[to] = None
        if len(self._gone) > _MOST_REMEMBERED:
            self._gone.popitem(last=False)

    def report_loss(self, to: ReplyTo) -> None:
        if receiver := self._outbox.receivers.get(to.pod):
            receiver.notify(Disruption())

    def is_unreadable(self, to: ReplyTo, since: float) -> bool:
        """Whether nobody will read what has waited for this Caller since then."""
        outbox = self._outbox
        is_unlisted = outbox.route is not None and to.pod not in outbox.receivers
        is_old = outbox.ledger.time.now() - since > _LISTING_SECONDS
        return to in self._gone or (is_unlisted and is_old)

    def tick(self) -> None:
        for to, queue in list(self._queues.items()):
            if queue.waiting and self.is_unreadable(to, next(iter(queue.waiting)).record.stamp):
                for reply in list(queue.waiting):
                    self._outbox.withdraw(reply, "discarded")
            elif (
                self._outbox.admission.waiters
                and self._now() - queue.advanced_at > self.stall_limit
            ):
                self._drop_stalled(to, queue)

    def _drop_stalled(self, to: ReplyTo, queue: _Queue) -> None:
        """Others need their room. If the Caller comes back, it replays their requests."""
        for reply in [*queue.waiting, *queue.claimed]:
            self._outbox.withdraw(reply, "discarded")
        self.report_loss(to)

    def _send(self, to: ReplyTo, queue: _Queue) -> None:
        receiver = self._outbox.receivers.get(to.pod)
        if receiver and receiver.is_in_step and queue.waiting and to not in self._gone:
            while queue.waiting and len(queue.claimed) < REPLY_CREDITS:
                reply, _ = queue.waiting.popitem(last=False)
                queue.claimed.add(reply)
                receiver.tell(self._outbox.claim(reply, receiver))


def _caller_of(reply: Payload) -> ReplyTo:
    return (reply.header and reply.header.reply_to) or _NOBODY
