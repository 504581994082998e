"""Ending what a stage's program leaves running: in its process group, or outside, as daemons do.

Multiprocessing's tracker is spared at first. It removes the others' files in /dev/shm, and exits.
"""

import contextlib
import os

import psutil

_TRACKER = "from multiprocessing.resource_tracker import main"
_TRACKER_SECONDS = 2.0


def kill_group(group: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group and not _is_tracker(process):
                process.kill()


def kill_orphans() -> None:
    """Kill all our remaining children, and then theirs, which we have adopted by then."""
    while children := psutil.Process().children():
        doomed = [child for child in children if not _is_tracker(child)]
        if not doomed:
            _, doomed = psutil.wait_procs(children, _TRACKER_SECONDS)
        for child in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(doomed)


def _is_tracker(process: psutil.Process) -> bool:
    try:
        return any(word.startswith(_TRACKER) for word in process.cmdline())
    except psutil.Error:
        return False
