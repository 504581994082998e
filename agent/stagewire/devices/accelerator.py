"""A rank's own pool on a GPU or an NPU, through torch. Imported only when one is asked for."""

import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from stagewire.codec.buffers import Buffer
from stagewire.codec.torch_values import copy_values
from stagewire.errors import EngineUnavailable
from stagewire.units import format_size


def find_device(kind: str, rank: int) -> tuple[torch.device, Any]:
    """This rank's device, and torch's module for its kind."""
    try:
        if kind == "npu":
            importlib.import_module("torch_npu")
        backend = getattr(torch, kind)
        count = backend.device_count() if backend.is_available() else 0
    except (ImportError, OSError, RuntimeError) as error:
        raise EngineUnavailable(
            f"no working {kind} device, as torch's backend for it does not load ({error})"
        ) from None
    if not count:
        raise EngineUnavailable(
            f"torch finds no {kind} device; check the driver, and in a pod the stage's accelerator"
        )
    return torch.device(kind, rank % count), backend


class DeviceMemory:
    descriptor: int | None = None

    def __init__(self, kind: str, rank: int, size: int) -> None:
        self._device, self._backend = find_device(kind, rank)
        self.device = f"{kind}:{rank % self._backend.device_count()}"
        try:
            with torch.inference_mode(False):  # or other threads could not write to it
                self._bytes = self.private(size)
        except RuntimeError as error:
            raise EngineUnavailable(
                f"no room on {self.device} for a pool of {format_size(size)}; leave more of its"
                f" memory free, or lower the stage's pool.size ({error})"
            ) from None
        self.address = self._bytes.data_ptr()

    def write(self, offset: int, buffer: Buffer) -> None:
        target = self.block(offset, buffer.size)
        if buffer.on_device is not None and buffer.gather_to:
            buffer.gather_to(target)
        elif (tensor := buffer.on_device) is not None:
            copy_values(target.view(tensor.dtype).view(tensor.shape), tensor.detach())
        else:
            staged = bytearray(buffer.size)
            buffer.copy_to(memoryview(staged))
            target.copy_(torch.frombuffer(staged, dtype=torch.uint8))

    def read(self, block: torch.Tensor) -> memoryview:
        """Through pinned memory, which torch keeps for the next call."""
        copy = torch.empty(len(block), dtype=torch.uint8, device="cpu", pin_memory=block.is_cuda)
        return copy.copy_(block).numpy().data

    def zero(self, block: torch.Tensor) -> None:
        block.zero_()

    def block(self, offset: int, size: int) -> torch.Tensor:
        return self._bytes[offset : offset + size]

    def lend(self, offset: int, size: int, returned: Callable[[], None]) -> torch.Tensor:
        # A storage of its own over the same bytes, as that is what every view keeps alive.
        storage = self._bytes.untyped_storage()[offset : offset + size]
        weakref.finalize(storage, returned).atexit = False
        return self.private(0).set_(storage)

    def private(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def address_of(self, buffer: Buffer) -> int | None:
        tensor = None if buffer.is_pages else buffer.on_device  # pages have no one address
        if tensor is None or tensor.device != self._bytes.device or not tensor.is_contiguous():
            return None
        return None if tensor.is_conj() or tensor.is_neg() else int(tensor.data_ptr())

    def synchronize(self, every_stream: bool = False) -> None:
        if every_stream:
            self._backend.synchronize(self._device)
        else:
            self._backend.current_stream(self._device).synchronize()
