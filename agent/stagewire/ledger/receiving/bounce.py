"""Delivery when the budget has no room: piece by piece, through a buffer reserved for it.

The program copies each piece into private memory. So one that keeps every tensor it receives pays
a second copy, and never blocks its edge. It knows that a piece was still its own when its request
for the next is answered.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stagewire.ledger.interfaces import Call, Fetch, Outcome
from stagewire.ledger.leases import LEASE_SECONDS, OpenLease
from stagewire.ledger.receiving import failures
from stagewire.ledger.receiving.inbound import Inbound
from stagewire.pool.layout import PIECE_SIZE
from stagewire.pool.region import Region
from stagewire.protocol.local import Again, Failure, NextPiece, Piece, Receive, Reply

if TYPE_CHECKING:
    from stagewire.ledger.receiving.inbox import Inbox

# The pieces so far are lost if a call ends, so it outlasts its timeout while they keep coming.
PIECE_SECONDS = 1.0
_CONTESTED_SECONDS = 2.0  # how long a program may keep a piece while others wait for a buffer


@dataclass(eq=False)
class _Transfer:
    token: int
    payload: Inbound
    hold: bool
    call: Call[Any] | None = None  # None while the program copies a piece
    buffer: int | None = None
    position: int = 0
    fetch: Fetch | None = None
    sent_at: float = 0.0


class Bounce:
    def __init__(self, inbox: Inbox, region: Region) -> None:
        self.by_call: dict[Call[Any], _Transfer] = {}
        self.running: dict[Fetch, _Transfer] = {}
        self._inbox = inbox
        self._pool = region.pool
        self._leases = inbox.ledger.leases
        self._now = inbox.ledger.time.now
        self._buffers = list(range(region.layout.bounce, region.layout.end, PIECE_SIZE))
        self._transfers: dict[int, _Transfer] = {}  # by token
        self._queue: OrderedDict[_Transfer, None] = OrderedDict()  # those with no buffer yet

    def start(self, payload: Inbound, call: Call[Receive]) -> None:
        token, payload.phase = next(self._leases.tokens), "bouncing"
        transfer = self._transfers[token] = _Transfer(token, payload, call.request.hold)
        payload.claim.damaged = False
        self._leases.by_token[token] = OpenLease("piece", self._inbox.stage, None)
        self._attach(transfer, call)
        self._queue[transfer] = None
        self._share_buffers()

    def next_piece(self, call: Call[NextPiece]) -> None:
        transfer = self._transfers.get(call.request.token)
        if transfer is None or transfer.call:
            call.answer(Again())
        else:
            self._attach(transfer, call)
            self._fetch(transfer)

    def fetch_ended(self, fetch: Fetch, outcome: Outcome) -> None:
        transfer = self.running.pop(fetch)
        payload, transfer.fetch = transfer.payload, None
        if transfer.token not in self._transfers:
            self._return_buffer(transfer)
        elif outcome is Outcome.DONE and transfer.buffer is not None:
            size, total = len(fetch.into), payload.claim.size
            transfer.position, transfer.sent_at = fetch.start + size, self._now()
            self._answer(transfer, Piece(transfer.token, transfer.buffer, size, fetch.start, total))
        elif outcome is Outcome.DAMAGED:
            payload.claim.damaged = True
            self._hand_over(transfer)
        else:
            self._give_up(transfer, Again(), is_lost=outcome is Outcome.GONE)

    def cancel(self, call: Call[Any], failure: Failure | None = None) -> None:
        transfer = self.by_call[call]
        self._give_up(transfer, failure or failures.stalled(transfer.payload))

    def abandon(self, token: int) -> None:
        """The program wants no more of it."""
        self._give_up(self._transfers[token], Again())

    def cut_off(self, uid: str) -> None:
        for transfer in [t for t in self._transfers.values() if t.payload.sender.uid == uid]:
            if transfer.token in self._transfers:
                self._give_up(transfer, Again())

    def tick(self) -> None:
        cutoff = self._now() - (_CONTESTED_SECONDS if self._queue else LEASE_SECONDS)
        for transfer in [t for t in self._transfers.values() if not t.call and t.sent_at < cutoff]:
            self._give_up(transfer, Again())

    def _attach(self, transfer: _Transfer, call: Call[Any]) -> None:
        transfer.call, self.by_call[call] = call, transfer
        call.deadline = max(call.deadline, self._now() + PIECE_SECONDS)

    def _answer(self, transfer: _Transfer, reply: Reply) -> None:
        if call := self._detach(transfer):
            call.answer(reply)

    def _detach(self, transfer: _Transfer) -> Call[Any] | None:
        call, transfer.call = transfer.call, None
        if call:
            del self.by_call[call]
        return call

    def _share_buffers(self) -> None:
        while self._queue and self._buffers:
            transfer, _ = self._queue.popitem(last=False)
            transfer.buffer = self._buffers.pop()
            self._fetch(transfer)

    def _fetch(self, transfer: _Transfer) -> None:
        claim, buffer = transfer.payload.claim, transfer.buffer
        size = min(PIECE_SIZE, claim.size - transfer.position)
        if not size:
            self._hand_over(transfer)
        elif buffer is not None and (
            link := transfer.payload.sender.link
        ):  # or it is being cut off
            into = self._pool[buffer : buffer + size]
            transfer.fetch = fetch = Fetch(claim.id, transfer.position, into)
            self.running[fetch] = transfer
            link.fetch(fetch)

    def _hand_over(self, transfer: _Transfer) -> None:
        call, payload = self._detach(transfer), transfer.payload
        assert call is not None
        self._end(transfer)
        if lease := self._inbox.acks.lease_bare(payload, transfer.hold):
            call.answer(lease)
        else:
            self._inbox.matching.give_back(payload)
            call.answer(failures.NO_RECORDS)

    def _give_up(self, transfer: _Transfer, reply: Reply, is_lost: bool = False) -> None:
        """The payload waits for another call, unless its sender no longer has it."""
        payload = transfer.payload
        is_lost |= not payload.sender.listed
        was_told = transfer.call is not None and is_lost and isinstance(reply, Again)
        self._answer(transfer, failures.lost(payload) if was_told else reply)
        self._end(transfer)
        if was_told:
            payload.forget()
        else:
            self._inbox.matching.put_back(payload, is_lost)

    def _end(self, transfer: _Transfer) -> None:
        del self._transfers[transfer.token]
        self._leases.by_token.pop(transfer.token, None)
        transfer.payload.phase = "claimed"
        if transfer.buffer is None:
            del self._queue[transfer]
        elif transfer.fetch is None:
            self._return_buffer(transfer)
        elif link := transfer.payload.sender.link:
            link.abort(transfer.fetch)

    def _return_buffer(self, transfer: _Transfer) -> None:
        assert transfer.buffer is not None
        self._buffers.append(transfer.buffer)
        self._share_buffers()
