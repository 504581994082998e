"""Well-formed headers of every named type, to be spoilt, and types to convert the results to."""

import array
import dataclasses
import datetime as dt
import enum
import ipaddress
import pathlib
import types
import uuid
import warnings
import zoneinfo
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pydantic
import torch
from PIL import Image

from dev.fuzz.draws import Draws
from stagewire import codec

warnings.filterwarnings("ignore", module="stagewire.codec")  # torch's and numpy's, on odd values


class _Colour(enum.Enum):
    RED = (1, 2)


@dataclasses.dataclass
class _Record:
    name: str | pathlib.Path
    rows: dict[_Colour, list[torch.Tensor | Image.Image]]


class _Model(pydantic.BaseModel, arbitrary_types_allowed=True):
    record: _Record
    when: dt.datetime
    data: pydantic.Base64Bytes = b"a"


_RECORD = _Record("a", {_Colour.RED: [torch.zeros(2), Image.new("P", (2, 3))]})
_NOW = dt.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo"))
VALUES = [
    *(_RECORD, _Model(record=_RECORD, when=_NOW), _NOW.timetz(), _NOW.date(), _NOW.tzinfo, dt.UTC),
    *({1, frozenset("a")}, uuid.UUID(int=1), pathlib.Path("a"), ipaddress.ip_network("::/8")),
    *(deque([1], 2), array.array("h", [1]), range(3), slice(1), types.SimpleNamespace(a=1)),
    *(torch.int8, torch.device("cpu"), torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()),
    np.float32,
    *(np.dtype([("a", "i4")]), np.array([["a", None]], np.dtypes.StringDType(na_object=None))),
]
TYPES: list[Any] = [Any, _Record, _Model, _Record | _Model | None, set[int], deque[dt.date]]
TYPES += [Sequence[int], pydantic.JsonValue, list[pydantic.PositiveInt]]
_ENCODED: list[codec.Encoded[None]] = [codec.encode(value) for value in VALUES]
_TREES = [msgspec.msgpack.decode(each.header) for each in _ENCODED]


def spoilt_value(draws: Draws) -> tuple[Any, bytes]:
    """A header's tree, perhaps with one node replaced, and the buffers of the original."""
    index = draws.below(len(VALUES))
    encoded = _ENCODED[index]
    buffers = sum(-(-buffer.size // 64) * 64 for _, buffer in encoded.copies)
    return _spoilt(draws, _TREES[index]), bytes(encoded.snapshot()[encoded.size - buffers :])


def _spoilt(draws: Draws, node: Any) -> Any:
    if not (isinstance(node, list | dict) and node) or not draws.below(6):
        return draws.one_of([node, draws.tree(), draws.one_of(_TREES)])
    copy = node.copy()
    step = draws.one_of([*node] if isinstance(node, dict) else range(len(node)))
    copy[step] = _spoilt(draws, node[step])
    return copy
