"""What each agent is told of its peers.

A pod is listed until it is gone, terminating or not: delisting a sender gives up on its payloads,
and delisting a receiver passes its claims to another. Only one that is terminating on a dead node
counts as gone.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from stagewire.pool.layout import EdgeEnd
from stagewire.protocol.control import MAX_ANNOUNCED, ORPHAN_SECONDS, Outbound, Routes, Sender
from stagewire.protocol.keys import REPLICA_EDGE
from stagewire_operator.api.quantities import parse_duration
from stagewire_operator.api.spec import Edge
from stagewire_operator.plan.world import Phase, Pod

_FEWEST_ANNOUNCING = 4  # with fewer senders, asking them all is quicker


def routes_for(
    edges: Sequence[Edge], pods: Iterable[Pod], as_built: bool = False
) -> dict[str, Routes]:
    """By pod UID. Only pods that were built with an edge have a part in it.

    `as_built` keeps the edges that have since been deleted, for a set that must finish its work.
    """
    routes: dict[str, Routes] = {}
    ends: dict[tuple[str, str, str], list[tuple[Pod, EdgeEnd]]] = defaultdict(list)
    replicas: dict[str, list[Pod]] = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: pod.uid):
        routes[pod.uid] = Routes()
        replicas[pod.plan.leader].append(pod)
        for end in pod.plan.ends:
            ends[pod.plan.stage, end.role, end.stage].append((pod, end))

    declared = {(edge.sender, edge.receiver): edge for edge in edges}
    for stage, role, other in ends if as_built else ():
        pair = (stage, other) if role == "sender" else (other, stage)
        declared.setdefault(pair, Edge(sender=pair[0], receiver=pair[1]))

    graph = tuple(sorted(declared))
    routes = {uid: replace(each, edges=graph) for uid, each in routes.items()}
    for edge in declared.values():
        senders = ends[edge.sender, "sender", edge.receiver]
        receivers = [pod for pod, _ in ends[edge.receiver, "receiver", edge.sender]]
        listed = [(pod, _sender(pod, end)) for pod, end in senders if pod.host]
        inbound = tuple(sender for _, sender in listed)
        for receiver in receivers:
            routes[receiver.uid].inbound[edge.sender] = (
                tuple(replace(sender, near=_shares(pod, receiver)) for pod, sender in listed)
                if receiver.plan.agent.transport.shared_memory
                else inbound
            )
        uids, announce = (
            tuple(pod.uid for pod in receivers),
            _announce(len(senders), len(receivers)),
        )
        able = (
            p for p in receivers if p.phase is Phase.READY and not (p.terminating or p.plan.index)
        )
        turns = tuple(pod.uid for pod in able) if edge.dispatch == "RoundRobin" else None
        for pod, _ in senders:
            routes[pod.uid].outbound[edge.receiver] = Outbound(
                parse_duration(edge.ttl),
                uids,
                announce,
                turns,
                ORPHAN_SECONDS if pod.plan.omni else 0.0,
            )
    for leader, members in replicas.items():
        if leader:
            _join(members, routes)
    return routes


def _join(members: list[Pod], routes: dict[str, Routes]) -> None:
    """Within a replica, the first pod and each other one send to each other."""
    for pod in members:
        others = [other for other in members if bool(other.plan.index) != bool(pod.plan.index)]
        end = next(end for end in pod.plan.agent.edges if end.stage == REPLICA_EDGE)
        senders = tuple(_sender(other, end) for other in others if other.host)
        routes[pod.uid].inbound[REPLICA_EDGE] = senders
        routes[pod.uid].outbound[REPLICA_EDGE] = Outbound(0, tuple(other.uid for other in others))


def _sender(pod: Pod, end: EdgeEnd) -> Sender:
    agent = pod.plan.agent
    return Sender(
        pod.uid, pod.plan.name, pod.host, agent.ports.data, end.capacity, agent.transport.tls
    )


def _shares(sender: Pod, receiver: Pod) -> bool:
    return sender.plan.agent.transport.shared_memory and sender.node == receiver.node


def _announce(senders: int, receivers: int) -> int:
    """Each sender's share of what a receiver can hear of. It changes only as they double."""
    if senders < _FEWEST_ANNOUNCING or senders <= receivers:
        return 0
    return MAX_ANNOUNCED >> (senders - 1).bit_length()
