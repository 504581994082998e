"""Serving frameworks that a pipeline can be built from. `base` has all that the rest may ask."""

from stagewire_operator.api.spec import PipelineSpec
from stagewire_operator.integrations.base import Integration, Program, Site
from stagewire_operator.integrations.omni import Omni
from stagewire_operator.integrations.vllm import Vllm

__all__ = ["Integration", "Program", "Site", "integration_of"]


def integration_of(spec: PipelineSpec) -> Integration:
    if spec.vllm:
        return Vllm(spec, spec.vllm)
    return Omni(spec, spec.vllm_omni) if spec.vllm_omni else Integration(spec)
