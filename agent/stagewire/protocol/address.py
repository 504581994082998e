"""What a payload is sent to, and the header that travels beside it. Agents read both."""

from typing import Annotated, Literal

import msgspec

from stagewire.protocol import MAX_KEY_BYTES

REPLICA_EDGE = "~replica"  # in place of a stage's name: between the pods of one replica
MAX_READERS = 256
MAX_REPLICAS = 1000
MAX_NOTE = 1 << 20
MAX_PRIORITY = 1 << 31

Count = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Key = Annotated[str, msgspec.Meta(max_length=MAX_KEY_BYTES)]
Token = Annotated[int, msgspec.Meta(ge=0, lt=1 << 61)]
Uid = Annotated[str, msgspec.Meta(max_length=36)]
Priority = Annotated[int, msgspec.Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]

# put     A receiver asks for it by its address. It replaces an earlier one there.
# offer   It goes to whichever receiver asks for the oldest, or for this address.
# stream  A batch of chunks, which a receiver asks for by its address.
# reply   It goes to the Caller in its header, which need not ask.
# skip    A request's message with no value. It is in one of SKIP_QUEUES, which receivers ask for.
# Except for puts, payloads that share an address are a queue.
Kind = Literal["put", "offer", "stream", "reply", "skip"]


class Address(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True, gc=False):
    kind: Kind
    key: Key = ""
    request: Token = 0  # of the Caller's request that it is part of, as two can share a key
    # For a batch. The first has neither if its reader is to find it by the key alone.
    stream: Token = 0
    number: Count = 0  # or for an offer to all replicas, that of the one whose copy it is


SKIP_QUEUES = Address("skip", number=0), Address("skip", number=1)


class ReplyTo(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The Caller that awaits a request's replies."""

    pod: Uid
    caller: Token  # its presence lock

    @property
    def queue(self) -> Address:
        """What it asks for to receive the next reply to any of its requests."""
        return Address("reply", request=self.caller)


class BatchInfo(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A batch's place in its stream."""

    stream: Token
    number: Count
    writer: Token  # the presence lock of the wire that writes it
    last: bool


class Header(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True, gc=False):
    """What sets a payload apart from a plain `put` or `offer`, which has no header."""

    ttl: Seconds | None = None  # in place of the edge's
    batch: BatchInfo | None = None
    reply_to: ReplyTo | None = None
    deadline: float | None = None  # of its request, on the sending pod's monotonic clock
    note: Annotated[bytes, msgspec.Meta(max_length=MAX_NOTE)] = b""  # only programs read it
    readers: Annotated[int, msgspec.Meta(ge=1, le=MAX_REPLICAS)] = 1
    evictable: bool = False  # it is dropped if another payload needs its room
    yields_to_streams: bool = False  # it must leave room for streams, as their own batches do
    request: Token = 0  # for a skip or a framework's put, whose address cannot name its request
    is_empty: bool = False  # it only tells a Stage that there is no value, so `take` passes over it
    priority: Priority = 0  # a higher one gets room, and a receiver, first
    affinity: Token = 0  # offers that share one go to the same worker, while that has room
    revision: Key = ""  # only a receiver of this revision may claim it, while there is one
    all_replicas: bool = False  # its `readers` are the replicas of `revision`, each by its number
    is_for_join: bool = False  # its request's other offers should go to the same worker
    is_for_quorum: bool = False  # and that join may run on this one alone


def is_chunk(address: Address, header: Header | None) -> bool:
    """Whether it is a stream's batch, or one of the numbered puts by which a framework streams."""
    return bool(header and (header.batch or (header.yields_to_streams and address.kind == "put")))
