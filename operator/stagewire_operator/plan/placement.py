"""Which pods are to be near each other, and how near each sender's receivers are.

The scheduler counts a pod towards another's required affinities only if it matches all of them. So
a pod gets at most one, which implies the others.
"""

import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from stagewire.protocol.control import Location, Routes
from stagewire_operator.api.scheduling import Domain, Topology
from stagewire_operator.api.spec import PipelineSpec, Stage
from stagewire_operator.plan.world import Pod

_extent = get_args(Domain).index


class Affinity(NamedTuple):
    to: Literal["replica", "leader", "stages"]  # its own replica, that one's first pod, or others
    label: str  # of the nodes
    required: bool
    stages: tuple[str, ...] = ()


def affinities(spec: PipelineSpec, stage: Stage, index: int) -> list[Affinity]:
    """Those of the pod with that index in a replica."""
    label = (spec.topology or Topology()).label
    own = stage.colocate if stage.pods_per_replica > 1 else None
    found = [
        Affinity("stages", label(edge.colocate.within), False, (other,))
        for edge in spec.edges
        if edge.colocate and not edge.colocate.required
        for end, other in {(edge.sender, edge.receiver), (edge.receiver, edge.sender)}
        if end == stage.name
    ]
    if own and not own.required:
        found.append(Affinity("replica", label(own.within), False))
    group, within = _required_group(spec, stage.name)
    if own and own.required and not group:
        found.append(Affinity("replica", label(own.within), True))
    elif own and own.required and index and _extent(own.within) < _extent(within):
        found.append(Affinity("leader", label(own.within), True))
    elif group:
        found.append(Affinity("stages", label(within), True, group))
    return sorted(found)


def _required_group(spec: PipelineSpec, stage: str) -> tuple[tuple[str, ...], Domain]:
    """The stages that required edges join it to, and the smallest domain that those name."""
    edges = [({e.sender, e.receiver}, e.colocate) for e in spec.edges if e.colocate]
    group, ahead, domains = set[str](), {stage}, list[Domain]()
    while ahead:
        group |= ahead
        joined = [(ends, rule) for ends, rule in edges if rule.required and ends & ahead]
        domains += [rule.within for _, rule in joined]
        ahead = set[str]().union(*(ends for ends, _ in joined)) - group
    return (tuple(sorted(group)), min(domains, key=_extent)) if domains else ((), "Zone")


def with_locations(
    routes: Mapping[str, Routes], pods: Iterable[Pod], spec: PipelineSpec
) -> dict[str, Routes]:
    """Only where distance matters, as placing a receiver then changes its senders' routes."""
    pods = [pod for pod in pods if pod.node]
    shares_memory = any(pod.plan.agent.transport.shared_memory for pod in pods)
    has_domains = len({(pod.zone, pod.rack) for pod in pods}) > 1
    if not (has_domains or shares_memory or any(edge.colocate for edge in spec.edges)):
        return dict(routes)
    by_uid = {pod.uid: Location(*map(_number, (pod.zone, pod.rack, pod.node))) for pod in pods}

    @cache
    def located(receivers: tuple[str, ...]) -> tuple[Location, ...]:
        return tuple(by_uid.get(uid, Location()) for uid in receivers)

    return {
        uid: replace(
            own,
            outbound={
                stage: replace(
                    each, location=by_uid.get(uid, Location()), locations=located(each.receivers)
                )
                for stage, each in own.outbound.items()
            },
        )
        for uid, own in routes.items()
    }


def _number(name: str) -> int:
    return zlib.crc32(name.encode())
