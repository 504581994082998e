"""`spec.vllmOmni`: vLLM-Omni's head and workers, from an unmodified image."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from stagewire.protocol.omni import CONFIG_FILE, LAYOUT_VARIABLE, Layout, StageLayout
from stagewire_operator.api.devices import device_count, engine_setup
from stagewire_operator.api.spec import Edge, PipelineSpec, Port, Stage, VllmOmni
from stagewire_operator.api.template import Container
from stagewire_operator.integrations.base import API_PORT, Integration, Program, Site, literal

_PAYLOAD_SIZE = "512Mi"  # its KV caches reach 439 MB
_OWN_ADDRESS = "$(STAGEWIRE_HOST)"


class Omni(Integration):
    field, title = "vllmOmni", "vLLM-Omni"

    def __init__(self, spec: PipelineSpec, settings: VllmOmni) -> None:
        super().__init__(spec)
        self.api = self.head = spec.omni_head
        self._settings = settings

    def with_defaults(self) -> PipelineSpec:
        spec = self.spec
        in_order = sorted(spec.ids, key=spec.ids.__getitem__)
        edges = spec.edges or [Edge(sender=a, receiver=b) for a, b in pairwise(in_order)]
        stages = [_stage(stage, stage.name == self.head) for stage in spec.stages]
        return replace(spec, stages=stages, edges=list(map(_edge, edges)))

    def hashed(self, stage: Stage) -> object:
        return self._settings, self.head, self.layout({}, is_local=False)

    def layout(self, replicas: Mapping[str, int], is_local: bool) -> Any:
        """In a local run, the base config assigns the devices."""
        spec, ids, omni = self.spec, self.spec.ids, self._settings
        stages = (
            StageLayout(
                ids[s.name], replicas.get(s.name, 1), s.ranks, 0 if is_local else device_count(s)
            )
            for s in sorted(spec.stages, key=lambda stage: ids[stage.name])
        )
        edges = sorted((ids[edge.sender], ids[edge.receiver]) for edge in spec.edges)
        trusting = "--trust-remote-code" in omni.args
        devices = {stage.name: engine_setup(spec, stage).device for stage in spec.stages}
        pools = sorted(
            (ids[edge.sender], ids[edge.receiver], devices[edge.receiver])
            for edge in spec.edges
            if edge.engine != "Stream" and devices[edge.receiver] != "cpu"
        )
        layout = Layout(omni.model, (*stages,), (*edges,), omni.base_config, trusting, (*pools,))
        return msgspec.json.decode(msgspec.json.encode(layout))

    def program(self, stage: Stage, container: Container, site: Site) -> Program:
        is_head = stage.name == self.head
        flags = {
            "--deploy-config": f"{site.folder}/{CONFIG_FILE}",
            "--stage-id": self.spec.ids[stage.name],
            "--omni-master-address": _OWN_ADDRESS if is_head else site.head_address,
            "--omni-master-port": site.head_port,
        }
        words = ["--omni", *(str(word) for pair in flags.items() for word in pair)]
        if is_head:
            words += ["--host", site.listen] if site.listen else []
            words += ["--port", str(site.ports[API_PORT])]
        else:
            words += ["--headless", "--omni-replica-address", _OWN_ADDRESS]
        return Program(
            container.command or ["vllm", "serve"],
            [literal(self._settings.model), *words, *self._settings.args, *container.args],
            # Without this, vLLM finds its address by dialling a public one.
            env=[{"name": "VLLM_HOST_IP", "value": _OWN_ADDRESS}],
            setup="stagewire.omni.configure",
            setup_env={LAYOUT_VARIABLE: literal(msgspec.json.encode(site.layout).decode())},
            serves=is_head,  # a worker has nothing to probe
        )


def _edge(edge: Edge) -> Edge:
    plain = Edge(sender=edge.sender, receiver=edge.receiver)
    unsized = (edge.payload_size, edge.in_flight) == (plain.payload_size, plain.in_flight)
    return replace(edge, payload_size=_PAYLOAD_SIZE) if unsized else edge


def _stage(stage: Stage, is_head: bool) -> Stage:
    if stage.ranks == 1 and stage.accelerator and stage.accelerator.count:
        stage = replace(stage, ranks=stage.accelerator.count)
    if is_head and all(port.name != API_PORT for port in stage.ports):
        stage = replace(stage, ports=[*stage.ports, Port(name=API_PORT, port=8000)])
    return stage
