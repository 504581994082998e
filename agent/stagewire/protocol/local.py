"""The messages between a program and its pod's agent.

A connection opens with Hello, which is answered by Welcome or a Failure. Every release can read
those, so that a mismatch of versions is named. After that, each message is a pair: the id of a
call, and its request or reply. Any number of calls share a connection, and end in any order.

    Reserve      ─► Lease       room to write a payload into
    AskCredits   ─► Credits     room for small payloads to come, so that they need no Reserve
    Allocate     ─► Lease       room for a tensor from `empty`
    AwaitRoom    ─► Freed
    Receive      ─► Lease       a payload to read. With no room for it, a Piece
                 ─► Arrived     how much of it has come, if the call asks to be told
    NextPiece    ─► Piece, and at last the Lease
    Locate       ─► Located
    PollEvents   ─► Events
    Discard      ─► Discarded
    Inspect, Drain ─► Figures
    Trace        ─► Sightings
    ListServers  ─► Servers
    AskRequest   ─► RequestState
    the others   ─► Done

Any call can end in a Failure instead. A request with the id 0 gets no reply.

No reply decides a payload's fate: the program does, by one byte in the pool. So a call can be
cancelled at any moment, and made again after the agent has restarted. `Cancel` ends the wait, and
a lease that was already on its way is handed back.
"""

from typing import Annotated, Any, Literal

import msgspec

from stagewire import errors
from stagewire.pool.layout import ALIGNMENT, SMALL, EdgeEnd
from stagewire.protocol import Message
from stagewire.protocol.address import Address, Count, Header, Key, Priority, Seconds, Token, Uid
from stagewire.protocol.figures import Figures, RequestFigures, Sightings, Tally
from stagewire.protocol.notices import (
    LateWork,
    Notice,
    OfferStarted,
    Reason,
    RequestCancel,
    RequestProgress,
    StreamAbort,
)
from stagewire.protocol.parts import MAX_LOCATED, Part, Place

RankCount = Annotated[int, msgspec.Meta(ge=0, le=1024)]
Extent = tuple[Count, Count]  # an offset in a pool, and a size
Edges = tuple[tuple[str, str], ...]  # of a whole pipeline, each as its sender and its receiver

SOCKET_NAME = "agent.sock"
MAX_AHEAD = 256  # credits in one grant, and offers prefetched for one `take`
PREFETCH_SECONDS = 0.05  # prefetched offers go back to their sender unless taken by then
MAX_LIVE, MAX_ENDED = 1 << 16, 1 << 14  # requests in one report, and that an agent remembers

LiveRequests = Annotated[list[Token], msgspec.Meta(max_length=MAX_LIVE)]
EndedRequests = Annotated[list[Token], msgspec.Meta(max_length=MAX_ENDED)]


def progress_mark(rings: int) -> int:
    """How much of a large payload is written, once its writer has rung this often.

    The marks grow quickly: copying outruns sending, and each costs the writer a wait for the GIL.
    """
    return (2 << 20) * 4**rings if rings else 0


class Span(msgspec.Struct, array_like=True, frozen=True):
    """Bytes of a payload that lie in another record, such as that of a tensor from `empty`."""

    buffer: int  # that record's token
    offset: Count
    size: Count


class Remote(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The bulk of a payload that lies in a rank's own pool, for an engine to read."""

    owner: Token  # that rank's presence lock
    size: Count
    share: Annotated[float, msgspec.Meta(ge=0, le=1)]  # of the room that the rank has for this edge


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


class EdgeRoles(msgspec.Struct, frozen=True, omit_defaults=True):
    """What reads each edge, as far as the operator knows."""

    requests: Edges = ()  # a Stage
    results: Edges = ()  # a Caller, and no Stage
    joins: Edges = ()  # a Stage with `join`
    quorums: Edges = ()  # one with a quorum too
    all_replicas: Edges = ()  # those that have carried a request to every replica


class Replicas(msgspec.Struct, array_like=True, frozen=True):
    """Whom a request for all of a stage's replicas is for: the numbers from 0 up to `count`."""

    stage: str
    count: int  # that are desired
    revision: str


class Server(msgspec.Struct, frozen=True):
    """A ready pod whose API a router may call."""

    uid: str
    stage: str
    host: str
    port: int


class Topology(msgspec.Struct, frozen=True, cache_hash=True):
    edges: Edges = ()
    roles: EdgeRoles = EdgeRoles()
    running: tuple[str, ...] = ()  # the stages that this pod sends to, and that have a pod
    revision: str = ""  # this pod's
    replicas: tuple[Replicas, ...] = ()  # of the stages with which this pod has an edge


class Capacity(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """How many payloads a call may be given at once. A Stage's also guides its senders."""

    slots: Annotated[int, msgspec.Meta(ge=1, le=MAX_AHEAD)]
    idle: Count = 0  # those of them in which a request would not have to wait
    above: Priority | None = None  # it is full, and wants only an offer of a higher priority
    interval: Seconds = 0.0  # the usual time from one slot's coming free to the next's
    worker: Token = 0  # tells it from other Stages on the same wire


def differ_twofold(told: float, now: float) -> bool:
    """Whether a change to a figure of a Capacity is worth a message."""
    return told != now and (2 * told <= now or 2 * now <= told)


# Opening a connection


class Hello(Message):
    version: int
    wire: Token = 0  # the presence lock of the wire that connects


class Welcome(Message):
    stage: str
    stage_grace: float
    pool_id: bytes
    checksum: bool = False  # the program adds one to what it sends through an engine
    descriptors: bool = False  # a Lease can come with a file descriptor
    place: Position = Position()
    stopping: bool = False
    uid: str = ""  # by which receivers know this pod
    address: tuple[str, int] = ("", 0)  # where receivers reach this agent
    drain_timeout: float = 0.0
    edges: tuple[EdgeEnd, ...] = ()
    engines: EngineSetup = EngineSetup()
    ids: dict[str, int] = msgspec.field(default_factory=dict)  # of this stage and its neighbours


# Requests on an outbound edge


class Reserve(Message):
    stage: str
    address: Address
    size: Annotated[int, msgspec.Meta(ge=1)]  # what the program will write
    content: Count  # what counts against the budget: the bytes of its tensors, spans included
    header: Header | None = None
    spans: tuple[Span, ...] = ()
    remote: Remote | None = None
    timeout: Seconds = 0.0


class AskCredits(Message):
    stage: str
    size: Annotated[int, msgspec.Meta(ge=1, le=SMALL, multiple_of=ALIGNMENT)]  # with the envelope
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_AHEAD)]


class Allocate(Message):
    """Done, in place of a Lease, means that the budget has room, but not in one piece."""

    stage: str
    size: Annotated[int, msgspec.Meta(ge=1)]
    timeout: Seconds = 0.0


class AwaitRoom(Message):
    """Waits until the agent keeps fewer than `count` of this rank's remote payloads."""

    stage: str
    owner: Token
    count: Count
    shortfall: Count = 0  # the bytes that the rank lacks; 0 if it waits in order to exit
    timeout: Seconds = 0.0


class Discard(Message):
    stage: str
    key: Key


class Fail(Message):
    """This key will never be put."""

    stage: str
    key: Key
    reason: Reason


class AbortStream(Message):
    """From a stream's writer."""

    stage: str
    notice: StreamAbort
    unwritten: bool = False  # it had no batch yet


# Requests on an inbound edge


class Receive(Message):
    stage: str
    address: Address | None  # None takes the oldest offer
    prefetch: Annotated[int, msgspec.Meta(ge=0, le=MAX_AHEAD)] = 0  # offers or batches, due soon
    hold: bool = False  # the program will acknowledge it later
    sender: str = ""  # only from the pod with this UID
    writer: Token = 0  # the presence lock of the wire there whose end also ends the wait
    timeout: Seconds = 0.0
    capacity: Capacity | None = None  # to get several offers or replies in one answer
    arrived: Count = 0  # if not 0, it may be answered with Arrived once so many bytes have


class Adjust(Message):
    """Changes the capacity of the same worker's waiting Receive, if it has one."""

    stage: str
    capacity: Capacity


class NextPiece(Message):
    stage: str
    token: int
    timeout: Seconds = 0.0


class Decline(Message):
    """Count as one reader of the key, now or if it is put within `ttl`."""

    stage: str
    key: Key
    ttl: Seconds


# Requests to the pod as a whole


class Notify(Message):
    """Passes a notice to the pods at the other end of an edge, or to one sender."""

    stage: str
    notice: StreamAbort | RequestCancel | OfferStarted
    upstream: bool = False
    sender: str = ""


class Relay(Message):
    """Passes a notice to the pods that it is for, however far they are."""

    notice: LateWork | RequestProgress


class CancelById(Message):
    """Has each Caller of this stage, in any pod, cancel its requests with this id."""

    key: Key
    reason: Reason
    timeout: Seconds = 0.0  # for the other pods to hear; then the operator passes it on


class ReportRequests(Message):
    """From a framework's head, for every agent: all its live requests, and those just ended."""

    live: LiveRequests
    ended: EndedRequests


class AskRequest(Message):
    """What has the head reported of this request?"""

    request: Token


class PollEvents(Message):
    """Again is the answer if this has begun a subscription. Then ask for a snapshot."""

    snapshot: bool = False
    timeout: Seconds = 0.0


class AddSender(Message):
    """For an agent with no operator: here is another, which may have payloads for us."""

    host: Annotated[str, msgspec.Meta(min_length=1, max_length=253)]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class Load(Message):
    """A program's load. It counts until the same reporter's next, or until its wire ends."""

    reporter: str
    queued: Tally
    executing: Tally
    fetching: Tally = 0  # those of the queued that wait for data
    held: Tally = 0  # offers that their senders still keep for these
    requests_from: tuple[str, ...] = ()  # a Stage's sources
    results_from: tuple[str, ...] = ()  # a Caller's
    is_join: bool = False  # that Stage
    has_quorum: bool = False
    ranks: RankCount = 0  # among which it divides what it receives, for its senders to know
    parts: tuple[Part, ...] | None = None  # all that a Stage has of requests
    counts: RequestFigures | None = None  # since its last report
    error: Reason = ""  # its handler's latest, if that is new
    is_hung: bool = False  # the error says so, and the program is about to exit


class Locate(Message):
    """Asks every pod what it has of these requests."""

    requests: Annotated[list[Token], msgspec.Meta(max_length=MAX_LOCATED)]
    only_places: bool = False
    timeout: Seconds = 0.0


class Warn(Message):
    """Something for the operator to record as an event of the pipeline."""

    reason: Annotated[str, msgspec.Meta(pattern="^[A-Za-z]{1,64}$")]
    message: Reason


class ListServers(Message):
    """From a router. A stopping server waits until no router is `using` it."""

    using: tuple[Uid, ...]


class Ping(Message):
    pass


class Inspect(Message):
    pass


class Trace(Message):
    key: Key


class Drain(Message):
    pass


class Cancel(Message):
    """Sent with the id of the call to end."""


# Replies


class Lease(Message):
    """A record and its bytes, which the program may use once it has locked the token."""

    token: int
    slot: int
    offset: int = 0
    size: int = 0  # 0 if the bytes are in `data` or `extents`, or came in pieces
    address: Address | None = None
    data: bytearray | None = None
    quiet: bool = False  # no ring is needed for consuming it
    header: Header | None = None
    sender: str = ""  # its UID, if there is a header or the payload is to be held
    attempts: int = 0  # how many programs have died while working on it
    last_try: bool = False  # if it cannot be had whole, it is not fetched again
    damaged: bool = False  # its checksum was wrong: mark it CORRUPT, and read nothing
    progress: int = 0  # a token to ring at each progress mark, as a receiver is reading along
    phases: tuple[float, float] | None = None  # the seconds to find it room, and to fetch it
    # For a writer, scattered room in this pool. For a reader, the bytes in the sender's pool.
    extents: tuple[Extent, ...] = ()
    shared_pool: Any = None  # never sent: the descriptor of that pool, which comes beside this
    prefetched: "tuple[Lease, ...]" = ()  # the next ones; for a `take`, for PREFETCH_SECONDS
    clock_offset: float = 0.0  # this pod's monotonic clock, less its sender's
    redelivered: bool = False  # a receiver has had it before, and given it back
    arrival: int = 0  # as in Arrived


class Arrived(Message):
    """The first bytes of a payload are in the pool, and checked. Ask again for the rest.

    It is no lease, so they may be overwritten at any moment. What a program has read of them is
    right only if the Lease that it gets in the end has the same `arrival`.
    """

    arrival: int
    offset: int
    size: int  # so far
    total: int


class Credits(Message):
    """Leases that last until they are used or the agent needs the room. There may be none."""

    leases: list[tuple[int, int, int]]  # token, slot, offset


class Piece(Message):
    """Bytes `start` onward of a payload of `total`, in a bounce buffer until NextPiece."""

    token: int
    offset: int
    size: int
    start: int
    total: int


class Again(Message):
    """Start again. Any pieces so far are void."""


class Freed(Message):
    """The ids of a rank's remote payloads that were freed lately. Some may be missing."""

    ids: list[int]
    kept: Count  # how many of its payloads the agent still has


class Discarded(Message):
    found: bool


class Progress(msgspec.Struct, array_like=True, gc=False):
    """How many of a stream's batches its reader has asked for, and how many it has had."""

    claimed: int = 0
    delivered: int = 0


class Events(Message):
    progress: dict[int, Progress]  # by stream
    notices: list[Notice]
    topology: Topology | None = None  # in a snapshot, if it is known, and whenever it changes
    snapshot: bool = False  # a stream that it omits has nothing in the pool


class Located(Message):
    parts: list[Part]
    is_complete: bool  # every pod that is thought to be alive has answered
    places: list[Place] = msgspec.field(default_factory=list)


class Servers(Message):
    servers: tuple[Server, ...]


class RequestState(Message):
    state: Literal["live", "ended", "unknown"]


class Done(Message):
    pass


class Failure(Message):
    kind: str
    reason: str
    # A poll gets this same answer for as long as this watch's counter has this value.
    watch: tuple[int, int] | None = None
    address: Address | None = None  # of the payload that it is about, if one is known

    @classmethod
    def of(cls, kind: type[errors.StagewireError], reason: str) -> "Failure":
        return cls(kind.__name__, reason)

    def error(self) -> errors.StagewireError:
        known = *errors.StagewireError.__subclasses__(), errors.ReadFailed
        kinds: dict[str, type[errors.StagewireError]] = {kind.__name__: kind for kind in known}
        error = kinds.get(self.kind, errors.StagewireError)(self.reason)
        error.address = self.address
        return error


OutboundRequest = Reserve | AskCredits | Allocate | AwaitRoom | Discard | Fail | AbortStream
InboundRequest = Receive | Adjust | NextPiece | Decline
PodRequest = (
    Notify | Relay | CancelById | ReportRequests | AskRequest | PollEvents | Load | Locate | Trace
)
LedgerRequest = OutboundRequest | InboundRequest | PodRequest
AgentRequest = Ping | AddSender | Inspect | Drain | Warn | ListServers
Request = LedgerRequest | AgentRequest
Reply = (
    Lease
    | Credits
    | Arrived
    | Piece
    | Again
    | Freed
    | Discarded
    | Figures
    | Sightings
    | Events
    | Located
    | Servers
    | RequestState
    | Done
    | Failure
)
FromProgram = Hello | tuple[Count, Request | Cancel]
FromAgent = Welcome | Failure | tuple[int, Reply]
