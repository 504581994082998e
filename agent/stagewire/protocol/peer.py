"""The messages between agents. The receiver dials one link, and bulk connections as needed.

    receiver                          sender
    Want(address) ─►                  ◄─ Claim      now, or whenever it is put
    Ask(count) ─►                     ◄─ Offers     claims of the oldest offers, if there are any
    Credit(count) ─►                  ◄─ Offers     the same, each as soon as it is made
                                      ◄─ Claim      of a reply, unasked
    a request ─► (bulk connection)    ◄─ a piece and its checksum, unless all came in the Claim
    Standby ─►                        ◄─ the first pieces of later Claims, pushed with no request
    Share ─► (on a unix socket)       ◄─ Shared, with a descriptor of the sender's pool
    Consumed ─►                       ◄─ Settled    the sender frees it; the receiver forgets it
    GiveBack ─►                                     it waits for any receiver again

A sender claims only under a credit from the receiver. A Want is a credit for one payload, and
stands until it is used or withdrawn. An Ask is one for some offers, and what is not used at once
lapses, or a receiver that has just died would swallow the next offer. A Credit does stand, as it is
only for a Stage, whose offers stay at their sender until their handler has run. It ends when the
receiver gives an offer back. A Caller has REPLY_CREDITS, and gets one back as each claim ends. Any
bulk connection can carry any piece. A pushed one waits in the socket until its Claim has been given
room. A connection is on standby until its next request; a push that crosses that is skipped.

Times are on the sender's monotonic clock. The receiver converts them, by the clock in each Ping.

A claim outlives the link and both processes. A new link therefore starts by repeating each
unsettled Consumed and decline. Then comes Holding, which gives back every claim that it omits.

RequestStates goes both ways, and frees the puts of a framework's requests that have ended. The
other messages are hints, which save time and decide no payload's fate.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from stagewire.pool.layout import SMALL
from stagewire.protocol import Message
from stagewire.protocol.address import Address, Count, Header, Priority, Seconds, Token, Uid
from stagewire.protocol.local import MAX_AHEAD, EndedRequests, Extent, LiveRequests, RankCount
from stagewire.protocol.notices import (
    Disruption,
    IdCancel,
    JoinedElsewhere,
    LateWork,
    OfferStarted,
    Reason,
    RequestCancel,
    RequestProgress,
    StreamAbort,
)
from stagewire.protocol.parts import MAX_LOCATED, Part, Place

REPLY_CREDITS = 64

PayloadId = Count
Size = Annotated[int, msgspec.Meta(ge=1)]
Cause = Literal["", "refused", "corrupt", "died", "declined"]
Purpose = Literal["link", "bulk", "share"]
Slots = Annotated[int, msgspec.Meta(ge=0, le=MAX_AHEAD)]
Rank = tuple[
    Priority, float
]  # an offer's negated priority, and when it was made; the least is first


class Greeting(Message):
    """The first message after the handshake."""

    uid: str
    stage: str
    purpose: Purpose
    tls: bool = False  # TLS starts right after the Verdict
    number: Count = 0  # of a bulk connection


class Verdict(Message):
    refusal: str = ""
    # The sender's address on each of the interfaces for data, if the pipeline names any.
    hosts: dict[str, str] = msgspec.field(default_factory=dict)
    moved: bool = False  # dial one of those instead


class Ping(Message):
    clock: float
    unix_time: float


class Search(Message):
    """Asks what the pod has of these requests. It is passed on to the other stages."""

    id: Token
    requests: Annotated[list[Token], msgspec.Meta(max_length=MAX_LOCATED)]
    asked: tuple[str, ...]  # the stages to whose pods it has been sent
    only_places: bool = False  # and a pod that knows of none need not answer
    is_last_hop: bool = False  # other pods of this stage pass it on


class Found(Message):
    """One pod's answer. It goes back the way that the Search came."""

    id: Token
    pod: Uid
    parts: list[Part]
    is_current: bool  # or else one of its Stages has not reported lately
    places: list[Place] = msgspec.field(default_factory=list)


class Broadcast(Message):
    """A notice for every pod of some stages. Each passes it on to those that it has links to."""

    id: Token
    notice: LateWork | IdCancel
    stages: tuple[str, ...]  # that it has not been sent to


class Heard(Message):
    """One pod's answer to an IdCancel. It goes back the way that the Broadcast came."""

    id: Token
    pod: Uid


class RequestStates(Message):
    """A head's report of its requests. Each pod passes on what it has not heard before."""

    id: Token
    live: LiveRequests
    ended: EndedRequests


# From a receiver


class Holding(Message):
    ids: list[PayloadId]


class Want(Message):
    address: Address
    number: Count
    writer: Token = 0  # the wire that is to write it: if that ends first, so does the Want
    prompt: bool = False  # answer NotHere if it cannot be claimed at once
    ahead: Slots = 0  # if it can, also claim up to so many of its stream's next batches
    room: Count = 0  # for all of those, and this one


class Unwant(Message):
    address: Address


class Ask(Message):
    needed: Slots  # the first offers that calls are waiting for, whatever their size
    prefetch: Count = 0  # and up to this many more, for as long as they are small or fit `room`
    above: int | None = None  # only those of a higher priority
    interval: Seconds = 0.0  # as in a Stage's Capacity; 0 for a `take`
    room: Count = 0  # for the large ones, needed or not


class Credit(Message):
    """A Stage's free slots. It replaces the last one."""

    slots: Slots
    idle: Count
    seen: Count  # the offers that had come on this link; any later ones use up slots
    interval: Seconds  # 0 if the Stage has stopped, or is to get no work


class Pass(Message):
    """No call is waiting for an offer here."""


class Consumed(Message):
    ids: list[PayloadId]


class GiveBack(Message):
    id: PayloadId
    # A refused offer goes behind the others, or it would block them. A declined payload is freed,
    # and Settled as a consumed one is.
    cause: Cause = ""


class CallerGone(Message):
    """Nobody will read this Caller's replies."""

    caller: Token


class Ranks(Message):
    """Among how many ranks this pod's program divides what it receives."""

    count: RankCount


class Share(Message):
    id: PayloadId


class IdleConnection(msgspec.Struct, array_like=True, frozen=True, gc=False):
    number: Count
    requests: Count  # sent on it so far
    rate: Count  # in bytes a second; 0 if it is not known


class Standby(Message):
    """The bulk connections on which the sender may push, best first. It replaces the last one."""

    connections: Annotated[tuple[IdleConnection, ...], msgspec.Meta(max_length=1024)] = ()
    width: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1  # how many a large payload takes
    round_trip: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 0.0
    is_followed: bool = False  # the last payload was used as it arrived, so keep pieces short


class HangUp(Message):
    """The receiver has given up this bulk connection, whose path may not carry its reset."""

    number: Count


# From a sender


class Push(msgspec.Struct, array_like=True, frozen=True, gc=False):
    connection: Count
    requests: Count  # that had come on it
    size: Size


class Claim(Message):
    """The payload is this receiver's, until it gives it back or its pod is gone."""

    id: PayloadId
    address: Address
    size: Size
    data: Annotated[bytes, msgspec.Meta(max_length=SMALL)] = b""
    header: Header | None = None
    want: Count = 0  # the number of the Want that this uses; a later one still stands
    last_try: bool = False  # if it cannot be had whole this time, the sender drops it
    attempts: Count = 0
    since: float = 0.0  # when an offer was made
    redelivered: bool = False
    damaged: bool = False  # set on arrival, if `data` does not match its checksum
    ahead: bool = False  # a stream's batch that no call has asked for yet
    pushed: tuple[Push, ...] = ()  # the pieces that are on their way, in order from its start


class Offers(Message):
    claims: list[Claim]
    first: Rank | None  # of the offers that are left
    on_credit: bool = False  # or else it is the answer to an Ask


class Offering(Message):
    """The first offer that this receiver may claim. It can be a few milliseconds out of date."""

    first: Rank | None
    turn: bool = False  # answer with Ask or Pass, as other receivers have not been told yet


class Written(Message):
    """A wanted payload is being written, and this much can be fetched. A Claim or Gone follows."""

    id: PayloadId
    address: Address
    size: Size
    written: Count


class Announcing(Message):
    """While it is on, Has and HasNot tell of every unclaimed put, so others need no Want."""

    on: bool


class Has(Message):
    address: Address


class HasNot(Message):
    address: Address


class NotHere(Message):
    """The answer to a prompt Want, which still stands."""

    address: Address


class Failed(Message):
    """The wanted payload will never come. This ends the Want."""

    address: Address
    want: Count  # its number; a later one still stands
    reason: Reason


class Recall(Message):
    """The payload was withdrawn: give it back, unless a call is already waiting for it."""

    id: PayloadId


class Gone(Message):
    """The sender has no such claim."""

    id: PayloadId


class Settled(Message):
    ids: list[PayloadId]


class Shared(Message):
    extents: list[Extent]  # none, and no descriptor, if the payload has to be fetched instead


Relayed = Broadcast | Heard | RequestProgress
Announcement = Announcing | Has | HasNot
FromReceiver = (
    Holding
    | Want
    | Unwant
    | Ask
    | Credit
    | OfferStarted
    | Pass
    | Consumed
    | GiveBack
    | CallerGone
    | Ranks
    | Standby
    | HangUp
    | StreamAbort
    | RequestCancel
    | RequestStates
    | Relayed
    | Search
    | Found
    | Ping
)
FromSender = (
    Claim
    | Offers
    | Offering
    | Written
    | Announcement
    | NotHere
    | Failed
    | Recall
    | Gone
    | Settled
    | RequestCancel
    | Disruption
    | JoinedElsewhere
    | RequestStates
    | Relayed
    | Search
    | Found
    | Ping
)

_REQUEST, _CRC = struct.Struct("<QQQ"), struct.Struct("<I")
REQUEST_SIZE = _REQUEST.size + _CRC.size
# The answer begins with one of these, which no damaged byte can turn into another.
CHECKED, UNCHECKED, NOT_FOUND = b"HASH", b"bare", b"none"
PUSHED = b"PuSh"  # and then the request that was never sent, and its answer
CHECKSUM = struct.Struct("<Q")  # follows the bytes of a CHECKED answer


def claims_in(message: object) -> Sequence[Claim]:
    return (message,) if type(message) is Claim else getattr(message, "claims", ())


def pack_request(id_: int, start: int, size: int) -> bytes:
    fields = _REQUEST.pack(id_, start, size)
    return fields + _CRC.pack(zlib.crc32(fields))


def unpack_request(data: bytes) -> tuple[int, int, int] | None:
    """None if it is cut short or damaged."""
    request = _REQUEST.unpack_from(data) if len(data) == REQUEST_SIZE else None
    return request if request and pack_request(*request) == data else None
