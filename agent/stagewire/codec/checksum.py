"""A payload's checksum: XXH3 of its key and its bytes, made and checked by the programs.

A payload comes in parts when some of it lies elsewhere. Each counts as padded to the alignment.
"""

from collections.abc import Sequence
from typing import Any

from stagewire.codec.format import CHECKSUM, PREFIX
from stagewire.errors import UnsupportedValue
from stagewire.pool.layout import ALIGNMENT

_NONE = bytes(CHECKSUM.stop - CHECKSUM.start)


def seal(key: str, parts: Sequence[memoryview]) -> None:
    parts[0][CHECKSUM] = _digest(key, parts)


def is_intact(key: str, parts: Sequence[memoryview]) -> bool:
    """True also of a payload that was not sealed."""
    found = parts[0][CHECKSUM]
    return found == _NONE or found == _digest(key, parts)


def new_hasher(key: str = "") -> Any:
    try:
        import xxhash
    except ImportError:
        raise UnsupportedValue("transport.checksum is on; install xxhash in this stage") from None
    return xxhash.xxh3_64(key.encode())


def _digest(key: str, parts: Sequence[memoryview]) -> bytes:
    hasher = new_hasher(key)
    hasher.update(parts[0][: CHECKSUM.start])
    hasher.update(parts[0][PREFIX.size :])
    for part in parts[1:]:
        hasher.update(part)
        hasher.update(bytes(-len(part) % ALIGNMENT))
    return int(hasher.intdigest() or 1).to_bytes(len(_NONE), "little")
