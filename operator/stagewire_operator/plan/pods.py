"""All that is decided for a new pod: its name, its ports and its agent's settings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from stagewire.protocol.control import AgentConfig
from stagewire.protocol.local import Position
from stagewire_operator.api.devices import engine_setup, engines_of
from stagewire_operator.api.quantities import parse_duration
from stagewire_operator.api.spec import Pipeline, Stage
from stagewire_operator.api.template import Template
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.ports import PortAllocator
from stagewire_operator.plan.readiness import awaited_call
from stagewire_operator.plan.replicas import Replica, member_name
from stagewire_operator.plan.revisions import revision_for
from stagewire_operator.plan.sizing import (
    digest,
    edge_ends,
    known_ids,
    transport_of,
)
from stagewire_operator.plan.world import Awaits, Pod, PodPlan, Registration, Revision, World


def child_name(pipeline: str, stage: str) -> str:
    """The name of a stage's PipelineStage and Service."""
    return f"{pipeline}-{stage}"


def peers_name(child: str, owner: str) -> str:
    """The name of the headless Service that gives a PipelineStage's pods names in DNS."""
    return f"{child[:54].rstrip('-')}-{owner[:8]}"


def first_pods(pipeline: Pipeline) -> dict[str, PodPlan]:
    """By stage, the first pod that it would get in an empty cluster."""
    empty = World(0.0, {})
    planner = PodPlanner(revision_for(pipeline, empty), empty)
    return {stage.name: planner.replica(stage, "", 0)[0] for stage in planner.buildable}


class PodPlanner:
    def __init__(
        self,
        revision: Revision,
        world: World,
        head: Pod | None = None,
        planned: Sequence[PodPlan] = (),
    ) -> None:
        """`head` is the pod with which the others are to register, if the pipeline has a head.

        `planned` are pods that are about to be created for other sets.
        """
        pipeline, plans = revision.pipeline, [*(pod.plan for pod in world.pods), *planned]
        self._revision = revision
        self._world = world
        self._awaits: dict[str, Awaits] = {}  # by stage
        self._head = head
        self._integration = integration = integration_of(pipeline.spec)
        # The API's stage is first to choose a port, for where they all share a host.
        stages = sorted(pipeline.spec.stages, key=lambda stage: stage.name != integration.router)
        self.buildable = [stage for stage in stages if stage.name not in pipeline.template_faults]
        self._pipeline = pipeline
        self._local = world.shared_host.by_all
        self._templates = {stage.name: Template.read(stage.template) for stage in self.buildable}
        self._ports = PortAllocator(self._templates, self.buildable, world.shared_host, plans)
        self._next_attempts: dict[tuple[str, int], int] = defaultdict(int)
        for plan in plans:
            place = plan.stage, plan.replica
            self._next_attempts[place] = max(self._next_attempts[place], plan.attempt + 1)

    def replica(self, stage: Stage, owner: str, number: int) -> list[PodPlan]:
        """Plan the pods of a new replica. `owner` is the stage's UID."""
        # The name follows from what is observed, so a repeated create is refused, not doubled.
        attempt = self._next_attempts[stage.name, number]
        suffix = f"{number}-{digest([owner, self._revision.hashes[stage.name]])[:6]}-{attempt}"
        room = 62 - len(member_name(suffix, stage.pods_per_replica - 1))
        name = f"{child_name(self._pipeline.name, stage.name)[:room].rstrip('-')}-{suffix}"
        first = self._pod(stage, (name, number, attempt), 0, 0)
        return [first, *self._others(stage, first, range(1, stage.pods_per_replica))]

    def rest_of(self, stage: Stage, replica: Replica) -> list[PodPlan]:
        """Plan the pods that a partly created replica lacks."""
        return self._others(stage, replica.plan, replica.uncreated)

    def _others(self, stage: Stage, like: PodPlan, indexes: Iterable[int]) -> list[PodPlan]:
        identity = like.replica_id, like.replica, like.attempt
        return [self._pod(stage, identity, index, like.leader_port) for index in indexes]

    def _pod(self, stage: Stage, replica: tuple[str, int, int], index: int, port: int) -> PodPlan:
        """Plan one pod. `port` is the replica's leader port, or 0 if that is yet to be assigned."""
        (leader, number, attempt), size = replica, stage.pods_per_replica
        spec, pod = self._pipeline.spec, self._templates[stage.name].spec
        name, on_host = member_name(leader, index), pod.host_network and not self._local
        leads = (size > 1 and not port) or stage.name == self._integration.head
        ported = stage.ranks > 1 or "Yuanrong" in engines_of(spec, stage)
        block = self._ports.assign(stage, name, on_host, leads, stage.ranks if ported else 0)
        leader_port = port or block.leader if size > 1 else 0
        joined_at = 0 if index else port or block.leader
        own = [*block.own.values(), *block.ranks, *filter(None, [joined_at])]
        engines = engine_setup(spec, stage)
        agent = AgentConfig(
            pipeline=self._pipeline.name,
            stage=stage.name,
            ports=block.agent,
            edges=edge_ends(spec, stage),
            drain_timeout=parse_duration(spec.drain_timeout),
            stage_grace=pod.termination_grace_period_seconds,
            transport=transport_of(spec, self._local),
            stage_ports=tuple(own) if on_host else (),
            place=Position(stage.ranks, index, size),
            engines=replace(engines, ports=block.ranks) if engines_of(spec, stage) else engines,
            ids=known_ids(spec, stage),
        )
        return PodPlan(
            name=name,
            replica=number,
            attempt=attempt,
            stage_hash=self._revision.hashes[stage.name],
            secret=self._revision.secret.fingerprint,
            agent=agent,
            ports=block.own,
            rank_ports=block.ranks,
            host_network=on_host,
            pod_set=self._revision.label(stage.name),
            leader=leader if size > 1 else "",
            leader_port=leader_port,
            registration=self._registration(stage, block.leader),
            revision_number=self._revision.number,
            awaits=self._awaited_call(stage),
            calls=self._integration.servers if stage.name == self._integration.router else (),
            is_server=stage.name in self._integration.servers,
        )

    def _awaited_call(self, stage: Stage) -> Awaits:
        if self._local:  # `stagewire run` starts the programs only when the pods are ready
            return ""
        if stage.name not in self._awaits:
            self._awaits[stage.name] = awaited_call(stage, self._revision, self._world)
        return self._awaits[stage.name]

    def _registration(self, stage: Stage, master_port: int) -> Registration | None:
        integration, head = self._integration, self._head
        if integration.head is None:
            return None
        layout = integration.layout(self._local)
        if stage.name == integration.head:
            return Registration(layout, master_port)
        if head is None or head.plan.registration is None:  # only to show what such a pod would get
            return Registration(layout, 0, "none")
        service = peers_name(child_name(self._pipeline.name, head.plan.stage), head.owner)
        port = head.plan.registration.master_port
        return Registration(layout, port, head.run, f"{head.plan.name}.{service}")
