"""Filling `into` from the front of a payload, while the rest of it is still arriving."""

from __future__ import annotations

from collections import deque

from stagewire.codec import destinations
from stagewire.codec.decoding import Written, copies_for
from stagewire.errors import UnsupportedValue


class Filling:
    """For one payload. `decode` then writes what this has not."""

    def __init__(self, payload: memoryview, arrived: int, into: object) -> None:
        """It writes nothing unless `into` fits, and the rest of the value has come and decodes."""
        self.written: Written = {}
        self._payload = payload
        try:
            copies = copies_for(payload[:arrived], into)
        except UnsupportedValue:  # `decode` raises it, if it is still so
            copies = []
        self._left = deque(each for each in copies if each[1] + each[0].size <= len(payload))

    @property
    def has_more(self) -> bool:
        return bool(self._left)

    def advance(self, arrived: int) -> None:
        """Write the parts that lie within so many bytes."""
        copies = []
        while self._left:
            place, start = self._left[0]
            count = min(max(arrived - start, 0) * place.parts // place.size, place.parts)
            source = self._payload[start : start + place.size]
            copies.append(place.some(source, self.written.get(place.path, 0), count))
            self.written[place.path] = count
            if count < place.parts:
                break
            self._left.popleft()
        destinations.write(filter(None, copies))
