"""What a receiver knows: its senders, the payloads it has claimed, and who waits for them."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from stagewire.ledger.interfaces import Call, Fetch, SenderLink, SharedPool
from stagewire.ledger.peers import Peer
from stagewire.pool.records import Record
from stagewire.protocol.address import Address
from stagewire.protocol.local import Failure, Receive
from stagewire.protocol.peer import Cause, Claim, Failed, GiveBack, Rank

# claimed    It is ours, and none of its bytes are in the pool. A small one has them in its claim.
# fetching   They are on their way into the pool, or the sender's pool has been asked for.
# fetched    They are all here.
# bouncing   They are on their way to one call's private memory.
# leased     A program is deciding its fate.
Phase = Literal["claimed", "fetching", "fetched", "bouncing", "leased"]

_IN_STEP_SECONDS = 1.0


@dataclass(eq=False)
class Sender(Peer[SenderLink]):
    vacate: Callable[["Inbound"], None] = field(kw_only=True)  # drops a payload's fetched bytes
    pod: str = "its sender"
    largest: int = 0
    near: bool = False  # on this node
    listed: bool = True
    announced: set[int] | None = None  # the hashes of its unclaimed puts, while it announces them
    claimed: dict[int, "Inbound"] = field(default_factory=dict)
    receipts: dict[int, Record] = field(default_factory=dict)  # consumed, not yet settled
    declined: set[int] = field(default_factory=set)  # not yet settled
    clock_offsets: deque[float] = field(default_factory=lambda: deque(maxlen=4))  # the latest
    clock_offset: float = 0.0  # our monotonic clock, less the sender's
    rank_offset: float = 0.0  # the same, for ordering its offers among other senders'
    first_offer: Rank | None = None  # at the sender, by our clock
    prefetched: deque["Inbound"] = field(default_factory=deque)  # offers, for calls to come
    ask: "OpenAsk | None" = None
    offers_seen: int = 0  # on this link
    slots: int = 0  # these three as in our last Credit, less the offers that have come since
    idle: int = 0
    interval: float = 0.0

    def read_clock(self, offset: float, by_unix_time: float) -> None:
        """Each `offset` includes its time on the way, so the least is the best.

        Nodes whose clocks are in step give a finer one. A deadline must not rely on that.
        """
        self.clock_offsets.append(offset)
        self.clock_offset = min(self.clock_offsets)
        is_in_step = abs(by_unix_time - self.clock_offset) < _IN_STEP_SECONDS
        self.rank_offset = by_unix_time if is_in_step else self.clock_offset

    def give_back(self, payload: "Inbound", cause: Cause = "") -> None:
        """With an offer go all later ones, so that a program takes a sender's offers in order."""
        self.vacate(payload)
        payload.forget()
        if not payload.is_preview:
            self.tell(GiveBack(payload.claim.id, cause))
        if payload.claim.address.kind == "offer":
            self.slots = self.idle = 0
        if payload.wanted_as is None and cause != "refused":
            if self.link:
                self.first_offer = min(payload.rank, self.first_offer or payload.rank)
            if self.ask:
                self.ask.void = True
            while self.prefetched:
                later = self.prefetched.popleft()
                self.vacate(later)
                later.forget()
                self.tell(GiveBack(later.claim.id))


@dataclass(slots=True)
class OpenAsk:
    at: float
    needed: int
    void: bool = False  # older offers have been given back since


@dataclass(eq=False, slots=True)
class Inbound:
    """A payload that is claimed and not yet consumed."""

    sender: Sender
    claim: Claim
    wanted_as: Address | None  # what a call asks for to get it; None for the oldest offer
    phase: Phase = "claimed"
    is_preview: bool = False  # it is still being written, so no call may have it
    is_shareable: bool = False
    written: int = 0  # of a preview
    fetched: int = 0
    arrived: int = 0  # the same, with the front of the fetch that is running
    arrival: int = 0  # names its bytes in this record, once a program has been told of them
    record: Record | None = None
    fetch: Fetch | None = None
    shared: SharedPool | None = None
    began: float = 0.0  # when it first asked for room
    phases: tuple[float, float] | None = None  # as in a Lease

    @property
    def rank(self) -> Rank:
        claim = self.claim
        return -claim.header.priority if claim.header else 0, claim.since + self.sender.rank_offset

    def forget(self) -> None:
        del self.sender.claimed[self.claim.id]


@dataclass(eq=False, slots=True)
class Pending:
    """All that wait for one address, or with None for any offer. It outlives a call's timeout."""

    address: Address | None
    calls: OrderedDict[Call[Receive], None] = field(default_factory=OrderedDict)
    payloads: list[Inbound] = field(default_factory=list)  # not yet given to a call
    asked: dict[Sender, int] = field(default_factory=dict)  # the number of our Want at each
    renewed: float | None = None  # when a call last ended with nothing
    pinned: Receive | None = None  # the call that named a sender
    watch: int | None = None  # while a program may be answering its own polls
    failures: tuple[Failure, ...] = ()  # for the next calls; several only for replies
    failed_by: Sender | None = None  # if that is a sender's word that the put will never come
    verdict: "Verdict | None" = None
    declines: list[float] = field(default_factory=list)  # when each lapses, in order
    resumed: "Resumed | None" = None
    spare: int | None = None  # the slots that a Stage's last call left free, until its next
    is_followed: bool = False  # its latest call asked to be told as bytes arrive
    is_ahead: bool = False  # it has a stream's batch, and no call has come for that yet
    expects_more: bool = False  # a join's last call had fewer of a request's offers than it wants

    @property
    def has_whole(self) -> bool:
        """Whether its first payload can be given to a call now."""
        first = self.payloads[0] if self.payloads else None
        return first is not None and (bool(first.claim.data) or first.phase == "fetched")

    @property
    def coming(self) -> int:
        """How many calls its payloads can serve, as things stand."""
        return sum(
            not each.is_preview and (each.phase == "fetched" or each.sender.link is not None)
            for each in self.payloads
        )


@dataclass(eq=False, slots=True)
class Verdict:
    """A sender's word that a put will never come, while the others are asked if they have it."""

    sender: Sender
    message: Failed
    unanswered: set[Sender]


@dataclass(eq=False, slots=True)
class Resumed:
    """A call for something that came once, and was handed back because no call came for it."""

    call: Call[Receive]
    sender: Sender | None  # that had it, until it has answered again
    is_overdue: bool = False
