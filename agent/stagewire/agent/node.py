"""This agent's socket in the folder that all sharing pods of a node have."""

import contextlib
import socket
import time
from collections.abc import Iterator
from pathlib import Path

_STALE_SECONDS = 60.0


@contextlib.contextmanager
def listen_on_node(path: Path) -> Iterator[socket.socket]:
    _remove_stale(path.parent)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            path.chmod(0o666)  # agents may run as different users
            listener.listen(1024)
            listener.setblocking(False)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _remove_stale(folder: Path) -> None:
    """An agent that is killed for good leaves its socket behind."""
    for path in folder.glob("*.sock"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                if time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.unlink()
