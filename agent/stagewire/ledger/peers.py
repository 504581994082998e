"""What either end of an edge keeps of a pod at the other."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from uuid import UUID

from stagewire.ledger.interfaces import ReceiverLink, SenderLink

_MOST_OWED = 256

L = TypeVar("L", ReceiverLink, SenderLink)


@dataclass(eq=False)
class Peer(Generic[L]):
    uid: str
    link: L | None = None
    _owed: deque[Any] = field(default_factory=lambda: deque(maxlen=_MOST_OWED))

    def __post_init__(self) -> None:
        self.uid_bytes = UUID(self.uid).bytes

    def tell(self, message: Any) -> None:
        """Send it if the link is up. Otherwise the next link's opening restores the state."""
        if self.link:
            self.link.send(message)

    def notify(self, notice: Any) -> None:
        """Send it now, or when the link is back."""
        (self.link.send if self.link else self._owed.append)(notice)

    def send_owed(self) -> None:
        while self._owed:
            self.tell(self._owed.popleft())
