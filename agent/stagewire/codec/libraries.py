"""The modules that need another library, each imported when one of its values is first met."""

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


@cache
def pil() -> Any:
    from stagewire.codec import pil_values

    return pil_values


@cache
def standard() -> Any:
    from stagewire.codec import standard_values

    return standard_values


@cache
def torch_pages() -> Any:
    from stagewire.codec import torch_pages

    return torch_pages


@cache
def numpy_pages() -> Any:
    from stagewire.codec import numpy_pages

    return numpy_pages


def pages_for(array: object) -> Any:
    """The module that gathers from, and fills, this tensor or array."""
    return torch_pages() if is_tensor(array) else numpy_pages()


def is_loaded(name: str) -> bool:
    """True if importing the module would return at once: no thread is still running its import."""
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


# A program that has not imported a library holds none of its values. Nor does one in which another
# thread is only halfway through importing it.


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_torch_dtype(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_numpy_scalar_type(value: object) -> bool:
    base = getattr(sys.modules.get("numpy"), "generic", ())
    return isinstance(value, type) and issubclass(value, base)


def is_numpy_scalar(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))
