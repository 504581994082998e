"""A stage's pod: its template, with what the plan assigns to it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from stagewire.pool.layout import pool_size
from stagewire.protocol.control import MAX_MESSAGE
from stagewire.units import format_size
from stagewire_operator.api import (
    GANG_LABEL,
    GROUP,
    HOST_NETWORK_LABEL,
    PLAN_ANNOTATION,
    POD_INDEX_LABEL,
    POOL_VOLUME,
    REPLICA_ID_LABEL,
    REPLICA_ID_MARK,
    REPLICA_LABEL,
    SET_LABEL,
    STAGE_LABEL,
    UNPLACED_LABEL,
)
from stagewire_operator.api.devices import device_count, rdma_resource
from stagewire_operator.api.quantities import parse_size
from stagewire_operator.api.spec import Agent, PipelineSpec, Stage
from stagewire_operator.api.template import Template
from stagewire_operator.cluster import added, programs
from stagewire_operator.cluster.accelerators import add_accelerators, add_rdma
from stagewire_operator.cluster.children import labels, owned_by, peers_service
from stagewire_operator.cluster.containers import HOST, POOL_MOUNT, SOCKET, variables
from stagewire_operator.cluster.engine_check import add_engine_check
from stagewire_operator.cluster.fitting import Admitted
from stagewire_operator.cluster.kinds import STAGE, Object
from stagewire_operator.cluster.podports import apply_ports
from stagewire_operator.cluster.providers import PROVIDERS
from stagewire_operator.cluster.settings import AgentImage, OperatorSettings
from stagewire_operator.cluster.sidecars import with_sidecars
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.environment import site_of, stage_environment
from stagewire_operator.plan.placement import Affinity, affinities
from stagewire_operator.plan.sizing import grace_period
from stagewire_operator.plan.world import PodPlan, Revision

READY_GATE = f"{GROUP}/replica-ready"

_SAVED_STATE = 3 * MAX_MESSAGE  # room beside the pool for the saved assignment and its replacement
_PREFERENCES = {"replica": 100, "stages": 50}  # weights


class PodBuilder:
    """It takes two steps, as our containers follow what the namespace makes of the rest."""

    def __init__(
        self,
        pipeline: Object,
        owners: Mapping[str, Object],
        revisions: Sequence[Revision],
        settings: OperatorSettings,
    ) -> None:
        """`owners` are the PipelineStages, by stage."""
        self.revisions = revisions
        self._by_number = {each.number: each for each in revisions}
        self._pipeline, self._owners, self._settings = pipeline, owners, settings

    def without_sidecars(
        self, plan: PodPlan, limit_ranges: Sequence[Object], index_in_gang: int = 0
    ) -> Object:
        revision = self._by_number[plan.revision_number]
        spec = revision.pipeline.spec
        stage = next(stage for stage in spec.stages if stage.name == plan.stage)
        template = copy.deepcopy(stage.template)
        pod = {
            "metadata": self._metadata(template, plan),
            "spec": self._spec(
                template["spec"], spec, stage, plan, self._image(revision), limit_ranges
            ),
        }
        if plan.gang:
            PROVIDERS[plan.gang.provider].mark(pod, plan.gang, index_in_gang)
        return added.with_added(pod, added.common(self._pipeline))

    def whole(self, plan: PodPlan, admitted: Admitted, index_in_gang: int = 0) -> Object:
        """Raises InvalidSpec."""
        revision = self._by_number[plan.revision_number]
        pod = self.without_sidecars(plan, admitted.limit_ranges, index_in_gang)
        settings = self._settings.agent, revision.pipeline.spec.agent or Agent()
        return with_sidecars(
            pod, plan, self._image(revision), revision.secret.name, admitted, settings
        )

    def _image(self, revision: Revision) -> AgentImage:
        pinned = revision.image
        return replace(self._settings.image, name=pinned.name, pull_policy=pinned.pull_policy)

    def _metadata(self, template: Object, plan: PodPlan) -> Object:
        metadata: Object = template.get("metadata", {})
        metadata |= {
            "name": plan.name,
            "ownerReferences": owned_by(STAGE, self._owners[plan.stage]),
        }
        metadata.pop("namespace", None)
        metadata["labels"] = _with_replica_id(metadata.get("labels", {}), plan) | {
            **labels(self._pipeline, plan.stage),
            REPLICA_LABEL: str(plan.replica),
            REPLICA_ID_LABEL: plan.replica_id,
            POD_INDEX_LABEL: str(plan.index),
            SET_LABEL: plan.pod_set,
            **({HOST_NETWORK_LABEL: "true"} if plan.host_network else {}),
            **({GANG_LABEL: plan.gang.name, UNPLACED_LABEL: "true"} if plan.gang else {}),
        }
        metadata["annotations"] = {
            "kubectl.kubernetes.io/default-container": template["spec"]["containers"][0]["name"],
            **_with_replica_id(metadata.get("annotations", {}), plan),
            PLAN_ANNOTATION: msgspec.json.encode(plan).decode(),
        }
        return metadata

    def _spec(
        self,
        spec: Object,
        whole: PipelineSpec,
        stage: Stage,
        plan: PodPlan,
        image: AgentImage,
        limit_ranges: Sequence[Object],
    ) -> Object:
        apply_ports(spec, stage, plan)
        peers = peers_service(self._owners[plan.stage])
        domain = f"{self._pipeline['metadata']['namespace']}.svc"
        _name_in_dns(spec, plan, peers)
        if plan.is_gated:
            spec["readinessGates"] = [
                *spec.get("readinessGates", ()),
                {"conditionType": READY_GATE},
            ]
        if stage.accelerator:
            add_accelerators(spec, stage.accelerator, device_count(stage))
        if cards := rdma_resource(whole, stage):
            add_rdma(spec, cards)
        for each in affinities(whole, stage, plan.index):
            self._add_affinity(spec, each, plan)
        leader = f"{plan.leader}.{peers}.{domain}" if plan.leader else ""
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            _connect_container(container, plan, leader)
        if (integration := integration_of(whole)).runs(stage.name):
            head = f"{plan.registration.head_name}.{domain}" if plan.registration else ""
            first = Template.read(stage.template).spec.containers[0]
            program = integration.program(stage, first, site_of(plan, programs.FOLDER, head))
            like = next((s.template["spec"] for s in whole.stages if s.name in plan.calls), spec)
            theirs = Admitted(like, like["containers"][0]["name"], limit_ranges)
            programs.run_program(spec, program, plan, image, theirs)
        if any(end.engine for end in plan.ends):
            add_engine_check(spec, Admitted(spec, "", limit_ranges).defaulted)
        size = pool_size(plan.agent.edges) + _SAVED_STATE + parse_size(stage.scratch_size)
        pool = {"medium": "Memory", "sizeLimit": format_size(size)}
        spec["volumes"] = [*spec.get("volumes", ()), {"name": POOL_VOLUME, "emptyDir": pool}]
        agent = plan.agent
        spec["terminationGracePeriodSeconds"] = grace_period(agent.stage_grace, agent.drain_timeout)
        return spec

    def _add_affinity(self, spec: Object, affinity: Affinity, plan: PodPlan) -> None:
        selector: Object = {"matchLabels": labels(self._pipeline)}
        if affinity.to == "stages":
            stages = {"key": STAGE_LABEL, "operator": "In", "values": list(affinity.stages)}
            selector["matchExpressions"] = [stages]
        else:
            selector["matchLabels"] |= {REPLICA_ID_LABEL: plan.replica_id}
            selector["matchLabels"] |= {POD_INDEX_LABEL: "0"} if affinity.to == "leader" else {}
        term: Object = {"labelSelector": selector, "topologyKey": affinity.label}
        if not affinity.required:
            term = {"weight": _PREFERENCES[affinity.to], "podAffinityTerm": term}
        kind = "required" if affinity.required else "preferred"
        terms = spec.setdefault("affinity", {}).setdefault("podAffinity", {})
        terms.setdefault(f"{kind}DuringSchedulingIgnoredDuringExecution", []).append(term)


def _with_replica_id(values: dict[str, str], plan: PodPlan) -> dict[str, str]:
    return {k: v.replace(REPLICA_ID_MARK, plan.replica_id) for k, v in values.items()}


def _name_in_dns(spec: Object, plan: PodPlan, service: str) -> None:
    if plan.leader or plan.is_head:
        spec |= {"hostname": plan.name, "subdomain": service}
    # With hostNetwork, ClusterFirst falls back to the node's DNS, which knows no leader or head.
    needs_cluster = (plan.leader or plan.registration) and spec.get("dnsPolicy") == "ClusterFirst"
    if plan.host_network and (needs_cluster or "dnsPolicy" not in spec):
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"


def _connect_container(container: Object, plan: PodPlan, leader: str) -> None:
    """Give a user's container the variables and the mount by which it reaches the agent."""
    # Ours come first, so that the template's own variables can refer to them.
    ours = [*variables(stage_environment(plan, SOCKET, leader)), HOST]
    container["env"] = [*ours, *container.get("env", ())]
    container["volumeMounts"] = [*container.get("volumeMounts", ()), POOL_MOUNT]
    container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
