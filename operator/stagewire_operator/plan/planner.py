"""The next step toward a pipeline's spec."""

from dataclasses import dataclass, field

from stagewire.protocol.control import AgentConfig, Routes
from stagewire_operator.api.quantities import parse_duration
from stagewire_operator.api.spec import Pipeline, Stage
from stagewire_operator.api.template import Template
from stagewire_operator.plan.ports import Ports
from stagewire_operator.plan.replicas import Target, steps_toward
from stagewire_operator.plan.routes import routes_for
from stagewire_operator.plan.sizing import digest, edge_ends, revision, transport_of
from stagewire_operator.plan.world import Pod, PodPlan, World


@dataclass
class Plan:
    """Create before deleting: a failed pod is what tells its successor's attempt number."""

    routes: dict[str, Routes]  # by pod UID
    create: list[PodPlan] = field(default_factory=list)
    delete: list[tuple[Pod, str]] = field(default_factory=list)  # with the reason
    retry_at: list[float] = field(
        default_factory=list
    )  # when to plan again, though nothing changes


def plan(pipeline: Pipeline, world: World) -> Plan:
    reachable = [pod for pod in world.pods if pod.running and pod.plan.secret == world.secret]
    result = Plan(routes_for(pipeline.spec.edges, reachable))
    buildable = [s for s in pipeline.spec.stages if s.name not in pipeline.template_faults]
    ports = Ports(buildable, world)
    by_stage = targets(pipeline, world)
    for stage in buildable:
        if target := by_stage.get(stage.name):
            pods = [pod for pod in world.pods if pod.plan.stage == stage.name]
            steps = steps_toward(target, pods, world.now)
            result.create += [_pod(pipeline, stage, target, *start, ports) for start in steps.start]
            result.delete += steps.stop
            result.retry_at += steps.retry_at
    declared = {stage.name for stage in pipeline.spec.stages}
    for pod in world.pods:
        if pod.plan.stage not in declared and not pod.terminating:
            result.delete.append((pod, "its stage was removed"))
    return result


def targets(pipeline: Pipeline, world: World) -> dict[str, Target]:
    """For each stage that exists so far."""
    return {
        stage.name: Target(scale.uid, scale.replicas, revision(pipeline.spec, stage), world.secret)
        for stage in pipeline.spec.stages
        if (scale := world.stages.get(stage.name))
    }


def child_name(pipeline: str, stage: str) -> str:
    """The name of a stage's PipelineStage and Service."""
    return f"{pipeline}-{stage}"


def _pod(
    pipeline: Pipeline, stage: Stage, target: Target, replica: int, attempt: int, ports: Ports
) -> PodPlan:
    # The name follows from what is observed, so a create that is repeated is refused, not doubled.
    suffix = f"{replica}-{digest([target.owner, target.revision])[:6]}-{attempt}"
    prefix = child_name(pipeline.name, stage.name)[: 62 - len(suffix)].rstrip("-")
    agent_ports, own_ports = ports.assign(stage)
    agent = AgentConfig(
        pipeline=pipeline.name,
        stage=stage.name,
        ports=agent_ports,
        edges=edge_ends(pipeline.spec, stage),
        drain_timeout=parse_duration(pipeline.spec.drain_timeout),
        stage_grace=Template.read(stage.template).spec.termination_grace_period_seconds,
        transport=transport_of(pipeline.spec),
    )
    name = f"{prefix}-{suffix}"
    return PodPlan(name, replica, attempt, target.revision, target.secret, agent, own_ports)
