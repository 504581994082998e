"""Values made from a fuzzer's bytes.

msgspec parses in C, where coverage is not seen, so raw bytes alone would seldom get past it. These
are well-formed for their types, and mostly from a few values, so that they refer to each other.
"""

import math
import uuid
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

from msgspec import inspect

T = TypeVar("T")

UIDS = [str(uuid.UUID(int=number)) for number in (1, 2)]
_NUMBERS = [
    *range(12),
    64,
    4096,
    69632,
    69633,
    1 << 18,
    1 << 20,
    1 << 40,
    1 << 61,
    (1 << 64) - 1,
    -1,
]
_SECONDS = [0.0, 0.001, 1.0, 400.0, 1e300, -1.0, math.inf, math.nan]
_TEXTS = ["a", "b", "k", "", *UIDS]
_TEXTS += ["uint8", "float32", "<f4", "O", "|V0", "1e999999999", "host:1", "x" * 2000]

_type_info = cache(inspect.type_info)


class Draws:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, count: int) -> bytes:
        self._at += count
        return self._data[self._at - count : self._at]

    def below(self, bound: int) -> int:
        return int.from_bytes(self.take(1 if bound <= 256 else 4)) % bound

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[self.below(len(choices))]

    def spoilt(self, data: bytes) -> bytes:
        """Mostly as it is; else with some of the fuzzer's own bytes in it, or in its place."""
        if (how := self.below(16)) < 14:
            return data
        at, own = self.below(len(data) + 1), self.take(self.below(64))
        return own if how == 15 else data[:at] + own + data[at + len(own) :]

    def of(self, kind: Any) -> Any:
        return self._make(_type_info(kind))

    def tree(self, depth: int = 0) -> Any:
        """Anything that msgpack can hold."""
        match self.below(8 if depth < 6 else 5):
            case 5 | 6:
                return [self.below(19), *(self.tree(depth + 1) for _ in range(self.below(5)))]
            case 7:
                return {self.one_of(_TEXTS): self.tree(depth + 1) for _ in range(self.below(3))}
        return self.of(self.one_of([int, float, str, bytes, list[int], None]))

    def _make(self, kind: inspect.Type) -> Any:
        match kind:
            case inspect.StructType():
                given = (f for f in kind.fields if f.required or self.below(2))
                return kind.cls(**{field.name: self._make(field.type) for field in given})
            case inspect.UnionType():
                return self._make(self.one_of(kind.types))
            case inspect.LiteralType():
                return self.one_of(kind.values)
            case inspect.ListType() | inspect.VarTupleType():
                return [self._make(kind.item_type) for _ in range(self.below(4))]
            case inspect.TupleType():
                return [self._make(each) for each in kind.item_types]
            case inspect.DictType():
                count = self.below(3)
                return {
                    self._make(kind.key_type): self._make(kind.value_type) for _ in range(count)
                }
            case inspect.BytesType():
                return bytes(self.one_of([0, 1, 16, 64]))
        scalars: dict[type, Sequence[object]] = {
            inspect.IntType: _NUMBERS,
            inspect.FloatType: _SECONDS,
            inspect.StrType: _TEXTS,
            inspect.BoolType: [False, True],
        }
        return self.one_of(scalars.get(type(kind), [None]))
