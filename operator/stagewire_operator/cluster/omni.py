"""Making an unmodified vLLM-Omni image a stage: the plug-in, the config, the flags and probes."""

from stagewire_operator.api import CONFIG_CONTAINER, PLUGIN_CONTAINER, PLUGIN_VOLUME
from stagewire_operator.api.omni import API_PORT
from stagewire_operator.api.spec import VllmOmni
from stagewire_operator.cluster.containers import init_step_like, stagewire_container, variables
from stagewire_operator.cluster.kube import Object
from stagewire_operator.cluster.settings import AgentImage
from stagewire_operator.plan import omni
from stagewire_operator.plan.world import PodPlan

_FOLDER = "/opt/stagewire-plugin"
_MOUNT = {"name": PLUGIN_VOLUME, "mountPath": _FOLDER}
_CONFIGURE = (
    f"import sys; sys.path.insert(0, '{_FOLDER}');"
    f" from stagewire.omni.configure import main; main('{_FOLDER}')"
)
_COPYING = {"requests": {"cpu": "20m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}}
_LOADING_SECONDS = 3600


def configure_pod(
    spec: Object, settings: VllmOmni, plan: PodPlan, image: AgentImage, domain: str
) -> None:
    """Change `spec` so that it runs `vllm serve`. `domain` is the namespace's DNS domain."""
    assert plan.omni is not None
    main = spec["containers"][0]
    main["volumeMounts"].append(_MOUNT)
    spec.setdefault("volumes", []).append({"name": PLUGIN_VOLUME, "emptyDir": {}})
    # Without this, vLLM finds its address by dialling a public one.
    if all(variable["name"] != "VLLM_HOST_IP" for variable in main["env"]):
        main["env"] += variables({"VLLM_HOST_IP": "$(STAGEWIRE_HOST)"})

    inject = ["python", "-m", "stagewire.omni.inject", _FOLDER]
    copier = stagewire_container(
        PLUGIN_CONTAINER, image, inject, volumeMounts=[_MOUNT], resources=_COPYING
    )
    writer = init_step_like(main, CONFIG_CONTAINER, ["-c", _CONFIGURE])
    layout = omni.layout_variable(plan.omni)
    writer["env"] += variables({name: omni.literal(value) for name, value in layout.items()})
    spec["initContainers"] = [copier, *spec.get("initContainers", ()), writer]

    # The writer has noted any that comes from the image or elsewhere, and the plug-in restores it.
    own = [each.get("value") for each in main["env"] if each["name"] == "PYTHONPATH"]
    main["env"] = [each for each in main["env"] if each["name"] != "PYTHONPATH"]
    main["env"] += variables({"PYTHONPATH": ":".join(filter(None, [_FOLDER, *own[-1:]]))})
    head = f"{plan.omni.head_name}.{domain}"
    main["command"] = main.get("command") or omni.COMMAND
    main["args"] = [*omni.arguments(settings, plan, _FOLDER, head), *main.get("args", ())]
    if plan.is_head:  # a worker has nothing to probe
        request = {"path": "/health", "port": plan.ports[API_PORT.name]}
        health = {"httpGet": request, "timeoutSeconds": 5, "periodSeconds": 5}
        main.setdefault("startupProbe", health | {"failureThreshold": _LOADING_SECONDS // 5})
        main.setdefault("readinessProbe", health)
        main.setdefault("livenessProbe", health | {"failureThreshold": 12})
