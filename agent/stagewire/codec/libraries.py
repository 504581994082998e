"""The array libraries' halves of the codec, each imported when one of its values is first met."""

import sys
from functools import cache
from typing import Any


@cache
def torch() -> Any:
    from stagewire.codec import torch_values

    return torch_values


@cache
def numpy() -> Any:
    from stagewire.codec import numpy_values

    return numpy_values


# A program that has not imported a library holds none of its values. Nor does one in which another
# thread is only halfway through importing it.


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_torch_dtype(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_numpy_scalar(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))
