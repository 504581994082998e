"""Checking what callers pass, and naming their calls in errors."""

from __future__ import annotations

import math

from stagewire.errors import StagewireError, Timeout, UnknownEdge, UnsupportedValue
from stagewire.protocol import MAX_KEY_BYTES
from stagewire.protocol.notices import MAX_REASON

DEFAULT_TIMEOUT = 30.0


def seconds(timeout: float | None) -> float:
    value = math.inf if timeout is None else float(timeout)
    if value != value:
        raise ValueError("the timeout is not a number")
    return value


def stage_name(name: object) -> str:
    """A plain str, also from a subclass such as numpy's or an enum's."""
    if isinstance(name, str) and len(name) <= MAX_KEY_BYTES and name.isascii():
        return str.__str__(name)
    raise UnknownEdge("there is no such edge: give the stage's name, as the manifest spells it")


def user_key(key: object) -> str:
    if type(key) is str and len(key) <= MAX_KEY_BYTES and key.isascii():
        return key
    try:
        if isinstance(key, str) and len(key.encode()) <= MAX_KEY_BYTES:
            return str.__str__(key)
    except UnicodeEncodeError:
        pass
    raise UnsupportedValue(f"a key is a str of at most {MAX_KEY_BYTES} UTF-8 bytes")


def context_of(verb: str, key: object, sender: object, receiver: object) -> str:
    """How errors name this call."""
    what = verb if verb in ("take", "empty") else f"{verb} {key!r:.200}"
    return f"{what} on edge {sender!s:.80} -> {receiver!s:.80}"


def named(context: str, error: StagewireError, stage: str = "") -> StagewireError:
    """The error to raise in its place. It lets go of its frames, which may refer to a payload.

    `stage` is the one that a Timeout has waited for.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None
    renamed = type(error)(f"{context}: {error}")
    return renamed.at(stage) if isinstance(renamed, Timeout) else renamed


def brief(reason: object, limit: int = MAX_REASON) -> str:
    """Any text or exception, in a form that can be sent."""
    text = (
        f"{type(reason).__name__}: {reason}" if isinstance(reason, BaseException) else str(reason)
    )
    return text[:limit].encode(errors="replace").decode().removesuffix(": ")
