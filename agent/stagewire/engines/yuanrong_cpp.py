"""Yuanrong's C++ class, called through ctypes, which releases the GIL.

The Python binding of 0.8 holds the GIL for the whole of a read, so a peer that does not answer
would stop every thread of the program. Its library also exports the class that the binding wraps,
`datasystem::TransferEngine`, whose header is in the same wheel. This has the binding's methods.

A mangled name spells out its parameters' types, so a build that differs in them does not load.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char, c_int32, c_size_t, c_uint64, c_void_p
from typing import Any

_OBJECT_SIZE = 4096  # it takes under 400 bytes
_INLINE = 16  # a shorter std::string lies within its own object


class _String(Structure):
    """libstdc++'s std::string."""

    _fields_ = (("data", c_void_p), ("size", c_size_t), ("inline", c_char * _INLINE))


class _Vector(Structure):
    """libstdc++'s std::vector."""

    _fields_ = (("begin", c_void_p), ("end", c_void_p), ("capacity_end", c_void_p))


class _Result(Structure):
    _fields_ = (("code", c_int32), ("message", _String), ("line", c_int32), ("file", _String))


_CLASS = "_ZN10datasystem14TransferEngine"
_TEXT = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_READ = f"21BatchTransferSyncReadE{_TEXT}RKSt6vectorImSaImEESD_SD_"


class Library:
    """Raises AttributeError if it lacks a function. Calling it makes an engine."""

    def __init__(self, path: str) -> None:
        library, text, vector = ctypes.CDLL(path), POINTER(_String), POINTER(_Vector)

        def method(name: str, result: Any, *parameters: Any) -> Any:
            return ctypes.CFUNCTYPE(result, c_void_p, *parameters)((_CLASS + name, library))

        self.construct, self.destruct = method("C1Ev", None), method("D1Ev", None)
        self.initialize = method(f"10InitializeE{_TEXT}S8_S8_", _Result, text, text, text)
        self.register = method("14RegisterMemoryEmm", _Result, c_uint64, c_size_t)
        self.read = method(_READ, _Result, text, vector, vector, vector)
        self.finalize = method("8FinalizeEv", _Result)
        self.new = ctypes.CFUNCTYPE(c_void_p, c_size_t)(("_Znwm", library))
        self.delete = ctypes.CFUNCTYPE(None, c_void_p)(("_ZdlPv", library))

    def __call__(self) -> TransferEngine:
        return TransferEngine(self)


class Result:
    def __init__(self, library: Library, returned: _Result) -> None:
        self._code, self._message = int(returned.code), _take(library, returned.message)
        _take(library, returned.file)

    def is_error(self) -> bool:
        return self._code != 0

    def to_string(self) -> str:
        return f"code={self._code}, msg={self._message}"


class TransferEngine:
    def __init__(self, library: Library) -> None:
        self._library, self._this = library, library.new(_OBJECT_SIZE)
        library.construct(self._this)
        weakref.finalize(self, _destroy, library, self._this).atexit = False

    def initialize(self, name: str, protocol: str, device: str) -> Result:
        return self._call(self._library.initialize, *map(_string, (name, protocol, device)))

    def register_memory(self, address: int, size: int) -> Result:
        return self._call(self._library.register, address, size)

    def batch_transfer_sync_read(self, peer: str, *columns: Sequence[int]) -> Result:
        return self._call(self._library.read, _string(peer), *map(_vector, columns))

    def finalize(self) -> Result:
        return self._call(self._library.finalize)

    def _call(self, method: Any, *arguments: Any) -> Result:
        return Result(self._library, method(self._this, *arguments))


def _destroy(library: Library, this: int) -> None:
    library.destruct(this)
    library.delete(this)


def _string(text: str) -> _String:
    """Only for a constant parameter."""
    data = ctypes.create_string_buffer(text.encode())
    string = _String(ctypes.addressof(data), len(data) - 1)
    string.owner = data
    return string


def _vector(numbers: Sequence[int]) -> _Vector:
    items = (c_uint64 * len(numbers))(*numbers)
    end = ctypes.addressof(items) + ctypes.sizeof(items)
    vector = _Vector(ctypes.addressof(items), end, end)
    vector.owner = items
    return vector


def _take(library: Library, string: _String) -> str:
    """The text of a returned string, which is freed. ctypes has moved it, so `data` may dangle."""
    if string.size < _INLINE:
        return bytes(string.inline).decode(errors="replace")
    text = ctypes.string_at(string.data, string.size)
    library.delete(string.data)
    return text.decode(errors="replace")
