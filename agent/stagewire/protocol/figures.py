"""The figures and traces that an agent gives its programs, the operator, Prometheus and kubectl."""

from bisect import bisect_left
from itertools import zip_longest
from typing import Annotated, Any, Literal

import msgspec

from stagewire.protocol import Message

LATENCY_BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)

# Programs report these, and agents add them up. A sum stops here, so that it can always be sent.
_MOST = 1 << 53
Tally = Annotated[int, msgspec.Meta(ge=0, le=_MOST)]


class EdgeFigures(msgspec.Struct, omit_defaults=True):
    """The state of one end of an edge. Counts start at zero with the agent's process."""

    budget: int
    used: int = 0  # bytes of the pool
    records: int = 0  # payloads, buffers and receipts in the pool
    peers: int = 0  # connected now
    waiting: int = 0  # calls: at a sender for room, at a receiver for a payload
    subscriptions: int = 0  # keys that receivers have asked for
    delivered: int = 0
    delivered_bytes: int = 0
    mismatches: int = 0  # wrong checksums
    # The rest are a sender's.
    backlog: int = 0  # payloads that no receiving program has yet
    oldest_age: int = 0  # of those, in whole seconds
    claimed: int = 0  # those of them that a receiver has asked for
    cross_zone_bytes: int = 0  # of those delivered
    waits: int = 0  # calls that found no room at first
    refused: int = 0  # calls that ended in PoolFull
    oversized: int = 0  # those of them whose payload is larger than the whole budget
    oversize: int = 0  # the size of the latest such payload
    expired: int = 0
    late: int = 0  # requests that passed their deadline before any receiver had claimed them
    repeated: int = 0  # claims passed on from a receiver that is gone, which may have had them
    corrupted: int = 0  # payloads dropped after too many wrong checksums
    abandoned: int = 0  # payloads that were lost with the rank whose pool held them
    removed: int = 0  # payloads dropped because the edge was removed
    evicted: int = 0  # evictable payloads that gave their room to others
    shared: int = 0  # payloads that a receiver on this node mapped, and did not fetch
    ranks: tuple[int, ...] = ()  # the distinct counts that receivers' programs have reported
    latencies: tuple[int, ...] = ()  # deliveries by the first bound that they met, or none
    latency_sum: float = 0.0  # from each `put` until the sender heard of its delivery


class Histogram(msgspec.Struct, omit_defaults=True):
    counts: list[Tally] = []  # by the first bound that each value met, or none
    sum: Annotated[float, msgspec.Meta(ge=0, le=_MOST)] = 0.0

    def observe(self, value: float, bounds: tuple[float, ...]) -> None:
        self.counts = self.counts or [0] * (len(bounds) + 1)
        self.counts[bisect_left(bounds, value)] += 1
        self.sum += value

    def __add__(self, other: "Histogram") -> "Histogram":
        pairs = zip_longest(self.counts, other.counts, fillvalue=0)
        return Histogram([min(a + b, _MOST) for a, b in pairs], min(self.sum + other.sum, _MOST))


class RequestFigures(msgspec.Struct, omit_defaults=True):
    """What a pod's Stages and Callers have done."""

    requests: Tally = 0  # that a handler has finished with, in any way
    errors: Tally = 0  # those that failed in this stage
    cancelled: Tally = 0  # those that nobody wanted any more
    retries: Tally = 0  # those that were not on their first attempt
    queue_seconds: Histogram = msgspec.field(default_factory=Histogram)
    handler_seconds: Histogram = msgspec.field(default_factory=Histogram)
    batch_sizes: Histogram = msgspec.field(default_factory=Histogram)
    # The rest are Callers'. The first five count calls by how they ended.
    answered: Tally = 0
    failed: Tally = 0
    timed_out: Tally = 0
    withdrawn: Tally = 0
    refused: Tally = 0
    replays: Tally = 0

    def __add__(self, other: "RequestFigures") -> "RequestFigures":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        sums: list[Any] = [min(a + b, _MOST) if type(a) is int else a + b for a, b in pairs]
        return RequestFigures(*sums)


class Figures(Message):
    outbound: dict[str, EdgeFigures]
    inbound: dict[str, EdgeFigures]
    draining: bool
    queued: int = 0  # requests, as the pod's programs report them
    executing: int = 0
    fetching: int = 0  # those of the queued that wait for data
    held: int = 0  # offers that their senders still keep for these, and count too
    strangers: int = 0  # connections that were refused
    released: bool = False  # the kubelet has been told that it may stop the pod's server
    requests: RequestFigures = msgspec.field(default_factory=RequestFigures)

    @property
    def load(self) -> int:
        return self.queued + self.executing

    @property
    def unsent(self) -> int:
        return sum(edge.backlog + edge.waiting for edge in self.outbound.values())


Fate = Literal[
    "delivered",
    "declined",
    "expired",
    "late",
    "evicted",
    "discarded",
    "replaced",
    "corrupted",
    "abandoned",
    "removed",
]


class Sighting(msgspec.Struct):
    """What one end of an edge knows of a key."""

    stage: str  # at the other end
    state: Fate | Literal["blocked", "put", "offered", "claimed", "awaited", "polled", "arriving"]
    since: float  # Unix time
    size: int = 0
    peer: str = ""  # a pod's UID


class Sightings(Message):
    outbound: list[Sighting]
    inbound: list[Sighting]
