"""Gathering pages from torch tensors, and filling tensors. Imported only when one is met."""

from __future__ import annotations

import math
from array import array
from functools import partial
from typing import Any

import torch

from stagewire.codec import torch_values
from stagewire.codec.buffers import Buffer, Layout, move
from stagewire.codec.pages import Selection
from stagewire.units import MiB

# torch's indexed copies move one element at a time, so wider elements are quicker.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
# The most that is staged at once, where a copy takes two steps.
_HOST_BATCH, _DEVICE_BATCH = 1 * MiB, 64 * MiB
_NUMPY_NAMES = {
    "|b1": "bool",
    "|i1": "int8",
    "|u1": "uint8",
    **{f"<i{size}": f"int{8 * size}" for size in (2, 4, 8)},
    **{f"<u{size}": f"uint{8 * size}" for size in (2, 4, 8)},
    **{f"<f{size}": f"float{8 * size}" for size in (2, 4, 8)},
    **{f"<c{size}": f"complex{8 * size}" for size in (8, 16)},
}


def describe(cache: torch.Tensor, indices: array[int]) -> tuple[Buffer, str, tuple[int, ...]]:
    """The bytes, dtype and shape of `cache[indices]`, without making that tensor."""
    whole, dtype, (_, *page_shape) = torch_values.describe(cache)
    page_size = torch_values.size_of(cache.dtype, page_shape)
    gather = partial(_gather, cache, indices)

    def copy_to(target: memoryview) -> None:
        gather(torch.frombuffer(target, dtype=torch.uint8))

    def rows(start: int, end: int) -> Buffer:
        if end - start == 1:
            return torch_values.describe(cache.detach()[indices[start]])[0]
        return describe(cache, indices[start:end])[0]

    size = len(indices) * page_size
    buffer = Buffer(
        size, None, copy_to, whole.on_device, rows, page_size, is_pages=True, gather_to=gather
    )
    return buffer, dtype, (len(indices), *page_shape)


@torch.inference_mode()
def _gather(cache: torch.Tensor, indices: array[int], target: torch.Tensor) -> None:
    pages, rows = _as_words(cache, target)
    index = _index(indices, pages.device)
    if rows.device == pages.device:
        torch.index_select(pages, 0, index, out=rows)
        return
    step = _batch_length(pages, rows)
    for start in range(0, len(index), step):
        rows[start : start + step].copy_(pages.index_select(0, index[start : start + step]))


def layout_of(tensor: torch.Tensor) -> Layout:
    """Raises TypeError if the tensor cannot be filled."""
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_quantized:
        raise TypeError("is a sparse, nested or quantized tensor; give a dense one")
    if tensor.is_meta:
        raise TypeError("is a meta tensor, which has no memory")
    size = tensor.element_size()
    strides = tuple(size * stride for stride in tensor.stride())
    return Layout(str(tensor.device), tensor.data_ptr(), (*tensor.shape,), strides, size)


def has_dtype(tensor: torch.Tensor, sent: Any, *, by_torch: bool) -> bool:
    """Whether the tensor's dtype is the one that a header describes as `sent`."""
    name = sent if by_torch or type(sent) is not str else _NUMPY_NAMES.get(sent)
    return bool(name == str(tensor.dtype).removeprefix("torch."))


@torch.inference_mode()  # the only mode in which an inference tensor can be written to
def fill(tensor: torch.Tensor, selection: Selection | None, source: Any) -> None:
    """Copy `source`, a memoryview or a tensor of bytes, to the selected pages or to the whole.

    On a device, the copy may only have been queued: see `synchronize`.
    """
    if isinstance(source, memoryview):
        writable = bytearray(source) if source.readonly else source  # torch views no other kind
        source = torch.frombuffer(writable, dtype=torch.uint8)
    if selection is not None:
        _scatter(*_as_words(tensor, source), selection)
    elif source.is_cpu and (address := torch_values.describe(tensor)[0].address):
        move(address, source.data_ptr(), len(source))
    else:
        whole, rows = _as_words(tensor[None], source)
        torch_values.copy_values(whole, rows)


def _scatter(pages: torch.Tensor, rows: torch.Tensor, selection: Selection) -> None:
    index, positions = _index(selection.kept, pages.device), selection.positions
    if positions is None and rows.device == pages.device:
        pages.index_copy_(0, index, rows)
        return
    step = _batch_length(pages, rows)
    for start in range(0, len(index), step):
        wanted = range(len(index)) if positions is None else positions
        wanted = wanted[start : start + step]
        if wanted[-1] - wanted[0] < len(wanted):  # no page among them is skipped
            batch = rows[wanted[0] : wanted[-1] + 1]
        else:
            batch = rows.index_select(0, _index(array("q", wanted), rows.device))
        pages.index_copy_(0, index[start : start + step], batch.to(pages.device))


def synchronize(device: str) -> None:
    """Wait for the copies that this thread has queued on a device."""
    getattr(torch, torch.device(device).type).current_stream(device).synchronize()


def _index(indices: array[int], device: torch.device) -> torch.Tensor:
    return torch.frombuffer(indices, dtype=torch.int64).to(device)


def _batch_length(pages: torch.Tensor, rows: torch.Tensor) -> int:
    most = _HOST_BATCH if pages.is_cpu and rows.is_cpu else _DEVICE_BATCH
    return max(1, most // rows[0].nbytes)


def _as_words(cache: torch.Tensor, flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """View a cache, and the bytes of some dense pages, with one page shape and one dtype.

    The dtype is the widest that the cache's strides allow. That also serves the dtypes for which
    torch has no indexed copy, such as float8.
    """
    cache = cache.detach()
    if cache.is_conj() or cache.is_neg():  # its memory does not hold its values
        return cache, flat.view(cache.dtype).view(-1, *cache.shape[1:])
    raw = cache.unsqueeze(-1).view(torch.uint8)
    shape, strides, run = list(raw.shape), list(raw.stride()), 1
    while len(shape) > 1 and (strides[-1] == run or shape[-1] == 1):
        run *= shape.pop()  # the innermost axes that are contiguous become one
        strides.pop()
    widest = 16 if cache.is_cpu and flat.is_cpu else 8  # not every device has complex128
    starts = raw.data_ptr(), int(raw.storage_offset()), flat.data_ptr(), int(flat.storage_offset())
    word = _WORDS[math.gcd(widest, run, *strides, *starts)]
    pages = raw.as_strided((*shape, run), (*strides, 1)).view(word)
    return pages, flat.view(word).view(-1, *pages.shape[1:])
