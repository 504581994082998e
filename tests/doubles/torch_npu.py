"""A double of torch-npu, whose devices are the host. Every tensor then counts as on a device."""

import ctypes
import threading
import types

import torch

from stagewire.codec import torch_values
from stagewire.devices import accelerator

synchronized = []  # "stream" or "device", in order
current = threading.local()  # `device`, on a thread that has set one


def _set_device(index):
    current.device = index
    if _cann:
        _cann.aclrtSetDevice(index)


try:
    _cann = ctypes.CDLL("libascendcl.so")  # cann.c, if a test has built it
except OSError:
    _cann = None

npu = types.SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: 2,
    set_device=_set_device,
    synchronize=lambda _: synchronized.append("device"),
    current_stream=lambda _: types.SimpleNamespace(
        synchronize=lambda: synchronized.append("stream")
    ),
)


class _Torch(types.ModuleType):
    npu = npu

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
