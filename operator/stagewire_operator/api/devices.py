"""What a stage's edges and accelerator imply: its engines, their memory, and its devices."""

from stagewire.protocol.local import EngineSetup
from stagewire_operator.api.spec import PipelineSpec, Stage

_DEVICES = {"NVIDIA": "cuda", "Ascend": "npu"}


def engines_of(spec: PipelineSpec, stage: Stage) -> set[str]:
    """The one-sided engines on the stage's edges."""
    own = (edge for edge in spec.edges if stage.name in (edge.sender, edge.receiver))
    return {edge.engine for edge in own if edge.engine != "Stream"}


def engine_setup(spec: PipelineSpec, stage: Stage) -> EngineSetup:
    if not (engines := engines_of(spec, stage)):
        return EngineSetup()
    own = _DEVICES[stage.accelerator.type] if stage.accelerator else "cpu"
    device = (stage.pool and stage.pool.device) or ("npu" if "Yuanrong" in engines else own)
    return EngineSetup(device, (spec.transport and spec.transport.protocol) or "")


def rdma_resource(spec: PipelineSpec, stage: Stage) -> str | None:
    """Only Mooncake uses the host's cards. Yuanrong uses the NPUs' own."""
    uses_cards = "Mooncake" in engines_of(spec, stage)
    return spec.transport.rdma_resource if spec.transport and uses_cards else None


def device_count(stage: Stage) -> int:
    return (stage.accelerator and stage.accelerator.count) or stage.ranks
