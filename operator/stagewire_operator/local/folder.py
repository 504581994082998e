"""A run's folder in shared memory, which holds its pools.

The run locks it for as long as it lives. So if all of a run's processes are killed at once, the
next run can tell that the folder is abandoned, and removes it.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stagewire_operator.local import RunFailed

MEMORY_FOLDER = Path("/dev/shm")
_PREFIX = "stagewire-run-"


@contextlib.contextmanager
def run_folder() -> Iterator[Path]:
    if not os.access(MEMORY_FOLDER, os.W_OK):
        raise RunFailed(f"pools live in {MEMORY_FOLDER}; mount a writable tmpfs there")
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=MEMORY_FOLDER))
    with _locked(folder, fcntl.LOCK_EX):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    for folder in MEMORY_FOLDER.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            # An empty one may be of a run that is just about to lock it.
            if folder.stat().st_uid == os.geteuid() and any(folder.iterdir()):
                shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
