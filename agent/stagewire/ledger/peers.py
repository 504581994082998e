"""What either end of an edge keeps of a pod at the other."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from uuid import UUID

from stagewire.ledger.interfaces import ReceiverLink, SenderLink
from stagewire.protocol.local import Notice

_MOST_OWED = 256  # notices kept while the link is down

L = TypeVar("L", ReceiverLink, SenderLink)


@dataclass(eq=False)
class Peer(Generic[L]):
    uid: str
    link: L | None = None
    owed: deque[Notice] = field(default_factory=lambda: deque(maxlen=_MOST_OWED))

    def __post_init__(self) -> None:
        self.uid_bytes = UUID(self.uid).bytes

    def notify(self, notice: Notice) -> None:
        (self.link.send if self.link else self.owed.append)(notice)
