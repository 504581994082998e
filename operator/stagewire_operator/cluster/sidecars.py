"""Adding our own containers to a stage's pod: the agent, and the steps that run before it."""

from collections.abc import Sequence

import msgspec

from stagewire_operator.api import (
    AGENT_CONTAINER,
    CONFIG_CONTAINER,
    ENGINE_CONTAINER,
    GANG_CONTAINER,
    GANG_VOLUME,
    NODE_CONTAINER,
    NODE_VOLUME,
    PLUGIN_CONTAINER,
    PLUGIN_VOLUME,
    SECRET_VOLUME,
    UNPLACED_LABEL,
)
from stagewire_operator.api.spec import Agent
from stagewire_operator.cluster import fitting, programs
from stagewire_operator.cluster.containers import (
    HOST,
    POOL_MOUNT,
    SOCKET,
    is_device,
    our_container,
    variables,
)
from stagewire_operator.cluster.kinds import Object
from stagewire_operator.cluster.podports import container_port
from stagewire_operator.cluster.settings import AgentImage
from stagewire_operator.control.identity import SECRET_FILE
from stagewire_operator.plan.environment import agent_environment
from stagewire_operator.plan.world import PodPlan

_SECRET_FOLDER = "/etc/stagewire"
_NODE_FOLDER = "/run/stagewire-node"  # the same on the host and in the agent
_NODE_MOUNT = {"name": NODE_VOLUME, "mountPath": _NODE_FOLDER}
_GANG_FOLDER = "/run/stagewire-gang"
_UID = {"name": "STAGEWIRE_POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
_AGENT = ["python", "-m", "stagewire.agent"]
_BARE_PYTHON = ["python", "-I", "-S", "-c"]
# A service mesh sends HTTP probes through its proxy, which may start only after the agent has.
_PROBE = """import os, socket, sys
sys.tracebacklimit = 0
agent = socket.create_connection((os.environ["STAGEWIRE_HOST"], {port}))
agent.sendall(b"GET /healthz HTTP/1.0\\r\\n\\r\\n")
assert b" 200 " in agent.recv(64)"""
# The kubelet keeps the file in step with the pod's label, so no network is needed.
_AWAIT_GANG = f"""import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
while open("{_GANG_FOLDER}/unplaced").read(): time.sleep(0.1)"""


def with_sidecars(
    pod: Object,
    plan: PodPlan,
    image: AgentImage,
    secret_name: str,
    admitted: fitting.Admitted,
    settings: Sequence[Agent] = (),
) -> Object:
    """`settings` are the chart's and then the pipeline's."""
    spec = pod["spec"]
    # Each step ends before the agent starts, so to give it the same resources adds nothing.
    fit = {
        "resources": fitting.agent_resources(plan.agent.edges, admitted, settings),
        "securityContext": fitting.security_context(admitted, settings),
    }
    agent: Object = our_container(AGENT_CONTAINER, image, _AGENT) | fit | _agent_fields(plan)
    ours, volumes = [agent], [{"name": SECRET_VOLUME, "secret": {"secretName": secret_name}}]
    if any(volume["name"] == PLUGIN_VOLUME for volume in spec["volumes"]):
        inject = ["python", "-m", "stagewire.omni.inject", programs.FOLDER]
        mounts = {"volumeMounts": [programs.MOUNT]}
        ours.insert(0, our_container(PLUGIN_CONTAINER, image, inject) | fit | mounts)
    if plan.agent.transport.shared_memory:
        agent["volumeMounts"].append(_NODE_MOUNT)
        ours.insert(0, _open_node_folder(image, fit))
        folder = {"path": _NODE_FOLDER, "type": "DirectoryOrCreate"}
        volumes.append({"name": NODE_VOLUME, "hostPath": folder})
    if plan.gang:
        mounts = {"volumeMounts": [{"name": GANG_VOLUME, "mountPath": _GANG_FOLDER}]}
        ours.insert(
            0, our_container(GANG_CONTAINER, image, [*_BARE_PYTHON, _AWAIT_GANG]) | fit | mounts
        )
        label = {"fieldPath": f"metadata.labels['{UNPLACED_LABEL}']"}
        items = [{"path": "unplaced", "fieldRef": label}]
        volumes.append({"name": GANG_VOLUME, "downwardAPI": {"items": items}})
    steps = [_without_default_devices(each, admitted) for each in spec.get("initContainers", ())]
    added: Object = {
        "initContainers": [*ours, *steps],
        "volumes": [*spec["volumes"], *volumes],
    }
    if image.pull_secrets:  # a pod that names any is not given its service account's
        own = [each["name"] for each in admitted.spec.get("imagePullSecrets", ())]
        added["imagePullSecrets"] = [
            {"name": n} for n in dict.fromkeys([*own, *image.pull_secrets])
        ]
    if not _may_want_token(spec, admitted):
        added["automountServiceAccountToken"] = False
    return pod | {"spec": spec | added}


def _without_default_devices(step: Object, admitted: fitting.Admitted) -> Object:
    """A step of ours in the user's image must say 0, or a limit range would give it devices."""
    none = {name: "0" for name in admitted.defaulted if is_device(name)}
    if not none or step["name"] not in (CONFIG_CONTAINER, ENGINE_CONTAINER):
        return step
    own = step.get("resources") or {}
    return step | {"resources": own | {k: own.get(k, {}) | none for k in ("requests", "limits")}}


def _may_want_token(spec: Object, admitted: fitting.Admitted) -> bool:
    """Whether anyone has said anything of it. An injected container may need it too."""
    own = len(spec["containers"]) + len(spec.get("initContainers", ()))
    return (
        admitted.spec.get("serviceAccountName", "default") != "default"
        or bool(
            spec.keys() & {"automountServiceAccountToken", "serviceAccountName", "serviceAccount"}
        )
        or "automountServiceAccountToken" in admitted.account
        or len(admitted.containers) > own
    )


def _agent_fields(plan: PodPlan) -> Object:
    ports = plan.agent.ports
    environment = agent_environment(plan, SOCKET, f"{_SECRET_FOLDER}/{SECRET_FILE}", _NODE_FOLDER)
    command = [*_BARE_PYTHON, _PROBE.format(port=ports.metrics)]
    probe = {"exec": {"command": command}, "timeoutSeconds": 5}
    return {
        "restartPolicy": "Always",  # a native sidecar: it starts first and stops last
        "env": [*variables(environment), HOST, _UID],
        "ports": [
            container_port(f"sw-{name}", port, plan)
            for name, port in msgspec.structs.asdict(ports).items()
        ],
        "volumeMounts": [
            POOL_MOUNT,
            {"name": SECRET_VOLUME, "mountPath": _SECRET_FOLDER, "readOnly": True},
        ],
        "startupProbe": probe | {"periodSeconds": 1, "failureThreshold": 300},
        "livenessProbe": probe
        | {"periodSeconds": 20, "failureThreshold": 3, "terminationGracePeriodSeconds": 1},
        # A sidecar gets SIGTERM only once the stage has exited; this runs when the stop begins.
        "lifecycle": {"preStop": {"exec": {"command": [*_AGENT, "drain"]}}},
    }


def _open_node_folder(image: AgentImage, fit: Object) -> Object:
    """Root owns the node's folder, so this makes it writable for all."""
    command = [*_BARE_PYTHON, f"import os; os.chmod('{_NODE_FOLDER}', 0o1777)"]
    as_root = fit["securityContext"] | {"runAsNonRoot": False, "runAsUser": 0}
    fields = {"securityContext": as_root, "volumeMounts": [_NODE_MOUNT]}
    return our_container(NODE_CONTAINER, image, command) | fit | fields
