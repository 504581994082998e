"""torch tensors. Imported only when one is met."""

import math
from collections.abc import Sequence

import torch

from stagewire.codec.buffers import Buffer

_DTYPES = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    if not (name := str(dtype).removeprefix("torch.")).startswith(("qint", "quint"))
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def describe(tensor: torch.Tensor) -> tuple[Buffer, str, tuple[int, ...]]:
    """The tensor's bytes, dtype and shape. Raises TypeError if they would not rebuild it."""
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError("is a sparse or nested tensor; send its dense parts")
    if tensor.is_quantized or tensor.dtype not in _NAMES:
        raise TypeError("is a quantized tensor; send its int_repr() and its scale")
    if tensor.is_meta:
        raise TypeError("is a meta tensor, which has no data")
    size = tensor.nbytes
    as_stored = tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()
    address = (tensor.data_ptr() or None) if as_stored and tensor.is_contiguous() else None

    def copy_to(target: memoryview) -> None:
        if as_stored and not tensor.is_complex():  # not every dtype has a strided copy
            bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
            view(target, bits.dtype, bits.shape).copy_(bits)
        else:
            view(target, tensor.dtype, tensor.shape).copy_(tensor.detach())

    return Buffer(size, address, copy_to), _NAMES[tensor.dtype], tuple(tensor.shape)


def size_of(dtype: torch.dtype, shape: Sequence[int]) -> int:
    return dtype.itemsize * math.prod(shape)


def parse_dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise TypeError(f"torch {torch.__version__} has no dtype {name!r}")
    return _DTYPES[name]


def view(memory: memoryview, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if not memory:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype)
    return flat if len(shape) == 1 else flat.view(tuple(shape))
