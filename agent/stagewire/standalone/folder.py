"""The folder that an agent shares with its programs, and the locks in it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from stagewire.errors import AgentUnavailable
from stagewire.shared.locks import Locks

MEMBERS = "members"  # locked by each program that uses the agent
LOG = "log"  # the agent's output; locked by each program that passes it on


def make_private(folder: Path) -> None:
    """Create the folder, or check that it is this user's alone: its name is predictable."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    if not is_private(folder.lstat()):
        raise AgentUnavailable(f"{folder} is not this user's own; remove it")


def is_private(found: os.stat_result) -> bool:
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77


@contextlib.contextmanager
def folder_lock(folder: Path, wait: bool = True) -> Iterator[None]:
    """Lock the folder. Hold this to join, to look for members, and to start or end the agent.

    Raises FileNotFoundError if the agent has ended, and without `wait`, BlockingIOError.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(folder)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile has the descriptor too
        os.close(descriptor)


def is_locked(path: Path) -> bool:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)
    return False


def is_running(folder: Path) -> bool:
    """Whether an agent serves this folder."""
    try:
        locks = Locks(folder)
    except FileNotFoundError:
        return False
    with contextlib.closing(locks):
        return not locks.become_agent()
