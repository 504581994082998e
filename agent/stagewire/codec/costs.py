"""Whether encoding or decoding is quick enough to do on an event loop."""

import contextlib
import sys
from collections import deque
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import msgspec

from stagewire.codec import libraries
from stagewire.codec.decoding import header_of
from stagewire.codec.extensions import REGISTERED, built_in_for, registered_for
from stagewire.codec.format import PREFIX, Tag
from stagewire.codec.pages import Pages
from stagewire.codec.records import as_received
from stagewire.units import KiB

_LIGHT_ITEMS, _LIGHT_BYTES = 256, 256 * KiB
_PLAIN = frozenset({str, int, bytes, dict, list, tuple})
_LIGHT_HEADER = 16 * KiB
_CONTAINERS = dict, list, tuple, set, frozenset, deque
_FIXED_SIZE = frozenset({type(None), bool, float})
_TAGS = {"torch": [Tag.TENSOR], "numpy": [Tag.ARRAY, Tag.SCALAR]}
# The bytes with which the encoder begins such a node: its length, its tag, and its extent's length.
_OPENINGS = {
    tag: msgspec.msgpack.encode((tag, (0, 0), "", ()))[:3]
    for tags in _TAGS.values()
    for tag in tags
}
_NAMED, _REGISTERED = (
    msgspec.msgpack.encode((tag, "", 0))[:2] for tag in (Tag.NAMED, Tag.REGISTERED)
)
_NAMED_FROM = {"torch": b"torch.", "numpy": b"numpy.", "PIL.Image": b"PIL."}  # by module


def is_light(value: object) -> bool:
    """True if the value has at most 256 items and 256 KiB, all in host memory. Never raises."""
    pending, items, size = [value], 0, 0
    with contextlib.suppress(Exception):  # encoding the value will report what is wrong with it
        while pending and size <= _LIGHT_BYTES:
            item = pending.pop()
            if type(item) in _FIXED_SIZE:
                continue
            item = item if type(item) in _PLAIN else as_received(item)
            if (leaf_size := _leaf_size(item)) is not None:
                size += leaf_size
                continue
            children = _children(item)
            if (items := items + len(children)) > _LIGHT_ITEMS:
                return False
            if isinstance(item, Pages):
                size += sum(_pages_size(item, layer) for layer in children)
            else:
                pending += (*item, *item.values()) if isinstance(item, dict) else children
        return size <= _LIGHT_BYTES
    return False


def _leaf_size(item: Any) -> int | None:
    """About how many bytes it takes. None if it holds other values."""
    if REGISTERED and registered_for(type(item)):  # the user's function may take any time
        return sys.maxsize
    if isinstance(item, (str, bytes, bytearray)):
        return len(item)
    if isinstance(item, int):
        return item.bit_length() // 8
    if isinstance(item, (*_CONTAINERS, Pages)):
        return None
    if libraries.is_tensor(item):
        return int(item.nbytes) if item.is_cpu else sys.maxsize
    if libraries.is_array(item) or isinstance(item, memoryview):
        return int(item.nbytes)
    if isinstance(item, (Fraction, SimpleNamespace)):
        return None
    if (extension := built_in_for(type(item))) and extension.name == "PIL.Image":
        return sys.maxsize  # which may still have to be read from its file
    return sys.getsizeof(item)


def _children(item: Any) -> Any:
    """What a container holds; for a dict, its keys."""
    if isinstance(item, _CONTAINERS):
        return item
    if isinstance(item, Pages):
        return item.layers
    if isinstance(item, Fraction):
        return item.as_integer_ratio()
    return vars(item).values()


def _pages_size(pages: Pages, layer: Any) -> int:
    if libraries.is_tensor(layer) and not layer.is_cpu:
        return sys.maxsize
    page_size = layer.nbytes // max(len(layer), 1)
    return len(pages.selection.indices) * max(int(page_size), 64)  # a tiny page costs a cache line


def is_light_payload(payload: memoryview) -> bool:
    """True if it has few items, and decoding them imports nothing. Never raises."""
    has_few = len(payload) <= _LIGHT_HEADER or PREFIX.unpack_from(payload)[0] <= _LIGHT_HEADER
    return has_few and not needs_import(payload)


def needs_import(payload: memoryview) -> bool:
    """True if decoding it may import a library, or call a user's function. Never raises."""
    with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
        header = bytes(header_of(payload))
        return _has_slow_name(header) or _has_node(header, _missing_tags())
    return False


def may_need_import(payloads: bytes | bytearray) -> bool:
    """A quick look at several payloads that lie end to end. If it is False, none of them does."""
    return _has_slow_name(payloads) or any(_OPENINGS[tag] in payloads for tag in _missing_tags())


def _has_slow_name(data: bytes | bytearray) -> bool:
    if REGISTERED and _REGISTERED in data:
        return True
    unloaded = (prefix for name, prefix in _NAMED_FROM.items() if not libraries.is_loaded(name))
    return _NAMED in data and any(prefix in data for prefix in unloaded)


def _missing_tags() -> list[Tag]:
    return [tag for name, tags in _TAGS.items() if not libraries.is_loaded(name) for tag in tags]


def _has_node(header: bytes, tags: list[Tag]) -> bool:
    if not (tags and any(_OPENINGS[tag] in header for tag in tags)):
        return False
    pending = [msgspec.msgpack.decode(header)]
    while pending:
        match pending.pop():
            case dict() as node:
                pending += node.values()
            case [Tag.REMOTE, _, bytes(inner)]:
                return _has_node(inner, tags)
            case [tag, [_, _], _, list()] if tag in tags:
                return True
            case [Tag.LIST | Tag.TUPLE | Tag.DICT | Tag.SET | Tag.FROZENSET | Tag.NAMED, *children]:
                pending += children
    return False
