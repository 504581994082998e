"""XXH3, the checksum of payloads.

The agents make and check it, except for what an engine reads, which only the programs see. So that
vLLM's image needs nothing installed, `omni.inject` copies xxhash's extension module to `LIBRARY`.
The image's Python may be too old or too new to import that, but can call the C functions in it.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

from stagewire.codec.buffers import address_of
from stagewire.errors import EngineUnavailable

LIBRARY = __file__.removesuffix("checksum.py") + "libxxh3.so"


class Hasher(Protocol):
    def update(self, data: Any, /) -> None: ...

    def intdigest(self) -> int: ...


class _LibraryHasher:
    def __init__(self) -> None:
        self._library = library = _library()
        self._state = ctypes.c_void_p(library.XXH3_createState())
        weakref.finalize(self, library.XXH3_freeState, self._state).atexit = False
        library.XXH3_64bits_reset(self._state)

    def update(self, data: Any, /) -> None:
        view = memoryview(data)
        if size := view.nbytes:
            source = view.tobytes() if view.readonly else ctypes.c_void_p(address_of(view))
            self._library.XXH3_64bits_update(self._state, source, ctypes.c_size_t(size))

    def intdigest(self) -> int:
        return int(self._library.XXH3_64bits_digest(self._state))


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise EngineUnavailable(f"checksums need xxhash; install it here ({error})") from None
    library.XXH3_createState.restype = ctypes.c_void_p
    library.XXH3_64bits_digest.restype = ctypes.c_uint64
    return library


def _library_digest(data: bytes | memoryview) -> int:
    hasher = _LibraryHasher()
    hasher.update(data)
    return hasher.intdigest()


new_hasher: Callable[[], Hasher]
digest: Callable[[bytes | memoryview], int]
try:
    from xxhash import xxh3_64 as new_hasher
    from xxhash import xxh3_64_intdigest as digest
except ImportError:
    new_hasher, digest = _LibraryHasher, _library_digest
