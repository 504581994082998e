"""Between agents. The receiver dials: one link for each sender, and bulk connections as needed.

    receiver                          sender
    Want(key) ─►                      ◄─ Claim      now, or whenever the key is put
    Ask ─►                            ◄─ Offers     claims of the oldest offers, if there are any
    FETCH ─► (on a bulk connection)   ◄─ the bytes, unless they came in the Claim
    Share ─► (on a unix socket)       ◄─ Shared, with a descriptor of the sender's pool
    Consumed ─►                       ◄─ Settled    the sender frees it; the receiver forgets it
    GiveBack ─►                                     it waits for any receiver again

A claim outlives the link and both processes. A new link therefore starts with a Consumed for each
unsettled delivery and then Holding, which gives back every claim that it does not list.

The other messages are hints, which save time and decide no payload's fate.
"""

import struct
import zlib
from typing import Annotated, Literal

import msgspec

from stagewire.pool.layout import SMALL
from stagewire.protocol import Message
from stagewire.protocol.local import Count, Extent, Key, Notice, Reason, Token

PayloadId = Count
Size = Annotated[int, msgspec.Meta(ge=1)]
Fault = Literal["", "refused", "corrupt", "died"]
Purpose = Literal["link", "bulk", "share"]


class Greeting(Message):
    """The first message after the handshake."""

    uid: str
    stage: str
    purpose: Purpose
    tls: bool = False  # TLS starts right after the Verdict


class Verdict(Message):
    refusal: str = ""
    moved: str = ""  # dial this address instead, which is on the interface for data


class Ping(Message):
    pass


class Holding(Message):
    ids: list[PayloadId]


class Want(Message):
    key: Key
    number: Count
    stream: Token = 0  # these two for a stream's batch
    writer: Token = 0


class Unwant(Message):
    key: Key


class Ask(Message):
    needed: bool  # a call is waiting for the oldest offer, whatever its size
    ahead: Count = 0  # and up to this many more, for as long as they are small


class Pass(Message):
    """No call is waiting for an offer here."""


class Consumed(Message):
    ids: list[PayloadId]


class GiveBack(Message):
    id: PayloadId
    # A refused offer goes behind the others, or it would block them.
    fault: Fault = ""


class Claim(Message):
    """The payload is this receiver's, until it gives it back or its pod is gone."""

    id: PayloadId
    key: Key
    size: Size
    data: Annotated[bytes, msgspec.Meta(max_length=SMALL)] = b""
    want: Count = 0  # the number of the Want that this ends; a later one for the key still stands
    since: float = 0.0  # when an offer was made, in Unix time
    last_try: bool = False  # if it cannot be had whole this time, the sender drops it
    attempts: Count = 0
    damaged: bool = False  # set on arrival, if `data` does not match its checksum


class Offers(Message):
    """The answer to an Ask."""

    claims: list[Claim]
    since: float | None  # when the oldest offer that is left was made


class Offering(Message):
    """When the oldest offer was made. It can be a few milliseconds out of date."""

    since: float | None
    turn: bool = False  # Ask or Pass: other receivers have not been told yet


class Preview(Message):
    """A wanted payload is being written, and can be fetched meanwhile. A Claim or Gone follows."""

    id: PayloadId
    key: Key
    size: Size


class Announcing(Message):
    """While it is on, Has and HasNot tell of every unclaimed key, so others need no Want."""

    on: bool


class Has(Message):
    key: Key


class HasNot(Message):
    key: Key


class Recall(Message):
    """The payload was withdrawn: give it back, unless a call is already waiting for it."""

    id: PayloadId


class Gone(Message):
    """The sender has no such claim."""

    id: PayloadId


class Ended(Message):
    """The wanted batch will never come."""

    key: Key
    reason: Reason


class Probe(Message):
    """Answer with Absent if no process in this pod holds the reader's lock."""

    reader: Token


class Absent(Message):
    reader: Token


class Settled(Message):
    ids: list[PayloadId]


class Share(Message):
    id: PayloadId


class Shared(Message):
    extents: list[Extent]  # none, and no descriptor, if the payload has to be fetched instead


FromReceiver = Holding | Want | Unwant | Ask | Pass | Consumed | GiveBack | Absent | Notice
FromSender = (
    Claim
    | Offers
    | Offering
    | Preview
    | Announcing
    | Has
    | HasNot
    | Recall
    | Gone
    | Ended
    | Probe
    | Settled
    | Notice
)

FETCH = struct.Struct("<QQQ")  # payload id, start, length; then `crc_of` those
# The answer begins with one of these, which no damaged byte can turn into another.
CHECKED, UNCHECKED, NOT_FOUND = b"HASH", b"bare", b"none"
CHECKSUM = struct.Struct("<Q")  # follows the bytes of a CHECKED answer


def crc_of(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
