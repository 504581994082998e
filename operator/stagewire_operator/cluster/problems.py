"""What is wrong with a Kubernetes pod, in plain words."""

import re
from collections.abc import Sequence

from stagewire.protocol.control import PORT_IN_USE
from stagewire_operator.api import (
    AGENT_CONTAINER,
    CONFIG_CONTAINER,
    ENGINE_CONTAINER,
)
from stagewire_operator.api.quantities import parse_timestamp
from stagewire_operator.cluster.kinds import Object
from stagewire_operator.cluster.pods import READY_GATE
from stagewire_operator.cluster.podstatus import (
    conditions_of,
    containers_of,
    gates_of,
    holds,
    is_node_unreachable,
    opened_at,
)
from stagewire_operator.cluster.providers import SCHEDULING_GATE
from stagewire_operator.plan.world import Phase, Problem

# A container that keeps crashing is not well until it has run this long, and twice its last run.
STEADY_SECONDS = 10.0
_LONGEST_LOOP = 120.0  # a longer run was no part of a crash loop
_LOADING_SECONDS = 60.0  # a readiness probe may fail for this long while a model loads

_SCHEDULING_SECONDS = _GATE_SECONDS = 30.0  # until which nothing is said of either

_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_NORMAL_WAITS = {"ContainerCreating", "PodInitializing"}
_PULL_PREFIX = re.compile(r'^Back-off pulling image "[^"]*"(: ErrImagePull: )?')
_STOPPED_BY_SIGNAL = {0, 137, 143}  # exit codes; 0 from a program that handles SIGTERM
_STEPS = {ENGINE_CONTAINER: "EngineUnavailable", CONFIG_CONTAINER: "InvalidBaseConfig"}
_ENGINE_FAULT = re.compile(r"engine \w+ does not work: .*")  # as the engine check ends
_LONGEST_DETAIL = 400


def diagnose(
    pod: Object, phase: Phase, host_network: bool, now: float, warnings: Sequence[Object]
) -> tuple[Phase, Problem | None]:
    """The pod's phase, corrected for any problem, and that problem."""
    status = pod.get("status", {})
    conditions = conditions_of(status)
    problem = _problem(pod, phase, conditions, now, warnings)
    if problem and phase is Phase.READY:
        phase = Phase.STARTING
    if problem is None and phase is Phase.STARTING:
        problem = _latest_warning(warnings, status, conditions, now)
    if phase is Phase.FAILED:  # the kubelet says why in an event first, and in the status later
        evictions = (
            event.get("message", "") for event in warnings if event.get("reason") == "Evicted"
        )
        problem = next((Problem("Evicted", _brief(message)) for message in evictions), problem)
    if host_network and (clash := _port_clash(status)):
        phase, problem = Phase.FAILED, clash
    return phase, problem


def _port_clash(status: Object) -> Problem | None:
    for container in status.get("initContainerStatuses", ()):
        if container["name"] == AGENT_CONTAINER and "running" not in container.get("state", {}):
            ended = _last_end(container)
            if ended.get("exitCode") == PORT_IN_USE:
                lines = ended.get("message", "").splitlines() or ["one of its ports is in use"]
                return Problem("PortInUse", _brief(lines[-1]))
    return None


def last_crash(status: Object) -> Problem | None:
    for container in status.get("containerStatuses", ()):
        ended, name = _last_end(container), container["name"]
        if ended and (ended["exitCode"] or container.get("restartCount")):
            return Problem("Crashed", f"container {name} exited: {_exit(name, ended)}")
    return None


def _last_end(container: Object) -> Object:
    states = container.get("state", {}), container.get("lastState", {})
    return next((state["terminated"] for state in states if state.get("terminated")), {})


def _problem(
    pod: Object, phase: Phase, conditions: dict[str, Object], now: float, warnings: Sequence[Object]
) -> Problem | None:
    status = pod.get("status", {})
    if phase is Phase.COMPLETED:
        return None
    if phase is Phase.FAILED and "reason" in status:  # evicted, or refused by the kubelet
        return Problem(status["reason"], _brief(status.get("message", "the kubelet stopped it")))
    if problem := _scheduling_problem(pod, conditions, now):
        return problem
    containers = containers_of(status)
    for container in reversed(containers) if phase is Phase.FAILED else containers:
        if problem := _container_problem(container, pod["spec"]["restartPolicy"], now, warnings):
            return problem
    if phase is Phase.FAILED:
        return Problem("Stopped", "its containers have stopped")
    if is_node_unreachable(conditions):
        return Problem("NodeNotReady", f"its node, {pod['spec']['nodeName']}, does not respond")
    return _readiness_gate_problem(pod, conditions, now)


def _scheduling_problem(pod: Object, conditions: dict[str, Object], now: float) -> Problem | None:
    scheduled = conditions.get("PodScheduled", {})
    why = _brief(scheduled.get("message", "").partition(" preemption:")[0])
    if gates := [name for name in gates_of(pod) if name != SCHEDULING_GATE]:
        what = f"it waits for the scheduling gate {_brief(', '.join(gates))} to be removed"
        return Problem("SchedulingGated", f"{what}: {why}" if why else what)
    if scheduled.get("reason") == "Unschedulable":
        return Problem("Unschedulable", f"no node can run it: {why}")
    if not pod["spec"].get("nodeName") and 0 < opened_at(pod) < now - _SCHEDULING_SECONDS:
        what = f"{pod['spec'].get('schedulerName', 'the scheduler')} has not placed it"
        has_cause = why and scheduled.get("reason") != "SchedulingGated"
        return Problem("NotScheduled", f"{what}: {why}" if has_cause else f"{what}; is it running?")
    return None


def _readiness_gate_problem(
    pod: Object, conditions: dict[str, Object], now: float
) -> Problem | None:
    since = parse_timestamp(conditions.get("ContainersReady", {}).get("lastTransitionTime"))
    if not holds(conditions, "ContainersReady") or now < since + _GATE_SECONDS:
        return None
    for kind in (gate["conditionType"] for gate in pod["spec"].get("readinessGates", ())):
        if kind != READY_GATE and not holds(conditions, kind):
            why = _brief(conditions.get(kind, {}).get("message", "nothing has set it"))
            return Problem("ReadinessGated", f"it waits for the readiness gate {kind}: {why}")
    return None


def _container_problem(
    container: Object, restart_policy: str, now: float, warnings: Sequence[Object]
) -> Problem | None:
    name, state = container["name"], container.get("state", {})
    waiting = state.get("waiting", {})
    reason = waiting.get("reason", "ContainerCreating")
    if reason in _PULL_FAILURES:
        detail = _brief(_PULL_PREFIX.sub("", waiting.get("message", "")))
        what = f"container {name} cannot pull the image {container['image']}"
        return Problem("ImagePullFailed", f"{what}: {detail}" if detail else what)
    if reason not in _NORMAL_WAITS | {"CrashLoopBackOff"}:
        return Problem(
            reason, f"container {name} cannot start: {_brief(waiting.get('message', ''))}"
        )

    if not (ended := _last_end(container)):
        return None
    if name in _STEPS and ended["exitCode"] == 1 and ended.get("message", "").strip():
        return Problem(_STEPS[name], _brief(ended["message"].strip().splitlines()[-1]))
    restarts = container.get("restartCount", 0)
    if "running" in state:
        last_run = parse_timestamp(ended.get("finishedAt")) - parse_timestamp(
            ended.get("startedAt")
        )
        this_run = now - parse_timestamp(state["running"].get("startedAt"))
        steady = this_run >= max(STEADY_SECONDS, 2 * last_run) or last_run > _LONGEST_LOOP
        if restarts < 2 or steady:
            return None
    elif ended["exitCode"] == 0 and reason != "CrashLoopBackOff":
        meant_to_end = container.get("ready") or restart_policy != "Always"  # ready: an init step
        if meant_to_end or not restarts:
            return None
    signalled = ended["exitCode"] in _STOPPED_BY_SIGNAL and ended.get("reason") != "OOMKilled"
    probe = _failed_probe(name, warnings) if signalled else ""
    if fault := _ENGINE_FAULT.search(probe or ended.get("message", "")):
        return Problem("EngineUnavailable", _brief(fault[0]))
    if probe:
        what = f"the kubelet keeps stopping container {name}"
        return Problem("ProbeFailed", f"{what}: {_brief(probe)}")
    if restarts or reason == "CrashLoopBackOff":
        return Problem("CrashLoop", f"container {name} keeps exiting: {_exit(name, ended)}")
    return Problem("Crashed", f"container {name} exited: {_exit(name, ended)}")


def _exit(name: str, ended: Object) -> str:
    if ended.get("reason") == "OOMKilled":
        return "it ran out of memory" + "; raise its memory limit" * (name != AGENT_CONTAINER)
    lines = ended.get("message", "").strip().splitlines()
    if ended["exitCode"] == 0:
        return "exit code 0, but a stage should keep running (or set restartPolicy: OnFailure)"
    return f"exit code {ended['exitCode']}" + (
        f", last output: {_brief(lines[-1])}" if lines else ""
    )


def _failed_probe(container: str, warnings: Sequence[Object]) -> str:
    """The last failure of a probe for which the kubelet restarts the container."""
    failures = [
        event
        for event in warnings
        if event["involvedObject"].get("fieldPath", "").endswith(f"{{{container}}}")
        and event.get("message", "").startswith(("Liveness probe", "Startup probe"))
    ]
    return _latest(failures)["message"] if failures else ""


def _latest_warning(
    warnings: Sequence[Object], status: Object, conditions: dict[str, Object], now: float
) -> Problem | None:
    """A problem that shows only in events: a failing mount, sandbox or probe."""
    if status.get("phase") != "Running":  # the agent's probe fails while it fills its pool
        relevant = [e for e in warnings if e.get("reason") not in ("FailedScheduling", "Unhealthy")]
    elif _may_be_loading(status, conditions, now):
        relevant = []
    else:
        relevant = [e for e in warnings if e.get("message", "").startswith("Readiness probe")]
    if not relevant:
        return None
    event = _latest(relevant)
    return Problem(event.get("reason", "Warning"), _brief(event.get("message", "")))


def _may_be_loading(status: Object, conditions: dict[str, Object], now: float) -> bool:
    """Whether a container has started lately, and the pod has not been ready since."""
    running = (container.get("state", {}).get("running", {}) for container in containers_of(status))
    started = max((parse_timestamp(state.get("startedAt")) for state in running), default=0.0)
    unready_since = parse_timestamp(conditions.get("Ready", {}).get("lastTransitionTime"))
    return unready_since <= started and now - started < _LOADING_SECONDS


def _latest(events: Sequence[Object]) -> Object:
    return max(events, key=lambda event: event.get("lastTimestamp") or "")


def _brief(text: str) -> str:
    text = "".join(filter(str.isprintable, " ".join(text.split())))
    return text if len(text) <= _LONGEST_DETAIL else f"{text[:_LONGEST_DETAIL]}..."
