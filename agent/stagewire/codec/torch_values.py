"""torch tensors. Imported only when one is met."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from stagewire.codec.buffers import Buffer
from stagewire.codec.extensions import Extension

_DTYPES = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    if not (name := str(dtype).removeprefix("torch.")).startswith(("qint", "quint"))
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_COMPLEX = {name for name, dtype in _DTYPES.items() if dtype.is_complex}
_BY_ROW, _BY_COLUMN = ("sparse_csr", "sparse_bsr"), ("sparse_csc", "sparse_bsc")
_SPARSE = {getattr(torch, name): name for name in ("sparse_coo", *_BY_ROW, *_BY_COLUMN)}


def describe(tensor: torch.Tensor) -> tuple[Buffer, str, tuple[int, ...]]:
    """The tensor's bytes, dtype and shape. Raises TypeError if they would not rebuild it."""
    name = _NAMES.get(tensor.dtype)
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError("is a nested or opaque tensor; send its dense parts")
    if name is None:
        raise TypeError("is a quantized tensor; send its int_repr() and its scale")
    on_cpu = tensor.is_cpu
    if not on_cpu and tensor.is_meta:
        raise TypeError("is a meta tensor, which has no data")
    as_stored = on_cpu and not tensor.is_neg() and not (name in _COMPLEX and tensor.is_conj())
    address = (tensor.data_ptr() or None) if as_stored and tensor.is_contiguous() else None
    copy = partial(_copy, tensor, as_stored)
    buffer = Buffer(tensor.nbytes, address, copy, None if on_cpu else tensor)
    if not address and buffer.size and tensor.ndim:
        buffer.rows, buffer.row_size = partial(_rows, tensor), buffer.size // len(tensor)
    return buffer, name, (*tensor.shape,)


def _rows(tensor: torch.Tensor, start: int, end: int) -> Buffer:
    """One row loses its first axis, so that it can be sliced along the next."""
    return describe(tensor.detach()[start if end - start == 1 else slice(start, end)])[0]


def _copy(tensor: torch.Tensor, as_stored: bool, target: memoryview) -> None:
    if as_stored and not tensor.is_complex():  # not every dtype has a strided copy
        bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
        view(target, bits.dtype, bits.shape).copy_(bits)
    else:
        copy_values(view(target, tensor.dtype, tensor.shape), tensor.detach())


def copy_values(target: torch.Tensor, source: torch.Tensor) -> None:
    """Between devices, `copy_` can lose the sign of a conjugated or negated view."""
    if target.device != source.device:
        source = source.resolve_conj().resolve_neg()
        if target.is_conj() or target.is_neg():
            source = source.to(target.device)
    target.copy_(source)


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


def extension_for(tensor: torch.Tensor) -> Extension | None:
    """For one that `describe` refuses."""
    return _SPARSE_TENSOR if tensor.layout in _SPARSE and not tensor.is_nested else None


def _from_sparse(tensor: torch.Tensor) -> list[Any]:
    layout, tensor = _SPARSE[tensor.layout], tensor.detach()
    parts: list[Any]
    if layout in _BY_ROW:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif layout in _BY_COLUMN:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        parts = [tensor._indices(), tensor.is_coalesced(), tensor._values()]
    return [layout, tensor.shape, *parts]


def _to_sparse(parts: Any) -> torch.Tensor:
    """Its indices are checked, or using it could read outside its values."""
    match parts:
        case ["sparse_coo", tuple(shape), torch.Tensor() as indices, bool(is_coalesced), values]:
            return torch.sparse_coo_tensor(
                indices, values.detach(), shape, is_coalesced=is_coalesced, check_invariants=True
            )
        case [str(name), tuple(shape), torch.Tensor() as outer, torch.Tensor() as inner, values]:
            layout = {each: layout for layout, each in _SPARSE.items()}[name]
            return torch.sparse_compressed_tensor(
                outer, inner, values.detach(), shape, layout=layout, check_invariants=True
            )
    raise ValueError("its parts are not those of a sparse tensor")


def _to_dtype(name: str) -> torch.dtype:
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else parse_dtype(name)


_SPARSE_TENSOR = Extension("torch.sparse", None, _from_sparse, _to_sparse)
EXTENSIONS = (
    _SPARSE_TENSOR,
    Extension("torch.dtype", torch.dtype, lambda dtype: str(dtype)[len("torch.") :], _to_dtype),
    Extension("torch.device", torch.device, str, lambda name: torch.device(str.__str__(name))),
)
