"""Tokens number leases and payloads, and name the locks that programs take on the pool file."""

import itertools
from collections.abc import Iterator

# The kinds of lock. They are plain numbers, as looking up an enum's member costs as much as a call.
RECORD = 0  # a program is reading or writing the leased record, for the length of one call
VIEW = 1  # a forked child, or another pod of the node, has the leased record's bytes mapped
PRESENCE = 2  # whoever chose the token is alive
LOCK_KINDS = 3

TOKEN_LIMIT = 1 << 61  # so that a lock's place is a valid file offset


def tokens(entropy: bytes) -> Iterator[int]:
    """Numbers that no other agent process uses."""
    return itertools.count(1 + int.from_bytes(entropy, "little") % (TOKEN_LIMIT // 2))
