"""Short calls into libc that keep the GIL.

A thread that lets go of the GIL in a busy program waits 5 ms to get it back, a hundred times as
long as all of a small `put`.
"""

import ctypes
import os

_libc = ctypes.PyDLL(None, use_errno=True)

# For small integers and bytes, which ctypes passes rightly and sooner with no `argtypes`.
fcntl, write = _libc.fcntl, _libc.write


def last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))
