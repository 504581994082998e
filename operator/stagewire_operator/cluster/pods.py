"""A stage's template, made into a pod with an agent."""

import copy

import msgspec

from stagewire.pool.layout import pool_size
from stagewire.protocol.local import SOCKET_NAME
from stagewire.units import MiB, format_size
from stagewire_operator.api import (
    AGENT_CONTAINER,
    ENGINE_CONTAINER,
    GROUP,
    HOST_NETWORK_LABEL,
    NODE_CONTAINER,
    NODE_VOLUME,
    PLAN_ANNOTATION,
    POD_INDEX_LABEL,
    POOL_VOLUME,
    REPLICA_ID_LABEL,
    REPLICA_ID_MARK,
    REPLICA_LABEL,
    SECRET_VOLUME,
    SET_LABEL,
)
from stagewire_operator.api.devices import device_count
from stagewire_operator.api.quantities import parse_size
from stagewire_operator.api.spec import Stage
from stagewire_operator.api.template import Template
from stagewire_operator.cluster import programs
from stagewire_operator.cluster.accelerators import add_accelerators
from stagewire_operator.cluster.children import labels, owned_by, peers_service
from stagewire_operator.cluster.containers import (
    CONFINED,
    init_step_like,
    stagewire_container,
    variables,
)
from stagewire_operator.cluster.kube import STAGE, Object
from stagewire_operator.cluster.podports import apply_ports, container_port
from stagewire_operator.cluster.settings import AgentImage
from stagewire_operator.control.identity import SECRET_FILE
from stagewire_operator.integrations import Integration
from stagewire_operator.plan.environment import agent_environment, site_of, stage_environment
from stagewire_operator.plan.sizing import grace_period, memory_limit, memory_request
from stagewire_operator.plan.world import PodPlan

READY_GATE = f"{GROUP}/replica-ready"

_POOL_FOLDER = "/run/stagewire"
_SECRET_FOLDER = "/etc/stagewire"
_NODE_FOLDER = "/run/stagewire-node"  # the same on the host and in the agent
_NODE_MOUNT = {"name": NODE_VOLUME, "mountPath": _NODE_FOLDER}
_SOCKET = f"{_POOL_FOLDER}/{SOCKET_NAME}"
_POOL_MOUNT = {"name": POOL_VOLUME, "mountPath": _POOL_FOLDER}
_HOST = {"name": "STAGEWIRE_HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
_UID = {"name": "STAGEWIRE_POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
_AGENT = ["python", "-m", "stagewire.agent"]
_TRY_ENGINES = ["-m", "stagewire.doctor.readiness"]
_SAVED_STATE = 8 * MiB  # room beside the pool for the saved assignment and its replacement


def build_pod(
    pipeline: Object,
    owner: Object,
    stage: Stage,
    plan: PodPlan,
    image: AgentImage,
    secret_name: str,
    integration: Integration | None = None,
) -> Object:
    template = copy.deepcopy(stage.template)
    metadata, spec = template.get("metadata", {}), template["spec"]
    metadata |= {"name": plan.name, "ownerReferences": owned_by(STAGE, owner)}
    metadata.pop("namespace", None)
    metadata["labels"] = _with_replica_id(metadata.get("labels", {}), plan) | {
        **labels(pipeline, plan.stage),
        REPLICA_LABEL: str(plan.replica),
        REPLICA_ID_LABEL: plan.replica_id,
        POD_INDEX_LABEL: str(plan.index),
        SET_LABEL: plan.pod_set,
        **({HOST_NETWORK_LABEL: "true"} if plan.host_network else {}),
    }
    metadata["annotations"] = {
        "kubectl.kubernetes.io/default-container": spec["containers"][0]["name"],
        **_with_replica_id(metadata.get("annotations", {}), plan),
        PLAN_ANNOTATION: msgspec.json.encode(plan).decode(),
    }

    apply_ports(spec, stage, plan)
    if plan.host_network and spec.get("dnsPolicy", "ClusterFirst") == "ClusterFirst":
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"  # or it would fall back to the node's
    leader, domain = "", f"{pipeline['metadata']['namespace']}.svc"
    if plan.leader or plan.is_head:
        spec |= {"hostname": plan.name, "subdomain": peers_service(owner)}
    if plan.is_gated:
        spec["readinessGates"] = [*spec.get("readinessGates", ()), {"conditionType": READY_GATE}]
    if plan.leader:
        leader = f"{plan.leader}.{peers_service(owner)}.{domain}"
    if stage.accelerator:
        add_accelerators(spec, stage.accelerator, device_count(stage))
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        _connect_container(container, plan, leader)
    if integration and integration.runs(stage.name):
        head = f"{plan.registration.head_name}.{domain}" if plan.registration else ""
        first = Template.read(stage.template).spec.containers[0]
        program = integration.program(stage, first, site_of(plan, programs.FOLDER, head))
        programs.run_program(spec, program, plan, image)
    spec["initContainers"] = [_agent(plan, image), *spec.get("initContainers", ())]
    if any(end.engine for end in plan.ends):
        spec["initContainers"].append(
            init_step_like(spec["containers"][0], ENGINE_CONTAINER, _TRY_ENGINES)
        )
    spec["volumes"] = [*spec.get("volumes", ()), *_volumes(secret_name, stage, plan)]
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


def _with_replica_id(values: dict[str, str], plan: PodPlan) -> dict[str, str]:
    """Fill in the replica's id, by which a gang scheduler's label or annotation names a group."""
    return {k: v.replace(REPLICA_ID_MARK, plan.replica_id) for k, v in values.items()}


def _connect_container(container: Object, plan: PodPlan, leader: str) -> None:
    """Give a user's container the variables and the mount by which it reaches the agent."""
    # Ours come first, so that the template's own variables can refer to them.
    added = [*variables(stage_environment(plan, _SOCKET, leader)), _HOST]
    container["env"] = [*added, *container.get("env", ())]
    container["volumeMounts"] = [*container.get("volumeMounts", ()), _POOL_MOUNT]
    container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")


def _share_node_folder(spec: Object, image: AgentImage) -> None:
    """Mount the node's folder. Root owns it, so an init container makes it writable for all."""
    agent = spec["initContainers"][0]
    agent["volumeMounts"].append(_NODE_MOUNT)
    folder = {"path": _NODE_FOLDER, "type": "DirectoryOrCreate"}
    spec["volumes"].append({"name": NODE_VOLUME, "hostPath": folder})
    opener = stagewire_container(
        NODE_CONTAINER,
        image,
        ["python", "-c", f"import os; os.chmod('{_NODE_FOLDER}', 0o1777)"],
        volumeMounts=[_NODE_MOUNT],
        resources=agent["resources"],  # a quota may demand some, and these add nothing
        securityContext={"runAsNonRoot": False, "runAsUser": 0, **CONFINED},
    )
    spec["initContainers"].insert(0, opener)


def _agent(plan: PodPlan, image: AgentImage) -> Object:
    ports, edges = plan.agent.ports, plan.agent.edges
    environment = agent_environment(plan, _SOCKET, f"{_SECRET_FOLDER}/{SECRET_FILE}", _NODE_FOLDER)
    probe = {"httpGet": {"path": "/healthz", "port": ports.metrics}, "timeoutSeconds": 5}
    return stagewire_container(AGENT_CONTAINER, image, _AGENT) | {
        "restartPolicy": "Always",  # a native sidecar: it starts first and stops last
        "env": [*variables(environment), _HOST, _UID],
        "ports": [
            container_port(f"sw-{name}", port, plan)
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
    }


def _volumes(secret_name: str, stage: Stage, plan: PodPlan) -> list[Object]:
    size = format_size(pool_size(plan.agent.edges) + _SAVED_STATE + parse_size(stage.scratch_size))
    return [
        {"name": POOL_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": size}},
        {"name": SECRET_VOLUME, "secret": {"secretName": secret_name}},
    ]
