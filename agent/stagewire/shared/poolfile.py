"""The pool as a file: made by the first agent, adopted by its successors, mapped by clients."""

import hashlib
import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path

import msgspec

from stagewire.errors import StagewireError
from stagewire.pool.layout import EdgeEnd, lay_out, pool_size
from stagewire.units import format_size

POOL_NAME = "pool"
_MAGIC = b"SWPOOL\x00\x03"  # the last byte is the format's version
_HEADER = struct.Struct("<8s16s16s")  # magic, id, digest of the layout


def map_pool(folder: Path) -> mmap.mmap:
    """Map every page now: copying through a lazy mapping is about seven times slower."""
    with (folder / POOL_NAME).open("r+b") as file:
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)


def pool_id(pool: mmap.mmap) -> bytes:
    """What tells this pool from one that later takes its place."""
    return bytes(_HEADER.unpack_from(pool)[1])


def touch_pool(folder: Path) -> None:
    """Make the file if need be, for every user: the folder decides who can reach it."""
    path = folder / POOL_NAME
    if not path.exists():
        path.touch()
    path.chmod(0o666)


def open_pool(folder: Path, edges: Sequence[EdgeEnd]) -> mmap.mmap:
    """Adopt the pool in `folder`, or set it up if no agent has finished doing so."""
    regions = [(r.edge.role, r.edge.stage, r.lane, r.bulk, r.bounce) for r in lay_out(edges)]
    digest = hashlib.sha256(msgspec.json.encode(regions)).digest()[:16]
    with (folder / POOL_NAME).open("r+b", buffering=0) as file:
        magic, _, found = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        if not any(magic):
            _allocate(file.fileno(), pool_size(edges), folder)
            os.pwrite(file.fileno(), _HEADER.pack(_MAGIC, os.urandom(16), digest), 0)
        elif (magic, found) != (_MAGIC, digest):
            raise StagewireError(
                f"the pool in {folder} was laid out for other edges or by another version of"
                " Stagewire, and is left untouched; replace the pod"
            )
    return map_pool(folder)


def _allocate(descriptor: int, size: int, folder: Path) -> None:
    try:
        os.posix_fallocate(descriptor, 0, size)  # fail now, not with SIGBUS in a stage
    except OSError as error:
        raise StagewireError(
            f"{folder} has no room for a pool of {format_size(size)} ({error.strerror});"
            " lower the edges' payloadSize or inFlight"
        ) from None
