"""`Pages`: some of the pages of a cache, to send from or to receive into."""

from __future__ import annotations

import reprlib
from array import array
from collections import Counter
from functools import cached_property
from typing import Any

from stagewire.codec import libraries
from stagewire.errors import UnsupportedValue

SKIP = -1


class Pages:
    """The pages at `indices` of each cache. A cache's first axis is the page.

    `caches` is a tensor or an array, or a list or tuple of them, one for each layer. They are
    not copied. In a value, the pages are sent in the order of `indices`. In `into`, the nth page
    that was sent is written at the nth index, or skipped if that is -1.
    """

    def __init__(self, caches: Any, indices: Any) -> None:
        self.is_layered = isinstance(caches, (list, tuple))
        self.is_tuple = isinstance(caches, tuple)
        self.layers: tuple[Any, ...] = tuple(caches) if self.is_layered else (caches,)
        for number, layer in enumerate(self.layers):
            name = f"caches[{number}]" if self.is_layered else "caches"
            if not (libraries.is_tensor(layer) or libraries.is_array(layer)):
                raise UnsupportedValue(
                    f"Pages: {name} is of type {type(layer).__qualname__}; give a tensor or an"
                    " array, or a list of them"
                )
            if not layer.ndim:
                raise UnsupportedValue(f"Pages: {name} has no axis; its first must be the page")
        self.selection = Selection(_copy_indices(indices))

    def __repr__(self) -> str:
        return f"<Pages: {len(self.selection.indices)} in each of {len(self.layers)} cache(s)>"


class Selection:
    """The indices of a `Pages`, and facts about them that are worked out once for all layers."""

    def __init__(self, indices: array[int]) -> None:
        self.indices = indices
        self.lowest = min(indices, default=0)
        self.highest = max(indices, default=SKIP)

    def check_range(self, cache: Any) -> None:
        """Raises TypeError unless each index is -1 or one of the cache's pages."""
        if self.lowest < SKIP or self.highest >= len(cache):
            index = self.lowest if self.lowest < SKIP else self.highest
            raise TypeError(
                f"has the page index {index}, which is out of range for a cache of"
                f" {len(cache)} pages"
            )

    @cached_property
    def positions(self) -> array[int] | None:
        """Where in `indices` the pages that are not skipped stand. None if none is skipped."""
        if self.lowest > SKIP:
            return None
        return array("q", [at for at, index in enumerate(self.indices) if index != SKIP])

    @cached_property
    def kept(self) -> array[int]:
        """The indices other than -1."""
        if self.lowest > SKIP:
            return self.indices
        return array("q", [index for index in self.indices if index != SKIP])

    @cached_property
    def repeated(self) -> int | None:
        """An index other than -1 that appears more than once, if there is one."""
        if len(set(self.kept)) == len(self.kept):
            return None
        return Counter(self.kept).most_common(1)[0][0]


def _copy_indices(indices: Any) -> array[int]:
    try:
        is_array = libraries.is_tensor(indices) or libraries.is_array(indices)
        items = indices.tolist() if is_array else indices
        # A set has no order, and booleans are a mask, which would be read as pages 0 and 1.
        if not isinstance(items, (set, frozenset, dict, str)):
            items = list(items)
            if bool not in set(map(type, items)):
                return array("q", items)
    except (TypeError, OverflowError, RuntimeError):
        pass
    raise UnsupportedValue(
        "Pages: indices must be 64-bit integers, in a list, a range, or an array or tensor with"
        f" one axis, and not {reprlib.repr(indices)}"
    )
