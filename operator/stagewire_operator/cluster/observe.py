"""A Kubernetes pod as the planner sees it."""

from collections.abc import Sequence

import msgspec

from stagewire_operator.api import (
    AGENT_CONTAINER,
    PLAN_ANNOTATION,
    POOL_VOLUME,
    RESERVED_NAMES,
    UNPLACED_LABEL,
)
from stagewire_operator.api.quantities import parse_timestamp
from stagewire_operator.cluster.children import owner_uid
from stagewire_operator.cluster.kinds import Object
from stagewire_operator.cluster.pods import READY_GATE
from stagewire_operator.cluster.podstatus import (
    conditions_of,
    containers_of,
    holds,
    is_node_unreachable,
    opened_at,
)
from stagewire_operator.cluster.problems import diagnose, last_crash
from stagewire_operator.plan.world import Image, Phase, Pod, PodPlan

_OVERDUE_SECONDS = 60.0  # past its grace period, by when any kubelet would have ended a pod
_decode_plan = msgspec.json.Decoder(PodPlan).decode


def plan_of(pod: Object) -> PodPlan | None:
    """The plan in a pod's annotation, or None if we did not make the pod."""
    try:
        return _decode_plan(pod["metadata"]["annotations"][PLAN_ANNOTATION])
    except (KeyError, msgspec.DecodeError):
        return None


def observe(pod: Object, now: float, warnings: Sequence[Object] = ()) -> Pod | None:
    """Convert a pod, or return None if we did not make it. `warnings` are its events."""
    metadata, status = pod["metadata"], pod.get("status", {})
    if (plan := plan_of(pod)) is None:
        return None
    conditions = conditions_of(status)
    stated = _phase(pod, conditions)
    phase, problem = diagnose(pod, stated, plan.host_network, now, warnings)
    deadline = parse_timestamp(metadata.get("deletionTimestamp"))
    ready = conditions.get("ContainersReady" if plan.is_gated else "Ready", {})
    return Pod(
        plan=plan,
        uid=metadata["uid"],
        owner=owner_uid(pod),
        phase=phase,
        created=parse_timestamp(metadata["creationTimestamp"]),
        ready_since=parse_timestamp(ready.get("lastTransitionTime")),
        terminating=bool(deadline),
        host=status.get("podIP", ""),
        node=pod["spec"].get("nodeName", ""),
        problem=problem,
        restarts=sum(container.get("restartCount", 0) for container in containers_of(status)),
        crash=last_crash(status),
        gate=holds(conditions, READY_GATE) if plan.is_gated else None,
        lost=bool(deadline)
        and (is_node_unreachable(conditions) or now > deadline + _OVERDUE_SECONDS),
        starts=_starts(pod),
        stop_began=deadline - metadata.get("deletionGracePeriodSeconds", 0),
        image=_agent_image(pod),
        unready=stated is Phase.STARTING and _states_readiness(pod["spec"]),
        initializing=_running_step(pod),
        unplaced=UNPLACED_LABEL in metadata.get("labels", {}),
        opened=opened_at(pod),
        bound_at=parse_timestamp(conditions.get("PodScheduled", {}).get("lastTransitionTime")),
    )


def _phase(pod: Object, conditions: dict[str, Object]) -> Phase:
    match pod.get("status", {}).get("phase"):
        case "Succeeded" if pod["spec"]["restartPolicy"] != "Always":
            return Phase.FAILED if holds(conditions, "DisruptionTarget") else Phase.COMPLETED
        case "Succeeded" | "Failed":
            return Phase.FAILED
    # Ignore our own gate, which waits for its program, and for the rest of its replica.
    gates = {gate["conditionType"] for gate in pod["spec"].get("readinessGates", ())}
    needed = gates - {READY_GATE} | {"ContainersReady"} if READY_GATE in gates else {"Ready"}
    return Phase.READY if all(holds(conditions, kind) for kind in needed) else Phase.STARTING


def _states_readiness(spec: Object) -> bool:
    """Without that, a pod is unready only while it does not run, and then it asks for nothing."""
    gates = {gate["conditionType"] for gate in spec.get("readinessGates", ())} - {READY_GATE}
    containers = *spec["containers"], *spec.get("initContainers", ())
    probed = (each["name"] for each in containers if "readinessProbe" in each)
    return bool(gates or set(probed) - {AGENT_CONTAINER})


def _agent_image(pod: Object) -> Image:
    agents = (c for c in pod["spec"].get("initContainers", ()) if c["name"] == AGENT_CONTAINER)
    return next((Image(each["image"], each["imagePullPolicy"]) for each in agents), Image())


def _starts(pod: Object) -> int:
    """Of the template's first container. One injected before it does not mount the pool."""
    mounts = ((c["name"], m) for c in pod["spec"]["containers"] for m in c.get("volumeMounts", ()))
    first = next((name for name, mount in mounts if mount["name"] == POOL_VOLUME), "")
    found = containers_of(pod.get("status", {}))
    return sum(each.get("restartCount", 0) for each in found if each["name"] == first)


def _running_step(pod: Object) -> str:
    """The init container that the pod waits for, unless that is ours."""
    status = pod.get("status", {})
    found = status.get("initContainerStatuses", ()) if status.get("phase") == "Pending" else ()
    running = [each["name"] for each in found if "running" in each.get("state", {})]
    return next((name for name in running[-1:] if name not in RESERVED_NAMES), "")
