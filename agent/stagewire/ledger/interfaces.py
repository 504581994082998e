"""What the ledger needs from the outside. None of these may call back into it before returning."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from stagewire.protocol.local import Extent, Reply
from stagewire.protocol.peer import FromReceiver, FromSender

R = TypeVar("R", covariant=True)


class Time(NamedTuple):
    now: Callable[[], float]  # monotonic
    later: Callable[..., object]  # in so many seconds, call this with these arguments
    unix_offset: float = 0.0  # Unix time, less `now`


class SharedPool(Protocol):
    """A descriptor of a sender's pool, which keeps a payload's bytes in place there."""

    @property
    def extents(self) -> list[Extent]: ...

    def fileno(self) -> int: ...

    def close(self) -> None: ...


class Program(Protocol):
    """One connection from a program in this pod."""

    wire: int  # the presence lock of its wire

    def reply(self, call: "Call[Any]", reply: Reply, shared: SharedPool | None) -> None:
        """`shared` goes with the reply, and is then closed."""


class Call(Generic[R]):
    """A program's request, from its arrival to its one answer."""

    __slots__ = ("answered", "began", "deadline", "id", "program", "request")

    def __init__(self, program: Program, id_: int, request: R, now: float) -> None:
        self.program = program
        self.id = id_
        self.request = request
        self.began = now
        self.deadline: float = now + getattr(request, "timeout", 0.0)  # the ledger may put it off
        self.answered = False

    def answer(self, reply: Reply, shared: SharedPool | None = None) -> None:
        self.answered = True
        self.program.reply(self, reply, shared)


class Outcome(Enum):
    DONE = auto()
    DAMAGED = auto()  # all the bytes came, but a checksum is wrong
    GONE = auto()  # the sender has no such claim
    BROKEN = auto()  # aborted, or the link has been reported down


@dataclass(eq=False, slots=True)
class Fetch:
    """Bytes of a claimed payload, from `start` on, and where they are to go."""

    id: int
    start: int
    into: memoryview
    is_followed: bool = False  # call `Inbox.fetch_advanced` as its front fills


class ReceiverLink(Protocol):
    """A sender's link to one receiver."""

    def send(self, message: FromSender) -> None: ...


class SenderLink(Protocol):
    """A receiver's link to one sender."""

    def send(self, message: FromReceiver) -> None: ...

    def fetch(self, fetch: Fetch) -> None:
        """`Inbox.fetch_ended` is called exactly once, when nothing writes to `into` any more."""

    def abort(self, fetch: Fetch) -> None:
        """End it soon. The end of a link does so for all its fetches."""

    def share(self, fetch: Fetch) -> None:
        """Ask a sender on this node for its pool. `Inbox.share_ended` is called exactly once."""
