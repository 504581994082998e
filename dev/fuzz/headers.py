"""The target for payload headers, which may reach nothing but their own payload's bytes."""

import contextlib
import ctypes
import math
import sys
import zoneinfo
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import torch

from dev.fuzz.draws import Draws
from dev.fuzz.values import TYPES, VALUES, spoilt_value
from stagewire import codec
from stagewire.codec.format import PREFIX, Tag
from stagewire.errors import UnsupportedValue
from stagewire.pool.layout import ALIGNMENT
from stagewire.protocol.descriptor import Descriptor

_FENCE = b"\xee"  # lies all round the payload, and nowhere in it
_MARGIN = 1 << 15
_DTYPES = {
    Tag.TENSOR: [("uint8", 1), ("bfloat16", 2), ("float32", 4), ("complex64", 8)],
    Tag.ARRAY: [("|u1", 1), (">f4", 4), ("<U2", 8), ("|O", 8), ("(2,)i4", 8), ("S", 0)],
    Tag.SCALAR: [("<f8", 8), ("|S3", 3)],
}
_FORBIDDEN = ("import", "exec", "open", "os.", "subprocess.", "socket.", "ctypes.dlopen", "pickle.")
_deeds: list[str] | None = None  # while a header is being decoded
reached = Counter[str]()  # the types of the values that have been decoded


def payload_headers(data: bytes) -> None:
    global _deeds
    draws = Draws(data)
    payload = _payload(draws)
    _deeds = []
    try:
        with contextlib.suppress(UnsupportedValue):
            if found := codec.decode_remote(payload, Descriptor):
                value = codec.decode_apart(found[1], payload, None)
            else:
                value = codec.decode(payload, bool(draws.below(2)))
            content = b"".join(_contents(value))
            assert _FENCE not in content
            assert len(content) <= len(payload)
            reached[type(codec.convert(value, draws.one_of(TYPES))).__name__] += 1
        assert not _deeds, _deeds
    finally:
        _deeds = None


def _payload(draws: Draws) -> memoryview:
    array, other = _array(draws), _array(draws)
    remote = [Tag.REMOTE, draws.of(Descriptor), msgspec.msgpack.encode(array)]
    tree = draws.one_of([draws.tree(), array, [Tag.LIST, array, other], remote])
    tree, buffers = spoilt_value(draws) if draws.below(2) else (tree, b"")
    header = msgspec.msgpack.encode(tree)
    head = draws.spoilt(PREFIX.pack(len(header)) + header).replace(_FENCE, b"\xed")
    whole = head + bytes(-len(head) % ALIGNMENT) + buffers.replace(_FENCE, b"\xed")
    whole += bytes(draws.one_of([0, 64, 4096, 8192, 8192]))
    fence = _FENCE * _MARGIN
    return memoryview(bytearray(fence + whole + fence))[_MARGIN:-_MARGIN]


def _array(draws: Draws) -> list[Any]:
    """One whose parts agree, and then perhaps with one of them changed."""
    tag = draws.one_of([*_DTYPES])
    dtype, item_size = draws.one_of(_DTYPES[tag])
    shape = [draws.one_of([0, 1, 2, 16, 1024, 1 << 40]) for _ in range(draws.below(3))]
    offset = draws.one_of([0, 0, 64, 4096, 8128, 8192, -64])
    node = [tag, [offset, min(item_size * math.prod(shape), 1 << 63)], dtype, shape]
    if 1 <= (part := draws.below(8)) <= 3:
        node[part] = draws.one_of([draws.tree(), draws.of(list[int])])
    return node


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _contents(item)
    elif isinstance(value, bytes | bytearray | np.generic):
        yield value.tobytes() if isinstance(value, np.generic) else bytes(value)
    elif isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        if value.numel() < 1 << 16:
            value.to_dense()  # which reads wherever its indices point
    elif isinstance(value, np.ndarray) and value.dtype.kind == "T":
        value.tolist()
    elif isinstance(value, np.ndarray | torch.Tensor) and value.nbytes:
        reached[type(value).__name__] += 1
        start = value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()
        yield ctypes.string_at(start, value.nbytes)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    is_time_zone = event == "open" and str(arguments[0]).startswith(zoneinfo.TZPATH)
    if _deeds is not None and event.startswith(_FORBIDDEN) and not is_time_zone:
        _deeds.append(f"{event} {arguments!r:.80}")


# What the codec loads on first meeting these is its own, and no header's doing.
for _first in (np.zeros(1, [("a", "<f4")]), torch.zeros(1), *VALUES):
    for _kind in TYPES:
        with contextlib.suppress(UnsupportedValue):
            codec.convert(codec.snapshot(_first), _kind)
sys.addaudithook(_audit)
