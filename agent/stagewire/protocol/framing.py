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
LARGEST_BATCH = 1 * MiB  # no small payload is added to a message that has this much of them
_LENGTH = struct.Struct("<I")
_PREFIX = _LENGTH.size
_encode = msgspec.msgpack.Encoder().encode


def frame(message: Message) -> bytes:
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
        if self._begun:
            self._begun += data
            if len(data) < self.missing:
                self.missing -= len(data)
                return []
            stream, self._begun = memoryview(self._begun), bytearray()
        else:
            stream = memoryview(data)
        messages, start, size, self.missing = [], 0, len(stream), _PREFIX
        while start < size:
            end = body = start + _PREFIX
            if body <= size:
                end += _LENGTH.unpack_from(stream, start)[0]
            if end - body > MAX_FRAME:
                raise ProtocolError(
                    f"a frame of {end - body} bytes is over the limit of {MAX_FRAME}"
                )
            if end > size:
                self._begun += stream[start:]
                self.missing = end - size
                break
            try:
                messages.append(self._decode(stream[body:end]))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"malformed message: {error}") from None
            start = end
        return messages
