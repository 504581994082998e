"""What travels with each message of a request, in its address and its header."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import msgspec

from stagewire.core import Delivery
from stagewire.errors import RequestFailed, UnsupportedValue
from stagewire.protocol.address import ReplyTo, Token
from stagewire.stage.branches import Branch

MOST_TIMINGS = 4096  # a request on a long loop keeps the latest


class Timing(NamedTuple):
    """The seconds that a request had spent at one stage, when the result left it."""

    stage: str
    queued: float
    transfer: float  # of its input
    computing: float


class StageFailure(NamedTuple):
    stage: str
    message: str

    def error(self, id_: str) -> RequestFailed:
        return RequestFailed(
            f"request {id_!r} failed in stage {self.stage}: {self.message}", self.stage
        )


class Origin(NamedTuple):
    """What all the messages of one request have in common."""

    id: str
    caller: str  # its stage
    token: int = 0  # tells it from others with this id; 0 for a plain offer
    reply_to: ReplyTo | None = None
    deadline: float | None = None  # in Unix time
    unread: tuple[str, ...] = ()  # the stages whose edge to the caller is not among its `sources`
    # For a plain offer, as many can share a key: a token from each stage where it could divide.
    forks: tuple[tuple[str, Token], ...] = ()

    def can_join(self, other: Origin) -> bool:
        """False if they come from two different runs of one stage."""
        tokens = dict(self.forks)
        return all(tokens.get(stage, token) == token for stage, token in other.forks)

    @property
    def time_left(self) -> float:
        return math.inf if self.deadline is None else max(0.0, self.deadline - time.time())


class Note(msgspec.Struct, omit_defaults=True):
    """The part of a header that only the stage runtime reads."""

    caller: str
    sent: float  # in Unix time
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


encode_note = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Note).decode


def decode_note(data: bytes) -> Note:
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UnsupportedValue(f"it is not from a Caller or a Stage: {error}") from None


def read_header(delivery: Delivery, sender: str, here: str) -> tuple[Origin, Note]:
    """Raises UnsupportedValue. A value that could not be decoded becomes a failure of `here`.

    A plain offer has no deadline, and nobody awaits its end.
    """
    address, header = delivery.address, delivery.header
    if header and header.note:
        note, token = decode_note(header.note), address.request or header.request
        id_, reply_to, deadline = note.id or address.key, header.reply_to, header.deadline
        origin = Origin(id_, note.caller, token, reply_to, deadline, note.unread, note.forks)
    else:
        origin = Origin(address.key, sender)
        note = Note(sender, time.time(), branch=Branch(share=0))
    if delivery.error:
        note.failure = StageFailure(here, str(delivery.error))
    return origin, note
