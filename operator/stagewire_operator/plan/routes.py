"""What each agent is told of its peers.

A pod is listed until it is gone, terminating or not: delisting a sender gives up on its payloads,
and delisting a receiver passes its claims to another.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from stagewire.pool.layout import EdgeEnd
from stagewire.protocol.control import Outbound, Routes, Sender
from stagewire_operator.api.quantities import parse_duration
from stagewire_operator.api.spec import Edge
from stagewire_operator.plan.world import Pod


def routes_for(edges: Sequence[Edge], pods: Iterable[Pod]) -> dict[str, Routes]:
    """By pod UID. Only pods that were built with an edge have a part in it."""
    routes: dict[str, Routes] = {}
    ends: dict[tuple[str, str, str], list[tuple[Pod, EdgeEnd]]] = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: pod.uid):
        routes[pod.uid] = Routes()
        for end in pod.plan.agent.edges:
            ends[pod.plan.stage, end.role, end.stage].append((pod, end))

    for edge in edges:
        senders = ends[edge.sender, "sender", edge.receiver]
        receivers = [pod.uid for pod, _ in ends[edge.receiver, "receiver", edge.sender]]
        inbound = tuple(
            Sender(pod.uid, pod.plan.name, pod.host, pod.plan.agent.ports.data, end.capacity)
            for pod, end in senders
            if pod.host
        )
        outbound = Outbound(parse_duration(edge.ttl), tuple(receivers))
        for uid in receivers:
            routes[uid].inbound[edge.sender] = inbound
        for pod, _ in senders:
            routes[pod.uid].outbound[edge.receiver] = outbound
    return routes
