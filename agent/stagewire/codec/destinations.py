"""`into`: the tensors, arrays and `Pages` that a receiver asks to have filled.

1. `parse` checks `into` by itself, and turns each place in it into a `Destination`.
2. `match` checks those against a header, and lists the copies to make.
3. The decoder builds the rest of the value.
4. `write` makes the copies. Nothing before it changes a destination.

`filling` takes the same steps early, for the part of a payload that has arrived.
"""

from __future__ import annotations

import itertools
import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stagewire.codec import libraries
from stagewire.codec.buffers import Layout
from stagewire.codec.format import ARRAY_TAGS, MAX_DEPTH, MAX_ITEMS, Tag, show_key, show_path
from stagewire.codec.pages import Pages, Selection
from stagewire.errors import UnsupportedValue

Path = tuple[Any, ...]

UNKNOWN = object()  # a key whose bytes are in a buffer that has not been read yet


@dataclass(slots=True)
class Destination:
    """One tensor or array to fill: the selected pages of it, or else the whole."""

    path: Path
    array: Any
    layout: Layout
    selection: Selection | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the sender's tensor must have."""
        if self.selection is None:
            return self.layout.shape
        return len(self.selection.indices), *self.layout.shape[1:]

    @property
    def size(self) -> int:
        return self.layout.itemsize * math.prod(self.shape)

    @property
    def is_written(self) -> bool:
        return self.size > 0 and (self.selection is None or len(self.selection.kept) > 0)

    @property
    def parts(self) -> int:
        """Those that can be written apart: its pages, or else the whole."""
        return len(self.selection.indices) if self.selection else 1

    def some(self, source: Any, first: int, end: int) -> tuple[Destination, Any] | None:
        """The copy that writes parts `first` to `end` of `source`, if there are any."""
        if first >= end:
            return None
        if self.selection is None or end - first == self.parts:
            return self, source
        pages, size = Selection(self.selection.indices[first:end]), self.size // self.parts
        some = Destination(self.path, self.array, self.layout, pages)
        return some, source[first * size : end * size]


class _PagesPlace(NamedTuple):
    pages: Pages
    layers: Destination | list[Destination]


@dataclass(slots=True)
class Built:
    """Stands in a header's tree for a part of the value that the decoder need not build."""

    value: Any


def parse(into: object) -> Any:
    """`into` with a `Destination` for each array. Raises UnsupportedValue if no value could fit."""
    return _parsed(into)[0]


def all_in(into: object) -> list[Destination]:
    """The same, as a list."""
    return _parsed(into)[1]


def _parsed(into: object) -> tuple[Any, list[Destination]]:
    parser = _Parser()
    places = parser.place(into, ())
    _check_disjoint([each for each in parser.destinations if each.is_written])
    return places, parser.destinations


def match(
    places: Any, tree: Any, build: Callable[[Any], Any]
) -> tuple[Any, list[tuple[Destination, Any]]]:
    """Check what `parse` returned against a header's tree. Raises UnsupportedValue if they differ.

    Returns the tree with a `Built` at each place, and each destination with its buffer's extent.
    `build` turns a node into its value, for keys and dtypes. A malformed tree raises the same
    built-in errors as it does in the decoder.
    """
    matcher = _Matcher(build)
    return matcher.node(places, tree, ()), matcher.extents


def write(copies: Iterable[tuple[Destination, Any]]) -> None:
    """Copy each source to its destination, and wait until the devices have finished."""
    devices = set()
    try:
        for each, source in copies:
            if each.is_written:
                devices.add(each.layout.device)
                libraries.pages_for(each.array).fill(each.array, each.selection, source)
    finally:
        for device in devices - {"cpu"}:
            libraries.torch_pages().synchronize(device)


class _Parser:
    def __init__(self) -> None:
        self.destinations: list[Destination] = []
        self._items = 0

    def place(self, given: object, path: Path) -> Any:
        self._items += 1
        if len(path) > MAX_DEPTH or self._items > MAX_ITEMS:
            raise _refusal(path, "is deeper or larger than any value, or contains itself")
        if given is None:
            return None
        if isinstance(given, dict):
            return {key: self.place(item, (*path, key)) for key, item in given.items()}
        if isinstance(given, (list, tuple)):
            return [self.place(item, (*path, at)) for at, item in enumerate(given)]
        if isinstance(given, Pages):
            return self._pages(given, path)
        if libraries.is_tensor(given) or libraries.is_array(given):
            return self._destination(given, None, path)
        raise _refusal(
            path,
            f"is of type {type(given).__qualname__}; give Pages, a tensor, an array or None, or"
            " dicts, lists and tuples of those",
        )

    def _pages(self, pages: Pages, path: Path) -> _PagesPlace:
        selection = pages.selection
        if (index := selection.repeated) is not None:
            raise _refusal(path, f"names page {index} more than once; write -1 to skip a page")
        if not pages.is_layered:
            return _PagesPlace(pages, self._destination(pages.layers[0], selection, path))
        layers = enumerate(pages.layers)
        return _PagesPlace(pages, [self._destination(x, selection, (*path, n)) for n, x in layers])

    def _destination(self, array: Any, selection: Selection | None, path: Path) -> Destination:
        try:
            layout = libraries.pages_for(array).layout_of(array)
            if selection is not None:
                selection.check_range(array)
        except TypeError as error:
            raise _refusal(path, str(error)) from None
        if layout.overlaps_itself:
            raise _refusal(
                path, "has overlapping elements, as an expanded view does; give a copy of it"
            )
        self.destinations.append(Destination(path, array, layout, selection))
        return self.destinations[-1]


def _check_disjoint(destinations: list[Destination]) -> None:
    """Refuse the same page of a cache in two places, and contiguous arrays that overlap."""
    if len(destinations) < 2:
        return
    by_cache = defaultdict(list)
    for each in destinations:
        by_cache[each.layout.device, each.layout.address, each.layout.strides[:1]].append(each)
    for group in (group for group in by_cache.values() if len(group) > 1):
        owners: dict[int, Destination] = {}
        for each in group:
            pages = each.selection.kept if each.selection else range((*each.shape, 1)[0])
            for page in pages:
                if (owner := owners.setdefault(page, each)) is not each:
                    raise _shared(owner, each)
    whole = [each for each in destinations if each.selection is None and each.layout.is_dense]
    whole.sort(key=lambda each: (each.layout.device, each.layout.address))
    for low, high in itertools.pairwise(whole):
        same_device = low.layout.device == high.layout.device
        if same_device and low.layout.address + low.size > high.layout.address:
            raise _shared(low, high)


class _Matcher:
    def __init__(self, build: Callable[[Any], Any]) -> None:
        self._build = build
        self.extents: list[tuple[Destination, Any]] = []

    def node(self, place: Any, node: Any, path: Path) -> Any:
        if place is None:
            return node
        if isinstance(place, _PagesPlace):
            self.node(place.layers, node, path)
            return Built(place.pages)
        if isinstance(place, Destination):
            return self._array(place, node)
        if isinstance(place, dict):
            return self._mapping(place, node, path)
        if _tag(node) not in (Tag.LIST, Tag.TUPLE) or len(node) - 1 != len(place):
            raise _mismatch(path, f"a list of {len(place)}", node)
        pairs = enumerate(zip(place, node[1:], strict=True))
        return [node[0], *[self.node(item, sent, (*path, at)) for at, (item, sent) in pairs]]

    def _mapping(self, places: dict[Any, Any], node: Any, path: Path) -> Any:
        if type(node) is dict:
            sent = node
        elif _tag(node) == Tag.DICT:
            sent = dict(zip(map(self._build, node[1::2]), node[2::2], strict=True))
        else:
            raise _mismatch(path, "a dict", node)
        for key, place in places.items():
            if key in sent:
                sent[key] = self.node(place, sent[key], (*path, key))
            elif UNKNOWN not in sent:
                keys = ", ".join(map(show_key, itertools.islice(sent, 8)))
                more = ", ..." if len(sent) > 8 else ""
                raise _refusal((*path, key), f"was not sent; the keys there are [{keys}{more}]")
        return sent

    def _array(self, place: Destination, node: Any) -> Built:
        if (tag := _tag(node)) in ARRAY_TAGS:
            _, extent, dtype, shape = node
            library, by_torch = libraries.pages_for(place.array), tag == Tag.TENSOR
            same_dtype = library.has_dtype(place.array, self._build(dtype), by_torch=by_torch)
            if same_dtype and shape == list(place.shape):
                if extent[1] != place.size:
                    raise ValueError("a tensor's shape does not match its size")
                self.extents.append((place, extent))
                return Built(place.array)
        kind = "a tensor" if libraries.is_tensor(place.array) else "an array"
        dtype = str(place.array.dtype).removeprefix("torch.")
        given = _show_array("Pages" if place.selection else kind, dtype, place.shape)
        raise _mismatch(place.path, given, node)


def _tag(node: Any) -> Tag | None:
    return Tag(node[0]) if type(node) is list else None


def _show_array(kind: str, dtype: Any, shape: Sequence[Any]) -> str:
    return f"{kind} of dtype {dtype!s:.80} and shape {tuple(shape)!s:.80}"


def _show_node(node: Any) -> str:
    tag = _tag(node)
    if type(node) is dict or tag == Tag.DICT:
        return "a dict"
    if tag is None:
        return reprlib.repr(node)
    if tag == Tag.TENSOR:
        return _show_array("a tensor", *node[2:])
    if tag in ARRAY_TAGS:
        return _show_array("an array", *node[2:])
    if tag in (Tag.LIST, Tag.TUPLE):
        return f"a {tag.name.lower()} of {len(node) - 1}"
    if tag == Tag.REMOTE:
        raise ValueError("its sender used an engine that this pod's edge does not have")
    return f"a value of type {tag.name.lower()}"


def _mismatch(path: Path, given: str, node: Any) -> UnsupportedValue:
    return _refusal(path, f"is {given}, but what was sent is {_show_node(node)}")


def _shared(first: Destination, second: Destination) -> UnsupportedValue:
    other = show_path("into", first.path)
    return _refusal(second.path, f"overlaps {other}; give each place memory of its own")


def _refusal(path: Path, reason: str) -> UnsupportedValue:
    return UnsupportedValue(f"{show_path('into', path)} {reason}")
