"""numpy arrays and scalars. Imported only when one is met."""

import math
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import DTypeLike, NDArray

from stagewire.codec.buffers import Buffer
from stagewire.codec.extensions import Extension

_STRINGS_OR_MISSING = str, bool, int, float, type(None)
_MOST_EMPTY_ITEMS = 1 << 16  # they take no room in a payload, but comparing each takes time


def describe(value: NDArray[Any] | np.generic) -> tuple[Buffer, Any, tuple[int, ...]]:
    """The value's bytes, dtype and shape. Raises TypeError if they would not rebuild it."""
    if is_masked(value):
        raise TypeError("is a masked array; send its data and its mask")
    array = _bounded(np.asarray(value))

    def copy_to(target: memoryview) -> None:
        if array.dtype.fields is not None:  # numpy skips the padding between fields
            np.frombuffer(target, np.uint8).fill(0)
        np.copyto(view(target, array.dtype, array.shape), array)

    buffer = Buffer(array.nbytes, array.ctypes.data if array.flags.c_contiguous else None, copy_to)
    if not buffer.address and buffer.size and array.dtype.fields is None:
        buffer.rows, buffer.row_size = partial(_rows, array), buffer.size // len(array)
    return buffer, _describe_dtype(array.dtype), array.shape


def _rows(array: NDArray[Any], start: int, end: int) -> Buffer:
    """One row loses its first axis, so that it can be sliced along the next."""
    return describe(array[start, ...] if end - start == 1 else array[start:end])[0]


def is_masked(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        raise TypeError(f"is an array of Python objects (dtype {dtype}); send a list")
    if dtype.kind in "biufcSUMm" and np.dtype(dtype.str) == dtype:
        return dtype.str
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns of what the next line checks
        description = dtype_to_descr(dtype)
    if not _is_literal(description) or descr_to_dtype(description) != dtype:
        raise TypeError(f"has dtype {dtype}, which numpy cannot name; view it as integers")
    return description


def size_of(dtype: DTypeLike, shape: Sequence[int]) -> int:
    return np.dtype(dtype).itemsize * math.prod(shape)


def parse_dtype(description: Any) -> np.dtype[Any]:
    if type(description) is str:
        return plain_dtype(description)
    if not _is_literal(description):  # numpy would iterate over whatever it is given
        raise TypeError("a dtype is described by strings and numbers, in lists and tuples")
    return plain_dtype(descr_to_dtype(description))


def _is_literal(node: object) -> bool:
    if isinstance(node, (list, tuple)):
        return all(map(_is_literal, node))
    return isinstance(node, (str, int))


def plain_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    parsed = np.dtype(dtype)
    if parsed.hasobject:  # its bytes would be taken for pointers
        raise TypeError(f"dtype {parsed} holds Python objects")
    return parsed


def view(memory: memoryview, dtype: DTypeLike, shape: Sequence[int]) -> NDArray[Any]:
    if not memory:  # on a buffer, or numpy would allot a byte to each empty string
        return _bounded(np.ndarray(shape, dtype, bytearray()))
    # Built on frombuffer, which keeps `memory` itself alive; ndarray(buffer=) need not.
    flat = np.frombuffer(memory, dtype)
    return flat.reshape((*shape, *flat.shape[1:]))


def _bounded(array: NDArray[Any]) -> NDArray[Any]:
    if not array.itemsize and array.size > _MOST_EMPTY_ITEMS:
        raise TypeError(f"has over {_MOST_EMPTY_ITEMS:,} items of no bytes; send its shape")
    return array


def extension_for(value: NDArray[Any] | np.generic) -> Extension | None:
    """For one that `describe` refuses."""
    return _STRINGS if value.dtype.kind == "T" and not is_masked(value) else None


def _from_dtype(dtype: Any) -> Any:
    if dtype.kind != "T":
        return _describe_dtype(dtype)
    names = (name for name in ("coerce", "na_object") if hasattr(dtype, name))
    return _plain_options({name: getattr(dtype, name) for name in names})


def _to_dtype(description: Any) -> np.dtype[Any]:
    if isinstance(description, dict):
        return np.dtypes.StringDType(**_plain_options(description))
    return parse_dtype(description)


def _plain_options(options: dict[str, Any]) -> dict[str, Any]:
    """Of a StringDType, which would compare and print any object that it is given."""
    if not all(type(each) in _STRINGS_OR_MISSING for each in options.values()):
        raise TypeError("has an na_object that is not a built-in number, a string or None")
    return options


def _from_scalar_type(kind: type) -> str:
    """Such as np.float32, which programs pass for a dtype."""
    codes = (code for code in np.typecodes["All"] if code != "O" and np.dtype(code).type is kind)
    if (code := next(codes, None)) is None:
        raise TypeError(f"is the class {kind.__name__}, which names no dtype that can be sent")
    return code


def _to_strings(parts: Any) -> NDArray[Any]:
    match parts:
        case [dict(options), tuple(shape), list(texts)] if all(
            type(each) in _STRINGS_OR_MISSING for each in texts
        ):
            return np.array(texts, _to_dtype(options)).reshape(shape)
    raise ValueError("its parts are not those of an array of strings")


_STRINGS = Extension(
    "numpy.strings",
    None,
    lambda array: [_from_dtype(array.dtype), array.shape, array.ravel().tolist()],
    _to_strings,
)
SCALAR_TYPE = Extension(
    "numpy.type", None, _from_scalar_type, lambda code: plain_dtype(str.__str__(code)).type
)
EXTENSIONS = _STRINGS, SCALAR_TYPE, Extension("numpy.dtype", np.dtype, _from_dtype, _to_dtype)
