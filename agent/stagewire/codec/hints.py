"""Reading the types that receivers name."""

from __future__ import annotations

import dataclasses
import operator
import sys
import types
import typing
from collections import abc
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, ForwardRef, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec

from stagewire.codec.models import constraints_in, is_model, is_pydantic_type, validates_itself

UNIONS = Union, types.UnionType
_MSGSPEC_GENERICS = {list, tuple, set, frozenset, dict, abc.Sequence, abc.Mapping, abc.Set}
_QUALIFIERS = {"Final", "Required", "NotRequired", "ReadOnly"}


class Field(NamedTuple):
    kind: Any
    is_required: bool
    argument: str | None  # its name for the constructor; None if it is set afterwards


def resolved(kind: Any) -> Any:
    """What an alias, a NewType or a TypeVar stands for."""
    if is_pydantic_type(kind):
        return Any if getattr(kind, "__name__", "") == "Json" else kind  # which is sent parsed
    if isinstance(kind, ForwardRef) and (module := kind.__forward_module__):
        return resolved(_named_in(module, kind.__forward_arg__))
    if _is_literal_string(kind):
        return str
    if isinstance(kind, TypeVar):
        return resolved(kind.__bound__ or Any)
    origin = get_origin(kind)
    if getattr(origin, "_name", "") in _QUALIFIERS:
        return resolved(get_args(kind)[0])
    if type(origin or kind).__name__ == "TypeAliasType":
        alias = origin or kind
        value = with_module(alias.__value__, alias.__module__)
        return resolved(_filled(value, alias.__type_params__, get_args(kind)))
    if isinstance(kind, typing.NewType):
        return resolved(kind.__supertype__)
    if type(kind).__name__ == "tensortype":  # as libraries use torch.FloatTensor for any tensor
        return sys.modules["torch"].Tensor
    return type(None) if kind is None else kind


def with_module(kind: Any, module: str) -> Any:
    """Notes where to look up the names that are left in it as text, as in a recursive alias."""
    if isinstance(kind, (str, ForwardRef)):
        return ForwardRef(kind if isinstance(kind, str) else kind.__forward_arg__, module=module)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (None, typing.Literal, abc.Callable):
        return kind
    count = 1 if origin is typing.Annotated else len(arguments)
    noted = (*(with_module(each, module) for each in arguments[:count]), *arguments[count:])
    if all(map(operator.is_, noted, arguments)):
        return kind
    return (Union if origin in UNIONS else origin)[noted if noted[1:] else noted[0]]


def fields_of(kind: Any) -> dict[str, Field] | None:
    """None unless it is a record. Raises TypeError if its annotations cannot be read."""
    cls = get_origin(kind) or kind
    if not isinstance(cls, type) or (fields := _declared_fields(cls)) is None:
        return None
    if cls is kind:
        return fields
    parameters, arguments = getattr(cls, "__parameters__", ()), get_args(kind)
    return {k: v._replace(kind=_filled(v.kind, parameters, arguments)) for k, v in fields.items()}


def is_for_pydantic(kind: Any) -> bool:
    return validates_itself(get_origin(kind) or kind) or is_pydantic_type(kind)


def is_rebuilt(kind: Any) -> bool:
    """Whether it holds a type that arrives as something plainer."""
    return any(_arrives_plainer(resolved(each)) for each in _types_in(kind))


def is_rebuilt_for_pydantic(kind: Any) -> bool:
    """The same for a model's field, whose annotation only pydantic may be able to read."""
    try:
        return is_rebuilt(kind)
    except TypeError:
        return False


def suits_msgspec(kind: Any) -> bool:
    """Whether msgspec can convert to it, and gives the right value whenever it gives one."""
    if not all(map(_is_right_by_msgspec, _types_in(kind))):
        return False
    try:
        msgspec.msgpack.Decoder(kind)
    except (TypeError, NameError):
        return False
    return True


def _types_in(kind: Any) -> Iterator[Any]:
    """Itself and its parts, as they are written. Raises TypeError if one of those is no type."""
    seen, pending = list[Any](), [kind]
    while pending:
        if (written := pending.pop()) in seen:
            continue
        seen.append(written)
        yield written
        if is_for_pydantic(each := resolved(written)):
            continue
        origin, arguments = get_origin(each), get_args(each)
        if not (origin or each is Any or isinstance(each, type)):
            raise TypeError(f"{each!r:.80} is not a type")
        if origin is typing.Annotated:
            pending.append(arguments[0])
        elif origin not in (typing.Literal, abc.Callable):
            pending += (argument for argument in arguments if argument not in (..., ()))
            pending += (field.kind for field in (fields_of(each) or {}).values())


def _arrives_plainer(kind: Any) -> bool:
    cls = get_origin(kind) or kind
    if not isinstance(cls, type) or cls is dict or cls.__module__ == "collections.abc":
        return False
    return issubclass(cls, (Enum, Mapping)) or fields_of(cls) is not None


def _is_right_by_msgspec(written: Any) -> bool:
    cls = get_origin(kind := resolved(written)) or kind
    is_unread = isinstance(written, ForwardRef) or _is_literal_string(written)
    if is_unread or is_pydantic_type(written) or is_for_pydantic(kind):
        return False
    if cls is typing.Annotated:
        return not constraints_in(get_args(kind)[1:])
    if cls in (*UNIONS, typing.Literal, Any) or cls in _MSGSPEC_GENERICS:
        return True
    if _is_model_output(cls):
        return False
    if isinstance(cls, type) and issubclass(cls, msgspec.Struct):
        is_renamed = cls.__struct_fields__ != cls.__struct_encode_fields__
        return not (is_renamed or cls.__struct_config__.array_like)
    return cls is kind or fields_of(cls) is not None


@lru_cache(maxsize=1024)
def _declared_fields(cls: Any) -> dict[str, Field] | None:
    if is_model(cls):
        declared = cls.model_fields.items()
        return {name: Field(each.annotation, each.is_required(), name) for name, each in declared}
    found: list[tuple[str, bool, str | None]]
    if issubclass(cls, msgspec.Struct):
        required = len(cls.__struct_fields__) - len(cls.__struct_defaults__)
        defaults = (msgspec.NODEFAULT,) * required + cls.__struct_defaults__
        pairs = zip(cls.__struct_fields__, defaults, strict=True)
        found = [(name, default is msgspec.NODEFAULT, name) for name, default in pairs]
    elif dataclasses.is_dataclass(cls):
        found = [
            (
                each.name,
                each.init and each.default is each.default_factory is dataclasses.MISSING,
                each.name if each.init else None,
            )
            for each in dataclasses.fields(cls)
        ]
    elif hasattr(cls, "__attrs_attrs__"):
        found = [
            (
                each.name,
                each.init and repr(each.default) == "NOTHING",
                each.alias if each.init else None,
            )
            for each in cls.__attrs_attrs__
        ]
    elif hasattr(cls, "__required_keys__"):
        found = [(name, name in cls.__required_keys__, name) for name in cls.__annotations__]
    elif issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        found = [(name, name not in cls._field_defaults, name) for name in cls._fields]
    else:
        return None
    hints = _hints(cls)
    return {name: Field(hints.get(name, Any), needed, by) for name, needed, by in found}


def _is_literal_string(kind: Any) -> bool:
    return getattr(kind, "_name", "") == "LiteralString"  # which Python 3.10's typing lacks


def _is_model_output(cls: Any) -> bool:
    """A dataclass that is a mapping too, as transformers and diffusers return."""
    return isinstance(cls, type) and issubclass(cls, Mapping) and dataclasses.is_dataclass(cls)


def _hints(cls: type) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except NameError as error:
        if _is_model_output(cls):  # which may name types that its library has not imported
            return {}
        raise TypeError(
            f"the annotations of {cls.__qualname__} cannot be read, as {error}; define or import"
            " that at the top of its module"
        ) from None
    return {name: with_module(kind, cls.__module__) for name, kind in hints.items()}


@lru_cache(maxsize=1024)
def _named_in(module: str, name: str) -> Any:
    holder = types.SimpleNamespace(__annotations__={name: name})
    try:
        hints = typing.get_type_hints(holder, vars(sys.modules[module]), include_extras=True)
    except (KeyError, NameError):
        raise TypeError(f"the type {name!r} is not at the top of module {module}") from None
    return with_module(hints[name], module)


def _filled(kind: Any, parameters: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    """With the arguments of a generic class in place of its TypeVars."""
    given = dict(zip(parameters, arguments, strict=False))
    if isinstance(kind, TypeVar):
        return given.get(kind, kind)
    own = getattr(kind, "__parameters__", ()) if get_origin(kind) else ()
    return kind[tuple(given.get(each, each) for each in own)] if own and given else kind
