"""The array libraries' halves of the codec, each imported when one of its values is first met."""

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
