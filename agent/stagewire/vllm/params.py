"""What prefill's reply tells decode, in `kv_transfer_params`. No I/O.

A request's KV cache is cut in two ways, and each piece is one put:

- Into chunks of blocks. Decode declines those that its prefix cache has, and the copies of one
  chunk overlap the transfer of another.
- Into shards of heads, so that each lies within one rank of prefill and one rank of decode. Ranks
  of decode that hold the same head each have a shard with it.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from stagewire.operations import WIRE_ID_PATTERN
from stagewire.units import KiB, MiB

FIELD = "stagewire"  # in kv_transfer_params
MAX_SHARDS = 64
MAX_CHUNKS = 256

_TYPICAL_CHUNKS = 32  # so decode is sent at most a 32nd of a prompt that it has already
_SMALLEST_CHUNK, _LARGEST_CHUNK = 256 * KiB, 32 * MiB  # of one shard, where a block allows

_Index = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Text = Annotated[str, Meta(max_length=400)]


class Chunk(NamedTuple):
    """A request's blocks from `start` to `end`, in one KV cache group."""

    group: _Index
    start: _Index
    end: _Index


class Params(msgspec.Struct, frozen=True, dict=True):
    """They pass through clients, so decode trusts nothing in them: see `key`."""

    sender: Annotated[str, Meta(pattern=WIRE_ID_PATTERN)]
    nonce: _Text
    prompt: _Text  # its digest
    identity: Annotated[dict[_Text, _Text], Meta(max_length=32)]
    shards: Annotated[int, Meta(ge=1, le=MAX_SHARDS)]
    chunks: Annotated[tuple[Chunk, ...], Meta(max_length=MAX_CHUNKS)]
    too_large: _Text = ""  # if so, this says by how much, and there are no chunks

    @classmethod
    def read(cls, kv_transfer_params: dict[str, Any]) -> Params:
        """Raises msgspec.DecodeError, also for text that is not Unicode."""
        return msgspec.json.decode(json.dumps(kv_transfer_params.get(FIELD), default=str), type=cls)

    def for_reply(self) -> dict[str, Any]:
        own = msgspec.to_builtins(self)
        return {"do_remote_prefill": True, "do_remote_decode": False, FIELD: own}

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:32]

    def key(self, chunk: int, shard: int) -> str:
        """It follows from every field, so params that were altered name nothing that was put."""
        return f"{self.id}/{chunk}/{shard}"

    def keys(self, chunks: Iterable[int]) -> list[str]:
        return [self.key(chunk, shard) for chunk in chunks for shard in range(self.shards)]


def plan_chunks(ranges: Sequence[range], block_bytes: int, cuts: Sequence[int]) -> list[Chunk]:
    """Divide each group's range of blocks. `block_bytes` is the most that one shard of one takes.

    A chunk also begins at each group's cut: the end of prefill's own prefix hit, which is likely to
    be the end of decode's.
    """
    blocks = sum(map(len, ranges))
    length = max(math.ceil(blocks / _TYPICAL_CHUNKS), math.ceil(_SMALLEST_CHUNK / block_bytes))
    length = min(length, _LARGEST_CHUNK // block_bytes)
    length = max(length, 1, math.ceil(blocks / max(1, MAX_CHUNKS - 2 * len(ranges))))
    return [
        Chunk(group, start, min(start + length, part.stop))
        for group, (whole, cut) in enumerate(zip(ranges, cuts, strict=True))
        for part in _split(whole, cut)
        for start in part[::length]
    ]


def _split(whole: range, cut: int) -> Iterator[range]:
    yield range(whole.start, min(cut, whole.stop))
    yield range(max(cut, whole.start), whole.stop)


def count_shards(heads: int, senders: int, receivers: Iterable[int]) -> int:
    """For a model with this many KV heads, and these tensor-parallel sizes."""
    return math.lcm(min(senders, heads), *receivers)


class Rank(NamedTuple):
    """A worker's place in its tensor-parallel group."""

    number: int
    size: int

    def shards(self, count: int) -> list[int]:
        """Those that it sends or receives. Of several ranks in one shard, the first sends it."""
        return [shard for shard in range(count) if shard * self.size // count == self.number]

    def heads(self, shard: int, count: int, held: int) -> slice:
        """Which of the heads that it holds of a layer are in one of its shards."""
        first = shard * self.size % count * held // count
        return slice(first, first + max(1, held * self.size // count))


class Geometry(msgspec.Struct, frozen=True):
    """The sizes of a worker's cache, which its scheduler does not otherwise know."""

    # For each group, and each of its tensors: its heads, and the bytes of one head of one block.
    groups: list[list[tuple[int, int]]]
    identity: dict[str, str]

    @property
    def heads(self) -> int:
        return max(heads for group in self.groups for heads, _ in group)

    def block_bytes(self, group: int, ranks: int, shards: int) -> int:
        """Of one shard of one block."""
        return sum(max(1, heads * ranks // shards) * size for heads, size in self.groups[group])

    def size_of(self, chunks: Iterable[Chunk], ranks: int, shards: int) -> int:
        return shards * sum(
            (chunk.end - chunk.start) * self.block_bytes(chunk.group, ranks, shards)
            for chunk in chunks
        )
