"""Gathering pages from numpy arrays, and filling arrays. Imported only when one is met."""

from __future__ import annotations

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewire.codec import numpy_values
from stagewire.codec.buffers import Buffer, Layout
from stagewire.codec.pages import Selection
from stagewire.units import KiB

_BATCH = 256 * KiB  # the most that is staged at once, where a copy takes two steps


def describe(value: NDArray[Any], indices: array[int]) -> tuple[Buffer, Any, tuple[int, ...]]:
    """The bytes, dtype and shape of `value[indices]`, without making that array."""
    _, dtype, (_, *page_shape) = numpy_values.describe(value)
    cache, shape = np.asarray(value), (len(indices), *page_shape)
    page_size = numpy_values.size_of(cache.dtype, page_shape)
    has_fields = cache.dtype.fields is not None

    def copy_to(target: memoryview) -> None:
        dense, index = numpy_values.view(target, cache.dtype, shape), _index(indices)
        if has_fields:  # numpy skips the padding between fields
            np.frombuffer(target, np.uint8).fill(0)
        if not has_fields and cache.flags.c_contiguous and cache.flags.aligned:
            # `take` would first copy all of any other cache, and in its default mode the output.
            np.take(cache, index, axis=0, out=dense, mode="clip")
        else:
            _copy_rows(dense, None, cache, index)

    def rows(start: int, end: int) -> Buffer:
        if end - start == 1:
            return numpy_values.describe(cache[indices[start], ...])[0]
        return describe(cache, indices[start:end])[0]

    size = len(indices) * page_size
    buffer = Buffer(size, None, copy_to, is_pages=True)
    if not has_fields:  # one page would be copied with the padding between its fields
        buffer.rows, buffer.row_size = rows, page_size
    return buffer, dtype, shape


def layout_of(value: NDArray[Any]) -> Layout:
    """Raises TypeError if the array cannot be filled."""
    if numpy_values.is_masked(value) or value.dtype.hasobject:
        raise TypeError("is a masked array, or one of Python objects; give a plain array")
    if not value.flags.writeable:
        raise TypeError("is read-only; give an array that can be written to")
    return Layout("cpu", value.ctypes.data, value.shape, value.strides, value.itemsize)


def has_dtype(value: NDArray[Any], sent: Any, *, by_torch: bool) -> bool:
    """Whether the array's dtype is the one that a header describes as `sent`."""
    if by_torch:
        return bool(value.dtype.isnative and value.dtype.name == sent)
    return bool(value.dtype == numpy_values.parse_dtype(sent))


def fill(value: NDArray[Any], selection: Selection | None, source: memoryview) -> None:
    """Copy `source` to the selected pages, or to the whole array."""
    target = np.asarray(value)
    if selection is None:
        np.copyto(target, numpy_values.view(source, target.dtype, target.shape))
        return
    dense = numpy_values.view(source, target.dtype, (len(selection.indices), *target.shape[1:]))
    if selection.positions is None:
        target[_index(selection.kept)] = dense
    else:
        _copy_rows(target, _index(selection.kept), dense, _index(selection.positions))


def _copy_rows(
    target: NDArray[Any], to: NDArray[np.int64] | None, source: NDArray[Any], at: NDArray[np.int64]
) -> None:
    """`target[to] = source[at]`, a batch at a time. With no `to`, it fills all of `target`."""
    if (step := _BATCH // source[:1].nbytes) < 2:
        for number, row in enumerate(at):
            target[number if to is None else to[number]] = source[row]
        return
    for start in range(0, len(at), step):
        batch = slice(start, start + step)
        target[batch if to is None else to[batch]] = source[at[batch]]


def _index(indices: array[int]) -> NDArray[np.int64]:
    return np.frombuffer(indices, np.int64)
