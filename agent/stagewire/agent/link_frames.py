"""Messages between agents, framed so that damage on the network is noticed.

    frame = sizes of the next two parts, CRC of the body | CRC of those | body | inline payloads

The body is the message without the bytes of its claims, and the size and checksum of each claim's
bytes. A damaged header or body ends the link, and the next link makes good what was lost. A damaged
payload only marks its claim, so that it is fetched again and counted as a large one is.
"""

import struct
from collections.abc import Sequence
from typing import Any, Generic, TypeVar
from zlib import crc32

import msgspec
from msgspec.structs import replace

from stagewire.codec.checksum import digest
from stagewire.errors import ProtocolError
from stagewire.protocol import Message
from stagewire.protocol.address import Count
from stagewire.protocol.framing import MAX_FRAME
from stagewire.protocol.peer import Claim, Offers, claims_in

M = TypeVar("M")

_Inline = list[tuple[Count, int | None]]  # for each claim, its bytes' size and their checksum
_FIELDS = struct.Struct("<III")
_CRC = struct.Struct("<I")
_HEADER_SIZE = _FIELDS.size + _CRC.size
_DAMAGED = "a message was damaged on the network"
_encode = msgspec.msgpack.Encoder().encode


def link_frame(message: Message, *, checksum: bool) -> bytes:
    """`checksum` is for its payloads. The message itself is always checked."""
    payloads: Sequence[bytes] = ()
    inline: _Inline = []
    if isinstance(message, Claim):
        payloads, message = (message.data,), replace(message, data=b"")
    elif isinstance(message, Offers):
        payloads = [claim.data for claim in message.claims]
        message = replace(message, claims=[replace(each, data=b"") for each in message.claims])
    for data in payloads:
        inline.append((len(data), digest(data) if checksum and data else None))
    body = _encode((message, inline))
    fields = _FIELDS.pack(len(body), sum(map(len, payloads)), crc32(body))
    return b"".join([fields, _CRC.pack(crc32(fields)), body, *payloads])


class LinkReader(Generic[M]):
    """Turns bytes, as they are received, into messages of the types expected."""

    def __init__(self, expected: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(tuple[expected, _Inline]).decode
        self._begun = bytearray()

    def feed(self, data: bytes) -> list[M]:
        """The messages that `data` completes."""
        if self._begun:
            self._begun += data
        stream, messages = memoryview(self._begun or data), []
        while len(stream) >= _HEADER_SIZE:
            fields = stream[: _FIELDS.size]
            if stream[_FIELDS.size : _HEADER_SIZE] != _CRC.pack(crc32(fields)):
                raise ProtocolError(_DAMAGED)
            body_size, inline_size, crc = _FIELDS.unpack(fields)
            if (size := body_size + inline_size) > MAX_FRAME:
                raise ProtocolError(f"a frame of {size} bytes is over the limit of {MAX_FRAME}")
            middle, end = _HEADER_SIZE + body_size, _HEADER_SIZE + size
            if end > len(stream):
                break
            if crc32(body := stream[_HEADER_SIZE:middle]) != crc:
                raise ProtocolError(_DAMAGED)
            messages.append(self._message(body, stream[middle:end]))
            stream = stream[end:]
        if messages or not self._begun:
            self._begun = bytearray(stream)
        return messages

    def _message(self, body: memoryview, payloads: memoryview) -> M:
        message: M
        try:
            message, inline = self._decode(body)
            for claim, (size, checksum) in zip(claims_in(message), inline, strict=True):
                claim.data, payloads = payloads[:size].tobytes(), payloads[size:]
                claim.damaged = checksum is not None and checksum != digest(claim.data)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ProtocolError(f"malformed message: {error}") from None
        return message
