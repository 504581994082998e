"""What precedes an outbound payload's bytes in the pool: all that its record has no room for."""

import msgspec

from stagewire.pool.layout import ALIGNMENT
from stagewire.protocol.local import Span
from stagewire.units import round_up


class Envelope(msgspec.Struct, array_like=True):
    key: str
    offered: bool
    spans: list[Span]  # the payload goes on with these, each padded to the alignment

    def pack(self) -> bytes:
        return _encode(self)

    @staticmethod
    def unpack(data: memoryview) -> "Envelope":
        return _decode(data)

    @property
    def span_bytes(self) -> int:
        return sum(round_up(span.size, ALIGNMENT) for span in self.spans)


def body_start(envelope_size: int) -> int:
    return round_up(envelope_size, ALIGNMENT)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode
