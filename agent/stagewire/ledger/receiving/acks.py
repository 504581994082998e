"""The last step of a delivery, and the receipt that keeps it from happening twice.

The program marks its record CONSUMED. The record then stays in the pool until the sender has
settled it, so neither a broken link nor a restart of either agent can repeat the payload.

A small payload goes to its call in the reply itself, and its record has no room. The program need
not ring for one: those marks are collected a moment later, and reported together.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, cast

from stagewire.ledger.leases import LEASE_SECONDS, OpenLease
from stagewire.ledger.receiving.inbound import Inbound, Sender
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.pool.records import Record
from stagewire.pool.region import Region
from stagewire.pool.states import ARRIVING, CONSUMED, CORRUPT, RECEIPT, REFUSED, STARTED, State
from stagewire.protocol import local, peer
from stagewire.protocol.address import Address

if TYPE_CHECKING:
    from stagewire.ledger.receiving.inbox import Inbox

MOST_COLLECTED = 1024  # leases at once, which bounds the cost of looking at them
_COLLECT_SECONDS = 0.005
_CAUSES: dict[State, peer.Cause] = {REFUSED: "refused", CORRUPT: "corrupt", STARTED: "died"}
_FORGOTTEN = Address("put")  # a record does not keep its address


class Acks:
    def __init__(self, inbox: Inbox, region: Region) -> None:
        self.deliveries = self.delivered_bytes = self.mismatches = 0
        self._inbox = inbox
        self._region = region
        self._leases = inbox.ledger.leases
        self._time = inbox.ledger.time
        # By token: the payload, its record, until when it is leased, and whether it was prefetched.
        self._collected: dict[int, tuple[Inbound, Record, float, bool]] = {}
        self._is_collecting = False
        self._unreported: dict[Sender, list[int]] = defaultdict(list)  # consumed
        # Few larger ones fit at the sender, so a `put` may be waiting for the report.
        self._largest_quiet = (region.edge.budget + region.edge.lane) // 128

    def adopt(self, sender: Sender, record: Record) -> None:
        if record.slot.state in (CONSUMED, RECEIPT):
            self.settle(sender, record.id)  # one receipt is enough
        if record.slot.state is RECEIPT:
            sender.receipts[record.id] = record
            return
        claim = peer.Claim(record.id, _FORGOTTEN, record.size)
        payload = sender.claimed[record.id] = Inbound(sender, claim, _FORGOTTEN, "leased")
        lease = OpenLease("read", self._inbox.stage, record, payload)
        self._leases.end_when_free(record.slot.token, lease)

    # Leasing

    def lease(self, payload: Inbound, record: Record, hold: bool) -> local.Lease:
        """Lease a payload whose bytes have been fetched."""
        record.slot.lease(token := next(self._leases.tokens))
        self._leases.add(token, OpenLease("read", self._inbox.stage, record, payload))
        lease = _lease_of(payload, record, token, hold)
        lease.offset, lease.size, lease.phases = record.offset, record.size, payload.phases
        lease.arrival = payload.arrival
        lease.extents = tuple(payload.shared.extents) if payload.shared else ()
        return lease

    def lease_bare(
        self, payload: Inbound, hold: bool, prefetched: bool = False
    ) -> local.Lease | None:
        """Lease one that came inline or in pieces, and has no room. None if no record is free."""
        claim, now = payload.claim, self._time.now()
        if (record := self._region.open(claim.id, 0, now)) is None:
            return None
        record.slot.write(
            record, ARRIVING, token := next(self._leases.tokens), payload.sender.uid_bytes
        )
        lease = _lease_of(payload, record, token, hold)
        own = OpenLease("read", self._inbox.stage, record, payload)
        # A stream's writer is waiting to hear of its batch.
        is_urgent = (
            hold or claim.size > self._largest_quiet or (claim.header and claim.header.batch)
        )
        lease.quiet = not is_urgent and len(self._collected) < MOST_COLLECTED
        if claim.data:
            lease.data, claim.data = cast(bytearray, claim.data), b""  # as the program decodes it
        if lease.quiet or prefetched:
            self._leases.by_token[token] = own
            seconds = local.PREFETCH_SECONDS if prefetched else LEASE_SECONDS
            self._collected[token] = payload, record, now + seconds, prefetched
            self._collect_soon()
        else:
            self._leases.add(token, own)
        return lease

    # What programs have done

    def collect(self, revoke_prefetched: bool = False) -> None:
        """Report what has been consumed with no ring, and take back what is overdue."""
        now = self._time.now()
        reports, self._unreported = self._unreported, defaultdict(list)
        for token, (payload, record, until, prefetched) in list(self._collected.items()):
            if token not in self._collected:  # giving back an earlier one has seen to it
                continue
            if record.slot.state is CONSUMED:
                del self._collected[token]
                self._leases.forget(token)
                self._delivered(payload, record, token)
                reports[payload.sender].append(record.id)
            elif until <= now or (prefetched and revoke_prefetched):
                revoke_prefetched |= prefetched  # all together, or their order would change
                del self._collected[token]
                self._leases.check(token)
        for sender, ids in reports.items():
            sender.tell(peer.Consumed(ids))

    def read_ended(self, token: int, payload: Inbound, record: Record) -> None:
        self._collected.pop(token, None)
        sender, state = payload.sender, record.slot.state
        if state is CONSUMED:
            claim = payload.claim
            if (
                claim.address.request
                and claim.address.kind == "offer"
                and claim.size <= self._largest_quiet
            ):
                self._unreported[sender].append(record.id)
                self._collect_soon()
            else:
                sender.tell(peer.Consumed([record.id]))
            self._delivered(payload, record, token)
            return
        self.mismatches += state is CORRUPT
        self._leases.end_when_free(token, OpenLease("view", self._inbox.stage, record, sender))
        sender.give_back(payload, _CAUSES.get(state, ""))
        self._inbox.workers.note(sender)
        if payload.wanted_as is None:
            self._inbox.offers.note(sender)
            if state is CORRUPT:
                self.collect(revoke_prefetched=True)

    def view_ended(self, sender: Sender, record: Record) -> None:
        """No program has a view of it, so its room is free."""
        if sender.receipts.get(record.id) is record:
            self._region.keep_receipt(record)
        else:
            self._region.close(record)

    def settle(self, sender: Sender, id_: int) -> None:
        """The sender knows of the delivery, or is gone."""
        record = sender.receipts.pop(id_, None)
        if record and record.slot.state is RECEIPT:
            self._region.close(record)

    def _delivered(self, payload: Inbound, record: Record, token: int) -> None:
        """Count a delivery, and keep its receipt. The caller sends Consumed."""
        sender = payload.sender
        payload.forget()
        self.deliveries += 1
        self.delivered_bytes += payload.claim.size
        if sender.listed:
            sender.receipts[record.id] = record
        if record.size < SMALLEST_KEPT:
            self.view_ended(sender, record)
        else:
            self._leases.end_when_free(token, OpenLease("view", self._inbox.stage, record, sender))

    def _collect_soon(self) -> None:
        if not self._is_collecting:
            self._is_collecting = True
            self._time.later(_COLLECT_SECONDS, self._collect_on_time)

    def _collect_on_time(self) -> None:
        self._is_collecting = False
        self.collect()
        if self._collected:
            self._collect_soon()


def _lease_of(payload: Inbound, record: Record, token: int, hold: bool) -> local.Lease:
    claim, payload.phase = payload.claim, "leased"
    lease = local.Lease(token, record.slot.at, 0, 0, claim.address)
    lease.last_try, lease.damaged = claim.last_try, claim.damaged
    if hold or claim.header:
        lease.header, lease.attempts = claim.header, claim.attempts
        lease.sender, lease.clock_offset = payload.sender.uid, payload.sender.clock_offset
        lease.redelivered = claim.redelivered
    return lease
