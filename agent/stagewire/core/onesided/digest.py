"""The checksum of a payload's buffers, as they lie in a rank's pool."""

from collections.abc import Iterable

from stagewire.codec import checksum
from stagewire.devices.memory import Block, Memory
from stagewire.units import MiB

_PIECE = 4 * MiB  # a device's bytes are hashed on the host, which holds this many at a time


def digest(memory: Memory, spans: Iterable[Block]) -> int:
    hasher = checksum.new_hasher()
    for span in spans:
        for start in range(0, len(span), _PIECE):
            hasher.update(memory.read(span[start : start + _PIECE]))
    return int(hasher.intdigest())
