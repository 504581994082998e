"""`spec.vllm`: prefill and decode from an unmodified vLLM image, behind vllm-router."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from stagewire.protocol.vllm import (
    API_KEY,
    DATA_SIZE,
    DECODE,
    FIRST_VARIABLE,
    LAST_VARIABLE,
    LISTEN_VARIABLE,
    MODEL_VARIABLE,
    PREFILL,
    ROUTER,
    SEPARATOR,
    TENSOR_SIZE,
    WORKERS_PREFIX,
    ServeCall,
)
from stagewire.units import KiB, format_size
from stagewire_operator.api import InvalidSpec, spec
from stagewire_operator.api.spec import Edge, PipelineSpec, Pool, Port, Stage
from stagewire_operator.api.template import Container, Template, Variable
from stagewire_operator.integrations.base import API_PORT, Integration, Program, Site, literal
from stagewire_operator.integrations.serve_command import ServeCommand

# The operator never sees the model. This is Llama 3 8B's in 16 bits, and a 70B has 2.5 times it.
_TOKEN_BYTES = 128 * KiB
_TYPICAL_TOKENS, _MOST_TOKENS = 8192, 16384
_PORTS = {API_PORT: 8000, "prometheus": 29000}
_DEVICES = re.compile(r"(nvidia|amd)\.com/gpu|huawei\.com/(ascend|npu).*", re.IGNORECASE)

_OURS = "Stagewire sets it; remove it"
_NO_API = "the router needs plain HTTP at a port; remove it"
_REFUSED = {
    "--kv-transfer-config": _OURS,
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
_SLEEP = re.compile(r"(\S*sh -\w*c )?\S*sleep \w+;?\s*")


class Vllm(Integration):
    field, title = "vllm", "vLLM"
    api = router = ROUTER
    servers = PREFILL, DECODE

    def __init__(self, spec: PipelineSpec, settings: spec.Vllm) -> None:
        super().__init__(spec)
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
        if serve.replaces_path:
            yield f"{path}: its script drops the connector from PYTHONPATH; append :$PYTHONPATH"
        if other := next((name for name in serve.models if name != self._settings.model), None):
            yield f"{path}: it serves {other!r}; remove that, or make it spec.vllm.model"
        expands = "expandable_segments:True" in serve.environment.get(_ALLOCATOR, "")
        if expands and self._value(serve, *_OWN_ALLOCATOR) is None:
            yield (
                f"{path}.env: vLLM refuses any KV connector while {_ALLOCATOR} has"
                " expandable_segments:True; remove that, or add --enable-cumem-allocator"
            )
        for flag, why in self._refused_flags(serve):
            is_shared = serve.value(flag) is None
            yield f"{'spec.vllm.args' if is_shared else path}: {flag} cannot be used, as {why}"
        if (hook := container.lifecycle.get("preStop")) and not _only_sleeps(hook):
            yield f"{path}.lifecycle.preStop: Stagewire needs it to finish open requests; remove it"

    def hashed(self, stage: Stage) -> object:
        if stage.name == ROUTER:
            return self._api_key_sources()
        return self._settings if stage.name in self.servers else None

    def program(self, stage: Stage, container: Container, site: Site) -> Program:
        if stage.name == ROUTER:
            return self._router(container, site)
        serve, devices = ServeCommand(container), _devices(stage, container)
        config = {
            "kv_connector": "StagewireKVConnector",
            "kv_connector_module_path": "stagewire.vllm",
            "kv_role": "kv_producer" if stage.name == PREFILL else "kv_consumer",
            "kv_connector_extra_config": {"to": DECODE}
            if stage.name == PREFILL
            else {"from": PREFILL},
        }
        first = self._settings.args
        last = ["--kv-transfer-config", json.dumps(config)]
        if site.listen:  # a local run, in which only the router may be reached from elsewhere
            last += ["--host", "$(STAGEWIRE_HOST)"]
        port = str(site.ports[API_PORT])
        if not serve.plain or self._value(serve, "--port") != port:
            last += ["--port", port]
        env = {"VLLM_HOST_IP": "$(STAGEWIRE_HOST)"}  # or vLLM dials a public one to find its own
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if site.listen else {}
        model, command, args = literal(self._settings.model), serve.command, serve.args
        env[MODEL_VARIABLE] = model
        if call := serve.plain:
            command, args = call.program, call.completed(model, stage.ranks, first, last)
        else:
            env |= {FIRST_VARIABLE: SEPARATOR.join(first), LAST_VARIABLE: SEPARATOR.join(last)}
        return Program(
            command,
            args,
            env=[{"name": name, "value": value} for name, value in env.items()],
            serves=True,
            devices=devices,
        )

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
            return _with_ports(stage, _PORTS)
        if stage.name not in self.servers:
            return stage
        container = self._container(stage.name)
        serve = ServeCommand(container)
        if stage.ranks == 1:
            flags = [each for each in (TENSOR_SIZE, DATA_SIZE) if self._value(serve, *each)]
            sized = math.prod(self._number(serve, *each) for each in flags) if flags else 0
            stage = replace(stage, ranks=min(sized or _devices(stage, container) or 1, 64))
        over_tcp = not (self.spec.transport and self.spec.transport.protocol in ("rdma", "ascend"))
        pool = stage.pool or Pool()
        is_mooncake = any(edge.engine == "Mooncake" for edge in self.spec.edges)
        if has_engine and is_mooncake and over_tcp and pool.device is None:
            stage = replace(stage, pool=replace(pool, device="cpu"))  # vLLM takes a device's memory
        port = self._number(serve, "--port") or _probed_port(container)
        if not port and self._value(serve, "--port") and container.ports:
            port = container.ports[0].container_port
        return _with_ports(stage, {API_PORT: port if 0 < port < 1 << 16 else _PORTS[API_PORT]})

    def _payload_size(self) -> str:
        """Room for one long prompt of a typical model."""
        serve = ServeCommand(self._container(PREFILL))
        tokens = self._number(serve, "--max-model-len") or _TYPICAL_TOKENS
        return format_size(_TOKEN_BYTES * min(-(-tokens // 1024) * 1024, _MOST_TOKENS))

    def _refused_flags(self, serve: ServeCommand) -> Iterator[tuple[str, str]]:
        for flag, why in _REFUSED.items():
            if self._value(serve, flag) is not None:
                yield flag, why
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
        shared = ServeCall([], self._settings.args).model
        if shared is not None and serve.value("--model") is None:
            yield "a model", "spec.vllm.model names it; remove it"
        if self._value(serve, "--host") in ("localhost", "127.0.0.1", "::1"):
            yield "--host", "the router could not reach a loopback address; remove it"

    def _container(self, name: str) -> Container:
        """The first of a stage. One whose template is not valid gets no pods."""
        with contextlib.suppress(InvalidSpec):
            stage = next(stage for stage in self.spec.stages if stage.name == name)
            return Template.read(stage.template).spec.containers[0]
        return Container(name=name)

    def _value(self, serve: ServeCommand, *flags: str) -> str | None:
        return serve.value(*flags, earlier=self._settings.args)

    def _number(self, serve: ServeCommand, *flags: str) -> int:
        """0 if it is not given as a number, which may end in k."""
        found = re.fullmatch(r"([0-9]{1,9})([kK]?)", self._value(serve, *flags) or "")
        return int(found[1]) * {"": 1, "k": 1000, "K": 1024}[found[2]] if found else 0


def _devices(stage: Stage, container: Container) -> int:
    """As in the pod, the template's own limit wins."""
    named = stage.accelerator.resource_name if stage.accelerator else ""
    for name, amount in container.resources.limits.items():
        if (name == named or _DEVICES.fullmatch(name)) and re.fullmatch("[0-9]{1,4}", str(amount)):
            return int(amount)
    return (stage.accelerator.count or stage.ranks) if stage.accelerator else 0


def _probed_port(container: Container) -> int:
    """Where the template expects vLLM, if its flags do not show that. 0 if it does not say."""
    named = {port.name: port.container_port for port in container.ports}
    for probe in (container.readiness_probe, container.startup_probe, container.liveness_probe):
        action = probe and (probe.get("httpGet") or probe.get("tcpSocket"))
        if isinstance(action, dict) and isinstance(port := action.get("port"), int | str):
            return port if isinstance(port, int) else named.get(port, 0)
    return named.get(API_PORT, 0)


def _with_ports(stage: Stage, wanted: dict[str, int]) -> Stage:
    named = {port.name for port in stage.ports}
    added = [Port(name=name, port=port) for name, port in wanted.items() if name not in named]
    return replace(stage, ports=[*stage.ports, *added])


def _only_sleeps(hook: dict[str, Any] | str) -> bool:
    """Such a hook waits for requests to stop coming, which ours does in its place."""
    action = hook.get("exec") if isinstance(hook, dict) else None
    command = action.get("command") if isinstance(action, dict) else None
    return "sleep" in hook or (
        isinstance(command, list) and bool(_SLEEP.fullmatch(" ".join(map(str, command))))
    )
