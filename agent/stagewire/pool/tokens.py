"""Tokens number loans and payloads, and name the locks with which clients hold them."""

import itertools
from collections.abc import Iterator
from enum import IntEnum


class Hold(IntEnum):
    RECORD = 0  # a client is reading or writing a record, for the length of one call
    VIEW = 1  # a tensor in a program still points at the record's bytes


def tokens(entropy: bytes) -> Iterator[int]:
    """Numbers that no other agent process uses, small enough to double as file offsets."""
    return itertools.count(1 + int.from_bytes(entropy, "little") % (1 << 61))
