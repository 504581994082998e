"""What a tensor or bytes that was put on its own comes back as."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from stagewire.codec import libraries


class RawBuffer:
    """Bytes with the interface of vLLM-Omni's ManagedBuffer. Views stay valid after `release`."""

    def __init__(self, flat: Any) -> None:
        self._flat = flat  # of uint8: a tensor, or an array
        self.size = len(flat)

    @property
    def flat(self) -> Any:
        if self._flat is None:
            raise RuntimeError("the buffer has been released")
        return self._flat

    @property
    def tensor(self) -> Any:
        import torch

        return self.flat if libraries.is_tensor(self.flat) else torch.from_numpy(self.flat)

    def as_tensor(self, dtype: Any, shape: Sequence[int]) -> Any:
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != self.size:
            raise ValueError(f"{tuple(shape)} of {dtype} is not the buffer's {self.size} bytes")
        flat = self.tensor
        return (
            flat.view(dtype).view(tuple(shape)) if self.size else flat.new_empty(shape, dtype=dtype)
        )

    def to_bytes(self) -> bytes:
        flat = self.flat
        return bytes((flat.cpu().numpy() if libraries.is_tensor(flat) else flat).data)

    def release(self) -> None:
        self._flat = None

    def __enter__(self) -> RawBuffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def as_flat_bytes(value: object) -> Any:
    """A tensor, bytes or a buffer, as uint8 in one dimension. None for any other value."""
    if isinstance(value, RawBuffer):
        return value.flat
    if isinstance(value, (bytes, bytearray, memoryview)):
        import numpy as np

        return np.frombuffer(value if memoryview(value).c_contiguous else bytes(value), np.uint8)
    if hasattr(value, "release") and hasattr(value, "tensor"):  # another connector's
        value = value.tensor
    if not libraries.is_tensor(value):
        return None
    import torch

    tensor: Any = value
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8)
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, [1]).view(torch.uint8)
