"""Types that travel by name, as a simpler value: ours, and those that users register.

A name selects a function from a table. It is never imported, so a payload can build no other type.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from stagewire.codec import libraries

T = TypeVar("T")

_LONGEST_NAME = 128
_HAVE_TAGS = object, type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict
_HAVE_TAGS_IN_LIBRARIES = ("torch", "Tensor"), ("numpy", "ndarray")
_LIBRARIES = {"torch": libraries.torch, "numpy": libraries.numpy, "PIL": libraries.pil}


class Extension(NamedTuple):
    name: str  # ours begin with their library's, unless that is the standard one
    kind: type | None  # None if the value decides, as for a sparse tensor
    encode: Callable[[Any], Any]  # ours raise TypeError for a value that would not come back
    decode: Callable[[Any], Any]


REGISTERED: dict[str, Extension] = {}
_BY_CLASS: dict[type, Extension] = {}  # of a class with several names, the latest


def register_type(
    cls: type[T], name: str, encode: Callable[[T], Any], decode: Callable[[Any], T]
) -> None:
    """Send instances of `cls` as `encode(instance)`, and rebuild them with `decode`.

    Call it at both ends, with the same `name`. `encode` may return any value that can be sent,
    and its tensors are not copied. `decode` gets what a peer has sent, so it must not unpickle.
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise TypeError("register_type takes a class, its name, and two functions: encode, decode")
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ValueError(f"a type's name is 1 to {_LONGEST_NAME} characters, not {name!r:.200}")
    if cls in _HAVE_TAGS or _identity(cls) in _HAVE_TAGS_IN_LIBRARIES:
        raise ValueError(f"{cls.__name__} is sent as it is; register a class of your own")
    if (other := REGISTERED.get(name)) and other.kind and _identity(other.kind) != _identity(cls):
        raise ValueError(f"the name {name!r} is registered for {other.kind.__qualname__} already")
    REGISTERED[name] = _BY_CLASS[cls] = Extension(str.__str__(name), cls, encode, decode)


def registered_for(kind: type) -> Extension | None:
    return next(filter(None, map(_BY_CLASS.get, kind.__mro__)), None)


def built_in_for(kind: type) -> Extension | None:
    for base in kind.__mro__:
        for each in _table(base.__module__):
            if each.kind is base:
                return each
    return None


def built_in_named(name: str) -> Extension | None:
    return next((each for each in _table(name) if each.name == name), None)


def _table(dotted_name: str) -> tuple[Extension, ...]:
    library = _LIBRARIES.get(dotted_name.partition(".")[0], libraries.standard)
    return tuple(library().EXTENSIONS)


def _identity(cls: type) -> tuple[str, str]:
    """The same for a class that is defined again, as in a notebook."""
    return cls.__module__, cls.__qualname__
