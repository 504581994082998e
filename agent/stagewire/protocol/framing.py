"""Messages on a byte stream: four bytes of length, then msgpack."""

import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from stagewire.errors import ProtocolError
from stagewire.protocol import Message
from stagewire.units import MiB

M = TypeVar("M")

MAX_FRAME = 4 * MiB
_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode


def frame(message: Message) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


class FrameReader(Generic[M]):
    """Turns the bytes received so far into messages of the types expected."""

    def __init__(self, expected: Any) -> None:
        self._decode: Callable[[bytearray], M] = msgspec.msgpack.Decoder(expected).decode
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> None:
        self._buffer += data

    def pop(self) -> M | None:
        """The next message, or None if it has not all come yet."""
        buffer = self._buffer
        if not buffer or len(buffer) < (end := self._frame_end()):
            return None
        body = buffer[_LENGTH.size : end]
        del buffer[:end]
        try:
            return self._decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"malformed message: {error}") from None

    def missing(self) -> int:
        """How many bytes can be read without reading past the next message."""
        return max(0, self._frame_end() - len(self._buffer))

    def _frame_end(self) -> int:
        if len(self._buffer) < _LENGTH.size:
            return _LENGTH.size
        length: int = _LENGTH.unpack_from(self._buffer)[0]
        if length > MAX_FRAME:
            raise ProtocolError(f"a frame of {length} bytes is over the limit of {MAX_FRAME}")
        return _LENGTH.size + length
