"""`spec.vllm`: prefill and decode from an unmodified vLLM image, behind vllm-router."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from stagewire.protocol.vllm import (
    API_KEY,
    DECODE,
    LISTEN_VARIABLE,
    PREFILL,
    ROUTER,
    TENSOR_SIZE,
    WORKERS_PREFIX,
)
from stagewire.units import KiB, format_size
from stagewire_operator.api import spec
from stagewire_operator.api.spec import Edge, PipelineSpec, Pool, Stage
from stagewire_operator.api.template import Container, Variable
from stagewire_operator.integrations.base import API_PORT, Program, Site
from stagewire_operator.integrations.serve_command import ServeCommand
from stagewire_operator.integrations.serving import (
    OURS,
    Serving,
    devices_of,
    has_own_stop_hook,
    with_ports,
)

# The operator never sees the model. This is Llama 3 8B's in 16 bits, and a 70B has 2.5 times it.
_TOKEN_BYTES = 128 * KiB
_TYPICAL_TOKENS, _MOST_TOKENS = 8192, 16384
_ROUTER_PORTS = {API_PORT: 8000, "prometheus": 29000}

_NO_API = "the router needs plain HTTP at a port; remove it"
_REFUSED = {
    "--kv-transfer-config": OURS,
    "--kv-offloading-size": "it would replace Stagewire's connector; remove it",
    "--api-key": f"the router must know it too; set the variable {API_KEY} instead",
    **dict.fromkeys(["--headless", "--uds", "--grpc", "--ssl-certfile"], _NO_API),
}
_AT_MOST_ONE = (
    ("--pipeline-parallel-size", "-pp"),
    ("--decode-context-parallel-size", "-dcp"),
    ("--prefill-context-parallel-size", "-pcp"),
    ("--nnodes",),
)
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_OWN_ALLOCATOR = "--enable-cumem-allocator", "--enable-sleep-mode"
_REFERENCE = re.compile(r"\$\$|\$\(([^()]+)\)")


class Vllm(Serving):
    field, title = "vllm", "vLLM"
    api = router = ROUTER
    servers = PREFILL, DECODE

    def __init__(self, spec: PipelineSpec, settings: spec.Vllm) -> None:
        super().__init__(spec, settings.model, settings.args)
        self._settings = settings

    def with_defaults(self) -> PipelineSpec:
        stages, edges = list(self.spec.stages), list(self.spec.edges)
        if ROUTER not in self.spec.ids:
            stages.append(Stage(name=ROUTER, template={"spec": {"containers": [{"name": ROUTER}]}}))
        plain = Edge(sender=PREFILL, receiver=DECODE)
        if str(plain) not in map(str, edges):
            edges.append(plain)
        at = list(map(str, edges)).index(str(plain))
        if edges[at].payload_size == plain.payload_size:
            edges[at] = replace(edges[at], payload_size=self._payload_size())
        has_engine = edges[at].engine != "Stream"
        return replace(self.spec, stages=[self._stage(s, has_engine) for s in stages], edges=edges)

    def template_faults(self, stage: Stage, container: Container, path: str) -> Iterator[str]:
        if stage.name not in self.servers:
            return
        serve = ServeCommand(container)
        yield from self._command_faults(serve, path, dict(self._refused_flags(serve)))
        expands = "expandable_segments:True" in serve.environment.get(_ALLOCATOR, "")
        if expands and self._value(serve, *_OWN_ALLOCATOR) is None:
            yield (
                f"{path}.env: vLLM refuses any KV connector while {_ALLOCATOR} has"
                " expandable_segments:True; remove that, or add --enable-cumem-allocator"
            )
        if has_own_stop_hook(container):
            yield f"{path}.lifecycle.preStop: Stagewire needs it to finish open requests; remove it"

    def hashed(self, stage: Stage) -> object:
        if stage.name == ROUTER:
            return self._api_key_sources()
        return self._settings if stage.name in self.servers else None

    def program(self, stage: Stage, container: Container, site: Site) -> Program:
        if stage.name == ROUTER:
            return self._router(container, site)
        serve = ServeCommand(container)
        config = {
            "kv_connector": "StagewireKVConnector",
            "kv_connector_module_path": "stagewire.vllm",
            "kv_role": "kv_producer" if stage.name == PREFILL else "kv_consumer",
            "kv_connector_extra_config": {"to": DECODE}
            if stage.name == PREFILL
            else {"from": PREFILL},
        }
        last = ["--kv-transfer-config", json.dumps(config)]
        if site.listen:  # a local run, in which only the router may be reached from elsewhere
            last += ["--host", "$(STAGEWIRE_HOST)"]
        port = str(site.ports[API_PORT])
        if not serve.plain or self._value(serve, "--port") != port:
            last += ["--port", port]
        program = self._serve(serve, stage.ranks, site, self._args, last)
        return dataclasses.replace(program, serves=True, devices=devices_of(stage, container))

    def _router(self, container: Container, site: Site) -> Program:
        env, env_from = self._api_key_sources()
        return Program(
            container.command or ["python", "-m", "stagewire.router"],
            container.args,
            env=[*env, *[{"name": LISTEN_VARIABLE, "value": site.listen}] * bool(site.listen)],
            env_from=env_from,
            is_ours=True,
            extra=("vllm_router", "vllm"),
        )

    def _api_key_sources(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Where prefill may have its key from. With the prefix, nothing else there has effect."""
        container = self._container(PREFILL)
        keys, wanted = list[Variable](), {API_KEY}
        for variable in reversed(container.env):  # a value may refer to earlier variables
            if variable.name in wanted:
                wanted = wanted - {variable.name} | {*_REFERENCE.findall(variable.value)}
                value = _REFERENCE.sub(
                    lambda found: f"$({WORKERS_PREFIX}{found[1]})" if found[1] else "$$",
                    variable.value,
                )
                keys.insert(0, replace(variable, name=WORKERS_PREFIX + variable.name, value=value))
        sources = [
            source | {"prefix": f"{WORKERS_PREFIX}{source.get('prefix', '')}"}
            for source in container.env_from
        ]
        return msgspec.to_builtins(keys), sources

    def _stage(self, stage: Stage, has_engine: bool) -> Stage:
        if stage.name == ROUTER:
            return with_ports(stage, _ROUTER_PORTS)
        if stage.name not in self.servers:
            return stage
        if stage.ranks == 1:
            stage = replace(stage, ranks=self._ranks(stage))
        over_tcp = not (self.spec.transport and self.spec.transport.protocol in ("rdma", "ascend"))
        pool = stage.pool or Pool()
        is_mooncake = any(edge.engine == "Mooncake" for edge in self.spec.edges)
        if has_engine and is_mooncake and over_tcp and pool.device is None:
            stage = replace(stage, pool=replace(pool, device="cpu"))  # vLLM takes a device's memory
        return self._with_api_port(stage)

    def _payload_size(self) -> str:
        """Room for one long prompt of a typical model."""
        serve = ServeCommand(self._container(PREFILL))
        tokens = self._number(serve, "--max-model-len") or _TYPICAL_TOKENS
        return format_size(_TOKEN_BYTES * min(-(-tokens // 1024) * 1024, _MOST_TOKENS))

    def _refused_flags(self, serve: ServeCommand) -> Iterator[tuple[str, str]]:
        yield from _REFUSED.items()
        for flags in _AT_MOST_ONE:
            if self._number(serve, *flags) > 1:
                given = next(flag for flag in flags if self._value(serve, flag) is not None)
                yield (
                    given,
                    f"the connector divides a model only by {TENSOR_SIZE[0]}, within one pod",
                )
        for flag in ("--distributed-executor-backend", "--data-parallel-backend"):
            if self._value(serve, flag) == "ray":
                yield flag, "the connector does not run under Ray; use mp"
        if self._value(serve, "--host") in ("localhost", "127.0.0.1", "::1"):
            yield "--host", "the router could not reach a loopback address; remove it"
