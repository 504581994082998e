"""The defaults that `vllmOmni` brings. A CRD's own cannot depend on another field."""

from itertools import pairwise

from msgspec.structs import replace

from stagewire_operator.api.spec import Edge, PipelineSpec, Port, Stage

API_PORT = Port(name="http", port=8000)
_PAYLOAD_SIZE = "512Mi"  # its KV caches reach 439 MB


def with_omni_defaults(spec: PipelineSpec) -> PipelineSpec:
    if spec.vllm_omni is None:
        return spec
    in_order = sorted(spec.ids, key=spec.ids.__getitem__)
    edges = spec.edges or [Edge(sender=a, receiver=b) for a, b in pairwise(in_order)]
    stages = [_stage(stage, stage.name == spec.head) for stage in spec.stages]
    return replace(spec, stages=stages, edges=list(map(_edge, edges)))


def _edge(edge: Edge) -> Edge:
    plain = Edge(sender=edge.sender, receiver=edge.receiver)
    unsized = (edge.payload_size, edge.in_flight) == (plain.payload_size, plain.in_flight)
    return replace(edge, payload_size=_PAYLOAD_SIZE) if unsized else edge


def _stage(stage: Stage, is_head: bool) -> Stage:
    if stage.ranks == 1 and stage.accelerator and stage.accelerator.count:
        stage = replace(stage, ranks=stage.accelerator.count)
    if is_head and all(port.name != API_PORT.name for port in stage.ports):
        stage = replace(stage, ports=[*stage.ports, API_PORT])
    return stage
