"""Named files in the pod's memory volume. Each lasts for as long as some process has it open.

So whatever a crash leaves behind is replaced by the next process to ask for the name.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from stagewire.core import Presence, Presences, new_token
from stagewire.errors import PoolFull
from stagewire.units import format_size

_NAME = re.compile(r"[A-Za-z0-9_][-A-Za-z0-9_.]{0,127}")
_ID = struct.Struct("<Q")
START = 64  # what follows is the user's


def check_name(name: str) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"{name!r} is not a name of up to 128 letters, digits, _, - and .")


@contextlib.contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Lock the folder. Hold this while finding or creating a file in it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may have the descriptor too
        os.close(descriptor)


def make_file(path: Path, size: int) -> mmap.mmap:
    """Create and map a file that any user can open. Raises PoolFull if there is no room for it."""
    path.unlink(missing_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    try:
        os.fchmod(descriptor, 0o666)
        os.posix_fallocate(descriptor, 0, size)
        return mmap.mmap(descriptor, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    except OSError as error:
        path.unlink()
        fix = "raise the stage's scratchSize"
        raise PoolFull(f"no room for {format_size(size)} ({error.strerror}); {fix}") from None
    finally:
        os.close(descriptor)


class SharedFile:
    """One such file, which this process has open. Make these only `exclusively`."""

    def __init__(self, folder: Path, memory: mmap.mmap) -> None:
        self.memory = memory
        self.id: int = _ID.unpack_from(memory)[0]  # tokens from here up are this file's
        self.presence = Presence(folder, self.id)

    @classmethod
    def create(cls, path: Path, size: int) -> SharedFile:
        memory = make_file(path, START + size)
        _ID.pack_into(memory, 0, new_token())
        return cls(path.parent, memory)

    @classmethod
    def find(cls, path: Path) -> SharedFile | None:
        with contextlib.suppress(FileNotFoundError, struct.error), path.open("r+b") as file:
            (id_,) = _ID.unpack(file.read(_ID.size))
            if id_ and Presences(path.parent).is_alive(id_):
                return cls(path.parent, mmap.mmap(file.fileno(), 0))
        return None
