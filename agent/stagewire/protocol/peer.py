"""Between agents. The receiver dials: one link for each sender, and bulk connections as needed.

    receiver                          sender
    Want(key) ─►                      ◄─ Claim      now, or whenever the key is put
    Ask ─►                            ◄─ Claim of the oldest offer, or NoOffer
    FETCH ─► (on a bulk connection)   ◄─ the bytes, unless they came in the Claim
    Consumed ─►                       ◄─ Settled    the sender frees it; the receiver forgets it
    GiveBack ─►                                     it waits for any receiver again

A claim outlives the link and both processes. A new link therefore starts with a Consumed for each
unsettled delivery and then Holding, which gives back every claim that it does not list.
"""

import struct
from typing import Annotated, Literal

import msgspec

from stagewire.pool.layout import SMALL
from stagewire.protocol import Message
from stagewire.protocol.local import Count, Key

PayloadId = Count


class Greeting(Message):
    """The first message after the handshake."""

    uid: str
    stage: str
    purpose: Literal["link", "bulk"]


class Verdict(Message):
    refusal: str = ""


class Ping(Message):
    pass


class Holding(Message):
    ids: list[PayloadId]


class Want(Message):
    key: Key


class Unwant(Message):
    key: Key


class Ask(Message):
    pass


class Consumed(Message):
    id: PayloadId


class GiveBack(Message):
    id: PayloadId
    refused: bool = False  # an offer then goes behind the others, or it would block them


class Claim(Message):
    """The payload is this receiver's, until it gives it back or its pod is gone."""

    id: PayloadId
    key: Key
    size: Annotated[int, msgspec.Meta(ge=1)]
    offered: bool = False
    data: Annotated[bytes, msgspec.Meta(max_length=SMALL)] = b""


class Offering(Message):
    """When the oldest offer was made, in Unix time. Sent whenever that changes."""

    since: float | None


class NoOffer(Message):
    pass


class Recall(Message):
    """The payload was withdrawn: give it back, unless a call is already waiting for it."""

    id: PayloadId


class Gone(Message):
    """The sender has no such claim."""

    id: PayloadId


class Settled(Message):
    id: PayloadId


FromReceiver = Holding | Want | Unwant | Ask | Consumed | GiveBack
FromSender = Claim | Offering | NoOffer | Recall | Gone | Settled

FETCH = struct.Struct("<QQQ")  # payload id, start, length
FOUND, NOT_FOUND = b"\1", b"\0"  # the first byte of the answer
