"""Objects that are sent as something plainer, and are rebuilt only if the receiver names them."""

from __future__ import annotations

import dataclasses
from collections import UserList, UserString, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from typing import Any

import msgspec
from msgspec import UNSET

from stagewire.codec import libraries, models
from stagewire.codec.extensions import registered_for
from stagewire.codec.models import is_model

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
        return partial(_attributes, kind.__struct_fields__)
    if dataclasses.is_dataclass(kind):
        return _for_validation(
            kind, partial(_attributes, [field.name for field in dataclasses.fields(kind)])
        )
    if issubclass(kind, Mapping):
        return lambda mapping: dict(mapping.items())
    if is_model(kind) and not kind.__pydantic_root_model__:
        return _for_validation(kind, partial(_model_fields, frozenset(kind.model_fields)))
    if hasattr(kind, "__attrs_attrs__"):
        return partial(_attributes, [field.name for field in kind.__attrs_attrs__])
    return None


def _attributes(names: Iterable[str], value: object) -> dict[str, Any]:
    """Those that are set."""
    return {name: item for name in names if (item := getattr(value, name, UNSET)) is not UNSET}


def _model_fields(names: frozenset[str], model: Any) -> dict[str, Any]:
    """Not its cached properties, which lie among them."""
    fields: dict[str, Any] = model.__dict__
    if not names.issuperset(fields):
        fields = {name: item for name, item in fields.items() if name in names}
    return fields | (model.__pydantic_extra__ or {})


def _for_validation(kind: Any, read: Reader) -> Reader:
    may_parse = models.validates_itself(kind) and models.parsed_fields(kind).validators
    return partial(_fields_for_validation, read) if may_parse else read


def _fields_for_validation(read: Reader, model: Any) -> dict[str, Any]:
    return {name: _field_for_validation(model, name, item) for name, item in read(model).items()}


def _field_for_validation(model: Any, name: str, value: Any) -> Any:
    """Tensors are left as they are, whatever their field's serializer would make of them."""
    parsed = models.parsed_fields(type(model))
    is_plain = name not in parsed.validators or _holds_tensor_or_array(value)
    return value if is_plain else parsed.to_send(model, name, value)


def _holds_tensor_or_array(value: object) -> bool:
    pending, seen = [value], dict[int, object]()
    while pending:
        if libraries.is_tensor(item := pending.pop()) or libraries.is_array(item):
            return True
        if id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, (list, tuple, deque)):
                pending += item
            elif not isinstance(item, (str, bytes, int, float)):
                pending += (as_dict(item) or {}).values()
    return False


def unwrapped(value: Any) -> Any:
    """What an enum or a like wrapper holds. Any other value is returned itself."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, (UserList, UserString)):
        return value.data
    if is_model(kind := value.__class__) and kind.__pydantic_root_model__:
        return _field_for_validation(value, "root", value.root)
    is_url = type(value).__module__.startswith("pydantic") and hasattr(value, "unicode_string")
    return str(value) if is_url else value


def as_received(value: Any) -> Any:
    """Its top level, as a receiver that names no type gets it."""
    if isinstance(value, (dict, list, tuple, str, int, float)) or registered_for(type(value)):
        return value
    if (fields := as_dict(value)) is not None:
        return fields
    return value if (inner := unwrapped(value)) is value else as_received(inner)
