"""Which sender-receiver pairs of an edge are connected, according to both agents."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from stagewire.protocol.control import Report
from stagewire_operator.api.spec import Edge
from stagewire_operator.plan.world import Phase, Pod

CONNECT_SECONDS = 5.0  # two pods that have been ready for this long should have a link

_Uids = tuple[str, ...]


def count_links(
    edge: Edge,
    senders: Sequence[Pod],
    receivers: Sequence[Pod],
    reports: Mapping[str, Report],
    now: float,
) -> tuple[int, str]:
    """How many pairs are connected, and why the first that should be by now is not."""
    # Most agents of a stage report the same peers, so the pairs are counted in groups.
    sending, receiving = defaultdict[_Uids, set[str]](set), defaultdict[_Uids, list[Pod]](list)
    for pod in senders:
        report = reports.get(pod.uid)
        sending[report.receivers.get(edge.receiver, ()) if report else ()].add(pod.uid)
    for pod in receivers:
        report = reports.get(pod.uid)
        receiving[report.senders.get(edge.sender, ()) if report else ()].append(pod)
    serving = [(set(served), uids) for served, uids in sending.items()]
    due = {pod.uid: pod for pod in senders if _is_due(pod, ("sender", edge.receiver), now)}
    connected, problem = 0, ""
    for heard, pods in receiving.items():
        groups = [(served, uids.intersection(heard)) for served, uids in serving]
        groups_due = [len(due.keys() & uids) for _, uids in groups]
        for pod in pods:
            linked = [at for at, (served, _) in enumerate(groups) if pod.uid in served]
            connected += sum(len(groups[at][1]) for at in linked)
            lacks = not problem and sum(groups_due[at] for at in linked) < len(due)
            if lacks and _is_due(pod, ("receiver", edge.sender), now):
                uid = next(uid for uid in due if all(uid not in groups[at][1] for at in linked))
                problem = _explain(due[uid], pod, reports)
    return connected, problem


def _is_due(pod: Pod, end: tuple[str, str], now: float) -> bool:
    """Whether the pod should have its links for that end of an edge by now."""
    return _should_answer(pod, now) and any((e.role, e.stage) == end for e in pod.plan.agent.edges)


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
