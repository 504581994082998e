"""The resources that a stage owns beside its pods: Services, a PDB and a NetworkPolicy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagewire_operator.api import GROUP, SET_LABEL
from stagewire_operator.api.spec import Pipeline, Service, Stage
from stagewire_operator.cluster.children import labels, leaders, owned_by, peers_service, selector
from stagewire_operator.cluster.kinds import BUDGET, POLICY, SERVICE, STAGE, Kind, Object
from stagewire_operator.cluster.podports import port_name
from stagewire_operator.cluster.settings import OperatorSettings
from stagewire_operator.plan.isolation import Source, ingress_ports
from stagewire_operator.plan.rollout import Sets
from stagewire_operator.plan.world import Phase, Pod, PodPlan

_TYPED = f"{GROUP}/service-type"  # an annotation on a Service whose type came from the spec


class Owned(NamedTuple):
    body: Object
    added: Object  # the user's labels and annotations for it alone


@dataclass(frozen=True)
class Context:
    """What the builders of owned resources are given."""

    resource: Object
    pipeline: Pipeline
    sets: Sets
    pods: Sequence[Pod]
    planned: Sequence[PodPlan]  # the plans of those pods, and of any that may be created
    settings: OperatorSettings

    def serving(self, stage: Stage) -> dict[str, str]:
        """The label that selects the stage's pods in the serving set."""
        return {SET_LABEL: self.sets.serving.label(stage.name)}

    @property
    def in_lockstep(self) -> bool:
        return self.pipeline.rollout.strategy == "Lockstep"

    def child(self, stage: Stage, owner: Object, spec: Object, name: str = "") -> Owned:
        metadata = {
            "name": name or owner["metadata"]["name"],
            "labels": labels(self.resource, stage.name),
            "ownerReferences": owned_by(STAGE, owner),
        }
        return Owned({"metadata": metadata, "spec": spec}, {})


def _services(context: Context, stage: Stage, owner: Object) -> Iterator[Owned]:
    if stage.ports:
        # By name, as with hostNetwork each pod has another number.
        ports = [
            {"name": p.name, "protocol": "TCP", "port": p.port, "targetPort": port_name(p.name)}
            for p in stage.ports
        ]
        chosen = leaders(context.resource, stage.name)
        sets, own = context.sets, stage.service or Service()
        has_both = sets.is_splitting and not sets.retiring  # no selector can name just two sets
        if (context.in_lockstep or len(sets.all) > 1) and not has_both:
            chosen |= context.serving(stage)
        spec = {"selector": chosen, "ports": ports} | ({"type": own.type} if own.type else {})
        annotations = own.annotations | ({_TYPED: own.type} if own.type else {})
        extra = {"labels": own.labels, "annotations": annotations}
        yield context.child(stage, owner, spec)._replace(added=extra)
    if any(pod.stage == stage.name and (pod.size > 1 or pod.is_head) for pod in context.planned):
        # It gives each pod a name in DNS, before any is ready.
        headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
        everyone = {"selector": selector(context.resource, stage.name), **headless}
        yield context.child(stage, owner, everyone, peers_service(owner))


def _budgets(context: Context, stage: Stage, owner: Object) -> Iterator[Owned]:
    """Allow one eviction at a time. It counts pods, as evicting one ends its whole replica."""
    done = sum(
        pod.plan.stage == stage.name and pod.phase is Phase.COMPLETED for pod in context.pods
    )
    serving = context.serving(stage) if context.in_lockstep else {}
    spec = {
        "selector": {"matchLabels": labels(context.resource, stage.name) | serving},
        "minAvailable": max(0, owner["spec"]["replicas"] * stage.pods_per_replica - done - 1),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    yield context.child(stage, owner, spec)


def _policies(context: Context, stage: Stage, owner: Object) -> Iterator[Owned]:
    if not context.pipeline.spec.network_policy:
        return
    rules = []
    for source, ports in sorted(ingress_ports(stage, context.planned).items(), key=str):
        rule: Object = {"ports": [{"protocol": protocol, "port": n} for protocol, n in ports]}
        if source is Source.OPERATOR:
            home = {"kubernetes.io/metadata.name": context.settings.namespace}
            pods = {"matchLabels": dict(context.settings.labels)} if context.settings.labels else {}
            rule["from"] = [{"namespaceSelector": {"matchLabels": home}, "podSelector": pods}]
        elif source is not Source.ANYONE:
            rule["from"] = [{"podSelector": {"matchLabels": selector(context.resource, source)}}]
        rules.append({name: value for name, value in rule.items() if value})
    own = {"matchLabels": selector(context.resource, stage.name)}
    if rules:
        spec = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": rules}
        yield context.child(stage, owner, spec)


BUILDERS: dict[Kind, Callable[[Context, Stage, Object], Iterator[Owned]]] = {
    SERVICE: _services,
    BUDGET: _budgets,
    POLICY: _policies,
}


def changes(current: Object, wanted: Object, keep_ports: bool) -> Object:
    """The values to patch, by JSON pointer. Fields that we do not set are left to the user."""
    found = dict(current["spec"])
    if "ports" in found:
        ours = "name", "protocol", "port", "targetPort"
        found["ports"] = [{name: port.get(name) for name in ours} for port in found["ports"]]
    if keep_ports:
        found["ports"] = wanted["spec"].get("ports")
    was_typed = _TYPED in current["metadata"].get("annotations", {})
    spec = ({"type": "ClusterIP"} if was_typed else {}) | wanted["spec"]
    return {f"/spec/{name}": v for name, v in spec.items() if found.get(name) != v}
