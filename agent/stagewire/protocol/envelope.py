"""What precedes an outbound payload's bytes in the pool: all that its record has no room for."""

import msgspec

from stagewire.pool.layout import ALIGNMENT
from stagewire.protocol.local import Remote, Span, Terms
from stagewire.units import round_up


class Envelope(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    key: str
    offered: bool
    size: int  # of what follows in this record
    spans: list[Span]  # the payload goes on with these, each padded to the alignment
    terms: Terms | None = None
    remote: Remote | None = None

    @property
    def payload_size(self) -> int:
        if not self.spans:
            return self.size
        return self.size + sum(round_up(span.size, ALIGNMENT) for span in self.spans)


def body_start(envelope_size: int) -> int:
    return round_up(envelope_size, ALIGNMENT)


pack = msgspec.msgpack.Encoder().encode
unpack = msgspec.msgpack.Decoder(Envelope).decode
