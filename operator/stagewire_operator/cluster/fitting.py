"""The resources and the security context with which our containers fit into a user's pod.

A template that is admitted as a plain pod must be admitted with them, in the same QoS class. So
they follow the pod as the API server would admit it without them: they state what all its
containers state, keep to the namespace's limit ranges, and run as its first container does.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from stagewire.pool.layout import EdgeEnd
from stagewire.units import MiB
from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.quantities import format_quantity, parse_quantity
from stagewire_operator.api.spec import Agent, Resources
from stagewire_operator.cluster.kinds import Object
from stagewire_operator.plan.sizing import cpu_limit, memory_limit, memory_request

_QOS = "cpu", "memory"
_IDLE_CPU, _LEAST_CPU = Decimal("0.02"), Decimal("0.1")
_IDENTITY = "runAsUser", "runAsGroup", "seLinuxOptions", "appArmorProfile"


class Need(NamedTuple):
    rest: Decimal  # what it takes when idle
    least: Decimal  # with which it works at all
    most: Decimal  # that it can use


_LOGS = Need(Decimal(0), Decimal(MiB), Decimal(128 * MiB))
_NOTHING = Need(Decimal(0), Decimal(0), Decimal(0))


@dataclass(frozen=True)
class Admitted:
    """What the namespace makes of a stage's pod without our containers."""

    spec: Object
    main: str  # the name of the template's first container, which an injector may have moved
    limit_ranges: Sequence[Object] = ()
    account: Object = field(default_factory=dict)  # the default service account

    @property
    def containers(self) -> list[Object]:
        return [*self.spec.get("initContainers", ()), *self.spec["containers"]]

    @property
    def defaulted(self) -> list[str]:
        """The resources that a container is given if it says nothing of them."""
        return [
            name for item in self._items("Container") for name in item.get("defaultRequest", ())
        ]

    def bound(self, kind: str, name: str, types: Iterable[str]) -> list[Decimal]:
        found = (item.get(kind, {}).get(name) for item in self._items(*types))
        return [parse_quantity(each) for each in found if each is not None]

    def all_state(self, name: str, *kinds: str) -> bool:
        """As a quota sees it, for which 0 counts."""
        found = (each.get("resources") or {} for each in self.containers)
        return all(any(name in each.get(kind, ()) for kind in kinds) for each in found)

    def _items(self, *types: str) -> list[Object]:
        items = (item for each in self.limit_ranges for item in each["spec"].get("limits") or ())
        return [item for item in items if item["type"] in types]


def qos_of(spec: Object) -> str:
    """As Kubernetes decides it. What a pod states for itself as a whole comes first."""
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    has_own = any(any(_stated(spec, name)) for name in _QOS)
    stated = [_stated(each, name) for each in ([spec] if has_own else containers) for name in _QOS]
    if not any(map(any, stated)):
        return "BestEffort"
    return "Guaranteed" if all(request == limit > 0 for request, limit in stated) else "Burstable"


def agent_resources(
    edges: Sequence[EdgeEnd], admitted: Admitted, settings: Iterable[Agent]
) -> Object:
    """Each of `settings` overrides those before it. Raises InvalidSpec if they leave no room."""
    memory = Decimal(memory_request(edges))
    cpu = Need(_IDLE_CPU, _LEAST_CPU, cpu_limit(edges))
    found = resources(cpu, Need(memory, memory, Decimal(memory_limit(edges))), admitted, settings)
    if 0 < parse_quantity(limit := found.get("limits", {}).get("memory")) < memory:
        raise InvalidSpec(
            f"agent.resources.limits.memory is {limit}, and with its pool the agent needs"
            f" {format_quantity(memory)}; raise that, or lower payloadSize or inFlight"
        )
    return found


def resources(
    cpu: Need, memory: Need, admitted: Admitted, settings: Iterable[Agent] = ()
) -> Object:
    """A limit range's default for any other resource, such as a GPU, is not for us."""
    needs = {"cpu": cpu, "memory": memory, "ephemeral-storage": _LOGS}
    needs = dict.fromkeys(admitted.defaulted, _NOTHING) | needs
    given = [each.resources for each in settings if each.resources]
    found: Object = {"requests": {}, "limits": {}}
    for name in dict.fromkeys([*needs, *(n for e in given for n in (*e.requests, *e.limits))]):
        amounts = _amounts(name, needs.get(name), admitted, given)
        for kind, amount in zip(found, amounts, strict=True):
            if amount is not None:
                found[kind][name] = format_quantity(amount)
    return {kind: amounts for kind, amounts in found.items() if amounts}


def security_context(admitted: Admitted, settings: Iterable[Agent] = ()) -> Object:
    """It names no user of its own: the image has one, unless the pod or a policy gives another."""
    main = next(each for each in admitted.containers if each["name"] == admitted.main)
    pod, own = admitted.spec.get("securityContext", {}), main.get("securityContext", {})
    context = {name: own[name] for name in _IDENTITY if own.get(name)}
    profile = own.get("seccompProfile") or pod.get("seccompProfile") or {}
    context |= {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": profile if "localhostProfile" in profile else {"type": "RuntimeDefault"},
    }
    for each in settings:
        context |= each.security_context or {}
    if context.get("privileged") or "SYS_ADMIN" in str(context["capabilities"]):
        context["allowPrivilegeEscalation"] = True  # the API server refuses anything else
    return {"runAsNonRoot": (pod | context).get("runAsUser") != 0} | context


def _amounts(
    name: str,
    need: Need | None,
    admitted: Admitted,
    given: Sequence[Resources],
) -> tuple[Decimal | None, Decimal | None]:
    """The request and the limit."""
    request, limit = _defaults(name, *need, admitted) if need else (None, None)
    request_is_given = False
    for each in given:
        if name in each.limits:
            limit = parse_quantity(each.limits[name])
            request = request if request is None else min(request, limit)
        if name in each.requests:
            request, request_is_given = parse_quantity(each.requests[name]), True
            limit = limit if limit is None else max(request, limit)
    is_whole = any(_stated(admitted.spec, name))
    if name in _QOS and not is_whole and qos_of(admitted.spec) == "Guaranteed":
        is_given_apart = request_is_given and any(name in each.limits for each in given)
        request = request if is_given_apart else limit
    elif limit is not None and request is not None and not request_is_given:
        ratios = admitted.bound("maxLimitRequestRatio", name, ["Container", "Pod"])
        request = max([request, *(_rounded_up(limit / ratio, name) for ratio in ratios if ratio)])
    return request, limit


def _defaults(
    name: str, rest: Decimal, least: Decimal, most: Decimal, admitted: Admitted
) -> tuple[Decimal | None, Decimal | None]:
    whole_request, whole_limit = _stated(admitted.spec, name)
    is_defaulted = name in admitted.defaulted
    has_request = is_defaulted or admitted.all_state(name, "requests", "limits")
    has_limit = admitted.all_state(name, "limits") or bool(
        admitted.bound("default", name, ["Container"])
    )
    if name in _QOS and not is_defaulted and qos_of(admitted.spec) == "BestEffort":
        return Decimal(0) if has_request else None, Decimal(0) if has_limit else None
    is_reserved = name in _QOS and not whole_request
    has_limit |= is_reserved and name == "memory"
    if not (is_reserved or has_request):
        return None, None
    lowest = max(admitted.bound("min", name, ["Container"]), default=Decimal(0))
    request = max(rest if is_reserved else Decimal(0), lowest)
    if not has_limit:
        return request, None
    taken = effective(admitted.spec, name, "limits")
    room = (each - taken for each in admitted.bound("max", name, ["Pod"]))
    highest = min([*room, *admitted.bound("max", name, ["Container"]), whole_limit or most])
    return request, max(min(most, highest), least, request)


def effective(spec: Object, name: str, kind: str) -> Decimal:
    """A whole pod's request or limit: sidecars add up, and each other init container runs alone."""
    at = kind == "limits"
    if whole := _stated(spec, name)[at]:
        return whole
    sidecars = peak = Decimal(0)
    for container in spec.get("initContainers", ()):
        amount = _stated(container, name)[at]
        peak = max(peak, sidecars + amount)
        sidecars += amount if container.get("restartPolicy") == "Always" else 0
    return max(peak, sum((_stated(each, name)[at] for each in spec["containers"]), sidecars))


def _stated(holder: Object, name: str) -> tuple[Decimal, Decimal]:
    """A container's or a pod's request and limit, or 0. A request is its limit by default."""
    found = holder.get("resources") or {}
    limit = found.get("limits", {}).get(name, 0)
    return parse_quantity(found.get("requests", {}).get(name, limit)), parse_quantity(limit)


def _rounded_up(amount: Decimal, name: str) -> Decimal:
    step = Decimal("0.001") if name == "cpu" else MiB
    return (amount // step + bool(amount % step)) * step
