import psutil
import torch
from vllm.platforms.cpu import CpuPlatform
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum


def _always(value):
    return classmethod(lambda *_, **__: value)


class CpuOmniPlatform(OmniPlatform, CpuPlatform):
    _omni_enum = OmniPlatformEnum.OOT
    get_omni_ar_worker_cls = _always("toy_workers.ARWorker")
    get_omni_generation_worker_cls = _always("toy_workers.GenerationWorker")
    get_default_stage_config_path = _always("vllm_omni/deploy")
    get_torch_device = _always(torch.device("cpu"))
    get_device_count = _always(1)
    get_device_version = synchronize = _always(None)
    supports_torch_inductor = _always(False)

    @classmethod
    def get_free_memory(cls, device=None):
        return psutil.virtual_memory().available

    @classmethod
    def get_device_memory(cls, device=None):
        return cls.get_free_memory(), psutil.virtual_memory().total
