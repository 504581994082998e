"""Checking what callers pass."""

from __future__ import annotations

import math

from stagewire.errors import UnknownEdge, UnsupportedValue
from stagewire.protocol import MAX_KEY_BYTES
from stagewire.protocol.keys import MARK

DEFAULT_TIMEOUT = 30.0


def seconds(timeout: float | None) -> float:
    if timeout is DEFAULT_TIMEOUT:
        return timeout
    value = math.inf if timeout is None else float(timeout)
    if math.isnan(value):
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
        if isinstance(key, str) and len(key.encode()) <= MAX_KEY_BYTES and MARK not in key:
            return str.__str__(key)
    except UnicodeEncodeError:
        pass
    raise UnsupportedValue(f"a key is a str of at most {MAX_KEY_BYTES} UTF-8 bytes, without U+FFFF")
