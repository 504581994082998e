"""Which sender-receiver pairs of an edge are connected, according to both agents."""

from collections.abc import Mapping, Sequence

from stagewire.protocol.control import Report
from stagewire_operator.api.spec import Edge
from stagewire_operator.plan.world import Phase, Pod

CONNECT_SECONDS = 5.0  # two pods that have been ready for this long should have a link


def count_links(
    edge: Edge,
    senders: Sequence[Pod],
    receivers: Sequence[Pod],
    reports: Mapping[str, Report],
    now: float,
) -> tuple[int, str]:
    """How many pairs are connected, and why the first that should be by now is not."""
    serves = {
        pod.uid: set(reports[pod.uid].receivers.get(edge.receiver, ()))
        for pod in senders
        if pod.uid in reports
    }
    connected, problem = 0, ""
    for receiver in receivers:
        report = reports.get(receiver.uid)
        hears = set(report.senders.get(edge.sender, ())) if report else set()
        for sender in senders:
            if sender.uid in hears and receiver.uid in serves.get(sender.uid, ()):
                connected += 1
            elif not problem and _overdue(edge, sender, receiver, now):
                problem = _explain(sender, receiver, reports)
    return connected, problem


def _overdue(edge: Edge, sender: Pod, receiver: Pod, now: float) -> bool:
    return all(
        _should_answer(pod, now)
        and any((end.role, end.stage) == needed for end in pod.plan.agent.edges)
        for pod, needed in (
            (sender, ("sender", edge.receiver)),
            (receiver, ("receiver", edge.sender)),
        )
    )


def _should_answer(pod: Pod, now: float) -> bool:
    if pod.problem and pod.problem.reason == "NodeNotReady":
        return True
    return pod.phase is Phase.READY and now - pod.ready_since >= CONNECT_SECONDS


def _explain(sender: Pod, receiver: Pod, reports: Mapping[str, Report]) -> str:
    for pod in (sender, receiver):
        if pod.uid not in reports:
            where = f"{pod.host} port {pod.plan.agent.ports.control}"
            return f"the operator cannot reach the agent of {pod.plan.name} at {where}"
    where = f"{sender.host} port {sender.plan.agent.ports.data}"
    error = reports[receiver.uid].errors.get(sender.uid, "the link is down")
    return f"{receiver.plan.name} cannot reach {sender.plan.name} at {where}: {error}"
