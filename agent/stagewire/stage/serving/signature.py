"""The type that a handler names for its input, as `Request[Encoded]` or a list of those."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from stagewire.codec.hints import with_module

T = TypeVar("T")


class Typed(Generic[T]):
    """The base of Request, whose argument is the type of its payload."""


def payload_type(handler: Callable[[Any], Any]) -> Any:
    """Any if it names none. Raises TypeError if it seems to, and the name cannot be found."""
    try:
        first = next(iter(inspect.signature(handler).parameters.values())).annotation
    except (StopIteration, ValueError):  # it takes no argument, or is built in
        return Any
    namespace = _namespace(handler)
    try:
        holder = SimpleNamespace(__annotations__={"request": first})
        hint = get_type_hints(holder, namespace, include_extras=True)["request"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        if "Request[" not in str(first):
            return Any
        raise TypeError(
            f"the handler's annotation {first!r} cannot be read, as {error}; import or define the"
            " types that it names at the top of the handler's module"
        ) from None
    for each in (hint, *get_args(hint)[:1]):
        if isinstance(origin := get_origin(each), type) and issubclass(origin, Typed):
            return with_module(get_args(each)[0], namespace.get("__name__", ""))
    return Any


def _namespace(handler: Any) -> dict[str, Any]:
    """The names that its annotations can use."""
    function = inspect.unwrap(handler)
    if isinstance(function, partial):
        return _namespace(function.func)
    if not inspect.isroutine(function):
        return _namespace(type(function).__call__)
    return dict(getattr(function, "__globals__", {}))
