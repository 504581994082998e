"""What a receiver knows: its senders, the payloads it has claimed, and who waits for them."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from stagewire.ledger.interfaces import Abort, Call, SenderLink, Window
from stagewire.ledger.peers import Peer
from stagewire.pool.records import Record
from stagewire.protocol.local import Failure, Receive
from stagewire.protocol.peer import Fault, FromReceiver, GiveBack


class Phase(Enum):
    CLAIMED = auto()  # ours, with none of its bytes in the pool
    FETCHING = auto()  # into the pool, or as a window
    LANDED = auto()  # whole
    BOUNCING = auto()  # on its way to one call's private memory
    LENT = auto()  # a client is deciding its fate
    ENDED = auto()


@dataclass(eq=False)
class Source(Peer[SenderLink]):
    """A sender."""

    pod: str = "its sender"
    largest: int = 0
    near: bool = False
    listed: bool = True
    keys: set[int] | None = None  # the hashes of its unclaimed keys, while it announces them
    arrivals: dict[int, "Arrival"] = field(default_factory=dict)
    receipts: dict[int, Record] = field(default_factory=dict)  # consumed, not yet settled
    oldest_offer: float | None = None  # at the sender
    shelf: deque["Arrival"] = field(default_factory=deque)  # offers claimed for calls to come
    ask: "Asking | None" = None

    def tell(self, message: FromReceiver) -> None:
        """What is said while the link is down is made good by the next link's opening."""
        if self.link:
            self.link.send(message)

    def give_back(self, arrival: "Arrival", fault: Fault = "") -> None:
        """With an offer go all later ones, so that a program takes a sender's offers in order."""
        arrival.end()
        if not arrival.previewed:
            self.tell(GiveBack(arrival.id, fault))
        if arrival.offered and fault != "refused":
            if self.link:
                self.oldest_offer = min(arrival.since, self.oldest_offer or arrival.since)
            if self.ask:
                self.ask.void = True
            while self.shelf:
                later = self.shelf.popleft()
                later.end()
                self.tell(GiveBack(later.id))


@dataclass(slots=True)
class Asking:
    """An Ask that has not been answered."""

    at: float
    needed: bool
    void: bool = False  # older offers have been given back since


@dataclass(eq=False, slots=True)
class Arrival:
    """A payload that is claimed and not yet consumed."""

    source: Source
    id: int
    key: str
    size: int
    offered: bool = False
    since: float = 0.0
    data: bytes = b""  # what came with the claim, until it is in the pool
    last_try: bool = False
    attempts: int = 0
    began: float = 0.0  # when it first asked for room
    phases: tuple[float, float] | None = None  # as in a Loan
    previewed: bool = False  # and not claimed yet, so no call may have it
    shareable: bool = False
    damaged: bool = False  # the bytes that have come do not match their checksum
    phase: Phase = Phase.CLAIMED
    record: Record | None = None
    window: Window | None = None
    abort: Abort | None = None  # stops the transfer, while FETCHING or BOUNCING

    @property
    def wanted_as(self) -> str | None:
        return None if self.offered else self.key

    def end(self) -> None:
        self.phase = Phase.ENDED
        del self.source.arrivals[self.id]


@dataclass(eq=False, slots=True)
class Demand:
    """The wish for one key, or with None for any offer. It outlives a call that times out."""

    key: str | None
    renewed: float = 0.0
    calls: list[Call] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)  # not yet given to a call
    asked: dict[Source, int] = field(default_factory=dict)  # the number of our Want at each
    loss: Failure | None = None  # for the next call
    watch: int | None = None  # while a client may be answering its own polls
    pinned: Receive | None = None  # the call that named a sender, or a stream

    @property
    def coming(self) -> int:
        """How many calls the arrivals can serve, as things stand."""
        if not self.arrivals:
            return 0
        claimed = [arrival for arrival in self.arrivals if not arrival.previewed]
        return sum(a.phase is Phase.LANDED or a.source.link is not None for a in claimed)
