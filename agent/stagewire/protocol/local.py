"""Between a client and its pod's agent. A connection carries one call at a time.

    Hello    ─► Welcome
    Reserve  ─► Loan        room to write a payload into
    Allocate ─► Loan        room for a tensor from `empty`
    Receive  ─► Loan        a payload to read; or (Piece ◄─► NextPiece)* first, if it has no room
    Discard  ─► Discarded
    Inspect  ─► Figures
    Drain    ─► Figures

Any call can end in a Failure instead. Payload bytes never pass through this socket.
"""

from typing import Annotated

import msgspec

from stagewire import errors
from stagewire.protocol import MAX_KEY_BYTES, Message

Count = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Key = Annotated[str, msgspec.Meta(max_length=MAX_KEY_BYTES)]

SOCKET_NAME = "agent.sock"


class Span(msgspec.Struct, array_like=True, frozen=True):
    """Bytes of a payload that already lie in the pool, in a tensor from `empty`."""

    buffer: int  # the token of the loan that made the tensor
    offset: Count
    size: Count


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


class Allocate(Message):
    stage: str
    size: Annotated[int, msgspec.Meta(ge=1)]
    timeout: Seconds


class Receive(Message):
    stage: str
    key: Key | None  # None takes the oldest offer
    timeout: Seconds


class NextPiece(Message):
    pass


class Discard(Message):
    stage: str
    key: Key


class Inspect(Message):
    pass


class Drain(Message):
    pass


class Welcome(Message):
    stage: str
    stage_grace: float
    pool_id: bytes


class Loan(Message):
    """A record and its bytes, for the client to use once it has locked the token."""

    token: int
    slot: int
    offset: int
    size: int  # 0 if the bytes came in pieces
    key: str = ""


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


class EdgeFigures(msgspec.Struct):
    """The state of one end of an edge. Counts start at zero with the agent's process."""

    budget: int
    used: int  # bytes of the pool
    records: int  # payloads, buffers and receipts in the pool
    peers: int  # connected now
    waiting: int  # calls
    subscriptions: int  # keys that receivers have asked for
    delivered: int
    expired: int = 0
    repeated: int = 0  # claims passed on from a receiver that is gone, which may have had them


class Figures(Message):
    outbound: dict[str, EdgeFigures]
    inbound: dict[str, EdgeFigures]
    draining: bool


class Failure(Message):
    kind: str
    reason: str

    @classmethod
    def of(cls, kind: type[errors.StagewireError], reason: str) -> "Failure":
        return cls(kind.__name__, reason)

    def error(self, context: str) -> errors.StagewireError:
        kinds = {kind.__name__: kind for kind in errors.StagewireError.__subclasses__()}
        return kinds.get(self.kind, errors.StagewireError)(f"{context}: {self.reason}")


Request = Hello | Reserve | Allocate | Receive | NextPiece | Discard | Inspect | Drain
Reply = Welcome | Loan | Piece | Again | Discarded | Figures | Failure
