"""A sender's payloads on one edge, from `put` until a receiving program has them.

- A payload has at most one claimant, which is recorded in the pool before the claimant hears of it.
- A claim ends only when the claimant consumes it, gives it back, or is no longer listed.
- A withdrawn payload goes to no other receiver, and no payload is freed while it is being read.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from stagewire.ledger.envelope import Envelope, body_start
from stagewire.ledger.intake import Intake
from stagewire.ledger.loans import Loans
from stagewire.ledger.ports import Clock, Read, ReceiverLink
from stagewire.pool.layout import SMALL
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.protocol import peer
from stagewire.protocol.control import Outbound
from stagewire.protocol.local import EdgeFigures


@dataclass(eq=False, slots=True)
class Payload:
    record: Record
    envelope: Envelope
    queued: float  # its place among the offers
    claimant: "_Receiver | None" = None
    readers: int = 0
    finished: bool = False

    @property
    def name(self) -> tuple[bool, str]:
        """Puts and offers have separate keys, so they never compete."""
        return self.envelope.offered, self.envelope.key

    @property
    def size(self) -> int:
        return self.record.size - body_start(self.record.envelope_size) + self.envelope.span_bytes


@dataclass(eq=False)
class _Receiver:
    uid: str
    link: ReceiverLink | None = None
    claims: dict[int, Payload] = field(default_factory=dict)
    wants: set[str] = field(default_factory=set)


class Outbox:
    def __init__(self, region: Region, loans: Loans, clock: Clock, unix_offset: float) -> None:
        self.intake = Intake(region, loans, clock, self._publish)
        self.delivered = self.expired = self.repeated = 0
        self._region = region
        self._clock = clock
        self._unix_offset = unix_offset
        self._ttl = math.inf  # nothing expires before the first assignment
        self._receivers: dict[str, _Receiver] = {}
        self._current: OrderedDict[tuple[bool, str], Payload] = OrderedDict()  # oldest first
        self._offers: OrderedDict[int, Payload] = OrderedDict()  # unclaimed, oldest first
        self._wanted_by: dict[str, list[_Receiver]] = {}
        self._announced: Payload | None = None

    @property
    def undelivered(self) -> int:
        return len(self._current) + self.intake.writing

    @property
    def connected(self) -> list[str]:
        return [uid for uid, receiver in self._receivers.items() if receiver.link]

    def figures(self) -> EdgeFigures:
        return EdgeFigures(
            budget=self._region.layout.edge.budget,
            used=self._region.used,
            records=self._region.records,
            peers=len(self.connected),
            waiting=self.intake.waiting,
            subscriptions=len(self._wanted_by),
            delivered=self.delivered,
            expired=self.expired,
            repeated=self.repeated,
        )

    def assign(self, route: Outbound) -> None:
        self._ttl = route.ttl
        for uid in self._receivers.keys() - route.receivers:
            self.link_down(uid)
            for payload in list(self._receivers.pop(uid).claims.values()):
                self.repeated += 1
                self._unclaim(payload)
        for uid in route.receivers:
            self._receivers.setdefault(uid, _Receiver(uid))

    def admits(self, uid: str) -> bool:
        return uid in self._receivers

    def discard(self, key: str) -> bool:
        found = [
            self._current[name] for name in ((False, key), (True, key)) if name in self._current
        ]
        for payload in found:
            self._withdraw(payload)
        return bool(found)

    def tick(self) -> list[str]:
        """Withdraw what has outlived the edge's TTL, and return its keys."""
        self.intake.tick()
        cutoff = self._clock() - self._ttl
        old = list(takewhile(lambda payload: payload.record.stamp < cutoff, self._current.values()))
        for payload in reversed(old):  # newest first, or each in turn would be announced
            self._withdraw(payload)
        self.expired += len(old)
        return [payload.envelope.key for payload in old]

    # From receivers

    def link_up(self, uid: str, link: ReceiverLink) -> None:
        self._receivers[uid].link = link
        link.send(self._offering())

    def link_down(self, uid: str) -> None:
        receiver = self._receivers[uid]
        receiver.link = None
        for key in list(receiver.wants):
            self._unwant(receiver, key)
        for payload in list(receiver.claims.values()):
            if payload.record.slot.state is State.WITHDRAWN:
                self._finish(payload)

    def receive(self, uid: str, message: peer.FromReceiver) -> None:
        receiver = self._receivers[uid]
        match message:
            case peer.Want(key):
                self._want(receiver, key)
            case peer.Unwant(key):
                self._unwant(receiver, key)
            case peer.Ask() if self._offers:
                self._claim(next(iter(self._offers.values())), receiver)
            case peer.Ask():
                _tell(receiver, peer.NoOffer())
            case peer.Consumed(id_):
                if payload := receiver.claims.get(id_):
                    self.delivered += 1
                    self._finish(payload)
                _tell(receiver, peer.Settled(id_))
            case peer.GiveBack(id_, refused) if id_ in receiver.claims:
                if refused:
                    receiver.claims[id_].queued = self._clock()
                self._unclaim(receiver.claims[id_])
            case peer.Holding(ids):
                self._resume(receiver, set(ids))

    def read(self, uid: str, id_: int, start: int, length: int) -> Read | None:
        """Bytes of a payload that `uid` has claimed."""
        payload = self._receivers[uid].claims.get(id_) if uid in self._receivers else None
        if payload is None or start + length > payload.size:
            return None

        def release() -> None:
            payload.readers -= 1
            self._free_if_unread(payload)

        payload.readers += 1
        parts = self.intake.parts(payload.record, payload.envelope)
        return Read(list(_between(parts, start, start + length)), release)

    # A payload's life

    def _publish(self, record: Record, envelope: Envelope) -> None:
        payload = Payload(record, envelope, record.stamp)
        if record.slot.state is not State.READY:  # claimed under an earlier agent
            uid = record.slot.peer
            payload.claimant = self._receivers.setdefault(uid, _Receiver(uid))
            payload.claimant.claims[record.id] = payload
        if record.slot.state is State.WITHDRAWN:
            self._finish(payload)
            return
        if replaced := self._current.get(payload.name):
            self._withdraw(replaced)
        self._current[payload.name] = payload
        if payload.claimant is None:
            if envelope.offered:
                self._offers[record.id] = payload
            self._advertise(payload)

    def _advertise(self, payload: Payload) -> None:
        if payload.envelope.offered:
            self._announce()
        elif receivers := self._wanted_by.get(payload.envelope.key):
            self._claim(payload, receivers[0])

    def _claim(self, payload: Payload, receiver: _Receiver) -> None:
        record, envelope = payload.record, payload.envelope
        record.slot.peer = receiver.uid
        record.slot.state = State.CLAIMED
        payload.claimant = receiver
        receiver.claims[record.id] = payload
        if envelope.offered:
            del self._offers[record.id]
            self._announce()
        else:
            self._unwant(receiver, envelope.key)
        size = payload.size
        data = b"".join(self.intake.parts(record, envelope)) if size <= SMALL else b""
        _tell(receiver, peer.Claim(record.id, envelope.key, size, envelope.offered, data))

    def _unclaim(self, payload: Payload) -> None:
        record = payload.record
        if record.slot.state is State.WITHDRAWN:
            self._finish(payload)
            return
        _release(payload)
        record.slot.state = State.READY
        if payload.envelope.offered:  # back to its place in the queue, mostly near the front
            ahead = takewhile(lambda other: other.queued <= payload.queued, self._offers.values())
            for other in reversed([*ahead, payload]):
                self._offers[other.record.id] = other
                self._offers.move_to_end(other.record.id, last=False)
        self._advertise(payload)

    def _withdraw(self, payload: Payload) -> None:
        if payload.claimant and payload.claimant.link:
            del self._current[payload.name]
            payload.record.slot.state = State.WITHDRAWN
            _tell(payload.claimant, peer.Recall(payload.record.id))
        else:
            self._finish(payload)

    def _finish(self, payload: Payload) -> None:
        _release(payload)
        if self._current.get(payload.name) is payload:
            del self._current[payload.name]
        if self._offers.pop(payload.record.id, None):
            self._announce()
        payload.record.slot.state = State.WITHDRAWN
        payload.finished = True
        self._free_if_unread(payload)

    def _free_if_unread(self, payload: Payload) -> None:
        if payload.finished and not payload.readers:
            self.intake.free(payload.record, payload.envelope)

    # Subscriptions

    def _want(self, receiver: _Receiver, key: str) -> None:
        payload = self._current.get((False, key))
        if payload and payload.claimant is None:
            self._claim(payload, receiver)
        elif key not in receiver.wants:
            receiver.wants.add(key)
            self._wanted_by.setdefault(key, []).append(receiver)

    def _unwant(self, receiver: _Receiver, key: str) -> None:
        if key in receiver.wants:
            receiver.wants.remove(key)
            self._wanted_by[key].remove(receiver)
            if not self._wanted_by[key]:
                del self._wanted_by[key]

    def _resume(self, receiver: _Receiver, holding: set[int]) -> None:
        for id_ in holding - receiver.claims.keys():
            _tell(receiver, peer.Gone(id_))
        for id_ in receiver.claims.keys() - holding:
            self._unclaim(receiver.claims[id_])

    def _announce(self) -> None:
        oldest = next(iter(self._offers.values()), None)
        if oldest is not self._announced:
            self._announced = oldest
            offering = self._offering()
            for receiver in self._receivers.values():
                _tell(receiver, offering)

    def _offering(self) -> peer.Offering:
        oldest = self._announced
        return peer.Offering(oldest.queued + self._unix_offset if oldest else None)


def _tell(receiver: _Receiver, message: peer.FromSender) -> None:
    if receiver.link:
        receiver.link.send(message)


def _release(payload: Payload) -> None:
    if payload.claimant:
        del payload.claimant.claims[payload.record.id]
        payload.claimant = None


def _between(parts: Iterator[memoryview], start: int, end: int) -> Iterator[memoryview]:
    for part in parts:
        if selected := part[max(start, 0) : max(end, 0)]:
            yield selected
        start, end = start - len(part), end - len(part)
