"""A stage's template, made into a pod with an agent."""

import copy
from dataclasses import dataclass

import msgspec

from stagewire.pool.layout import pool_size
from stagewire.protocol.local import SOCKET_NAME
from stagewire.units import MiB, format_size
from stagewire_operator.api import (
    AGENT_CONTAINER,
    GROUP,
    NODE_CONTAINER,
    NODE_VOLUME,
    POOL_VOLUME,
    REPLICA_LABEL,
    SECRET_VOLUME,
)
from stagewire_operator.cluster.children import labels, owned_by, secret_name
from stagewire_operator.cluster.kube import STAGE, Object
from stagewire_operator.control.identity import SECRET_FILE
from stagewire_operator.plan.environment import agent_environment, stage_environment
from stagewire_operator.plan.sizing import grace_period, memory_limit, memory_request
from stagewire_operator.plan.world import PodPlan

PLAN_ANNOTATION = f"{GROUP}/plan"

_POOL_FOLDER = "/run/stagewire"
_SECRET_FOLDER = "/etc/stagewire"
_NODE_FOLDER = "/run/stagewire-node"  # the same on the host and in the agent
_NODE_MOUNT = {"name": NODE_VOLUME, "mountPath": _NODE_FOLDER}
_CONFINED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
_SOCKET = f"{_POOL_FOLDER}/{SOCKET_NAME}"
_POOL_MOUNT = {"name": POOL_VOLUME, "mountPath": _POOL_FOLDER}
_HOST = {"name": "STAGEWIRE_HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
_UID = {"name": "STAGEWIRE_POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
_AGENT = ["python", "-m", "stagewire.agent"]
_SAVED_STATE = 8 * MiB  # beside the pool: the assignment, and its next draft


@dataclass(frozen=True)
class AgentImage:
    name: str
    pull_policy: str
    pull_secrets: tuple[str, ...] = ()


def build_pod(
    pipeline: Object, owner: Object, template: Object, plan: PodPlan, image: AgentImage
) -> Object:
    template = copy.deepcopy(template)
    metadata, spec = template.get("metadata", {}), template["spec"]

    metadata |= {"name": plan.name, "ownerReferences": owned_by(STAGE, owner)}
    metadata.pop("namespace", None)
    ours = labels(pipeline, plan.stage) | {REPLICA_LABEL: str(plan.replica)}
    metadata["labels"] = metadata.get("labels", {}) | ours
    metadata["annotations"] = {
        "kubectl.kubernetes.io/default-container": spec["containers"][0]["name"],
        **metadata.get("annotations", {}),
        PLAN_ANNOTATION: msgspec.json.encode(plan).decode(),
    }

    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        _connect_container(container, plan)
    spec["initContainers"] = [_agent(plan, image), *spec.get("initContainers", ())]
    spec["volumes"] = [*spec.get("volumes", ()), *_volumes(pipeline, plan)]
    agent = plan.agent
    if agent.transport.shared_memory:
        _share_node_folder(spec, image)
    spec["terminationGracePeriodSeconds"] = grace_period(agent.stage_grace, agent.drain_timeout)
    for name in image.pull_secrets:
        if {"name": name} not in spec.setdefault("imagePullSecrets", []):
            spec["imagePullSecrets"].append({"name": name})
    if not spec.keys() & {"serviceAccountName", "serviceAccount"}:
        spec.setdefault("automountServiceAccountToken", False)
    return {"metadata": metadata, "spec": spec}


def _connect_container(container: Object, plan: PodPlan) -> None:
    # Ours come first, so that the template's own variables can refer to them.
    ours = [*_variables(stage_environment(plan, _SOCKET)), _HOST]
    container["env"] = [*ours, *container.get("env", ())]
    container["volumeMounts"] = [*container.get("volumeMounts", ()), _POOL_MOUNT]
    container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")


def _share_node_folder(spec: Object, image: AgentImage) -> None:
    """The kubelet makes the folder root's. Its owner opens it, which takes no capability."""
    agent = spec["initContainers"][0]
    agent["volumeMounts"].append(_NODE_MOUNT)
    folder = {"path": _NODE_FOLDER, "type": "DirectoryOrCreate"}
    spec["volumes"].append({"name": NODE_VOLUME, "hostPath": folder})
    opener = {
        "name": NODE_CONTAINER,
        "image": image.name,
        "imagePullPolicy": image.pull_policy,
        "command": ["python", "-c", f"import os; os.chmod('{_NODE_FOLDER}', 0o1777)"],
        "volumeMounts": [_NODE_MOUNT],
        "resources": agent["resources"],  # a quota may demand some, and these add nothing
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"runAsNonRoot": False, "runAsUser": 0, **_CONFINED},
    }
    spec["initContainers"].insert(0, opener)


def _agent(plan: PodPlan, image: AgentImage) -> Object:
    ports, edges = plan.agent.ports, plan.agent.edges
    environment = agent_environment(plan, _SOCKET, f"{_SECRET_FOLDER}/{SECRET_FILE}", _NODE_FOLDER)
    probe = {"httpGet": {"path": "/healthz", "port": ports.health}, "timeoutSeconds": 5}
    return {
        "name": AGENT_CONTAINER,
        "image": image.name,
        "imagePullPolicy": image.pull_policy,
        "command": _AGENT,
        "restartPolicy": "Always",  # a native sidecar: it starts first and stops last
        "env": [*_variables(environment), _HOST, _UID],
        "ports": [
            {"name": f"sw-{name}", "containerPort": port}
            for name, port in msgspec.structs.asdict(ports).items()
        ],
        "volumeMounts": [
            _POOL_MOUNT,
            {"name": SECRET_VOLUME, "mountPath": _SECRET_FOLDER, "readOnly": True},
        ],
        "resources": {
            "requests": {"cpu": "20m", "memory": str(memory_request(edges))},
            "limits": {"memory": str(memory_limit(edges))},
        },
        "startupProbe": probe | {"periodSeconds": 1, "failureThreshold": 300},
        "livenessProbe": probe | {"failureThreshold": 6, "terminationGracePeriodSeconds": 1},
        # A sidecar gets SIGTERM only once the stage has exited; this runs when the stop begins.
        "lifecycle": {"preStop": {"exec": {"command": [*_AGENT, "drain"]}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65532, **_CONFINED},
    }


def _volumes(pipeline: Object, plan: PodPlan) -> list[Object]:
    size = format_size(pool_size(plan.agent.edges) + _SAVED_STATE)
    return [
        {"name": POOL_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": size}},
        {"name": SECRET_VOLUME, "secret": {"secretName": secret_name(pipeline)}},
    ]


def _variables(values: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": value} for name, value in values.items()]
