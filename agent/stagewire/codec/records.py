"""Objects that are sent as something plainer, and are rebuilt only if the receiver names them."""

from __future__ import annotations

import dataclasses
import sys
from collections import UserList, UserString
from collections.abc import Mapping
from enum import Enum
from typing import Any

import msgspec

from stagewire.codec.extensions import registered_for


def as_dict(value: Any) -> dict[Any, Any] | None:
    """The fields of a record, or the items of a mapping that is no dict. None for any other."""
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        fields = {name: getattr(value, name) for name in value.__struct_fields__}
        return {name: item for name, item in fields.items() if item is not msgspec.UNSET}
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if isinstance(value, Mapping):
        return dict(value.items())
    if is_model(kind) and not value.__pydantic_root_model__:
        fields = {name: item for name, item in vars(value).items() if name in kind.model_fields}
        return fields | (value.model_extra or {})
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in kind.__attrs_attrs__}
    return None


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
