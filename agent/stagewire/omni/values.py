"""vLLM-Omni's values as ours, and back, with the meaning that its own serializer gives them.

Tuples become lists, as there. That leaves tuples free to mark what must be rebuilt, which is only
ever an image or one of three named classes.
"""

from __future__ import annotations

import dataclasses
import enum
import importlib
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from stagewire.codec import libraries
from stagewire.codec.format import MAX_DEPTH, MAX_ITEMS
from stagewire.errors import UnsupportedValue

# By name, with each one's module. A subclass comes before its base.
_OUTPUTS = {
    "OmniRequestOutput": "vllm_omni.outputs",
    "RequestOutput": "vllm.outputs",
    "CompletionOutput": "vllm.outputs",
}
_IMAGE = "image"
_SCALARS = frozenset({type(None), bool, int, float})
_SCALAR_SIZE = 8


class Flattener:
    """Turns a value into the types that the codec sends, and estimates its size."""

    def __init__(self) -> None:
        self.size = 0  # roughly, what a serializer would make of it
        self._items = 0

    def flatten(self, value: Any, depth: int = 0) -> Any:
        self.size += _SCALAR_SIZE
        if type(value) in _SCALARS:
            return value
        if depth > MAX_DEPTH:
            raise UnsupportedValue(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        if isinstance(value, msgspec.Struct):
            return self.flatten(_set_fields(value), depth + 1)
        if isinstance(value, enum.Enum):
            return self.flatten(value.value, depth + 1)
        if isinstance(value, (str, bytes, bytearray)):
            self.size += len(value)
            return value
        if libraries.is_tensor(value) or libraries.is_array(value):
            self.size += value.nbytes
            return value
        is_mapping = type(value) is dict or isinstance(value, Mapping)
        self._items += len(value) if is_mapping or isinstance(value, (list, tuple)) else 0
        if self._items > MAX_ITEMS:
            raise UnsupportedValue(f"it has over {MAX_ITEMS:,} items; send long lists as arrays")
        if is_mapping:
            return {key: self.flatten(item, depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple, set, frozenset)):
            return [self.flatten(item, depth + 1) for item in value]
        if tagged := _tagged(value):
            return tagged[0], self.flatten(tagged[1], depth + 1)
        return value if (plain := _plain(value)) is None else self.flatten(plain, depth + 1)


def _tagged(value: Any) -> tuple[str, Any] | None:
    if isinstance(value, _loaded("PIL.Image", "Image")):
        return _IMAGE, [value.mode, value.size, value.tobytes(), value.getpalette()]
    for name, module in _OUTPUTS.items():
        if isinstance(value, _loaded(module, name)):
            return name, vars(value)  # with what was added after it was made
    return None


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    return None


def _set_fields(value: msgspec.Struct) -> dict[str, Any]:
    """Those that do not have their defaults. A chunk has dozens of fields, and sets a few."""
    names, defaults = value.__struct_encode_fields__, value.__struct_defaults__
    defaults = (msgspec.NODEFAULT,) * (len(names) - len(defaults)) + defaults
    fields = zip(names, msgspec.structs.astuple(value), defaults, strict=True)
    return {
        name: item
        for name, item, default in fields
        if item is not default and not _equals_default(item, default)
    }


def _equals_default(item: Any, default: Any) -> bool:
    if (factory := getattr(default, "factory", None)) in (list, dict, set):
        return type(item) is factory and not item
    comparable = type(item) is type(default) and isinstance(item, (int, float, str, bytes))
    return item is msgspec.UNSET or (comparable and item == default)


def _loaded(module: str, name: str) -> Any:
    """The class, for `isinstance`; or an empty tuple if its module is not loaded."""
    found = getattr(sys.modules.get(module), name, ())
    return found if isinstance(found, type) else ()


def rebuild(value: Any) -> Any:
    """Undo `flatten`. Tensors are moved to the host, where vLLM-Omni's callers expect them."""
    kind = type(value)
    if kind is dict:
        return {key: rebuild(item) for key, item in value.items()}
    if kind is list:
        return [item if type(item) in _SCALARS else rebuild(item) for item in value]
    if kind is tuple:
        return _untagged(value[0], rebuild(value[1]))
    return value.cpu() if libraries.is_tensor(value) else value


def _untagged(mark: str, content: Any) -> Any:
    if mark == _IMAGE:
        mode, size, pixels, palette = content
        image = importlib.import_module("PIL.Image").frombytes(mode, tuple(size), pixels)
        if palette:
            image.putpalette(palette)
        return image
    try:
        kind = getattr(importlib.import_module(_OUTPUTS[mark]), mark)
    except ImportError:  # it has been consumed, and its fields are better than nothing
        return content
    output = object.__new__(kind)
    vars(output).update(content)
    return output
