"""What `kubectl describe` says: what was assigned, what is connected, and what is wrong where."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from msgspec.structs import replace

from stagewire.pool.layout import pool_size
from stagewire.units import format_size
from stagewire_operator.api.spec import Edge, Pipeline, Stage
from stagewire_operator.api.status import (
    Condition,
    EdgeStatus,
    PipelineStatus,
    PodStatus,
    StageStatus,
)
from stagewire_operator.plan.links import count_links
from stagewire_operator.plan.planner import child_name, targets
from stagewire_operator.plan.replicas import Target, representatives
from stagewire_operator.plan.sizing import edge_ends, revision
from stagewire_operator.plan.world import Phase, Pod, PodPlan, Problem, World

_Verdict = tuple[bool, str, str]  # whether a condition holds, its reason, and its message
_LISTED = 3  # things named in one message


def describe(
    pipeline: Pipeline, world: World, refusals: Mapping[str, str], previous: PipelineStatus
) -> PipelineStatus:
    """`refusals` holds, by stage, what the API server would not do for it."""
    by_stage = targets(pipeline, world)
    views = {
        stage.name: _StageView(pipeline, stage, by_stage.get(stage.name), world)
        for stage in pipeline.spec.stages
    }
    refusals = {**refusals, **pipeline.template_faults}
    stages = [view.status(refusals.get(name, "")) for name, view in views.items()]
    edges = [_edge(e, views[e.sender], views[e.receiver], world) for e in pipeline.spec.edges]
    states = [edge.state for edge in edges]
    wanted = sum(view.wanted for view in views.values())
    status = PipelineStatus(
        observed_generation=pipeline.generation,
        ready_replicas=f"{sum(stage.ready_replicas for stage in stages)}/{wanted}",
        connected_edges=f"{states.count('Connected')}/{len(states) - states.count('Idle')}",
        stages=stages,
        edges=edges,
    )
    found = list(problems(status).values())
    verdicts = {
        "Ready": _ready(list(views.values()), status, found),
        "Progressing": _progressing(list(views.values()), status),
        "Degraded": (True, *_summary(found)) if found else (False, "Healthy", "Nothing is wrong"),
    }
    return replace(
        status, conditions=_conditions(verdicts, pipeline.generation, previous, world.now)
    )


def blocked(
    problem: Problem, generation: int, previous: PipelineStatus, now: float
) -> PipelineStatus:
    """The status of a pipeline that cannot be planned for. Its pods are left as they are."""
    verdicts = {
        kind: (kind == "Degraded", problem.reason, problem.message)
        for kind in ("Ready", "Progressing", "Degraded")
    }
    conditions = _conditions(verdicts, generation, previous, now)
    return PipelineStatus(observed_generation=generation, conditions=conditions)


def problems(status: PipelineStatus) -> dict[tuple[str, str], Problem]:
    """Each problem in a status, by where it is and its reason."""

    def walk() -> Iterator[tuple[str, str, str]]:
        for stage in status.stages:
            yield f"stage {stage.name}", "Refused", stage.problem
            for pod in stage.pods:
                yield f"stage {stage.name}, pod {pod.name}", pod.state, pod.problem
        for edge in status.edges:
            yield f"edge {edge.edge}", "EdgeDisconnected", edge.problem

    return {
        (where, reason): Problem(reason, f"{where}: {what}")
        for where, reason, what in walk()
        if what
    }


def describe_ports(pod: PodPlan) -> str:
    return ", ".join(f"{name} {port}" for name, port in pod.all_ports)


class _StageView:
    def __init__(
        self, pipeline: Pipeline, stage: Stage, target: Target | None, world: World
    ) -> None:
        self.pipeline = pipeline
        self.stage = stage
        self.target = target or Target("", stage.replicas, revision(pipeline.spec, stage), "")
        self.pods = [pod for pod in world.pods if pod.plan.stage == stage.name]
        self.pods.sort(key=lambda pod: (pod.plan.replica, pod.plan.attempt))
        chosen = representatives(self.target, self.pods).values()
        self.serving = [pod for pod in chosen if pod.running]
        self.wanted = self.target.replicas - sum(pod.phase is Phase.COMPLETED for pod in chosen)
        self.ready = sum(pod.phase is Phase.READY for pod in chosen)

    def status(self, refusal: str) -> StageStatus:
        return StageStatus(
            name=self.stage.name,
            replicas=self.target.replicas,
            ready_replicas=self.ready,
            revision=self.target.revision,
            service=child_name(self.pipeline.name, self.stage.name) if self.stage.ports else "",
            problem=refusal,
            pods=[_pod(pod) for pod in self.pods],
        )

    @property
    def activity(self) -> Problem | None:
        """What is under way here."""
        name = self.stage.name
        if any(not pod.terminating and not self.target.is_current(pod) for pod in self.pods):
            return Problem(
                "RollingOut", f"stage {name} is moving to revision {self.target.revision}"
            )
        if self.ready < self.wanted:
            return Problem("Starting", f"stage {name} has {self.ready} of {self.wanted} ready")
        if any(pod.terminating or pod.plan.replica >= self.target.replicas for pod in self.pods):
            return Problem("Draining", f"stage {name} has pods that are stopping")
        return None


def _pod(pod: Pod) -> PodStatus:
    problem = None if pod.terminating else pod.problem
    state = "Draining" if pod.terminating else pod.phase.name.capitalize()
    return PodStatus(
        name=pod.plan.name,
        state=problem.reason if problem else state,
        problem=problem.message if problem else "",
        restarts=pod.restarts,
        node=pod.node,
        host=pod.host,
        ports=describe_ports(pod.plan),
        pool=format_size(pool_size(pod.plan.agent.edges)),
    )


def _edge(edge: Edge, senders: _StageView, receivers: _StageView, world: World) -> EdgeStatus:
    pairs = senders.wanted * receivers.wanted
    connected, problem = count_links(
        edge, senders.serving, receivers.serving, world.reports, world.now
    )
    if connected == pairs:
        state = "Connected" if pairs else "Idle"
    else:
        state = "Disconnected" if problem else "Connecting"
    ends = edge_ends(senders.pipeline.spec, senders.stage)
    budget = next(end.budget for end in ends if (end.role, end.stage) == ("sender", edge.receiver))
    return EdgeStatus(
        edge=str(edge),
        budget=format_size(budget),
        connected=connected,
        pairs=pairs,
        state=state,
        problem=problem,
    )


def _ready(views: list[_StageView], status: PipelineStatus, found: list[Problem]) -> _Verdict:
    missing = [
        Problem("Starting", f"stage {view.stage.name} has {view.ready} of {view.wanted} ready")
        for view in views
        if view.ready < view.wanted
    ] or [
        Problem("Connecting", f"edge {edge.edge} has {edge.connected} of {edge.pairs} links")
        for edge in status.edges
        if edge.connected < edge.pairs
    ]
    if missing:
        return False, *_summary(found or missing)
    message = (
        f"{status.ready_replicas} replicas are ready and {status.connected_edges} edges connected"
    )
    return True, "Connected", message


def _progressing(views: list[_StageView], status: PipelineStatus) -> _Verdict:
    active = {view.stage.name: activity for view in views if (activity := view.activity)}
    if not active:
        return False, "Settled", "Every stage has the pods that it should"
    busy = PipelineStatus(stages=[stage for stage in status.stages if stage.name in active])
    if obstacles := list(problems(busy).values()):
        return False, "Stalled", _summary(obstacles)[1]
    return True, *_summary(list(active.values()))


def _summary(items: list[Problem]) -> tuple[str, str]:
    more = [f"and {len(items) - _LISTED} more"] if len(items) > _LISTED else []
    return items[0].reason, "; ".join([item.message for item in items[:_LISTED]] + more)


def _conditions(
    verdicts: Mapping[str, _Verdict], generation: int, previous: PipelineStatus, now: float
) -> list[Condition]:
    since = {
        (old.type, old.status == "True"): old.last_transition_time for old in previous.conditions
    }
    return [
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=message,
            observed_generation=generation,
            last_transition_time=since.get((kind, holds), timestamp(now)),
        )
        for kind, (holds, reason, message) in verdicts.items()
    ]


def timestamp(now: float) -> str:
    return datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
