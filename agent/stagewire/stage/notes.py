"""What travels with each message of a request, in its address and its header."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import msgspec

from stagewire.core import Delivery, brief
from stagewire.errors import RequestFailed, UnsupportedValue
from stagewire.protocol.address import ReplyTo, Token
from stagewire.protocol.notices import ProgressUpdate
from stagewire.stage.branches import Branch
from stagewire.stage.metadata import decode_small, encode_small

MOST_TIMINGS = 4096  # a request on a long loop keeps the latest
_LONGEST_MESSAGE = 2000

Missing = tuple[str, int | None]  # a join's source, and the replica if it was asked on all


class Timing(NamedTuple):
    """The seconds that a request had spent at one stage, when the result left it."""

    stage: str
    queued: float
    transfer: float  # of its input
    computing: float


class StageFailure(NamedTuple):
    stage: str
    message: str
    is_lost: bool = False  # what that stage was sending is gone, so a replay may succeed
    type: str = ""
    details: bytes = b""  # encoded

    @classmethod
    def of(cls, stage: str, error: BaseException, is_lost: bool = False) -> StageFailure:
        message, kind, details = brief(error, _LONGEST_MESSAGE), type(error).__name__, b""
        if isinstance(error, RequestFailed):
            kind = getattr(error, "type", kind)  # a subclass may not have called its __init__
            try:
                details = encode_small(getattr(error, "details", {}), "its details")
            except UnsupportedValue as refusal:
                message += f" ({brief(str(refusal))})"
        return cls(stage, message, is_lost, brief(kind, 200), details)

    def error(self, id_: str) -> RequestFailed:
        message, details = f"request {id_!r} failed in stage {self.stage}: {self.message}", None
        try:
            details = decode_small(self.details) if self.details else None
        except UnsupportedValue as refusal:
            message += f" (its details are lost, as {refusal})"
        return RequestFailed(message, self.stage, details=details, type=self.type)


class Origin(NamedTuple):
    """What all the messages of one attempt at a request have in common."""

    id: str
    caller: str  # its stage
    token: int = 0  # tells it from others with this id, and from replays; 0 for a plain offer
    reply_to: ReplyTo | None = None
    deadline: float | None = None  # on this pod's monotonic clock
    unread: tuple[str, ...] = ()  # the stages whose edge to the caller is not among its `sources`
    # For a plain offer, as many can share a key: a token from each Stage that it has passed.
    forks: tuple[tuple[str, Token], ...] = ()
    priority: int = 0
    affinity: int = 0

    def can_join(self, other: Origin) -> bool:
        """False if they come from two different runs of one stage."""
        tokens = dict(self.forks)
        return all(tokens.get(stage, token) == token for stage, token in other.forks)

    @property
    def time_left(self) -> float:
        return math.inf if self.deadline is None else max(0.0, self.deadline - time.monotonic())


class Context(msgspec.Struct, frozen=True, omit_defaults=True):
    """What follows a request to every handler. Replies and streams' batches leave it out."""

    metadata: bytes = b""  # encoded
    trace: dict[str, str] | None = None  # OpenTelemetry's carrier
    is_resumable: bool = False
    replays: int = 0
    deaths: dict[str, int] | None = None  # by stage, in the attempts since its last result
    pins: dict[str, str] | None = None  # by stage, the revision that began the answer
    progress_to: Token = 0  # the wire of a Caller that listens for progress


NO_CONTEXT = Context()


class Note(msgspec.Struct, omit_defaults=True):
    """The part of a header that only the stage runtime reads, but for `protocol.parts`."""

    caller: str
    sent: float  # on its sender's monotonic clock
    timings: tuple[Timing, ...] = ()
    failure: StageFailure | None = None  # with these two, there is no value
    empty: bool = False
    branch: Branch = Branch()
    unread: tuple[str, ...] = ()
    stream: Token = 0  # the value is this stream's chunks
    writer: Token = 0
    id: str = ""  # the request's, in a message of `queues`
    is_sent_twice: bool = False  # as an offer, and in the queue of empty messages
    forks: tuple[tuple[str, Token], ...] = ()
    context: Context = NO_CONTEXT
    missing: tuple[Missing, ...] = ()  # that joins on its way have gone on without
    progress: tuple[ProgressUpdate, ...] = ()  # each handler's latest, as a notice can be overtaken
    is_chunks: bool = False  # the value is a list of them, as all replicas cannot read one stream
    # For a request that can be resumed:
    revisions: dict[str, str] | None = None  # of the stages that it has passed
    has_delivered: bool = False  # the value is a pair, and its first part what the caller has
    too_large_for: str = ""  # or else the edge that had no room for that
    continued_by: str = ""  # the last stage whose handler has read it, and so does not repeat it


Delivered = list[tuple[str, bytearray]]  # each result's stage, and its encoded value


class History:
    """What a sender knows of a request so far, to pass on with its messages."""

    def __init__(self, context: Context, delivered: Delivered) -> None:
        self.context = context
        self.delivered = delivered  # what its caller has
        self.too_large_for = ""

    def annotate(self, note: Note) -> None:
        """Add to the note of any message."""

    def onward_context(self) -> Context:
        return self.context


encode_note = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Note).decode


def decode_note(data: bytes) -> Note:
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UnsupportedValue(f"it is not from a Caller or a Stage: {error}") from None


def read_header(delivery: Delivery, sender: str, here: str) -> tuple[Origin, Note]:
    """With times on our clock. A value that could not be decoded becomes a failure of `here`.

    A plain offer has no deadline, and nobody awaits its end. Raises UnsupportedValue.
    """
    address, header = delivery.address, delivery.header
    if header and header.note:
        note = decode_note(header.note)
        note.sent += delivery.clock_offset
        if header.all_replicas and note.branch.copy:
            note.branch = note.branch.of_replica(address.number)
        origin = Origin(
            note.id or address.key,
            note.caller,
            address.request or header.request,
            header.reply_to,
            None if header.deadline is None else header.deadline + delivery.clock_offset,
            note.unread,
            note.forks,
            header.priority,
            header.affinity,
        )
    else:
        origin = Origin(address.key, sender)
        note = Note(sender, time.monotonic(), branch=Branch(share=0))
    if delivery.error:
        note.failure, note.has_delivered = StageFailure.of(here, delivery.error), False
    return origin, note
