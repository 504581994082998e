"""What each agent is told of its peers.

A pod is listed until it is gone, terminating or not: delisting a sender gives up on its payloads,
and delisting a receiver passes its claims to another. Only one that is terminating on a dead node
counts as gone.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, partial

from msgspec.structs import replace

from stagewire.pool.layout import EdgeEnd
from stagewire.protocol.address import REPLICA_EDGE
from stagewire.protocol.control import MAX_ANNOUNCED, Outbound, Routes, Sender
from stagewire.protocol.local import EdgeRoles, Replicas
from stagewire_operator.api.quantities import parse_duration
from stagewire_operator.api.spec import Edge, PipelineSpec
from stagewire_operator.plan.fan_out import asked_replicas, with_replicas
from stagewire_operator.plan.rollout import Sets
from stagewire_operator.plan.sets import PodSet
from stagewire_operator.plan.world import Phase, Pod

_FEWEST_ANNOUNCING = 4  # with fewer senders, asking them all is quicker


def routes_by_set(spec: PipelineSpec, sets: Sets, wanted: Mapping[str, int]) -> dict[str, Routes]:
    """By pod UID. A shared pod has its peers in each of its sets."""
    routes: dict[str, Routes] = {}
    takers: dict[str, Pod] = {}  # by UID, the pods that may get new work
    for pod_set in sets.all:
        own = spec.edges if pod_set is sets.current else _edges_as_built(pod_set, spec.edges, sets)
        paused = _paused_senders(pod_set, sets)
        running = [pod for pod in pod_set.pods if pod.running]
        for uid, part in routes_for(own, running, paused).items():
            routes[uid] = _merged(routes[uid], part) if uid in routes else part
        if pod_set in sets.working or not paused:
            takers |= {pod.uid: pod for pod in running if not pod.terminating}
    by_preference = dict.fromkeys([sets.serving, *sets.all])
    asked = ((each.pods, _asked_in(each, wanted)) for each in by_preference)
    return with_replicas(with_revisions(routes, takers.values()), takers.values(), asked)


def _asked_in(pod_set: PodSet, wanted: Mapping[str, int]) -> list[Replicas]:
    hashes, found = pod_set.revisions[-1].hashes if pod_set.revisions else {}, []
    for stage in sorted(pod_set.stages):
        pods = [pod for each in pod_set.replicas.get(stage, ()) for pod in each.pods]
        count = wanted.get(stage, 1 + max((pod.plan.replica for pod in pods), default=0))
        latest = f"{pod_set.label(stage)}/{hashes.get(stage, '')}"
        found.append(asked_replicas(stage, count, latest, pods))
    return found


def with_revisions(routes: dict[str, Routes], takers: Iterable[Pod]) -> dict[str, Routes]:
    """Say which receivers have which revision, where they differ, for resumed requests."""
    revisions = {pod.uid: pod.plan.revision for pod in takers}

    @cache
    def grouped(receivers: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        names = sorted({revisions[uid] for uid in receivers if uid in revisions})
        groups = {name: tuple(u for u in receivers if revisions.get(u) == name) for name in names}
        return groups if len(groups) > 1 else {}

    for each in routes.values():
        for stage, outbound in each.outbound.items():
            if groups := grouped(outbound.receivers):
                each.outbound[stage] = replace(outbound, revisions=groups)
    return routes


def with_roles(routes: Mapping[str, Routes], roles: EdgeRoles) -> dict[str, Routes]:
    return {uid: replace(each, roles=roles) for uid, each in routes.items()}


def _edges_as_built(old: PodSet, edges: Sequence[Edge], sets: Sets) -> list[Edge]:
    """It keeps those that were deleted since, until it is retiring and has no receiver for them."""
    then = old.revisions[-1].pipeline.spec.edges if old.revisions else []
    now = {(edge.sender, edge.receiver): edge for edge in edges}
    built = {pair: Edge(sender=pair[0], receiver=pair[1]) for pair in sorted(old.edges)}
    built |= {(edge.sender, edge.receiver): edge for edge in then}
    running = {pod.plan.stage for pod in old.pods if pod.running}
    return [
        now.get(pair, edge)
        for pair, edge in built.items()
        if pair in now or edge.receiver in running or old not in sets.retiring
    ]


def _paused_senders(pod_set: PodSet, sets: Sets) -> set[str]:
    """The shared stages whose offers it must leave to another set."""
    if pod_set in sets.working:
        return set()
    preferred = [*sets.working, *sets.all]
    before = preferred[: preferred.index(pod_set)]
    return {stage for stage in pod_set.stages if any(pod_set.shares(stage, s) for s in before)}


def _merged(first: Routes, other: Routes) -> Routes:
    inbound, outbound = other.inbound | first.inbound, other.outbound | first.outbound
    for stage in first.inbound.keys() & other.inbound.keys():
        inbound[stage] = tuple(dict.fromkeys(first.inbound[stage] + other.inbound[stage]))
    for stage in first.outbound.keys() & other.outbound.keys():
        ours, theirs = first.outbound[stage], other.outbound[stage]
        outbound[stage] = replace(
            ours,
            receivers=tuple(dict.fromkeys(ours.receivers + theirs.receivers)),
            turns=None if ours.turns is None else ours.turns + (theirs.turns or ()),
        )
    return replace(first, inbound=inbound, outbound=outbound)


def routes_for(
    edges: Sequence[Edge], pods: Iterable[Pod], paused: Collection[str] = ()
) -> dict[str, Routes]:
    """By pod UID, within one set. Only pods that were built with an edge have a part in it.

    No offer of a `paused` stage is claimed, and none at all by a replica that is not ready.
    """
    routes: dict[str, Routes] = {}
    ends: dict[tuple[str, str, str], list[tuple[Pod, EdgeEnd]]] = defaultdict(list)
    replicas: dict[str, list[Pod]] = defaultdict(list)
    graph = tuple(sorted((edge.sender, edge.receiver) for edge in edges))
    pods = sorted(pods, key=lambda pod: pod.uid)
    unready = _unready_replicas(pods)
    for pod in pods:
        sources = (end.stage for end in pod.plan.ends if end.role == "receiver")
        held = tuple(s for s in sources if s in paused or pod.plan.replica_id in unready)
        routes[pod.uid] = Routes(edges=graph, paused=held, revision=pod.plan.revision)
        replicas[pod.plan.leader].append(pod)
        for end in pod.plan.ends:
            ends[pod.plan.stage, end.role, end.stage].append((pod, end))

    for edge in edges:
        senders = ends[edge.sender, "sender", edge.receiver]
        receivers = [pod for pod, _ in ends[edge.receiver, "receiver", edge.sender]]
        listed = [(pod, _sender(pod, end)) for pod, end in senders if pod.host]
        inbound = tuple(sender for _, sender in listed)
        seen_from = cache(partial(_seen_from, listed))
        for receiver in receivers:
            shares = receiver.plan.agent.transport.shared_memory
            routes[receiver.uid].inbound[edge.sender] = (
                seen_from(receiver.node) if shares else inbound
            )
        uids, announce = (
            tuple(pod.uid for pod in receivers),
            _announce(len(senders), len(receivers)),
        )
        able = () if edge.sender in paused else filter(_takes_turns, receivers)
        turns = tuple(pod.uid for pod in able) if edge.dispatch == "RoundRobin" else None
        for pod, _ in senders:
            routes[pod.uid].outbound[edge.receiver] = Outbound(
                parse_duration(edge.ttl), uids, announce, turns
            )
    for leader, members in replicas.items():
        if leader:
            _join(members, routes)
    return routes


def _unready_replicas(pods: Sequence[Pod]) -> set[str]:
    """Those with a pod whose probe fails, or that has no address yet, or is missing."""
    present = Counter(pod.plan.replica_id for pod in pods if pod.host)
    lacking = (pod for pod in pods if pod.host and present[pod.plan.replica_id] < pod.plan.size)
    return {pod.plan.replica_id for pod in (*lacking, *(pod for pod in pods if pod.unready))}


def _takes_turns(pod: Pod) -> bool:
    return pod.phase is Phase.READY and not (pod.terminating or pod.plan.index)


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


def _seen_from(listed: list[tuple[Pod, Sender]], node: str) -> tuple[Sender, ...]:
    """For a receiver on that node that can share memory."""
    return tuple(
        replace(sender, near=True)
        if pod.node == node and pod.plan.agent.transport.shared_memory
        else sender
        for pod, sender in listed
    )


def _announce(senders: int, receivers: int) -> int:
    """Each sender's share of what a receiver can hear of. It changes only as they double."""
    if senders < _FEWEST_ANNOUNCING or senders <= receivers:
        return 0
    return MAX_ANNOUNCED >> (senders - 1).bit_length()
