"""What `spec.vllm` and `spec.vllmOmni` share: a stage that runs `vllm serve`, however written."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from stagewire.protocol.vllm import (
    DATA_SIZE,
    FIRST_VARIABLE,
    LAST_VARIABLE,
    MODEL_VARIABLE,
    SEPARATOR,
    TENSOR_SIZE,
    ServeCall,
)
from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.spec import PipelineSpec, Port, Stage
from stagewire_operator.api.template import Container, Template
from stagewire_operator.integrations.base import API_PORT, Integration, Program, Site, literal
from stagewire_operator.integrations.probes import probes_of
from stagewire_operator.integrations.serve_command import ServeCommand

OURS = "Stagewire sets it; remove it"
DEFAULT_PORT, _MOST_RANKS = 8000, 64
_DEVICES = re.compile(r"(nvidia|amd)\.com/gpu|huawei\.com/(ascend|npu).*", re.IGNORECASE)
_SLEEP = re.compile(r"(\S*sh -\w*c )?\S*sleep \w+;?\s*")


class Serving(Integration):
    def __init__(self, spec: PipelineSpec, model: str, args: Sequence[str]) -> None:
        """`args` are for every stage."""
        super().__init__(spec)
        self._model, self._args = model, args

    def _serve(
        self, serve: ServeCommand, ranks: int, site: Site, first: Sequence[str], last: Sequence[str]
    ) -> Program:
        """The template's own flags win over those that come `first`, and lose to the `last`."""
        env = {"VLLM_HOST_IP": "$(STAGEWIRE_HOST)"}  # or vLLM dials a public one to find its own
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if site.listen else {}
        model, command, args = literal(self._model), serve.command, serve.args
        env[MODEL_VARIABLE] = model
        if call := serve.plain:
            command, args = call.program, call.completed(model, ranks, first, last)
        else:
            env |= {FIRST_VARIABLE: SEPARATOR.join(first), LAST_VARIABLE: SEPARATOR.join(last)}
        return Program(command, args, env=[{"name": k, "value": v} for k, v in env.items()])

    def _command_faults(
        self, serve: ServeCommand, path: str, refused: Mapping[str, str]
    ) -> Iterator[str]:
        """`refused` has the flags that cannot be used, each with the reason."""
        if serve.replaces_path:
            yield f"{path}: its script drops the connector from PYTHONPATH; append :$PYTHONPATH"
        if other := next((name for name in serve.models if name != self._model), None):
            yield f"{path}: it serves {other!r}; remove that, or make it spec.{self.field}.model"
        faults = {
            flag: why for flag, why in refused.items() if self._value(serve, flag) is not None
        }
        if ServeCall([], list(self._args)).model is not None and serve.value("--model") is None:
            faults["a model"] = f"spec.{self.field}.model names it; remove it"
        for flag, why in faults.items():
            where = f"spec.{self.field}.args" if serve.value(flag) is None else path
            yield f"{where}: {flag} cannot be used, as {why}"

    def _ranks(self, stage: Stage) -> int:
        """As its flags say, or else one for each of its devices."""
        container = self._container(stage.name)
        serve = ServeCommand(container)
        flags = [each for each in (TENSOR_SIZE, DATA_SIZE) if self._value(serve, *each)]
        sized = math.prod(self._number(serve, *each) for each in flags) if flags else 0
        return min(sized or devices_of(stage, container) or 1, _MOST_RANKS)

    def _with_api_port(self, stage: Stage) -> Stage:
        """Where its template has vLLM listen."""
        container = self._container(stage.name)
        serve = ServeCommand(container)
        port = self._number(serve, "--port") or _probed_port(container)
        if not port and self._value(serve, "--port") and container.ports:
            port = container.ports[0].container_port
        return with_ports(stage, {API_PORT: port if 0 < port < 1 << 16 else DEFAULT_PORT})

    def _container(self, name: str) -> Container:
        """The first of a stage. One whose template is not valid gets no pods."""
        with contextlib.suppress(InvalidSpec):
            stage = next(stage for stage in self.spec.stages if stage.name == name)
            return Template.read(stage.template).spec.containers[0]
        return Container(name=name)

    def _value(self, serve: ServeCommand, *flags: str) -> str | None:
        return serve.value(*flags, earlier=self._args)

    def _number(self, serve: ServeCommand, *flags: str) -> int:
        """0 if it is not given as a number, which may end in k."""
        found = re.fullmatch(r"([0-9]{1,9})([kK]?)", self._value(serve, *flags) or "")
        return int(found[1]) * {"": 1, "k": 1000, "K": 1024}[found[2]] if found else 0


def devices_of(stage: Stage, container: Container) -> int:
    """As in the pod, the template's own limit wins."""
    named = stage.accelerator.resource_name if stage.accelerator else ""
    for name, amount in container.resources.limits.items():
        if (name == named or _DEVICES.fullmatch(name)) and re.fullmatch("[0-9]{1,4}", str(amount)):
            return int(amount)
    return (stage.accelerator.count or stage.ranks) if stage.accelerator else 0


def with_ports(stage: Stage, wanted: dict[str, int]) -> Stage:
    named = {port.name for port in stage.ports}
    added = [Port(name=name, port=port) for name, port in wanted.items() if name not in named]
    return replace(stage, ports=[*stage.ports, *added])


def has_own_stop_hook(container: Container) -> bool:
    """One that only sleeps waits for requests to stop coming, which ours does in its place."""
    if not (hook := container.lifecycle.get("preStop")):
        return False
    action = hook.get("exec") if isinstance(hook, dict) else None
    command = action.get("command") if isinstance(action, dict) else None
    sleeps = isinstance(command, list) and _SLEEP.fullmatch(" ".join(map(str, command)))
    return not ("sleep" in hook or sleeps)


def _probed_port(container: Container) -> int:
    """Where the template expects vLLM, if its flags do not show that. 0 if it does not say."""
    serve, declared = ServeCommand(container), {port.container_port for port in container.ports}
    shows_all_flags = serve.plain and serve.value("--config") is None
    calls = [(p.command, call) for p in probes_of(container) for call in p.calls if call.is_local]
    others = (  # a command may be waiting for a sidecar
        call.port for command, call in calls if not (command and (call.path or shows_all_flags))
    )
    ports = (
        *(call.port for _, call in calls if call.asks_api),
        *sorted(others, key=lambda port: (port != DEFAULT_PORT, port not in declared)),
        *(port.container_port for port in container.ports if port.name == API_PORT),
    )
    port = next(filter(None, ports), 0)
    return port if isinstance(port, int) else 0
