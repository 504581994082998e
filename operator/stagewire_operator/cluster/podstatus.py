"""Reading a Kubernetes pod's status."""

from stagewire_operator.api.quantities import parse_timestamp
from stagewire_operator.cluster.kinds import Object
from stagewire_operator.cluster.providers import OPENED_ANNOTATION, SCHEDULING_GATE


def conditions_of(status: Object) -> dict[str, Object]:
    return {condition["type"]: condition for condition in status.get("conditions", ())}


def containers_of(status: Object) -> list[Object]:
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def holds(conditions: dict[str, Object], kind: str) -> bool:
    return conditions.get(kind, {}).get("status") == "True"


def gates_of(pod: Object) -> list[str]:
    return [gate["name"] for gate in pod["spec"].get("schedulingGates", ())]


def opened_at(pod: Object) -> float:
    """Since when it has been without our scheduling gate, or 0."""
    metadata = pod["metadata"]
    since = metadata.get("annotations", {}).get(OPENED_ANNOTATION, metadata["creationTimestamp"])
    return 0.0 if SCHEDULING_GATE in gates_of(pod) else parse_timestamp(since)


def is_node_unreachable(conditions: dict[str, Object]) -> bool:
    """Whether the node controller has marked the pod unready.

    Only it does so while ContainersReady, which the kubelet writes, stays true.
    """
    ready = conditions.get("Ready", {})
    unready = ready.get("status") == "False" and ready.get("reason") != "ReadinessGatesNotReady"
    return unready and holds(conditions, "ContainersReady")
