"""How addresses and receivers find each other, and which addresses will never have a payload.

A receiver tells every sender which key it wants, at a cost that grows with the senders. Where they
outnumber the receivers it is cheaper the other way round: the sender announces its puts, and only
the holder is asked. The assignment says how many to announce, which bounds receivers' memory.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from stagewire.errors import ProtocolError
from stagewire.ledger.sending.payloads import Receiver
from stagewire.protocol import MAX_AWAITED, reasons
from stagewire.protocol.address import Address
from stagewire.protocol.control import MAX_ANNOUNCED
from stagewire.protocol.peer import Announcing, Failed, FromSender, Has, HasNot, Want

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

MAX_TOMBSTONES = 1 << 16


class Subscriptions:
    def __init__(self, outbox: Outbox) -> None:
        self.announcing = False
        self.wanted_by: dict[Address, list[Receiver]] = {}
        # Puts that will never come, each with since when and why. They last for the edge's ttl.
        self.tombstones: OrderedDict[Address, tuple[float, str]] = OrderedDict()
        # Only for receivers that ask one wire for a put, and so need not wait for another's:
        self._read: OrderedDict[Address, None] = OrderedDict()  # the latest evictable ones
        self._writers: dict[tuple[Receiver, Address], int] = {}  # the wires that they wait for
        self._outbox = outbox
        self._advertised: dict[Address, int] = {}  # how many unclaimed puts and tombstones each has
        self._limit = 0

    def first_for(self, address: Address) -> Receiver | None:
        receivers = self.wanted_by.get(address)
        return receivers[0] if receivers else None

    def want(self, receiver: Receiver, want: Want) -> None:
        address, number = want.address, want.number
        if tombstone := self.tombstones.get(address):
            receiver.tell(Failed(address, number, tombstone[1]))
            return
        if address not in receiver.wants:
            if len(receiver.wants) >= MAX_AWAITED:
                raise ProtocolError("the receiver wants more keys than it may")
            self.wanted_by.setdefault(address, []).append(receiver)
        receiver.wants[address] = number
        if want.writer and address.kind == "put":
            self._writers[receiver, address] = want.writer
            if address in self._read:
                self.fail_want(receiver, address, reasons.ALREADY_READ)

    def unwant(self, receiver: Receiver, address: Address) -> None:
        if receiver.wants.pop(address, None) is not None:
            if self._writers:
                self._writers.pop((receiver, address), None)
            self.wanted_by[address].remove(receiver)
            if not self.wanted_by[address]:
                del self.wanted_by[address]

    def fail_want(self, receiver: Receiver, address: Address, reason: str) -> None:
        receiver.tell(Failed(address, receiver.wants[address], reason))
        self.unwant(receiver, address)

    def link_up(self, receiver: Receiver) -> None:
        if self.announcing:
            receiver.tell(Announcing(True))
            for address in self._advertised:
                receiver.tell(Has(address))

    def link_down(self, receiver: Receiver) -> None:
        for address in list(receiver.wants):
            self.unwant(receiver, address)

    def tick(self) -> None:
        outbox = self._outbox
        cutoff = outbox.ledger.time.now() - outbox.payloads.ttl
        while self.tombstones and next(iter(self.tombstones.values()))[0] < cutoff:
            self.forget_failure(next(iter(self.tombstones)))
        gone = {
            each for each in set(self._writers.values()) if not outbox.ledger.leases.is_alive(each)
        }
        for receiver, address in [key for key, each in self._writers.items() if each in gone]:
            self.fail_want(receiver, address, reasons.WIRE_GONE)

    def note_put(self, address: Address) -> None:
        if self.tombstones:
            self.forget_failure(address)
        if self._read:
            self._read.pop(address, None)

    def note_read(self, address: Address) -> None:
        """The last reader of this evictable put has had it, or declined it."""
        self._read[address] = None
        if len(self._read) > MAX_TOMBSTONES:
            self._read.popitem(last=False)
        for receiver in list(self.wanted_by.get(address, ())):
            if (receiver, address) in self._writers:
                self.fail_want(receiver, address, reasons.ALREADY_READ)

    # Tombstones

    def fail(self, address: Address, reason: str) -> None:
        """Tell those who want this put, now or later, that it will never come."""
        self.forget_failure(address)
        self.tombstones[address] = self._outbox.ledger.time.now(), reason
        self.advertise(address)
        if len(self.tombstones) > MAX_TOMBSTONES:
            self.forget_failure(next(iter(self.tombstones)))
        while receiver := self.first_for(address):
            self.fail_want(receiver, address, reason)

    def forget_failure(self, address: Address) -> None:
        if self.tombstones.pop(address, None):
            self.stop_advertising(address)

    # Announcements

    def limit_announcements(self, limit: int) -> None:
        self._limit = min(limit, MAX_ANNOUNCED)
        self._reconsider()

    def advertise(self, address: Address) -> None:
        self._advertised[address] = count = self._advertised.get(address, 0) + 1
        if self.announcing and count == 1:
            self._tell_all(Has(address))
            self._reconsider()

    def stop_advertising(self, address: Address) -> None:
        if count := self._advertised.pop(address) - 1:
            self._advertised[address] = count
        elif self.announcing:
            self._tell_all(HasNot(address))
        elif self._limit:
            self._reconsider()

    def _reconsider(self) -> None:
        if self.announcing and (len(self._advertised) > self._limit or not self._limit):
            self.announcing = False
            self._tell_all(Announcing(False))
        elif not self.announcing and len(self._advertised) < self._limit // 2:
            self.announcing = True
            for receiver in self._outbox.receivers.values():
                self.link_up(receiver)

    def _tell_all(self, message: FromSender) -> None:
        for receiver in self._outbox.receivers.values():
            receiver.tell(message)
