"""A sender's payloads that can still be delivered, by name and by age."""

import math
from collections import OrderedDict
from itertools import takewhile

from stagewire.ledger.sending.payloads import Payload


class Holdings(OrderedDict[tuple[bool, str], Payload]):
    """Oldest first."""

    def __init__(self) -> None:
        super().__init__()
        self.ttl = math.inf  # nothing expires before the first assignment
        self._next_due = math.inf  # of those with a ttl of their own

    def note_ttl(self, payload: Payload, ttl: float) -> None:
        self._next_due = min(self._next_due, payload.record.stamp + ttl)

    def expired(self, now: float) -> list[Payload]:
        old = takewhile(lambda payload: payload.record.stamp < now - self.ttl, self.values())
        found = [payload for payload in old if not payload.envelope.terms]
        if now >= self._next_due:
            self._next_due = math.inf
            for payload in self.values():
                if terms := payload.envelope.terms:
                    if payload.record.stamp + terms.ttl <= now:
                        found.append(payload)
                    else:
                        self.note_ttl(payload, terms.ttl)
        return found
