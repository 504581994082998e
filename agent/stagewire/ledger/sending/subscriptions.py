"""How keys and receivers find each other.

A receiver tells every sender which key it wants, at a cost that grows with the senders. Where they
outnumber the receivers it is cheaper the other way round: the sender announces its keys, and only
the holder is asked. The assignment says how many keys to announce, which bounds receivers' memory.
"""

from collections.abc import Mapping

from stagewire.errors import ProtocolError
from stagewire.ledger.sending.payloads import Receiver
from stagewire.protocol import MAX_AWAITED
from stagewire.protocol.peer import Announcing, FromSender, Has, HasNot


class Subscriptions:
    def __init__(self, receivers: Mapping[str, Receiver]) -> None:
        self.announcing = False
        self._receivers = receivers
        self._wanted_by: dict[str, list[Receiver]] = {}
        self._keys: dict[str, int] = {}  # how many unclaimed payloads have each, written or not
        self._limit = 0

    def __len__(self) -> int:
        return len(self._wanted_by)

    def first_for(self, key: str) -> Receiver | None:
        receivers = self._wanted_by.get(key)
        return receivers[0] if receivers else None

    def want(self, receiver: Receiver, key: str, number: int) -> None:
        if key not in receiver.wants:
            if len(receiver.wants) >= MAX_AWAITED:
                raise ProtocolError("the receiver wants more keys than it may")
            self._wanted_by.setdefault(key, []).append(receiver)
        receiver.wants[key] = number

    def unwant(self, receiver: Receiver, key: str) -> None:
        if key in receiver.wants:
            del receiver.wants[key]
            self._wanted_by[key].remove(receiver)
            if not self._wanted_by[key]:
                del self._wanted_by[key]

    def link_up(self, receiver: Receiver) -> None:
        if self.announcing:
            receiver.tell(Announcing(True))
            for key in self._keys:
                receiver.tell(Has(key))

    def link_down(self, receiver: Receiver) -> None:
        for key in list(receiver.wants):
            self.unwant(receiver, key)

    def limit_announcements(self, limit: int) -> None:
        self._limit = limit
        self._reconsider()

    def add_key(self, key: str) -> None:
        self._keys[key] = count = self._keys.get(key, 0) + 1
        if self.announcing and count == 1:
            self._tell_all(Has(key))
            self._reconsider()

    def remove_key(self, key: str) -> None:
        if count := self._keys.pop(key) - 1:
            self._keys[key] = count
        elif self.announcing:
            self._tell_all(HasNot(key))
        elif self._limit:
            self._reconsider()

    def _reconsider(self) -> None:
        if self.announcing and (len(self._keys) > self._limit or not self._limit):
            self.announcing = False
            self._tell_all(Announcing(False))
        elif not self.announcing and len(self._keys) < self._limit // 2:
            self.announcing = True
            for receiver in self._receivers.values():
                self.link_up(receiver)

    def _tell_all(self, message: FromSender) -> None:
        for receiver in self._receivers.values():
            receiver.tell(message)
