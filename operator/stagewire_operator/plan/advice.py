"""What agents report of their edges and handlers, as problems that say what to change."""

from collections.abc import Collection, Iterable, Mapping

from stagewire.protocol.control import BackPressure, Report
from stagewire.units import KiB, format_size, round_up
from stagewire_operator.api.spec import Edge, PipelineSpec
from stagewire_operator.plan.world import Pod, Problem

# These come from the traffic, and so explain neither a pod that is not ready nor a stalled rollout.
TRAFFIC_REASONS = (
    "PoolPressure",
    "InFlightLimited",
    "PayloadsExpiring",
    "PayloadTooLarge",
    "DeadlinesPassing",
    "NoReplicas",
    "HandlerFailing",
    "HandlerHung",
    "ProtocolUnused",
)


def handler_problem(pods: Iterable[Pod], reports: Mapping[str, Report]) -> Problem | None:
    known = ((pod, reports[pod.uid]) for pod in pods if pod.uid in reports and not pod.terminating)
    faults = [
        (pod.plan.name, report.handler_fault) for pod, report in known if report.handler_fault
    ]
    if not faults:
        return None
    name, fault = max(faults, key=lambda each: each[1].is_hung)
    error = "".join(filter(str.isprintable, " ".join(fault.error.split())))
    where = f"pod {name}" + (f" and {len(faults) - 1} more" if len(faults) > 1 else "")
    if fault.is_hung:
        advice = (
            "`kubectl logs --previous` shows where. If it is only slow, set Stage(hang_timeout=)"
        )
        return Problem("HandlerHung", f"in {where}, {error}, so it was restarted; {advice}")
    advice = "`kubectl logs` has the traceback"
    return Problem("HandlerFailing", f"in {where}, most requests fail with {error}; {advice}")


def edge_problem(
    spec: PipelineSpec,
    edge: Edge,
    reports: Collection[Report],
    replicas: int,
    has_idle_receivers: bool,
) -> Problem | None:
    """`reports` are its senders', and `replicas` is how many its receiving stage should have."""
    causes: set[BackPressure | None] = {each.back_pressure.get(edge.receiver) for each in reports}
    places = {stage.name: (f"spec.stages[{i}]", stage) for i, stage in enumerate(spec.stages)}
    (senders_path, sender), (path, receiver) = places[edge.sender], places[edge.receiver]
    more = f"{path}.{'autoscale.max' if receiver.autoscale else 'replicas'}"
    own = f"spec.edges[{spec.edges.index(edge)}]"
    pool_size = f"{senders_path}.pool.size" if sender.pool and sender.pool.size else ""
    room = pool_size or f"{own}.inFlight"
    if "size" in causes:
        size = max(each.oversize.get(edge.receiver, 0) for each in reports)
        fix = pool_size or f"{own}.payloadSize to {format_size(round_up(size, KiB))}"
        what = f"a payload of {format_size(size)} was refused, as it is more than the whole budget"
        return Problem("PayloadTooLarge", f"{what}; raise {fix}")
    if causes - {None} and not (replicas or receiver.autoscale):
        what = f"work waits for stage {edge.receiver}, which is scaled to 0"
        return Problem("NoReplicas", f"{what}; scale it up, or set {path}.autoscale")
    if "expiry" in causes:
        what = f"payloads expire after {edge.ttl} with no receiver"
        return Problem("PayloadsExpiring", f"{what}; raise {own}.ttl or {more}, or discard them")
    if "deadline" in causes:
        what = f"requests pass their deadline before a replica of {edge.receiver} is free"
        return Problem("DeadlinesPassing", f"{what}; raise {more}, or the callers' timeout")
    if "window" in causes and has_idle_receivers:
        what = f"requests in progress fill the budget while replicas of {edge.receiver} are idle"
        return Problem("InFlightLimited", f"{what}; raise {room}")
    if causes & {"pressure", "window"}:
        return Problem("PoolPressure", f"senders keep waiting for room; raise {more} or {room}")
    return _unused_protocol(spec) if edge == spec.edges[0] else None


def _unused_protocol(spec: PipelineSpec) -> Problem | None:
    protocol = spec.transport and spec.transport.protocol
    if protocol in (None, "tcp") or any(edge.engine != "Stream" for edge in spec.edges):
        return None
    what = f"spec.transport.protocol is {protocol}, but every edge has Stream, which uses TCP"
    engine = "Mooncake" if protocol == "rdma" else "Yuanrong"
    return Problem("ProtocolUnused", f"{what}; give an edge engine: {engine}, or remove it")
