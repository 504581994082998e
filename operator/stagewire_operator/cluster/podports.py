"""Making a template's containers and probes follow the ports that its pod was assigned."""

import re
from collections.abc import Iterator

from stagewire_operator.api.spec import Stage
from stagewire_operator.cluster.kinds import Object
from stagewire_operator.plan.environment import port_variable
from stagewire_operator.plan.sizing import digest
from stagewire_operator.plan.world import PodPlan

_VALID_PORT_NAME = re.compile(r"(?!sw-|.*--).{1,15}")


def port_name(name: str) -> str:
    """What a stage's port is called in its pods, where names are shorter."""
    return name if _VALID_PORT_NAME.fullmatch(name) else f"sw-{digest(name)[:8]}"


def container_port(name: str, number: int, plan: PodPlan) -> Object:
    """A container's port. With hostNetwork it is a hostPort too, which the scheduler respects."""
    return {"name": name, "containerPort": number} | (
        {"hostPort": number} if plan.host_network else {}
    )


def apply_ports(spec: Object, stage: Stage, plan: PodPlan) -> None:
    """Put the assigned ports where the template names a port by name, number or variable."""
    containers = [*spec["containers"], *spec.get("initContainers", ())]
    numbers: dict[object, int] = {}
    ours = [
        container_port(f"sw-rank-{rank}", port, plan) for rank, port in enumerate(plan.rank_ports)
    ]
    if plan.leader == plan.name:
        ours.append(container_port("sw-leader", plan.leader_port, plan))
    if plan.registration and plan.is_head:
        ours.append(container_port("sw-master", plan.registration.master_port, plan))
    for port in stage.ports:
        assigned, name = plan.ports[port.name], port_name(port.name)
        numbers |= dict.fromkeys([port.name, port.port, f"$({port_variable(port.name)})"], assigned)
        settings: Object = {}
        for container in containers:
            for found in list(container.get("ports", ())):
                same = found["containerPort"] == port.port and found.get("protocol", "TCP") == "TCP"
                other_name = found.get("name", name) != name
                if found.get("name") == name or (same and (plan.host_network or not other_name)):
                    container["ports"].remove(found)
                    numbers[found.get("name", name)], settings = assigned, found
        ours.append(settings | container_port(name, assigned, plan))
    if ours:
        containers[0]["ports"] = [*containers[0].get("ports", ()), *ours]
    for action in (action for container in containers for action in _actions(container)):
        if isinstance(action.get("port"), int | str):
            action["port"] = numbers.get(action["port"], action["port"])


def _actions(container: Object) -> Iterator[Object]:
    """The parts of its probes and hooks that name a port. The API server judges malformed ones."""
    handlers = [container.get(f"{kind}Probe") for kind in ("startup", "readiness", "liveness")]
    if isinstance(hooks := container.get("lifecycle"), dict):
        handlers += hooks.values()
    for handler in handlers:
        if isinstance(handler, dict):
            actions = (handler.get(kind) for kind in ("httpGet", "tcpSocket", "grpc"))
            yield from (action for action in actions if isinstance(action, dict))
