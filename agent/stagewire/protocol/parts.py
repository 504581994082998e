"""What a pod says that it has of a request, when a Caller looks for one that is lost or late."""

import msgspec

from stagewire.protocol.address import Address, Count, Header, Key, Token
from stagewire.protocol.lineage import Cutoff, share_of_copy

WHOLE = 1  # the share with which a request starts; `stage.branches` explains shares
MAX_LOCATED = 512  # requests that one search looks for


class Part(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A message of the request, a handler's input, or one end of one of its streams."""

    request: Token
    share: Count = 0
    reads: Token = 0  # these two are streams
    writes: Token = 0
    needs_other_end: bool = False  # that stream is certain to be unfinished


class Place(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A stage that has the request, or that it waits for."""

    request: Token
    stage: Key
    replica: Count | None = None  # if it was sent to all
    is_claimed: bool = True


class _Copy(msgspec.Struct, gc=False):
    split: Count


class _Branch(msgspec.Struct, gc=False):
    share: Count | None = WHOLE
    lineage: tuple[Count, ...] = ()
    copy: _Copy | None = None
    cutoffs: tuple[Cutoff, ...] = ()


class _Note(msgspec.Struct, gc=False):
    """The fields of a `stage.notes.Note` that agents read."""

    branch: _Branch = msgspec.field(default_factory=_Branch)
    stream: Token = 0


_decode = msgspec.msgpack.Decoder(_Note).decode


def share_and_stream(address: Address, header: Header) -> tuple[int, int]:
    """A message's share, and the stream that it announces. Each is 0 if it has none."""
    note = _read(header)
    share = note.branch.share or 0
    if header.all_replicas:
        share = share_of_copy(share, header.readers, address.number)
    return share, note.stream


def is_covered(cutoff: Cutoff, address: Address, header: Header) -> bool:
    """Whether a message is work that is too late for that join."""
    branch = _read(header).branch
    own = [branch.copy.split + address.number] if header.all_replicas and branch.copy else []
    return cutoff.covers([*branch.lineage, *own], branch.cutoffs)


def _read(header: Header) -> _Note:
    try:
        return _decode(header.note)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _Note(_Branch(share=0))
