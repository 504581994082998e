"""vLLM-Omni's own model runners, on top of vLLM's runner for a CPU."""

from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm_omni.worker.gpu_ar_model_runner import GPUARModelRunner
from vllm_omni.worker.gpu_generation_model_runner import GPUGenerationModelRunner
from vllm_omni.worker.mixins import OmniWorkerMixin


class ARRunner(GPUARModelRunner, CPUModelRunner):
    pass


class GenerationRunner(GPUGenerationModelRunner, CPUModelRunner):
    pass


class ARWorker(OmniWorkerMixin, CPUWorker):
    model_runner_cls = ARRunner

    def init_device(self):
        self.use_v2_model_runner = False
        super().init_device()
        self.model_runner = self.model_runner_cls(self.vllm_config, self.device)


class GenerationWorker(ARWorker):
    model_runner_cls = GenerationRunner
