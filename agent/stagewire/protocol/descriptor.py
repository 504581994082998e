"""Where an engine finds a payload's buffers. It passes from rank to rank, inside a payload."""

from typing import Annotated

import msgspec

from stagewire.pool.layout import ALIGNMENT
from stagewire.units import round_up

SEAL_SIZE = 16

Address = Annotated[int, msgspec.Meta(ge=1)]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]


class Descriptor(msgspec.Struct, array_like=True, gc=False):
    engine: str  # its kind
    peer: Annotated[str, msgspec.Meta(pattern=r"^[-\w.:\[\]]{1,253}:\d{1,5}$")]  # and its name
    pod: str  # the sender's UID
    seal_at: Address
    seal: Annotated[bytes, msgspec.Meta(min_length=SEAL_SIZE, max_length=SEAL_SIZE)]
    # To be joined in this order, each aligned.
    spans: Annotated[list[tuple[Address, Size]], msgspec.Meta(min_length=1)]
    checksum: int | None = None  # of the spans

    @property
    def size(self) -> int:
        return sum(round_up(size, ALIGNMENT) for _, size in self.spans)
