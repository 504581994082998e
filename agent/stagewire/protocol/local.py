"""Between a client and its pod's agent. A connection carries one call at a time.

    Hello    ─► Welcome
    Reserve  ─► Loan        room to write a payload into
    Borrow   ─► Credits     room for small payloads to come, so that they need no Reserve
    Allocate ─► Loan        room for a tensor from `empty`
    Receive  ─► Loan        a payload to read; or (Piece ◄─► NextPiece)* first, if it has no room
    Discard  ─► Discarded
    Inspect  ─► Figures
    Drain    ─► Figures
    Trace    ─► Sightings
    Load, Abort, Notify, Meet ─► Noted
    AwaitRoom, AwaitStir ─► Noted    when it has happened, or the time is up
    Listen   ─► News

Any call can end in a Failure instead.
Only small payloads, on their way in, pass through this socket.
"""

from typing import Annotated

import msgspec

from stagewire import errors
from stagewire.pool.layout import ALIGNMENT, SMALL, EdgeEnd
from stagewire.protocol import MAX_KEY_BYTES, Message
from stagewire.protocol.figures import Figures, Sightings
from stagewire.protocol.keys import ALLOWANCE

Count = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Key = Annotated[str, msgspec.Meta(max_length=MAX_KEY_BYTES + ALLOWANCE)]
MAX_REASON = 512
Reason = Annotated[str, msgspec.Meta(max_length=MAX_REASON)]
Token = Annotated[int, msgspec.Meta(ge=0, le=1 << 61)]

Extent = tuple[Count, Count]  # an offset in a pool, and a size
Edges = tuple[tuple[str, str], ...]  # of a whole pipeline, each as its sender and its receiver

SOCKET_NAME = "agent.sock"
MAX_AHEAD = 256  # credits in one grant, and offers fetched ahead of one `take`
AHEAD_SECONDS = 0.05  # offers fetched ahead go back to their sender unless taken by then


def progress_mark(rings: int) -> int:
    """How much of a large payload is written, once its writer has rung this often.

    The marks grow quickly: copying outruns sending, and each costs the writer a wait for the GIL.
    """
    return (2 << 20) * 4**rings if rings else 0


class Span(msgspec.Struct, array_like=True, frozen=True):
    """Bytes of a payload that already lie in the pool, in a tensor from `empty`."""

    buffer: int  # the token of the loan that made the tensor
    offset: Count
    size: Count


class Terms(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What sets a payload apart from a plain `put` or `offer`."""

    ttl: Seconds  # in place of the edge's
    stream: Token = 0  # it is this stream's batch `number`
    number: Count = 0
    writer: Token = 0  # the lock that the stream's process holds for as long as it lives
    reader: Token = 0  # the same of the only process that can read it, if there is such a one
    last: bool = False
    modest: bool = False  # no batch, but it must leave room for its process's streams
    request: Key = ""  # in one of the QUEUES: the request whose cancellation withdraws it


class Remote(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The bulk of a payload that lies in a rank's own pool, for an engine to read."""

    owner: Token  # the lock that its process holds for as long as it lives
    size: Count
    share: Annotated[float, msgspec.Meta(ge=0, le=1)]  # of the room that the rank has for this edge


class EdgeRoles(msgspec.Struct, frozen=True, omit_defaults=True):
    """What reads each edge, as far as the operator knows."""

    requests: Edges = ()  # a Stage
    results: Edges = ()  # a Caller, and no Stage


class Topology(msgspec.Struct, frozen=True):
    edges: Edges = ()
    roles: EdgeRoles = EdgeRoles()


class Notice(Message):
    """A stream or a request is off. It may be lost, and then a timeout has the same effect."""

    key: Key
    reason: Reason
    stream: Token = 0  # 0 for whichever has the key
    request: bool = False
    stage: str = ""  # at the other end of the edge, for a client
    edge_removed: bool = False  # for a client: streams to `stage`, or the request `key`, are off


class Hello(Message):
    version: int


class Reserve(Message):
    stage: str
    key: Key
    offered: bool
    size: Annotated[int, msgspec.Meta(ge=1)]  # what the client will write
    content: Count  # what counts against the budget: the bytes of its tensors, spans included
    timeout: Seconds
    spans: list[Span] = msgspec.field(default_factory=list)
    terms: Terms | None = None
    remote: Remote | None = None


class AwaitRoom(Message):
    """Until the agent keeps fewer than `count` of this rank's remote payloads."""

    stage: str
    owner: Token
    count: Count
    timeout: Seconds
    leaving: bool = False  # it waits in order to exit, and not to put


class AwaitStir(Message):
    """Until the pool's count of stirs is no longer `seen`."""

    seen: int
    timeout: Seconds


class Meet(Message):
    """For an agent with no operator: here is another, which may have payloads for us."""

    host: Annotated[str, msgspec.Meta(min_length=1, max_length=253)]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class Borrow(Message):
    stage: str
    size: Annotated[int, msgspec.Meta(ge=1, le=SMALL, multiple_of=ALIGNMENT)]  # with the envelope
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_AHEAD)]


class Allocate(Message):
    stage: str
    size: Annotated[int, msgspec.Meta(ge=1)]
    timeout: Seconds


class Receive(Message):
    stage: str
    key: Key | None  # None takes the oldest offer
    timeout: Seconds
    ahead: Annotated[int, msgspec.Meta(ge=0, le=MAX_AHEAD)] = 0  # offers that it will take soon
    hold: bool = False  # it will be marked consumed only when the program has done with it
    sender: str = ""  # only from the pod with this UID
    stream: Token = 0  # these two as in the Terms of the batch that is asked for
    writer: Token = 0


class NextPiece(Message):
    pass


class Discard(Message):
    stage: str
    key: Key


class Inspect(Message):
    pass


class Trace(Message):
    key: Key


class Load(Message):
    """It stands until the same reporter's next, or until its connection ends."""

    reporter: str
    queued: Count
    executing: Count
    fetching: Count = 0  # those of the queued that wait for data
    held: Count = 0  # offers that their senders still keep for these
    requests_from: tuple[str, ...] = ()  # a Stage's sources
    results_from: tuple[str, ...] = ()  # a Caller's


class Abort(Message):
    """From a stream's writer."""

    stage: str
    notice: Notice
    unwritten: bool = False  # it had no batch yet


class Notify(Message):
    """For the pods at the other end of an edge, or for one of them."""

    stage: str
    notice: Notice
    upstream: bool = False
    sender: str = ""


class Listen(Message):
    writer: Token
    timeout: Seconds


class Drain(Message):
    pass


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a pod stands in its replica."""

    ranks: int = 1  # in each pod
    index: int = 0
    pods: int = 1


class EngineSetup(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a pod's ranks start the one-sided engines of its edges."""

    device: str = "cpu"  # the kind: each rank has its own
    protocol: str = ""  # by default, the engine's
    ports: tuple[int, ...] = ()  # by rank
    nics: str = ""  # for RDMA; by default, all


class Welcome(Message):
    stage: str
    stage_grace: float
    pool_id: bytes
    checksum: bool = False  # the program adds one to what it sends through an engine
    descriptors: bool = False  # a Loan can come with one
    place: Position = Position()
    stopping: bool = False
    uid: str = ""  # by which receivers know this pod
    address: tuple[str, int] = ("", 0)  # where receivers reach this agent
    drain_timeout: float = 0.0
    edges: tuple[EdgeEnd, ...] = ()
    engines: EngineSetup = EngineSetup()
    ids: dict[str, int] = msgspec.field(default_factory=dict)  # of this stage and its neighbours


class Loan(Message):
    """A record and its bytes, for the client to use once it has locked the token."""

    token: int
    slot: int
    offset: int
    size: int  # 0 if the bytes are in `data` or `extents`, or came in pieces
    key: str = ""
    data: bytearray | None = None
    quiet: bool = False  # no ring is needed for consuming it
    last_try: bool = False  # if it cannot be had whole, it is not fetched again
    progress: int = 0  # a token to ring at each progress mark, as a receiver is reading along
    sender: str = ""  # its UID, unless this is a plain `get` or `take`
    attempts: int = 0  # how many programs have died while working on it
    phases: tuple[float, float] | None = None  # the seconds to find it room, and to fetch it
    # In the sender's pool, whose descriptor comes with this message.
    extents: list[Extent] = msgspec.field(default_factory=list)
    # The next offers, which the agent takes back after AHEAD_SECONDS.
    ahead: "list[Loan]" = msgspec.field(default_factory=list)
    damaged: bool = False  # its checksum was wrong: mark it CORRUPT, and read nothing


class Credits(Message):
    """Loans that last until they are used or the agent needs the room. There may be none."""

    loans: list[tuple[int, int, int]]  # token, slot, offset


class Piece(Message):
    """Bytes `start` onward of a payload of `total`, in the bounce buffer until the next message."""

    offset: int
    size: int
    start: int
    total: int


class Again(Message):
    """The pieces so far are void. Ask again."""


class Discarded(Message):
    found: bool


class Progress(msgspec.Struct, array_like=True, gc=False):
    """How many of a stream's batches its reader has asked for, and how many it has had."""

    claimed: int = 0
    delivered: int = 0


class News(Message):
    progress: dict[int, Progress]  # by stream
    notices: list[Notice]
    whole: bool = False  # the first on a connection: a stream that it omits has nothing in the pool
    topology: Topology | None = None  # in the first, if it is known, and whenever it changes


class Noted(Message):
    pass


class Failure(Message):
    kind: str
    reason: str
    # A poll gets this same answer for as long as this watch's counter has this value.
    watch: tuple[int, int] | None = None

    @classmethod
    def of(cls, kind: type[errors.StagewireError], reason: str) -> "Failure":
        return cls(kind.__name__, reason)

    def error(self) -> errors.StagewireError:
        known = *errors.StagewireError.__subclasses__(), errors.ReadFailed
        kinds: dict[str, type[errors.StagewireError]] = {kind.__name__: kind for kind in known}
        return kinds.get(self.kind, errors.StagewireError)(self.reason)


EdgeRequest = Reserve | Borrow | Allocate | AwaitRoom | Receive | Discard | Abort | Notify
PodRequest = Inspect | Trace | Load | Listen | AwaitStir | Meet | Drain
Request = Hello | EdgeRequest | NextPiece | PodRequest
Reply = (
    Welcome
    | Loan
    | Credits
    | Piece
    | Again
    | Discarded
    | Figures
    | Sightings
    | Noted
    | News
    | Failure
)
