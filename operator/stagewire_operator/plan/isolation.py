"""The ingress rules of `networkPolicy`: who may connect to which ports of a stage's pods."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

from stagewire_operator.api.spec import Stage
from stagewire_operator.api.template import Template
from stagewire_operator.plan.world import PodPlan

Port = tuple[str, int]  # the protocol, and the number


class Source(Enum):
    ANYONE = auto()
    OPERATOR = auto()


def ingress_ports(stage: Stage, pods: Sequence[PodPlan]) -> dict[Source | str, list[Port]]:
    """The ports that each source, or each stage by name, may reach. An empty list is every port.

    `pods` are the whole pipeline's, old and new: during a rollout, both must be served.
    """
    on_host = {pod.stage for pod in pods if pod.host_network}
    own = [pod for pod in pods if pod.stage == stage.name and not pod.host_network]
    found: dict[Source | str, set[Port]] = defaultdict(set)
    for container in Template.read(stage.template).all_containers:
        found[Source.ANYONE] |= {(port.protocol, port.container_port) for port in container.ports}
    for pod in own:
        ports = pod.agent.ports
        found[Source.OPERATOR].add(("TCP", ports.control))
        found[Source.ANYONE] |= {("TCP", port) for port in (ports.metrics, *pod.ports.values())}
        for end in pod.ends:
            if end.role == "sender":
                # A pod on the host's network has the node's address, which no selector matches.
                source = Source.ANYONE if end.stage in on_host else end.stage
                found[source] |= {("TCP", port) for port in (ports.data, *pod.rank_ports)}
    result = {source: sorted(ports) for source, ports in found.items() if ports}
    for pod in own:
        for other in _peers_on_any_port(pod, pods):
            result[Source.ANYONE if other in on_host else other] = []
    return result


def _peers_on_any_port(pod: PodPlan, pods: Sequence[PodPlan]) -> set[str]:
    """The stages with which it talks through something that chooses its own ports."""
    stages = {end.stage for end in pod.ends if end.engine}
    if pod.size > 1:  # collective libraries
        stages.add(pod.stage)
    if pod.registration:
        stages |= {p.stage for p in pods if p.registration and p.is_head != pod.is_head}
    return stages
