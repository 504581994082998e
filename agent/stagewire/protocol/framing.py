"""Messages on a byte stream: four bytes of length, then msgpack."""

import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from stagewire.errors import ProtocolError
from stagewire.units import MiB

M = TypeVar("M")

MAX_FRAME = 4 * MiB
LARGEST_BATCH = 1 * MiB  # no small payload is added to a message that has this much of them
_LENGTH = struct.Struct("<I")
_PREFIX, _length = _LENGTH.size, _LENGTH.unpack_from
_encode = msgspec.msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


class FrameReader(Generic[M]):
    """Turns bytes, as they are received, into messages of the types expected."""

    def __init__(self, expected: Any) -> None:
        self._decode: Callable[[memoryview], M] = msgspec.msgpack.Decoder(expected).decode
        self._begun = bytearray()
        self.missing = _PREFIX  # how many bytes can be read without passing the next message's end

    def feed(self, data: bytes) -> list[M]:
        """The messages that `data` completes."""
        try:
            size = len(data) - _PREFIX
            if 0 < size <= MAX_FRAME and not self._begun and _length(data)[0] == size:
                return [self._decode(memoryview(data)[_PREFIX:])]  # just one, as is usual
            return self._split(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"malformed message: {error}") from None

    def _split(self, data: bytes) -> list[M]:
        if self._begun:
            self._begun += data
            if len(data) < self.missing:
                self.missing -= len(data)
                return []
            stream, self._begun = memoryview(self._begun), bytearray()
        else:
            stream = memoryview(data)
        messages, start, self.missing = [], 0, _PREFIX
        while start < len(stream):
            body = start + _PREFIX
            size = _length(stream, start)[0] if body <= len(stream) else 0
            if size > MAX_FRAME:
                raise ProtocolError(f"a frame of {size} bytes is over the limit of {MAX_FRAME}")
            if body + size > len(stream):
                self._begun += stream[start:]
                self.missing = body + size - len(stream)
                break
            messages.append(self._decode(stream[body : body + size]))
            start = body + size
        return messages
