"""What the ledger needs from the outside. None of these may call back into it before returning."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Protocol

from stagewire.protocol.local import Extent, Failure, Reply
from stagewire.protocol.peer import FromReceiver, FromSender

Clock = Callable[[], float]
Abort = Callable[[], None]


class Time(NamedTuple):
    now: Clock  # monotonic
    later: Callable[[float, Callable[[], None]], object]  # call this in so many seconds
    unix_offset: float = 0.0  # Unix time, less `now`


class Outcome(Enum):
    DONE = auto()
    DAMAGED = auto()  # all the bytes came, but their checksum is wrong
    GONE = auto()  # the sender has no such claim
    BROKEN = auto()  # aborted, or the link has been reported down


class Read(NamedTuple):
    """Bytes in a sender's pool, which stay put until `release` is called."""

    parts: list[memoryview]
    release: Callable[[], None]


class Window(Protocol):
    """A descriptor of a sender's pool, which keeps a payload's bytes in place there."""

    @property
    def extents(self) -> list[Extent]: ...

    def fileno(self) -> int: ...

    def close(self) -> None: ...


class ReceiverLink(Protocol):
    """A sender's way to one receiver."""

    def send(self, message: FromSender) -> None: ...


class SenderLink(Protocol):
    """A receiver's way to one sender."""

    def send(self, message: FromReceiver) -> None: ...

    def fetch(
        self, id_: int, start: int, into: memoryview, done: Callable[[Outcome], None]
    ) -> Abort:
        """Fill `into`. `done` is called exactly once, when nothing writes there any more."""

    def share(self, id_: int, done: Callable[[Window | None], None]) -> None:
        """Ask a sender on this node for a window. `done` is called exactly once."""


class Call:
    """A client's request, from its arrival to its final answer."""

    __slots__ = (
        "ahead",
        "answered",
        "began",
        "deadline",
        "hold",
        "on_next_piece",
        "send",
        "timeout",
        "window",
        "withdraw",
    )

    def __init__(self, send: Callable[[Reply], None], now: float, timeout: float) -> None:
        self.send = send
        self.began = now
        self.timeout = timeout
        self.deadline = now + timeout
        self.ahead = 0  # how many more offers the client expects to take soon
        self.hold = False  # the client will keep the loan while it works
        self.answered = False
        self.window: Window | None = None  # goes with the answer, and is then closed
        # Set by whatever the call waits on: stop waiting, and say why there was no answer.
        self.withdraw: Callable[[], Reply] | None = None
        self.on_next_piece: Callable[[], None] | None = None

    def answer(self, reply: Reply) -> None:
        self.answered = True
        self.withdraw = self.on_next_piece = None
        self.send(reply)

    def give_up(self) -> None:
        """The deadline has passed, or the client has gone."""
        if self.withdraw is not None:
            self.answer(self.withdraw())

    def refuse(self, failure: Failure) -> None:
        """End its wait with this answer, in place of the one for a timeout."""
        if self.withdraw is not None:
            self.withdraw()
            self.answer(failure)
