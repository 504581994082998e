"""Merging chunks into one value. Parts are kept apart until they are taken, so each is copied once.

- Tensors and arrays join on their first axis, lists extend, and dicts merge by key, at any depth.
- Chunks that are text or bytes join. Any other chunks, such as token ids, are listed.
- In a dict, a number or a flag replaces, as does all under `meta` and each name in
  `meta["override_keys"]`. Text there could be a piece or a status, so it is refused if it differs.
- A tensor `x` beside `x_start` and `x_end` is a span of rows. Rows that were seen before are
  dropped, even if they have been taken since, and a gap is refused.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from numbers import Number
from typing import Any

from stagewire.codec import Pages, as_received, libraries, snapshot
from stagewire.errors import UnsupportedValue

Path = tuple[Any, ...]
_Change = Callable[[], object]
_TEXT, _BYTES, _LISTED = (str,), (bytes,), (object,)  # the kinds that only a whole chunk has
_SPAN_NAMES = ("{}_start", "{}_end"), ("{}_token_start", "{}_token_end")


@dataclass
class _Parts:
    kind: tuple[Any, ...]  # parts join only if this is the same
    items: list[Any] = field(default_factory=list)


class _Branch(dict[Any, Any]):
    """A dict that is being merged into, as against one that is a value."""


class Merger:
    def __init__(self, copy: bool = False) -> None:
        """With `copy`, chunks may be changed once they are added."""
        self._keep: Callable[[Any], Any] = _copy if copy else lambda value: value
        self._root = _Branch()
        self._overrides: set[Path] = set()
        self._ends: dict[Path, int] = {}  # of each span so far

    def __bool__(self) -> bool:
        return bool(self._root)

    def add(self, chunk: Any) -> None:
        """Raises UnsupportedValue, and changes nothing, if it does not fit what came before."""
        overrides = self._overrides | _overrides_in(chunk := _as_read(chunk))
        for change in list(self._merge(self._root, None, chunk, (), overrides)):
            change()
        self._overrides = overrides

    def take(self) -> Any:
        """All that was added since the last call, or None."""
        root, self._root = self._root, _Branch()
        return _joined(root.get(None))

    def _merge(
        self, branch: _Branch, name: Any, value: Any, path: Path, overrides: set[Path]
    ) -> Iterator[_Change]:
        held = branch.get(name)
        if path in overrides or (path[:1] == ("meta",) and (len(path) > 1 or not _is_dict(value))):
            yield partial(branch.__setitem__, name, self._keep(value))
            return
        kind = _kind_of(value) or (None if path else _kind_of_bare(value))
        held_kind = (
            held.kind
            if isinstance(held, _Parts)
            else (dict,)
            if isinstance(held, _Branch)
            else None
        )
        if kind != held_kind and not _is_nothing(held):
            if value is None:
                return
            raise UnsupportedValue(
                f"cannot merge {_show(path)}: {_tell(kind)} follows {_tell(held_kind)};"
                " read the chunks one by one, or send each kind under a key of its own"
            )
        if kind is None:
            if _replaces(held, value, path):
                yield partial(branch.__setitem__, name, self._keep(value))
            return
        target: Any = held if kind == held_kind else _Branch() if kind == (dict,) else _Parts(kind)
        yield partial(branch.__setitem__, name, target)
        if isinstance(target, _Parts):
            yield partial(target.items.append, self._keep(value))
            return
        value = {key: _as_read(item) for key, item in value.items()}
        for key in list(value):
            if (*path, key) not in overrides and path[:1] != ("meta",):
                yield from self._trim_span(target, value, key, (*path, key))
        for key, item in value.items():
            yield from self._merge(target, key, item, (*path, key), overrides)

    def _trim_span(
        self, held: _Branch, chunk: dict[Any, Any], key: Any, path: Path
    ) -> Iterator[_Change]:
        """Make `chunk` hold only new rows, and the bounds of all the rows that are held."""
        for names in _SPAN_NAMES if _is_array(rows := chunk[key]) else ():
            first, last = (name.format(key) for name in names)
            if first in chunk and last in chunk:
                start, end = int(chunk[first]), int(chunk[last])
                seen = self._ends.get(path, start)
                if end - start != len(rows):
                    raise UnsupportedValue(
                        f"{_show(path)} has {len(rows)} rows, and spans {start} to {end}"
                    )
                if start > seen:
                    raise UnsupportedValue(
                        f"{_show(path)} has a gap: rows {seen} to {start} are missing"
                    )
                chunk[key] = rows[seen - start :]
                chunk[first], chunk[last] = held.get(first, seen), max(seen, end)
                yield partial(self._ends.__setitem__, path, chunk[last])
                return


def combine(first: Any, second: Any, path: Path = ()) -> Any:
    """Two values that have no order, as one: dicts by key, and lists end to end.

    Raises UnsupportedValue where that would lose either.
    """
    if _is_dict(first) and _is_dict(second):
        shared = first.keys() & second.keys()
        return first | second | {k: combine(first[k], second[k], (*path, k)) for k in shared}
    if path[:1] == ("meta",):
        return second
    if isinstance(first, list) and isinstance(second, list):
        return first + second
    if first is None or second is None or (path and _is_same(first, second)):
        return second if first is None else first
    raise UnsupportedValue(f"each has its own {_show(path, 'value')}")


def _replaces(held: Any, value: Any, path: Path) -> bool:
    """Whether a field's plain value takes the place of the earlier. Raises if one would be lost."""
    if held is None or (_is_number(held) and (value is None or _is_number(value))):
        return True
    if value is None or _is_same(held, value):
        return False
    name = path[0] if len(path) == 1 else list(path)
    raise UnsupportedValue(
        f"cannot merge {_show(path)}: {value!r:.40} follows {held!r:.40}. If these are pieces, send"
        f" each in a list, as {{{path[-1]!r}: [piece]}}. If only the latest counts, send it under"
        f" 'meta', or add 'meta': {{'override_keys': [{name!r}]}}"
    )


def _is_same(first: Any, second: Any) -> bool:
    if _is_dict(first) and _is_dict(second):
        return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)
    if isinstance(first, (tuple, list)) and isinstance(second, (tuple, list)):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return not (_is_array(first) or _is_array(second)) and bool(first == second)


def _is_nothing(held: Any) -> bool:
    if isinstance(held, _Parts):
        return held.kind == _LISTED and all(item is None for item in held.items)
    return held is None


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict)


def _is_number(value: Any) -> bool:
    """Flags are numbers too, and so are tensors with no axis."""
    if libraries.is_array(value) or libraries.is_numpy_scalar(value):
        return value.dtype.kind not in "SUV"
    return isinstance(value, Number) or libraries.is_tensor(value)


def _overrides_in(chunk: Any) -> set[Path]:
    meta = _as_read(chunk.get("meta")) if isinstance(chunk, dict) else None
    names = meta.get("override_keys") or () if isinstance(meta, dict) else ()
    return {tuple(name) if isinstance(name, (list, tuple)) else (name,) for name in names}


def _is_array(value: Any) -> bool:
    return (libraries.is_tensor(value) or libraries.is_array(value)) and value.ndim > 0


def _kind_of(value: Any) -> tuple[Any, ...] | None:
    """None for a plain value."""
    if _is_array(value):
        return value.dtype, tuple(value.shape[1:])
    return (dict,) if isinstance(value, dict) else (list,) if isinstance(value, list) else None


def _kind_of_bare(chunk: Any) -> tuple[Any, ...]:
    if isinstance(chunk, str):
        return _TEXT
    return _BYTES if isinstance(chunk, (bytes, bytearray, memoryview)) else _LISTED


def _joined(node: Any) -> Any:
    if isinstance(node, _Branch):
        return {key: _joined(item) for key, item in node.items()}
    if not isinstance(node, _Parts):
        return node
    if node.kind == (list,):
        return list(chain.from_iterable(node.items))
    if node.kind == _LISTED:
        return node.items
    if node.kind in (_TEXT, _BYTES):
        return ("" if node.kind == _TEXT else b"").join(node.items)
    if len(node.items) == 1:
        return node.items[0]
    is_numpy = libraries.is_array(node.items[0])
    return sys.modules["numpy" if is_numpy else "torch"].concatenate(node.items)


def _as_read(value: Any) -> Any:
    """Pages and records merge as the tensors and dicts that a reader would get."""
    return snapshot(value) if isinstance(value, Pages) else as_received(value)


def _copy(value: Any) -> Any:
    if isinstance(value, Pages):
        return snapshot(value)  # a deep copy would take all of its caches
    if isinstance(value, list):
        return list(map(_copy, value))
    if type(value) is tuple:
        return tuple(map(_copy, value))
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, memoryview):
        return value.tobytes()
    if libraries.is_tensor(value):
        return value.detach().clone()  # a deep copy would take all of its storage
    return copy.deepcopy(value)


def _show(path: Path, root: str = "chunk") -> str:
    return root + "".join(f"[{step!r}]" for step in path)


def _tell(kind: tuple[Any, ...] | None) -> str:
    if kind is None or kind == _LISTED:
        return "a plain value"
    if kind == _BYTES:
        return "bytes"
    return f"a {kind[0].__name__}" if len(kind) == 1 else f"{kind[0]} rows of shape {kind[1]}"
