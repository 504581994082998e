"""What a receiver knows: its senders, the payloads it has claimed, and who waits for them."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from stagewire.ledger.ports import Abort, Call, SenderLink
from stagewire.pool.records import Record
from stagewire.protocol.local import Failure
from stagewire.protocol.peer import FromReceiver


class Phase(Enum):
    CLAIMED = auto()  # ours, with none of its bytes here
    FETCHING = auto()  # into the pool
    LANDED = auto()  # whole, in the pool
    BOUNCING = auto()  # on its way to one call's private memory
    LENT = auto()  # a client is deciding its fate
    ENDED = auto()


@dataclass(eq=False)
class Source:
    """A sender."""

    uid: str
    pod: str = "its sender"
    largest: int = 0
    listed: bool = True
    link: SenderLink | None = None
    oldest_offer: float | None = None
    asks: deque[float] = field(default_factory=deque)  # when each unanswered Ask was sent
    arrivals: dict[int, "Arrival"] = field(default_factory=dict)
    receipts: dict[int, Record] = field(default_factory=dict)  # consumed, not yet settled

    def tell(self, message: FromReceiver) -> None:
        """What is said while the link is down is made good by the next link's opening."""
        if self.link:
            self.link.send(message)


@dataclass(eq=False, slots=True)
class Arrival:
    """A payload that is claimed and not yet consumed."""

    source: Source
    id: int
    key: str
    size: int
    offered: bool
    phase: Phase = Phase.CLAIMED
    record: Record | None = None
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
    renewed: float
    calls: deque[Call] = field(default_factory=deque)
    arrivals: list[Arrival] = field(default_factory=list)  # not yet given to a call
    asked: set[Source] = field(default_factory=set)  # senders that have our Want
    loss: Failure | None = None  # for the next call

    @property
    def coming(self) -> int:
        """How many calls the arrivals can serve, as things stand."""
        return sum(a.phase is Phase.LANDED or a.source.link is not None for a in self.arrivals)
