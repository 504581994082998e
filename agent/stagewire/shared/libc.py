"""Short calls into libc that keep the GIL.

A thread that lets go of the GIL in a busy program waits 5 ms to get it back, a hundred times as
long as all of a small `put`.
"""

import ctypes
import os

_libc = ctypes.PyDLL(None, use_errno=True)

fcntl = _libc.fcntl
fcntl.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_char_p

write = _libc.write
write.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t


def last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))
