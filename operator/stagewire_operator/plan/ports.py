"""Each pod's block of ports."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from stagewire.protocol.control import AgentPorts
from stagewire_operator.api.spec import Stage
from stagewire_operator.api.template import Template
from stagewire_operator.plan.world import PORT_RANGE, PodPlan, SharedHost


class OutOfPorts(Exception):
    """Every port in the range is taken."""


class Block(NamedTuple):
    agent: AgentPorts
    own: dict[str, int]
    ranks: tuple[int, ...]
    leader: int  # where others join it; 0 unless it was asked for


class PortAllocator:
    """Hands out ports for the pods of one plan."""

    def __init__(
        self,
        templates: Mapping[str, Template],
        stages: list[Stage],
        host: SharedHost,
        pods: Iterable[PodPlan],
    ) -> None:
        self._host = host
        self._declared = {stage.name: _declared(stage, templates[stage.name]) for stage in stages}
        # A pod's ports stay taken until it is gone.
        sharing = (pod for pod in pods if pod.host_network or host.by_all)
        self._taken = {port for pod in sharing for _, port in pod.all_ports}

    def assign(self, stage: Stage, pod: str, host_network: bool, leads: bool, ranks: int) -> Block:
        if self._host.by_all or host_network:
            free = self._free_on_host(pod)
            own = {port.name: self._preferred(port.port) or next(free) for port in stage.ports}
        else:
            free = (port for port in PORT_RANGE if port not in self._declared[stage.name])
            own = {port.name: port.port for port in stage.ports}
        agent = AgentPorts(next(free), next(free), next(free))
        return Block(
            agent, own, tuple(next(free) for _ in range(ranks)), next(free) if leads else 0
        )

    def _preferred(self, port: int) -> int | None:
        """In a local run, take the manifest's own port number if it is free."""
        return port if self._host.by_all and self._take(port) else None

    def _free_on_host(self, pod: str) -> Iterator[int]:
        # Scattered, so that a pod whose port was in use does not hand it on to the next pod.
        ports = self._host.ports
        first = self._host.first_port or ports[zlib.crc32(pod.encode()) % len(ports)]
        declared = set().union(*self._declared.values())
        for port in chain(range(first, ports.stop), range(ports.start, first)):
            if port not in declared and self._take(port):
                yield port
        raise OutOfPorts(f"too few of the ports from {ports[0]} to {ports[-1]} are free")

    def _take(self, port: int) -> bool:
        if port in self._taken or port in self._host.busy:
            return False
        self._taken.add(port)
        return True


def _declared(stage: Stage, template: Template) -> set[int]:
    in_template = {port.container_port for each in template.all_containers for port in each.ports}
    return in_template | {port.port for port in stage.ports}
