"""The status of one stage, one pod and one edge."""

import math
from collections.abc import Iterable

from stagewire.pool.layout import pool_size
from stagewire.protocol.control import Report
from stagewire.units import format_size
from stagewire_operator.api.spec import Edge, Pipeline, Stage
from stagewire_operator.api.status import Backoff, EdgeStatus, PodStatus, StageStatus
from stagewire_operator.plan.advice import edge_problem, handler_problem
from stagewire_operator.plan.links import count_links
from stagewire_operator.plan.pods import child_name
from stagewire_operator.plan.replicas import (
    Replica,
    Target,
    last_proven_hash,
    paused_hash,
    problem_of,
    representatives,
)
from stagewire_operator.plan.rollout import Sets
from stagewire_operator.plan.sizing import edge_ends, stage_hash
from stagewire_operator.plan.world import Phase, Pod, PodPlan, Problem, World

LONGEST_MESSAGE = 1000


def describe_ports(pod: PodPlan) -> str:
    return ", ".join(f"{name} {port}" for name, port in pod.all_ports)


def describe_engine_pool(pod: PodPlan) -> str:
    agent = pod.agent
    size = sum(end.engine_budget // agent.place.ranks for end in agent.edges)
    ranks = f" for each of {agent.place.ranks} ranks" if agent.place.ranks > 1 else ""
    return f"{format_size(size)} of {agent.engines.device} memory{ranks}" if size else ""


class StageView:
    def __init__(
        self, pipeline: Pipeline, stage: Stage, target: Target, replicas: list[Replica], sets: Sets
    ) -> None:
        self.pipeline = pipeline
        self.stage = stage
        self.target = target
        self.sets = sets
        self.pods = [pod for replica in replicas for pod in replica.pods]
        self._live = [replica for replica in replicas if not replica.stopping]
        self.working = [sets.serving] if sets.is_canary else sets.working
        working = {pod_set.label(stage.name) for pod_set in self.working}
        chosen = representatives(target, (r for r in replicas if r.plan.pod_set in working))
        self.serving = [pod for replica in chosen for pod in replica.pods if pod.running]
        self.wanted = self.target.replicas - sum(each.phase is Phase.COMPLETED for each in chosen)
        self.ready = sum(each.phase is Phase.READY for each in chosen)
        # The replicas that serve may be of another size than the spec's, or partly done.
        expected = sum(len(each.uncreated) for each in chosen) + len(self.serving)
        self.ends = expected + (self.target.replicas - len(chosen)) * stage.pods_per_replica

    def status(
        self, obstacle: Problem | None, backoff: Backoff | None, world: World
    ) -> StageStatus:
        making_room = any(pod.terminating and pod.running for pod in self.pods)
        if backoff and not obstacle:
            obstacle = Problem(
                "GangNotPlaced", f"its last gang could not be placed: {backoff.cause}"
            )
        obstacle = obstacle or handler_problem(self.pods, world.reports)
        own = self.sets.current.replicas.get(self.stage.name, [])
        return StageStatus(
            name=self.stage.name,
            replicas=self.target.replicas,
            ready_replicas=self.ready,
            revision=self.target.stage_hash,
            proven_revision=last_proven_hash(self.stage.name, self.target, own, world),
            outgoing_revision=paused_hash(self.stage.name, self.target, own, world)
            if self.pipeline.rollout.paused
            else "",
            service=child_name(self.pipeline.name, self.stage.name) if self.stage.ports else "",
            reason=obstacle.reason if obstacle else "",
            problem=obstacle.message[:LONGEST_MESSAGE] if obstacle else "",
            backoff=backoff,
            pods=[_pod(pod, world.reports.get(pod.uid), making_room) for pod in self.pods],
        )

    @property
    def is_down_for_rollout(self) -> bool:
        """Whether its outdated pods are stopping, and no successor serves yet."""
        stopping = (pod for pod in self.pods if pod.terminating and not self._is_current(pod))
        return self.ready == 0 < self.wanted and any(stopping)

    def _is_current(self, pod: Pod) -> bool:
        label = self.sets.current.label(self.stage.name)
        return self.target.is_current(pod) and pod.plan.pod_set == label

    @property
    def activity(self) -> Problem | None:
        """What is under way here."""
        name, target = self.stage.name, self.target
        loading = [pod.plan.name for pod in self.pods if pod.loading and not pod.terminating]
        wait = f", and waits for {loading[0]} to ask for work (see readyWhen)" if loading else ""
        if any(pod.unplaced and not pod.opened for pod in self.pods):
            wait = ", and its gang waits for another pipeline's to be placed"
        if target.stage_hash != stage_hash(self.pipeline, self.stage):
            held = (
                f"stage {name}'s edit waits for the requests from before the last rollout to pass"
            )
            return Problem("RollingOut", held)
        if not all(self._is_current(replica.first) for replica in self._live):
            moving = f"stage {name} is moving to revision {target.stage_hash}"
            return Problem("RollingOut", moving + wait)
        if self.ready < self.wanted:
            ready = f"stage {name} has {self.ready} of {self.wanted} ready"
            return Problem("Starting", ready + wait)
        if len(self._live) > target.replicas or any(pod.terminating for pod in self.pods):
            return Problem("Draining", f"stage {name} has pods that are stopping")
        return None


def _pod(pod: Pod, report: Report | None, making_room: bool) -> PodStatus:
    problem, state = problem_of(pod), "Loading" if pod.loading else pod.phase.name.capitalize()
    if pod.terminating:
        problem, state = None, "Lost" if pod.lost else "Draining"
    elif problem and problem.reason == "Unschedulable" and making_room:
        problem, state = None, "WaitingForRoom"
    elif pod.initializing:
        state = f"Init:{pod.initializing}"
    elif pod.unplaced:
        state = "WaitingForGang" if pod.opened else "WaitingForTurn"
    return PodStatus(
        name=pod.plan.name,
        state=problem.reason if problem else state,
        problem=problem.message if problem else "",
        restarts=pod.restarts,
        node=pod.node,
        host=pod.host,
        data_host=report.data_host if report else "",
        agent_version=report.version if report else "",
        ports=describe_ports(pod.plan),
        pool=format_size(pool_size(pod.plan.agent.edges)),
        engine_pool=describe_engine_pool(pod.plan),
    )


def edge_status(edge: Edge, senders: StageView, receivers: StageView, world: World) -> EdgeStatus:
    connected, pairs, fault = _links(edge, senders, receivers, world)
    if connected == pairs:
        state = "Connected" if pairs else "Idle"
    else:
        state = "Disconnected" if fault else "Connecting"
    ends = edge_ends(senders.pipeline.spec, senders.stage)
    end = next(end for end in ends if (end.role, end.stage) == ("sender", edge.receiver))
    problem = (
        Problem("EdgeDisconnected", fault)
        if fault
        else _back_pressure(edge, senders, receivers, world)
    )
    return EdgeStatus(
        edge=str(edge),
        budget=format_size(end.stated_budget),
        engine=end.engine,
        connected=connected,
        pairs=pairs,
        state=state,
        cross_zone=cross_zone(edge, senders.pods, world),
        reason=problem.reason if problem else "",
        problem=problem.message if problem else "",
    )


def cross_zone(edge: Edge, pods: Iterable[Pod], world: World) -> str:
    """In so few digits that it seldom changes."""
    senders = (world.heartbeats.get(pod.uid) for pod in pods if pod.plan.stage == edge.sender)
    ends = [e for each in senders if each and (e := each.figures.outbound.get(edge.receiver))]
    if not (crossed := sum(end.cross_zone_bytes for end in ends)):
        return ""
    share = crossed / sum(end.delivered_bytes for end in ends)
    step = min(int(math.log10(crossed)) // 3, 4)
    return (
        f"{float(f'{crossed / 1000**step:.2g}'):g}{('', 'k', 'M', 'G', 'T')[step]}, or {share:.0%}"
    )


def _links(
    edge: Edge, senders: StageView, receivers: StageView, world: World
) -> tuple[int, int, str]:
    """How many there are, how many there should be, and why one is missing."""
    working = senders.working
    connected, pairs, fault = 0, 0, ""
    for pod_set in working:
        sending, receiving = (
            [pod for pod in view.serving if pod.plan.pod_set == pod_set.label(view.stage.name)]
            for view in (senders, receivers)
        )
        if len(working) == 1 or (edge.sender, edge.receiver) in pod_set.edges:
            found, why = count_links(edge, sending, receiving, world.reports, world.now)
            connected, fault = connected + found, fault or why
            pairs += len(sending) * len(receiving)
    return connected, pairs if len(working) > 1 else senders.ends * receivers.ends, fault


def _back_pressure(
    edge: Edge, senders: StageView, receivers: StageView, world: World
) -> Problem | None:
    reports = [world.reports[pod.uid] for pod in senders.pods if pod.uid in world.reports]
    leaders = (pod.uid for pod in receivers.serving if not pod.plan.index)
    is_idle = not all(
        world.heartbeats[uid].figures.load for uid in leaders if uid in world.heartbeats
    )
    return edge_problem(senders.pipeline.spec, edge, reports, receivers.target.replicas, is_idle)
