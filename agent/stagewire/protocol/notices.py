"""Notices, which agents pass to each other and to programs.

One may be lost, and a timeout then has the same effect. In a program's events, `stage` is the other
end of the edge.
"""

from typing import Annotated

import msgspec

from stagewire.protocol import Message
from stagewire.protocol.address import Address, Count, Key, Token, Uid
from stagewire.protocol.lineage import Cutoff
from stagewire.units import MiB

MAX_REASON = 512
MAX_PROGRESS, MAX_EARLIER = 1 * MiB, 64
Reason = Annotated[str, msgspec.Meta(max_length=MAX_REASON)]


class StreamAbort(Message):
    first: Address  # of its first batch
    stream: Token  # 0 from a reader that has had no batch, for all that have not begun
    reason: Reason
    stage: str = ""
    writer: Token = 0  # in an event: the wire that is to confirm it, with an AbortStream


class RequestCancel(Message):
    key: Key
    request: Token
    reason: Reason
    stage: str = ""
    is_late: bool = False  # its deadline has passed


class IdCancel(Message):
    """For every Caller of one stage: cancel the requests that have this id."""

    caller: str
    key: Key
    reason: Reason
    before: float = 0.0  # in an event: only those that were submitted by then, on this pod's clock


class LateWork(Message):
    """A join has gone on with a quorum, and has no use for the rest."""

    key: Key
    request: Token
    cutoff: Cutoff
    stages: tuple[str, ...]  # those in which the rest can be, and the join's own
    passed_over: tuple[Count, ...] = ()  # the marks of parts that run on, for their other answers


class JoinedElsewhere(Message):
    """Two replicas of a join each have inputs of one request. This one must hand its own back."""

    key: Key
    request: Token


class ProgressUpdate(msgspec.Struct, array_like=True, frozen=True):
    run: Token  # of a handler
    number: Count
    # The encoded value. None only says that a notice with it is on its way.
    data: Annotated[bytes, msgspec.Meta(max_length=MAX_PROGRESS)] | None

    @property
    def size(self) -> int:
        return len(self.data or b"")


class RequestProgress(Message):
    """It finds its own way to the wire of its request's Caller."""

    caller: str
    pod: Uid
    wire: Token
    request: Token
    update: ProgressUpdate
    # The latest of each handler before this one, which the caller is to get first.
    earlier: Annotated[tuple[ProgressUpdate, ...], msgspec.Meta(max_length=MAX_EARLIER)] = ()
    visited: tuple[str, ...] = ()  # stages
    trail: tuple[str, ...] = ()  # those of them by which it would go back


class OfferStarted(Message):
    """A handler has begun on this held offer, so the loss of its pod counts against it."""

    address: Address


class Disruption(Message):
    """Something has happened in which a request may have been lost."""


class EdgeRemoval(Message):
    """An outbound edge is gone, and with it its streams and this request, if one is named."""

    stage: str
    reason: Reason
    request: Token = 0


Notice = (
    StreamAbort
    | RequestCancel
    | IdCancel
    | LateWork
    | JoinedElsewhere
    | RequestProgress
    | EdgeRemoval
    | Disruption
)
