"""Each pod's block of ports."""

from collections.abc import Iterable
from itertools import chain

from stagewire.protocol.control import AgentPorts
from stagewire_operator.api.spec import Stage
from stagewire_operator.api.template import Template
from stagewire_operator.plan.world import World

RANGE = range(20000, 30000)  # clear of NodePorts and of ephemeral ports


class OutOfPorts(Exception):
    """Every port in the range is taken."""


class Ports:
    """Hands out ports for the pods of one plan."""

    def __init__(self, stages: Iterable[Stage], world: World) -> None:
        self._host = world.shared_host
        self._declared = {stage.name: _declared(stage) for stage in stages}
        # A pod's ports stay taken until it is gone.
        self._taken = {port for pod in world.pods for _, port in pod.plan.all_ports}

    def assign(self, stage: Stage) -> tuple[AgentPorts, dict[str, int]]:
        if self._host is None:
            self._taken = set()
        own = {port.name: self._take(stage, port.port) for port in stage.ports}
        return AgentPorts(self._take(stage), self._take(stage), self._take(stage)), own

    def _take(self, stage: Stage, preferred: int | None = None) -> int:
        if preferred is None or not self._is_free(preferred):
            preferred = self._first_free(stage)
        self._taken.add(preferred)
        return preferred

    def _first_free(self, stage: Stage) -> int:
        neighbours = self._declared.values() if self._host else [self._declared[stage.name]]
        first = (self._host and self._host.first_port) or RANGE.start
        for port in chain(range(first, RANGE.stop), range(RANGE.start, first)):
            if not any(port in declared for declared in neighbours) and self._is_free(port):
                return port
        raise OutOfPorts(f"no port from {RANGE.start} to {RANGE.stop - 1} is free")

    def _is_free(self, port: int) -> bool:
        return port not in self._taken and not (self._host and port in self._host.busy)


def _declared(stage: Stage) -> set[int]:
    containers = Template.read(stage.template).all_containers
    in_template = {port.container_port for container in containers for port in container.ports}
    return in_template | {port.port for port in stage.ports}
