"""From a received value to the type that its receiver names.

msgspec converts and validates all that it can, in one call. The rest is taken apart here, and each
part goes to msgspec again: pydantic's models, mappings such as BatchEncoding, and unions that
msgspec has no rule for. So is a value that msgspec refuses, to find the exact place of the fault.

Tensors and arrays pass through as they are.
"""

from __future__ import annotations

import array
import contextlib
import inspect
import operator
import sys
from collections import UserList, UserString, abc, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from pathlib import PurePath
from typing import Annotated, Any, get_args, get_origin

import msgspec

from stagewire.codec import hints, libraries, models
from stagewire.codec.format import show_key, show_path
from stagewire.codec.hints import Field, fields_of
from stagewire.errors import UnsupportedValue

Converter = Callable[[Any], Any]

_COLLECTIONS = list, tuple, set, frozenset, deque
_WRAPPERS = {UserString: str, str: str, PurePath: str, bytes: bytes, float: float, int: int}
_by_msgspec = partial(msgspec.convert, builtin_types=(bytes, bytearray))  # text is no base64


class _Mismatch(Exception):
    def __init__(self, reason: str, *path: object) -> None:
        super().__init__(reason)
        self.path = list(path)


def converter(kind: Any, root: str = "value") -> Converter:
    """Raises TypeError if `kind` is no type. The function raises UnsupportedValue."""
    return partial(_convert_whole, _plan_for(kind), kind, root)


def convert(value: Any, type: Any) -> Any:
    """`value` as that type, validated, as `get` would give it. Raises UnsupportedValue."""
    return converter(type)(value)


def _convert_whole(plan: Converter, kind: Any, root: str, value: Any) -> Any:
    try:
        return _apply(plan, kind, value)
    except _Mismatch as error:
        place = show_path(root, error.path)
        raise UnsupportedValue(f"{place} {error} (the type named is {_name(kind)})") from None


def _convert(value: Any, kind: Any) -> Any:
    return _apply(_plan_for(kind), kind, value)


def _apply(plan: Converter, kind: Any, value: Any) -> Any:
    try:
        return plan(value)
    except _Mismatch:
        raise
    except models.Invalid as error:
        raise _Mismatch(str(error), *error.path) from None
    except Exception as error:  # noqa: BLE001  (from the type's own constructor or validator)
        raise _Mismatch(f"was refused by {_name(kind)}: {error}") from None


def _plan_for(kind: Any) -> Converter:
    try:
        return _remembered_plan(kind)
    except TypeError:  # it cannot be hashed, or else this raises too
        return _plan(kind)


def _plan(kind: Any) -> Converter:
    plain = hints.resolved(kind)
    if hints.suits_msgspec(kind):
        return partial(_at_once, kind, plain)
    if get_origin(plain) is Annotated and (checks := models.constraints_in(get_args(plain)[1:])):
        return partial(_checked_by_pydantic, plain, lru_cache(partial(_validator_for, checks)))
    if hints.is_for_pydantic(plain):
        fields = (fields_of(plain) or {}).items()
        rebuilt = [(name, f.kind) for name, f in fields if hints.is_rebuilt_for_pydantic(f.kind)]
        return partial(_model, models.Validator(plain), rebuilt)
    return partial(_take_apart, kind=plain, complaint="")


_remembered_plan = lru_cache(maxsize=1024)(_plan)


def _at_once(kind: Any, plain: Any, value: Any) -> Any:
    try:
        return _by_msgspec(value, kind)
    except msgspec.ValidationError as error:
        complaint = str(error)
    return _take_apart(value, plain, complaint)


def _child(step: object, value: Any, kind: Any) -> Any:
    try:
        return _convert(value, kind)
    except _Mismatch as error:
        error.path.insert(0, step)
        raise


def _take_apart(value: Any, kind: Any, complaint: str) -> Any:
    cls, arguments = get_origin(kind) or kind, get_args(kind)
    if cls is Any:
        return value
    if cls is Annotated:
        return _constrained(_convert(value, arguments[0]), arguments[1:])
    if cls in hints.UNIONS:
        return _one_of(value, arguments)
    if not isinstance(cls, type):  # a Literal
        if complaint or not any(value == getattr(each, "value", each) for each in arguments):
            raise _Mismatch(f"should be one of {list(arguments)}, and is {show_key(value)}")
        return next(each for each in arguments if value == getattr(each, "value", each))
    if (fields := fields_of(kind)) is not None:
        return _record(value, cls, fields)
    if issubclass(cls, Enum):
        return cls(value)
    if issubclass(cls, Mapping) and isinstance(value, Mapping):
        return _mapping(value, cls, arguments)
    if isinstance(value, _COLLECTIONS) and _is_collection(cls):
        return _collection(value, kind, arguments)
    if arguments and _is_collection(cls) and isinstance(value, cls):
        return _other_collection(value, kind)
    return _leaf(value, kind, complaint)


def _is_collection(cls: type) -> bool:
    is_abstract = cls.__module__ == "collections.abc" and issubclass(cls, abc.Iterable)
    return (is_abstract and not issubclass(cls, Mapping)) or issubclass(
        cls, (*_COLLECTIONS, UserList)
    )


def _leaf(value: Any, kind: Any, complaint: str) -> Any:
    cls = get_origin(kind) or kind
    if libraries.is_array(value) and isinstance(value, cls):
        return _with_dtype(value, get_args(kind))
    if isinstance(value, cls) and not (cls is int and type(value) is bool):
        return value
    if libraries.is_numpy_scalar(value) and not libraries.is_numpy_scalar(plain := value.item()):
        return _convert(plain, kind)
    if libraries.is_tensor(value) and cls is sys.modules["torch"].nn.Parameter:
        return cls(value, requires_grad=False)
    for base, sent in _WRAPPERS.items():
        is_subclass = issubclass(cls, base) and cls not in (sent, bool)
        if is_subclass and type(value) is sent:
            return cls(value)
    if not complaint and hints.suits_msgspec(cls):
        with contextlib.suppress(msgspec.ValidationError):
            return _by_msgspec(value, cls)
    reason = f"should be {_name(kind)}, and is {_name(type(value))}"
    raise _Mismatch(f"{reason}: {complaint}" if complaint.startswith("Invalid") else reason)


def _with_dtype(value: Any, arguments: tuple[Any, ...]) -> Any:
    """As NDArray[np.float32] names it."""
    named = next(iter(get_args(arguments[1])), Any) if len(arguments) == 2 else Any
    members = get_args(named) if get_origin(named) in hints.UNIONS else [named]
    scalars = tuple(get_origin(each) or each for each in members)
    is_named = all(isinstance(each, type) and each is not Any for each in scalars)
    if is_named and not issubclass(value.dtype.type, scalars):
        names = " or ".join(map(_name, scalars))
        raise _Mismatch(f"should be an array of {names}, and is one of {value.dtype}")
    return value


def _constrained(value: Any, metadata: tuple[Any, ...]) -> Any:
    for meta in (each for each in metadata if isinstance(each, msgspec.Meta)):
        try:
            _by_msgspec(value, Annotated[type(value), meta])
        except msgspec.ValidationError as error:
            raise _Mismatch(f"is out of bounds: {error}") from None
    return value


def _collection(value: Any, kind: Any, arguments: tuple[Any, ...]) -> Any:
    cls, kinds = get_origin(kind) or kind, [arguments[0] if arguments else Any] * len(value)
    if issubclass(cls, tuple) and hasattr(kind, "__args__") and ... not in arguments:
        kinds = list(arguments)
    if len(kinds) != len(value):
        raise _Mismatch(f"should have {len(kinds)} items, and has {len(value)}")
    items = [_child(at, *pair) for at, pair in enumerate(zip(value, kinds, strict=True))]
    if cls is deque:
        return deque(items, getattr(value, "maxlen", None))
    if cls.__module__ != "collections.abc":
        return cls(items)
    if issubclass(cls, abc.Set):
        return set(items)
    return tuple(items) if isinstance(value, tuple) and issubclass(tuple, cls) else items


def _other_collection(value: Any, kind: Any) -> Any:
    """Such as a range or an array, for a Sequence or an Iterable. Text is taken for a mistake."""
    if isinstance(value, (str, bytes, bytearray)):
        raise _Mismatch(f"should be {_name(kind)}, and is {_name(type(value))}")
    is_alike = isinstance(value, (range, array.array)) or libraries.is_array(value)
    items = list(islice(value, 1 if is_alike else None))
    found = [_child(at, item, get_args(kind)[0]) for at, item in enumerate(items)]
    return value if is_alike or all(map(operator.is_, found, items)) else found


def _mapping(value: Mapping[Any, Any], cls: Any, arguments: tuple[Any, ...]) -> Any:
    keys, items = (*arguments, Any, Any)[:2]
    found = {_child(key, key, keys): _child(key, item, items) for key, item in value.items()}
    if len(found) < len(value):
        raise _Mismatch(f"has keys that are the same as {_name(keys)}")
    if issubclass(cls, defaultdict):
        return cls(None, found)
    return found if inspect.isabstract(cls) else cls(found)


def _record(value: Any, cls: Any, fields: dict[str, Field]) -> Any:
    if type(value) is not dict and cls in type(value).__mro__:  # as a registered type comes
        return value
    if issubclass(cls, tuple) and isinstance(value, (list, tuple)) and len(value) <= len(fields):
        value = dict(zip(fields, value, strict=False))
    if not isinstance(value, dict):
        raise _Mismatch(f"should be {_name(cls)}, and is {_name(type(value))}")
    if config := getattr(cls, "__struct_config__", None):
        _check_struct(value, cls, config)
    if absent := [name for name, each in fields.items() if each.is_required and name not in value]:
        raise _Mismatch(f"lacks the field {absent[0]!r} of {_name(cls)}")
    found = {name: _child(name, value[name], fields[name].kind) for name in fields if name in value}
    record = cls(**{by: item for name, item in found.items() if (by := fields[name].argument)})
    for name in (name for name in found if not fields[name].argument):
        object.__setattr__(record, name, found[name])
    return record


def _check_struct(value: dict[Any, Any], cls: Any, config: Any) -> None:
    """A Struct is sent without its tag, but a dict may have one."""
    if config.tag_field and (tag := value.get(config.tag_field, config.tag)) != config.tag:
        raise _Mismatch(f"should be {config.tag!r}, and is {show_key(tag)}", config.tag_field)
    unknown = value.keys() - {*cls.__struct_fields__, config.tag_field}
    if config.forbid_unknown_fields and unknown:
        raise _Mismatch(f"is no field of {_name(cls)}", unknown.pop())


def _checked_by_pydantic(kind: Any, validator_for: Callable[[Any], Converter], value: Any) -> Any:
    found = _take_apart(value, kind, complaint="")
    return None if found is None else validator_for(type(found))(found)


def _validator_for(constraints: tuple[Any, ...], cls: Any) -> Converter:
    return models.Validator(Annotated[(cls, *constraints)])


def _model(validate: Converter, rebuilt: list[tuple[str, Any]], value: Any) -> Any:
    """pydantic validates it. The fields that it could not rebuild by itself are rebuilt first."""
    if rebuilt and isinstance(value, dict):
        value = dict(value)
        for name, kind in rebuilt:
            with contextlib.suppress(_Mismatch, KeyError):
                value[name] = _convert(value[name], kind)
    return validate(value)


def _one_of(value: Any, members: tuple[Any, ...]) -> Any:
    """A class's name is not sent, so of several records only the one with these fields will do."""
    fits, errors = [], []
    for member in members:
        try:
            fits.append((member, _convert(value, member)))
        except _Mismatch as error:
            if member is not type(None):
                errors.append(error)
    if not fits:
        deepest = max(errors, key=lambda error: len(error.path))
        if deepest.path or len(errors) == 1:
            raise deepest
        names = " or ".join(map(_name, members))
        raise _Mismatch(f"should be {names}, and is {_name(type(value))}")
    if len(fits) > 1 and isinstance(value, dict):
        fits = [fit for fit in fits if set(fields_of(fit[0]) or value) == set(value)] or fits
    rebuilt = [fit for fit in fits if len(fits) > 1 and hints.is_rebuilt(fit[0])]
    if len(rebuilt) > 1 and not (isinstance(value, _COLLECTIONS) and not value):
        names = " or ".join(_name(member) for member, _ in rebuilt)
        raise _Mismatch(f"could be {names}; tell them apart by a Literal field, or register_type")
    unchanged = [fit for fit in fits if type(fit[1]) is type(value)]
    return (rebuilt or unchanged or fits)[0][1]


def _name(kind: Any) -> str:
    if kind is type(None):
        return "None"
    return kind.__name__ if isinstance(kind, type) and not get_args(kind) else str(kind)
