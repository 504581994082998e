"""What precedes an outbound payload's bytes in the pool: all that its record has no room for."""

import msgspec

from stagewire.pool.layout import ALIGNMENT
from stagewire.protocol.address import Address, Header
from stagewire.protocol.local import Remote, Span
from stagewire.units import round_up


class Envelope(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    address: Address
    size: int  # of what follows in this record
    header: Header | None = None
    spans: tuple[Span, ...] = ()  # the payload goes on with these, each padded to the alignment
    remote: Remote | None = None
    scattered: bool = False  # the pool was fragmented, so a tensor may cross from span to span

    @property
    def payload_size(self) -> int:
        return self.size + sum(round_up(span.size, ALIGNMENT) for span in self.spans)


def body_start(envelope_size: int) -> int:
    return envelope_size + -envelope_size % ALIGNMENT


pack = msgspec.msgpack.Encoder().encode
unpack = msgspec.msgpack.Decoder(Envelope).decode
