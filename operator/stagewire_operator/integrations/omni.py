"""`spec.vllmOmni`: vLLM-Omni's head and workers, from an unmodified image."""

import dataclasses
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from stagewire.protocol.omni import (
    CONFIG_FILE,
    LAYOUT_VARIABLE,
    LOADING_FILE,
    LOADING_SECONDS,
    SERVING_PREFIX,
    STOPPING_FILE,
    Layout,
    StageLayout,
)
from stagewire.protocol.vllm import DATA_SIZE, TENSOR_SIZE
from stagewire_operator.api.devices import device_count, engine_setup
from stagewire_operator.api.spec import Edge, PipelineSpec, Stage, VllmOmni
from stagewire_operator.api.template import Container
from stagewire_operator.integrations.base import API_PORT, Headless, Program, Site, literal
from stagewire_operator.integrations.probes import Call, probes_of
from stagewire_operator.integrations.serve_command import ServeCommand
from stagewire_operator.integrations.serving import (
    DEFAULT_PORT,
    OURS,
    Serving,
    devices_of,
    has_own_stop_hook,
    with_ports,
)

_PAYLOAD_SIZE = "512Mi"  # its KV caches reach 439 MB
_OWN_ADDRESS = "$(STAGEWIRE_HOST)"
_REFUSED = {
    "--deploy-config": "Stagewire writes one; name yours in spec.vllmOmni.baseConfig",
    **dict.fromkeys(["--stage-id", "--headless", "--omni-replica-address"], OURS),
    **dict.fromkeys(["--omni-master-address", "-oma", "--omni-master-port", "-omp"], OURS),
}
_OTHER_PARALLELISM = (
    *(DATA_SIZE, ("--pipeline-parallel-size", "-pp"), ("--cfg-parallel-size",), ("--use-hsdp",)),
    *(("--usp", "--ulysses-degree"), ("--ring", "--ring-degree"), ("--allgather-degree",)),
)


class Omni(Serving):
    field, title = "vllmOmni", "vLLM-Omni"

    def __init__(self, spec: PipelineSpec, settings: VllmOmni) -> None:
        super().__init__(spec, settings.model, settings.args)
        self.api = self.head = spec.omni_head
        self._settings = settings

    @property
    def api_scheme(self) -> str:
        return "https" if self._uses_tls(self._container(self.head or "")) else "http"

    def with_defaults(self) -> PipelineSpec:
        spec = self.spec
        in_order = sorted(spec.ids, key=spec.ids.__getitem__)
        edges = spec.edges or [Edge(sender=a, receiver=b) for a, b in pairwise(in_order)]
        stages = list(map(self._stage, spec.stages))
        return replace(spec, stages=stages, edges=list(map(_edge, edges)))

    def template_faults(self, stage: Stage, container: Container, path: str) -> Iterator[str]:
        return self._command_faults(ServeCommand(container), path, _REFUSED)

    def hashed(self, stage: Stage) -> object:
        return self._settings, self.head, self.layout(is_local=False)

    def layout(self, is_local: bool) -> Any:
        """In a local run, the base config assigns the devices."""
        spec, ids, omni = self.spec, self.spec.ids, self._settings
        stages = (
            StageLayout(ids[s.name], 1, s.ranks, 0 if is_local else self._devices(s))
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
        serve, is_head = ServeCommand(container), stage.name == self.head
        first, last = [*self._flags(stage, site), *self._args], []
        if is_head:
            last += ["--host", site.listen] if site.listen else []
            port = str(site.ports[API_PORT])
            if not serve.plain or self._value(serve, "--port") not in (None, port):
                last += ["--port", port]
        program = self._serve(serve, 1, site, first, last)  # the deploy config has the ranks
        if call := serve.open_ended:  # then it does not matter which release the client is of
            args = call.completed(literal(self._model), 1, first, last)
            program = dataclasses.replace(program, command=call.program, args=args)
        return dataclasses.replace(
            program,
            setup="stagewire.omni.configure",
            setup_env={LAYOUT_VARIABLE: literal(msgspec.json.encode(site.layout).decode())},
            serves=is_head,
            uses_tls=self._uses_tls(container),
            liveness_path=self._liveness_path(container) if is_head else "",
            headless=None if is_head else self._headless(container, site.folder),
        )

    def _flags(self, stage: Stage, site: Site) -> list[str]:
        is_head = stage.name == self.head
        flags = {
            "--deploy-config": f"{site.folder}/{CONFIG_FILE}",
            "--stage-id": self.spec.ids[stage.name],
            "--omni-master-address": _OWN_ADDRESS if is_head else site.head_address,
            "--omni-master-port": site.head_port,
        }
        if is_head:
            flags["--port"] = site.ports[API_PORT]
            flags |= dict.fromkeys(["--init-timeout", "--stage-init-timeout"], LOADING_SECONDS)
        words = ["--omni", *(str(word) for pair in flags.items() for word in pair)]
        return words if is_head else [*words, "--headless", "--omni-replica-address", _OWN_ADDRESS]

    def _headless(self, container: Container, folder: str) -> Headless:
        api = self._api_ports(container)
        stop = f"cd {folder}; : >{STOPPING_FILE}; while ls {SERVING_PREFIX}*; do sleep 1; done"
        return Headless(
            is_ready=["sh", "-c", f"test ! -e {folder}/{LOADING_FILE}"],
            drain=[] if has_own_stop_hook(container) else ["sh", "-c", stop],
            api_probes=[
                probe.kind
                for probe in probes_of(container)
                if probe.names_any(api) or any(not c.port and c.asks_api for c in probe.calls)
            ],
        )

    def _liveness_path(self, container: Container) -> str:
        """The head's /health fails while any stage has no worker, and a restart ends them all."""
        calls = self._api_calls(container, "livenessProbe")
        is_default = not container.liveness_probe
        return "/version" if is_default or any(call.asks_health for call in calls) else ""

    def _uses_tls(self, container: Container) -> bool:
        has_certificate = bool(self._value(ServeCommand(container), "--ssl-certfile"))
        return has_certificate or any(call.uses_tls for call in self._api_calls(container))

    def _api_calls(self, container: Container, kind: str = "") -> list[Call]:
        """Those of its probes, or of the one of that kind, that are not for another port."""
        probes = (probe for probe in probes_of(container) if kind in ("", probe.kind))
        ports = {0, *self._api_ports(container)}
        return [call for probe in probes for call in probe.calls if call.port in ports]

    def _api_ports(self, container: Container) -> set[int | str]:
        """The numbers and the name by which a template's probes may reach the API."""
        head = next(each for each in self.spec.stages if each.name == self.head)
        declared = (port.port for port in head.ports if port.name == API_PORT)
        ports: list[int | str] = [API_PORT, self._number(ServeCommand(container), "--port")]
        return {*filter(None, ports), *declared}

    def _stage(self, stage: Stage) -> Stage:
        serve = ServeCommand(self._container(stage.name))
        if stage.ranks == 1 and self._is_divided_otherwise(stage):
            stage = replace(stage, ranks=self._number(serve, *TENSOR_SIZE) or 1)
        elif stage.ranks == 1:
            count = stage.accelerator and stage.accelerator.count
            stage = replace(stage, ranks=count or self._ranks(stage))
        if stage.name != self.head:
            return stage
        calls = (c for p in probes_of(self._container(stage.name)) for c in p.calls if c.is_local)
        is_probed = any(call.asks_api or (serve.is_opaque and not call.path) for call in calls)
        has_port = is_probed or self._value(serve, "--port") is not None
        return (
            self._with_api_port(stage) if has_port else with_ports(stage, {API_PORT: DEFAULT_PORT})
        )

    def _is_divided_otherwise(self, stage: Stage) -> bool:
        """Whether its flags use its devices for more than tensor parallelism."""
        serve = ServeCommand(self._container(stage.name))
        return any(self._value(serve, *flags) not in (None, "1") for flags in _OTHER_PARALLELISM)

    def _devices(self, stage: Stage) -> int:
        own = self._is_divided_otherwise(stage) and devices_of(stage, self._container(stage.name))
        return own or device_count(stage)


def _edge(edge: Edge) -> Edge:
    plain = Edge(sender=edge.sender, receiver=edge.receiver)
    unsized = (edge.payload_size, edge.in_flight) == (plain.payload_size, plain.in_flight)
    return replace(edge, payload_size=_PAYLOAD_SIZE) if unsized else edge
