"""What travels beside each value of a request, as the first half of a pair."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

import msgspec

from stagewire.client.opening import Undecodable
from stagewire.errors import RequestFailed, UnsupportedValue
from stagewire.protocol.local import Token
from stagewire.stage.branches import Branch


class Timing(NamedTuple):
    """The seconds that a request had spent at one stage, when the result left it."""

    stage: str
    queued: float
    transfer: float  # of its input
    computing: float


class Failure(NamedTuple):
    stage: str
    message: str

    def error(self, id_: str) -> RequestFailed:
        return RequestFailed(
            f"request {id_!r} failed in stage {self.stage}: {self.message}", self.stage
        )


class Note(msgspec.Struct, omit_defaults=True):
    caller: str  # its stage
    reader: Token  # the lock that its process holds
    deadline: float | None  # these two are Unix times
    sent: float
    timings: tuple[Timing, ...] = ()
    failure: Failure | None = None  # with these two, there is no value
    empty: bool = False
    whole: bool = False  # in a reply: the value was returned, and is no chunk
    branch: Branch = Branch()
    unread: tuple[str, ...] = ()  # the stages whose edge to the caller is not among its `sources`
    stream: Token = 0  # the value is this stream's chunks
    writer: Token = 0
    key: str = ""  # the request's, in a message of `queues`
    is_sent_twice: bool = False  # as an offer, and in the queue of empty messages

    @property
    def time_left(self) -> float:
        return math.inf if self.deadline is None else max(0.0, self.deadline - time.time())


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Note).decode


def unwrap_plain(value: Any, sender: str, stage: str) -> tuple[Note, Any]:
    """A note for an offer that came with none. It has no deadline, and nobody awaits its end."""
    note = Note(sender, 0, None, time.time(), branch=Branch(share=0))
    if isinstance(value, Undecodable):
        note.failure, value = Failure(stage, str(value.error)), None
    return note, value


def pack(note: Note, value: object) -> tuple[str, object]:
    """The note is text, which can be read where the value cannot."""
    return _encode(note).decode(), value


def unpack(pair: Any, stage: str) -> tuple[Note, Any]:
    """Raises UnsupportedValue if it is no such pair. A value that `stage` cannot decode fails."""
    try:
        if isinstance(pair, Undecodable):
            failure = Failure(stage, str(pair.error))
            return msgspec.structs.replace(_decode(pair.label), failure=failure), None
        if type(pair) is not tuple:
            raise TypeError(f"it is a {type(pair).__name__}")
        text, value = pair
        return _decode(text), value
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        raise UnsupportedValue(f"it is not from a Caller or a Stage: {error}") from None
