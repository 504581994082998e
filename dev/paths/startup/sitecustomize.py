"""Counts a process's calls into the package, for `dev.paths`.

Each connection to the socket STAGEWIRE_PATHS_FOLDER/PID gets the counts since the last one.
"""

import json
import os
import socket
import sys
import threading
from collections import defaultdict
from types import FrameType

_PACKAGE = os.environ["STAGEWIRE_PATHS_PACKAGE"] + os.sep
_FRAMING = {"frame", "link_frame"}

# By file, function, and the type of the message if the function frames one.
_counts: dict[tuple[str, str, str], int] = defaultdict(int)


def _count(frame: FrameType, event: str, _: object) -> None:
    if event == "call" and (code := frame.f_code).co_filename.startswith(_PACKAGE):
        framing = code.co_name in _FRAMING
        message = type(frame.f_locals[code.co_varnames[0]]).__name__ if framing else ""
        _counts[code.co_filename.removeprefix(_PACKAGE), code.co_qualname, message] += 1


def _serve(listener: socket.socket) -> None:
    global _counts
    while True:
        with listener.accept()[0] as connection:
            counts, _counts = _counts, defaultdict(int)
            connection.sendall(json.dumps(list(counts.items())).encode())


_address = f"{os.environ['STAGEWIRE_PATHS_FOLDER']}/{os.getpid()}"
_listener = socket.create_server(_address, family=socket.AF_UNIX)
threading.Thread(target=_serve, args=(_listener,), daemon=True).start()
threading.setprofile(_count)
sys.setprofile(_count)
