"""Objects that are sent as something plainer, and are rebuilt only if the receiver names them."""

from __future__ import annotations

import dataclasses
import sys
from collections import UserList, UserString
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from typing import Any

import msgspec

from stagewire.codec.extensions import registered_for

Reader = Callable[[Any], dict[Any, Any]]

_MOST_READERS = 1024
READERS: dict[type, Reader] = {}  # of the classes that have been met


def as_dict(value: Any) -> dict[Any, Any] | None:
    """The fields of a record, or the items of a mapping that is no dict. None for any other."""
    if (read := READERS.get(kind := type(value)) or _reader_for(kind)) is None:
        return None
    if len(READERS) < _MOST_READERS:
        READERS[kind] = read
    return read(value)


def _reader_for(kind: Any) -> Reader | None:
    if issubclass(kind, msgspec.Struct):
        return _struct_fields
    if dataclasses.is_dataclass(kind):
        return partial(_attributes, [field.name for field in dataclasses.fields(kind)])
    if issubclass(kind, Mapping):
        return lambda mapping: dict(mapping.items())
    if is_model(kind) and not kind.__pydantic_root_model__:
        return partial(_model_fields, frozenset(kind.model_fields))
    if hasattr(kind, "__attrs_attrs__"):
        return partial(_attributes, [field.name for field in kind.__attrs_attrs__])
    return None


def _attributes(names: Iterable[str], value: object) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _struct_fields(value: msgspec.Struct) -> dict[str, Any]:
    fields = _attributes(value.__struct_fields__, value)
    return {name: item for name, item in fields.items() if item is not msgspec.UNSET}


def _model_fields(names: frozenset[str], model: Any) -> dict[str, Any]:
    """Not its cached properties, which lie among them."""
    fields: dict[str, Any] = model.__dict__
    if not names.issuperset(fields):
        fields = {name: item for name, item in fields.items() if name in names}
    return fields | (model.__pydantic_extra__ or {})


def unwrapped(value: Any) -> Any:
    """What an enum or a like wrapper holds. Any other value is returned itself."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, (UserList, UserString)):
        return value.data
    if is_model(type(value)) and value.__pydantic_root_model__:
        return value.root
    is_url = type(value).__module__.startswith("pydantic") and hasattr(value, "unicode_string")
    return str(value) if is_url else value


def as_received(value: Any) -> Any:
    """Its top level, as a receiver that names no type gets it."""
    if isinstance(value, (dict, list, tuple, str, int, float)) or registered_for(type(value)):
        return value
    if (fields := as_dict(value)) is not None:
        return fields
    return value if (inner := unwrapped(value)) is value else as_received(inner)


def is_model(kind: Any) -> bool:
    """Whether it is one of pydantic's."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", ())
    return isinstance(kind, type) and issubclass(kind, base)
