"""What a pod says that it has of a request, when a Caller looks for one that may be lost."""

import msgspec

from stagewire.protocol.address import Count, Token

WHOLE = 1  # the share with which a request starts; `stage.branches` explains shares
MAX_LOCATED = 512  # requests that one search looks for


class Part(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A message of the request, a handler's input, or one end of one of its streams."""

    request: Token
    share: Count = 0
    reads: Token = 0  # these two are streams
    writes: Token = 0
    needs_other_end: bool = False  # that stream is certain to be unfinished


class _Branch(msgspec.Struct, gc=False):
    share: Count | None = WHOLE


class _Note(msgspec.Struct, gc=False):
    """The two fields of a `stage.notes.Note` that agents read."""

    branch: _Branch = msgspec.field(default_factory=_Branch)
    stream: Token = 0


_decode = msgspec.msgpack.Decoder(_Note).decode


def share_and_stream(note: bytes) -> tuple[int, int]:
    """A message's share, and the stream that it announces. Each is 0 if it has none."""
    try:
        found = _decode(note)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return 0, 0
    return found.branch.share or 0, found.stream
