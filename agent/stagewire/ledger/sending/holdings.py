"""A sender's payloads that can still be delivered, by name and by age."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

from stagewire.ledger.sending.payloads import Name, Payload


class Holdings:
    """Iterates oldest first. Any number of offers, or of streams, can have one name."""

    def __init__(self) -> None:
        self.ttl = math.inf  # nothing expires before the first assignment
        self._by_age: OrderedDict[Payload, None] = OrderedDict()
        self._by_name: dict[Name, dict[Payload, None]] = {}
        self._next_due = math.inf  # of those with a ttl of their own

    def __len__(self) -> int:
        return len(self._by_age)

    def __iter__(self) -> Iterator[Payload]:
        return iter(self._by_age)

    def __contains__(self, payload: Payload) -> bool:
        return payload in self._by_age

    def add(self, payload: Payload) -> None:
        self._by_age[payload] = None
        self._by_name.setdefault(payload.name, {})[payload] = None
        if terms := payload.envelope.terms:
            self._note_ttl(payload, terms.ttl)

    def remove(self, payload: Payload) -> None:
        del self._by_age[payload]
        namesakes = self._by_name[payload.name]
        del namesakes[payload]
        if not namesakes:
            del self._by_name[payload.name]

    def named(self, name: Name) -> list[Payload]:
        return list(self._by_name.get(name, ()))

    def oldest_unclaimed(self, name: Name) -> Payload | None:
        for payload in self._by_name.get(name, ()):
            if payload.claimant is None:
                return payload
        return None

    def is_newest(self, payload: Payload) -> bool:
        """Of those that have its name."""
        return next(reversed(self._by_name[payload.name])) is payload

    def expired(self, now: float) -> list[Payload]:
        old = takewhile(lambda payload: payload.record.stamp < now - self.ttl, self)
        found = [payload for payload in old if not payload.envelope.terms]
        if now >= self._next_due:
            self._next_due = math.inf
            for payload in self:
                if terms := payload.envelope.terms:
                    if payload.record.stamp + terms.ttl <= now:
                        found.append(payload)
                    else:
                        self._note_ttl(payload, terms.ttl)
        return found

    def _note_ttl(self, payload: Payload, ttl: float) -> None:
        self._next_due = min(self._next_due, payload.record.stamp + ttl)
