"""A double of torch-npu, whose devices are the host. Every tensor then counts as on a device."""

import types

import torch

from stagewire.codec import torch_values
from stagewire.devices import accelerator

synchronized = []  # "stream" or "device", in order


class _Torch(types.ModuleType):
    npu = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 2,
        synchronize=lambda _: synchronized.append("device"),
        current_stream=lambda _: types.SimpleNamespace(
            synchronize=lambda: synchronized.append("stream")
        ),
    )

    def device(self, kind, index):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def _describe(tensor, describe=torch_values.describe):
    buffer, dtype, shape = describe(tensor)
    buffer.address, buffer.on_device = None, tensor
    return buffer, dtype, shape


accelerator.torch = _Torch("torch")
torch_values.describe = _describe
