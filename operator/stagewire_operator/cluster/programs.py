"""Making a pod run an integration's program: the client, the command, probes and the drain."""

from dataclasses import replace
from decimal import Decimal

from stagewire.protocol.omni import IMAGE_PATH_FILE
from stagewire.units import MiB
from stagewire_operator.api import CONFIG_CONTAINER, PLUGIN_VOLUME
from stagewire_operator.cluster.accelerators import add_shared_memory
from stagewire_operator.cluster.containers import (
    init_step_like,
    our_container,
    unset_in,
    variables,
)
from stagewire_operator.cluster.fitting import Admitted, Need, resources, security_context
from stagewire_operator.cluster.kinds import Object
from stagewire_operator.cluster.settings import AgentImage
from stagewire_operator.integrations.base import API_PORT, Headless, Program
from stagewire_operator.plan.retirement import SWITCH_SECONDS
from stagewire_operator.plan.world import PodPlan

FOLDER = "/opt/stagewire-plugin"
MOUNT = {"name": PLUGIN_VOLUME, "mountPath": FOLDER}
_ROUTING_CPU = Need(Decimal("0.1"), Decimal("0.1"), Decimal("1.5"))
_ROUTING_MEMORY = Need(Decimal(256 * MiB), Decimal(256 * MiB), Decimal(2048 * MiB))
_LOADING_SECONDS, _NO_LIMIT = 3600, 1 << 30


def run_program(
    spec: Object, program: Program, plan: PodPlan, image: AgentImage, like: Admitted
) -> None:
    """A program of ours is fitted to the namespace as `like` is, which a user wrote."""
    main = spec["containers"][0]
    main["env"] += unset_in(main, program.env)
    if program.env_from:
        main["envFrom"] = [*program.env_from, *main.get("envFrom", ())]
    if program.is_ours:
        _run_our_image(spec, image, like)
    else:
        _inject_client(spec, program)
        add_shared_memory(spec)
        # Or a Service named vllm would set VLLM_PORT, which vLLM takes for its own setting.
        spec.setdefault("enableServiceLinks", False)
    main["command"], main["args"] = program.command, program.args
    if program.serves:
        _probe_server(main, plan, program)
    if program.headless:
        _probe_worker(main, program.headless)
    if plan.calls:
        _probe_router(main, plan)
    if plan.is_server:
        # The agent answers when no router will call, and no request is open.
        released = {"path": "/released", "port": plan.agent.ports.metrics}
        main.setdefault("lifecycle", {})["preStop"] = {"httpGet": released}


def _run_our_image(spec: Object, image: AgentImage, like: Admitted) -> None:
    main = spec["containers"][0]
    if not main.get("image"):
        if "securityContext" in like.spec:
            spec.setdefault("securityContext", like.spec["securityContext"])
        ours = our_container(main["name"], image, []) | {"securityContext": security_context(like)}
        main |= {field: main.get(field) or value for field, value in ours.items()}
    alone = replace(like, spec={"containers": like.spec["containers"]})
    main.setdefault("resources", resources(_ROUTING_CPU, _ROUTING_MEMORY, alone))


def _inject_client(spec: Object, program: Program) -> None:
    main = spec["containers"][0]
    main["volumeMounts"].append(MOUNT)
    spec.setdefault("volumes", []).append({"name": PLUGIN_VOLUME, "emptyDir": {}})
    # This step notes any PYTHONPATH from the image or elsewhere, and the client restores it.
    if program.setup:
        step = init_step_like(main, CONFIG_CONTAINER, ["-c", program.setup_source(FOLDER)])
        step["env"] += variables(program.setup_env)
    else:
        note = ["sh", "-c", f'printf %s "$PYTHONPATH" >{FOLDER}/{IMAGE_PATH_FILE}']
        step = init_step_like(main, CONFIG_CONTAINER, []) | {"command": note}
    spec["initContainers"] = [*spec.get("initContainers", ()), step]

    own = [each.get("value") for each in main["env"] if each["name"] == "PYTHONPATH"]
    main["env"] = [each for each in main["env"] if each["name"] != "PYTHONPATH"]
    main["env"] += variables({"PYTHONPATH": ":".join(filter(None, [FOLDER, *own[-1:]]))})


def _probe_server(main: Object, plan: PodPlan, program: Program) -> None:
    request = {"path": "/health", "port": plan.ports[API_PORT]}
    request |= {"scheme": "HTTPS"} if program.uses_tls else {}
    health = {"httpGet": request, "timeoutSeconds": 5, "periodSeconds": 5}
    patience = _NO_LIMIT if plan.is_head else _LOADING_SECONDS // 5  # it waits for its workers
    main.setdefault("startupProbe", health | {"failureThreshold": patience})
    main.setdefault("readinessProbe", health)
    liveness = main.setdefault("livenessProbe", health | {"failureThreshold": 12})
    if program.liveness_path:
        timing = {name: value for name, value in liveness.items() if name != "exec"}
        asked = liveness.get("httpGet", request) | {"path": program.liveness_path}
        main["livenessProbe"] = timing | {"httpGet": asked}


def _probe_worker(main: Object, worker: Headless) -> None:
    for kind in worker.api_probes:
        del main[kind]
    probe = {"exec": {"command": worker.is_ready}, "timeoutSeconds": 5, "periodSeconds": 2}
    main.setdefault("readinessProbe", probe)
    if worker.drain:
        main.setdefault("lifecycle", {})["preStop"] = {"exec": {"command": worker.drain}}


def _probe_router(main: Object, plan: PodPlan) -> None:
    """It listens only once it has workers. With an API key, its /health would refuse a probe."""
    listening = {"tcpSocket": {"port": plan.ports[API_PORT]}, "periodSeconds": 2}
    main.setdefault("startupProbe", listening | {"failureThreshold": _NO_LIMIT})
    main.setdefault("readinessProbe", listening | {"successThreshold": 2})
    pause = ["python", "-c", f"import time; time.sleep({SWITCH_SECONDS})"]  # to leave its Service
    main.setdefault("lifecycle", {}).setdefault("preStop", {"exec": {"command": pause}})
