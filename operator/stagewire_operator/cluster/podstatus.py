"""Reading a Kubernetes pod's status."""

from stagewire_operator.cluster.kube import Object


def conditions_of(status: Object) -> dict[str, Object]:
    return {condition["type"]: condition for condition in status.get("conditions", ())}


def containers_of(status: Object) -> list[Object]:
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def holds(conditions: dict[str, Object], kind: str) -> bool:
    return conditions.get(kind, {}).get("status") == "True"


def is_node_unreachable(conditions: dict[str, Object]) -> bool:
    """Whether the node controller has marked the pod unready.

    Only it does so while ContainersReady, which the kubelet writes, stays true.
    """
    ready = conditions.get("Ready", {})
    unready = ready.get("status") == "False" and ready.get("reason") != "ReadinessGatesNotReady"
    return unready and holds(conditions, "ContainersReady")
