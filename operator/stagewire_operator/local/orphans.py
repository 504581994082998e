"""Ending what a stage's program leaves running: in its process group, or outside, as daemons do."""

import contextlib
import ctypes
import os

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of every orphan among our descendants."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_group(group: int) -> None:
    """Spare multiprocessing's tracker, which removes the others' files in /dev/shm and exits."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group and not _is_tracker(process.cmdline()):
                process.kill()


def _is_tracker(argv: list[str]) -> bool:
    return any(
        word.startswith("from multiprocessing.resource_tracker import main") for word in argv
    )


def kill_orphans() -> None:
    """Kill all our remaining children, and then theirs, which we have adopted by then."""
    while children := psutil.Process().children():
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children)
