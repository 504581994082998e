"""Readiness that follows the program, and not only its container.

A pod with no probe is ready as soon as it runs, though its model may load for minutes and then
crash. So the successor to a replica that asks for work serves only once its own program asks.
"""

import dataclasses

from stagewire.protocol.control import Report
from stagewire.protocol.versions import mismatch
from stagewire_operator.api.spec import Pipeline, Stage
from stagewire_operator.api.template import Template
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.world import Awaits, Phase, Pod, Problem, Revision, World

_STALE_SECONDS = 5.0  # after a restart, an agent may go on reporting the last run for this long
NO_CONNECTOR = Problem(
    "NoConnector",
    "it serves without Stagewire's connector;"
    " have its command run `vllm serve`, keeping PYTHONPATH",
)


def has_protocol_1_agents(world: World) -> bool:
    """Whether any agent speaks protocol 1, and so neither pauses nor reports on its programs."""
    return any(report.protocol == 1 for report in world.reports.values())


def takers(world: World) -> set[str]:
    """The stages that are known to ask for offers."""
    return {pod.plan.stage for pod in world.pods if _is_taker(pod, world)}


def awaited_call(stage: Stage, revision: Revision, world: World) -> Awaits:
    """What the program of a new pod must do before the pod is ready."""
    if stage.ready_when:
        return "take" if stage.ready_when == "AskingForWork" else ""
    if all(edge.receiver != stage.name for edge in revision.pipeline.spec.edges):
        return ""
    own = [pod for pod in world.pods if pod.plan.stage == stage.name]
    like = revision.hashes[stage.name], revision.label(stage.name)
    replaced = [pod for pod in own if (pod.plan.stage_hash, pod.plan.pod_set) != like]
    if any(pod.plan.awaits == "take" for pod in own) or any(_takes(p, world) for p in replaced):
        return "take"
    # Protocol 1 agents do not tell a `take` from a `get`, which may wait for a call at a port.
    unclear = [
        pod for pod in replaced if _has_protocol_1_agent(pod, world) and _receives(pod, world)
    ]
    if unclear and not _may_be_called(stage, revision.pipeline):
        return "receive"
    return "receive" if any(_is_taker(pod, world) for pod in unclear) else ""


def with_readiness(pipeline: Pipeline, world: World) -> World:
    """The world in which a pod is ready only if its program is."""
    exempt = {stage.name for stage in pipeline.spec.stages if stage.ready_when == "Running"}
    was_ready = {
        (pod.name, pod.restarts)
        for stage in world.previous.stages
        for pod in stage.pods
        if pod.state == "Ready"
    }
    crowded = {stage.name for stage in world.previous.stages if stage.unlisted_pods}
    was_ready |= {(p.plan.name, 0) for p in world.pods if p.gate and p.plan.stage in crowded}
    # One pod may ask for its whole replica. It stays ready while it is too busy to ask again.
    asking = {
        pod.plan.replica_id
        for pod in world.pods
        if (pod.plan.name, pod.restarts) in was_ready or _has_asked(pod, world)
    }

    def judged(pod: Pod) -> Pod:
        report = world.reports.get(pod.uid)
        if report and report.refused_protocol and pod.running:
            problem = Problem("VersionMismatch", mismatch(report.refused_protocol, report.protocol))
            return dataclasses.replace(pod, phase=Phase.STARTING, problem=problem)
        if pod.plan.is_server and pod.phase is Phase.READY and _lacks_connector(pod, report):
            cause = None if pod.restarts else NO_CONNECTOR  # after one, its agent may be new
            return dataclasses.replace(pod, phase=Phase.STARTING, problem=cause)
        if pod.phase is not Phase.READY or not pod.plan.awaits or pod.plan.stage in exempt:
            return pod
        if pod.plan.replica_id not in asking:
            return dataclasses.replace(pod, phase=Phase.STARTING, loading=True)
        since = max(pod.ready_since, report.asking_since if report else 0.0)
        return dataclasses.replace(pod, ready_since=since)

    return dataclasses.replace(world, pods=[judged(pod) for pod in world.pods])


def unsupported(pipeline: Pipeline, stage: Stage, reports: list[Report]) -> Problem | None:
    """A field of the stage that the agents which made these reports are too old for."""
    integration = integration_of(pipeline.spec)
    if all(report.protocol > 1 for report in reports):
        return None
    if stage.name == integration.router:
        field = f"spec.{integration.field}"
    elif stage.ready_when == "AskingForWork":
        field = f"spec.stages[{pipeline.spec.stages.index(stage)}].readyWhen"
    else:
        return None
    advice = "remove it, or set spec.agent.image and the stages' images to a later release"
    return Problem("AgentTooOld", f"this pipeline's agents are too old for {field}; {advice}")


def _may_be_called(stage: Stage, pipeline: Pipeline) -> bool:
    containers = Template.read(stage.template).all_containers
    has_head = integration_of(pipeline.spec).head
    return bool(stage.ports or has_head or any(each.ports for each in containers))


def _lacks_connector(pod: Pod, report: Report | None) -> bool:
    """A local pod is ready as soon as its agent is, and has no node."""
    return bool(pod.node and report and not report.has_reported_load)


def _has_asked(pod: Pod, world: World) -> bool:
    if pod.restarts and world.now < pod.ready_since + _STALE_SECONDS:
        return False
    loosely = pod.plan.awaits == "receive" or _has_protocol_1_agent(pod, world)
    return _takes(pod, world) or (loosely and _receives(pod, world))


def _has_protocol_1_agent(pod: Pod, world: World) -> bool:
    return pod.uid in world.reports and world.reports[pod.uid].protocol == 1


def _is_taker(pod: Pod, world: World) -> bool:
    holds_offers = pod.uid in world.heartbeats and world.heartbeats[pod.uid].figures.held > 0
    return pod.plan.awaits == "take" or holds_offers or _takes(pod, world)


def _takes(pod: Pod, world: World) -> bool:
    return pod.uid in world.reports and world.reports[pod.uid].asking_since > 0


def _receives(pod: Pod, world: World) -> bool:
    if (heartbeat := world.heartbeats.get(pod.uid)) is None:
        return False
    waits = any(edge.subscriptions for edge in heartbeat.figures.inbound.values())
    return waits or heartbeat.figures.load > 0
