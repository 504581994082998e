"""Whether encoding or decoding is quick enough to do on an event loop."""

import contextlib
import sys
from fractions import Fraction
from typing import Any

import msgspec

from stagewire.codec import libraries
from stagewire.codec.decoding import header_of
from stagewire.codec.encoding import field_names
from stagewire.codec.format import PREFIX, Tag
from stagewire.codec.pages import Pages
from stagewire.units import KiB

_LIGHT_ITEMS, _LIGHT_BYTES = 256, 256 * KiB
_LIGHT_HEADER = 16 * KiB
_FIXED_SIZE = frozenset({type(None), bool, float})
_TAGS = {"torch": [Tag.TENSOR], "numpy": [Tag.ARRAY, Tag.SCALAR]}
# The bytes with which the encoder begins such a node: its length, its tag, and its extent's length.
_OPENINGS = {
    tag: msgspec.msgpack.encode((tag, (0, 0), "", ()))[:3]
    for tags in _TAGS.values()
    for tag in tags
}


def is_light(value: object) -> bool:
    """True if the value has at most 256 items and 256 KiB, all in host memory. Never raises."""
    pending, items, size = [value], 0, 0
    with contextlib.suppress(Exception):  # encoding the value will report what is wrong with it
        while pending and size <= _LIGHT_BYTES:
            item = pending.pop()
            if type(item) in _FIXED_SIZE:
                continue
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
    if isinstance(item, (str, bytes, bytearray)):
        return len(item)
    if isinstance(item, int):
        return item.bit_length() // 8
    if isinstance(item, (dict, list, tuple, Pages)):
        return None
    if libraries.is_tensor(item):
        return int(item.nbytes) if item.is_cpu else sys.maxsize
    if libraries.is_array(item) or isinstance(item, memoryview):
        return int(item.nbytes)
    if isinstance(item, Fraction) or field_names(item) is not None:
        return None
    return sys.getsizeof(item)


def _children(item: Any) -> Any:
    """What a container holds; for a dict, its keys."""
    if isinstance(item, (dict, list, tuple)):
        return item
    if isinstance(item, Pages):
        return item.layers
    if isinstance(item, Fraction):
        return item.as_integer_ratio()
    return [getattr(item, name) for name in field_names(item) or ()]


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
    """True if decoding the payload would have to import torch or numpy. Never raises."""
    if missing := _missing_tags():
        with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
            return _has_node(bytes(header_of(payload)), missing)
    return False


def may_need_import(payloads: bytes | bytearray) -> bool:
    """A quick look at several payloads that lie end to end. If it is False, none of them does."""
    return any(_OPENINGS[tag] in payloads for tag in _missing_tags())


def _missing_tags() -> list[Tag]:
    return [tag for name, tags in _TAGS.items() if not libraries.is_loaded(name) for tag in tags]


def _has_node(header: bytes, tags: list[Tag]) -> bool:
    if not any(_OPENINGS[tag] in header for tag in tags):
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
            case [Tag.LIST | Tag.TUPLE | Tag.DICT, *children]:
                pending += children
    return False
