"""Naming a request's branches, so that a join can call off those that it has gone on without.

Where a request splits into branches that can meet again, or into a copy for each replica, each part
gets a *mark*. A message's *lineage* is the marks of the parts that it descends from.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import reduce
from hashlib import blake2b
from operator import xor

import msgspec

from stagewire.protocol.address import MAX_REPLICAS, Count

_PART_BITS = MAX_REPLICAS.bit_length()


class Shared(msgspec.Struct, array_like=True, frozen=True):
    """A part for several joins with a quorum. It is late once they have all gone on without it."""

    mark: Count
    share: Count
    joins: tuple[str, ...]


class Cutoff(msgspec.Struct, array_like=True, frozen=True):
    """One run of a join with a quorum, and the parts that it did not wait for."""

    join: str
    id: Count  # the same if it runs again, whichever inputs it then has; not so on a later lap
    late: tuple[Count, ...]
    shared: tuple[Shared, ...] = ()

    def covers(self, lineage: Iterable[int], passed: Collection[Cutoff]) -> bool:
        """Whether a message is late work. What has passed that join is not."""
        return not {*lineage}.isdisjoint(self.late) and all(each.id != self.id for each in passed)


def derived(*parts: object) -> int:
    """A number that is the same in every process, and on every attempt."""
    name = " ".join(map(str, parts))
    return int.from_bytes(blake2b(name.encode(), digest_size=7).digest(), "big")


def split_of(number: int) -> int:
    """The id of a mark's split; or a new one, from any derived number. A mark is this plus n."""
    return number >> _PART_BITS << _PART_BITS


def share_of_copy(share: int, count: int, replica: int) -> int:
    """The shares of all `count` copies XOR to `share`."""
    if not share or replica:
        return share and derived(share, replica)
    return reduce(xor, (derived(share, other) for other in range(1, count)), share)
