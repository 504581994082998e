"""What a sender knows: its payloads and its receivers."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from stagewire.ledger.deadlines import Deadlines
from stagewire.ledger.interfaces import ReceiverLink
from stagewire.ledger.peers import Peer
from stagewire.pool.layout import SMALL
from stagewire.pool.records import Record
from stagewire.protocol.address import Address, Header
from stagewire.protocol.envelope import Envelope
from stagewire.protocol.peer import Rank

LARGEST_INLINE = SMALL  # up to this, a payload's bytes go in its Claim


@dataclass(eq=False, slots=True)
class Body:
    """The bytes of one `put`. They stay for as long as a payload or a read uses them."""

    record: Record
    envelope: Envelope
    size: int  # as a receiver gets it
    reader_records: Sequence[Record] | None = None  # with several readers, one for each
    users: int = 1
    claims: int = 0


@dataclass(eq=False, slots=True)
class Payload:
    """A body on its way to one reader."""

    record: Record  # the body's own, unless that has several readers
    body: Body
    address: Address
    header: Header | None
    queued: float  # its place among the offers
    claimant: "Receiver | None" = None
    mismatches: int = 0
    asked: float = 0.0  # when a receiver last gave it back
    has_spilled: bool = False  # it waits for no worker that it has affinity with
    orphaned: bool = False  # its claimant has been told that its rank is dead

    @property
    def rank(self) -> Rank:
        return -self.header.priority if self.header else 0, self.queued

    @property
    def awaits_worker(self) -> bool:
        """Whether it is a request that no worker has claimed."""
        is_empty = self.header is not None and self.header.is_empty
        return self.address.kind == "offer" and self.claimant is None and not is_empty

    @property
    def is_evictable(self) -> bool:
        return self.header is not None and self.header.evictable and self.address.kind == "put"


@dataclass(eq=False)
class Receiver(Peer[ReceiverLink]):
    claims: dict[int, Payload] = field(default_factory=dict)
    wants: dict[Address, int] = field(default_factory=dict)  # the number of each Want
    is_in_step: bool = False  # it has said, on this link, which claims it holds
    unlinked_at: float = 0.0  # when its link last ended
    revision: str = ""  # if the edge's receivers have several
    replica: tuple[str, int] | None = None  # its revision and its number, while it may get work
    offers_sent: int = 0  # on this link
    distance: int = 0  # as in Location
    claimed_at: float = -math.inf  # when it last got offers by asking, and how often it does
    claim_interval: float = 0.0
    # Since when offers for a quorum have waited for it, while it took none and called none off.
    awaited_since: float = math.inf
    # These four as it last said, less any offers that it has been sent since.
    ranks: int = 0
    slots: int = 0
    idle: int = 0
    interval: float = 0.0


class PayloadIndex:
    """The payloads that can still be delivered. It iterates oldest first."""

    def __init__(self, now: float) -> None:
        self.ttl = math.inf  # nothing expires before the first assignment
        self.by_age: OrderedDict[Payload, None] = OrderedDict()
        self._by_address: dict[Address, dict[Payload, None]] = {}
        self._by_request: dict[int, dict[Payload, None]] = {}
        self._with_edge_ttl: OrderedDict[Payload, None] = OrderedDict()
        self._with_own_ttl = Deadlines[Payload](now)

    def __len__(self) -> int:
        return len(self.by_age)

    def __iter__(self) -> Iterator[Payload]:
        return iter(self.by_age)

    @property
    def requests(self) -> list[int]:
        return list(self._by_request)

    def add(self, payload: Payload) -> None:
        address, header = payload.address, payload.header
        self.by_age[payload] = None
        self._by_address.setdefault(address, {})[payload] = None
        if request := address.request or (header and header.request):
            self._by_request.setdefault(request, {})[payload] = None
        if header and header.ttl is not None:
            self._with_own_ttl.set(payload, payload.record.stamp + header.ttl)
        else:
            self._with_edge_ttl[payload] = None

    def remove(self, payload: Payload) -> None:
        address, header = payload.address, payload.header
        del self.by_age[payload]
        if len(others := self._by_address[address]) == 1:
            del self._by_address[address]
        else:
            del others[payload]
        if request := address.request or (header and header.request):
            del self._by_request[request][payload]
            if not self._by_request[request]:
                del self._by_request[request]
        if payload in self._with_edge_ttl:
            del self._with_edge_ttl[payload]
        else:
            self._with_own_ttl.discard(payload)

    def put_off(self, payload: Payload, due: float) -> None:
        """It is to expire then, and not at the end of the edge's ttl."""
        self._with_edge_ttl.pop(payload, None)
        self._with_own_ttl.set(payload, due)

    def at(self, address: Address) -> list[Payload]:
        return list(self._by_address.get(address, ()))

    def of_request(self, request: int) -> list[Payload]:
        return list(self._by_request.get(request, ()))

    def oldest_unclaimed(self, address: Address) -> Payload | None:
        for payload in self._by_address.get(address, ()):
            if payload.claimant is None:
                return payload
        return None

    def is_newest(self, payload: Payload) -> bool:
        """Of those that have its address."""
        return next(reversed(self._by_address[payload.address])) is payload

    def expired(self, now: float) -> list[Payload]:
        old = takewhile(lambda each: each.record.stamp < now - self.ttl, self._with_edge_ttl)
        return [*old, *self._with_own_ttl.pop_due(now)]
