"""What `kubectl describe` says: what was assigned, what is connected, and what is wrong where."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from stagewire_operator.api.quantities import timestamp
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.api.status import Condition, PipelineStatus, StageComparison
from stagewire_operator.integrations import integration_of
from stagewire_operator.integrations.base import API_PORT
from stagewire_operator.plan.advice import TRAFFIC_REASONS
from stagewire_operator.plan.canary import canary_status
from stagewire_operator.plan.flush import next_flush
from stagewire_operator.plan.listing import within_limit
from stagewire_operator.plan.planner import Plan
from stagewire_operator.plan.pods import child_name
from stagewire_operator.plan.readiness import with_readiness
from stagewire_operator.plan.replicas import Target, replicas_by_stage, wanted_replicas
from stagewire_operator.plan.roles import edge_names, roles_in
from stagewire_operator.plan.rollout import has_outages
from stagewire_operator.plan.views import LONGEST_MESSAGE, StageView, edge_status
from stagewire_operator.plan.world import Problem, World

_Verdict = tuple[bool, str, str]  # whether a condition holds, its reason, and its message
_OUTAGE = "there is an outage, as the old pods must stop before their successors can start"
_LISTED = 3  # things named in one message


def describe(
    pipeline: Pipeline,
    world: World,
    steps: Plan,
    refusals: Mapping[str, Problem] | None = None,
    compared: Sequence[StageComparison] = (),
) -> PipelineStatus:
    """`refusals` holds, by stage, which of the steps could not be taken."""
    world, sets, revision = with_readiness(pipeline, world), steps.sets, steps.revision
    counts, replicas = wanted_replicas(pipeline, world), replicas_by_stage(world)
    if pipeline.spec.suspend:
        counts = dict.fromkeys(counts, 0)
    views = {}
    for stage in pipeline.spec.stages:
        owner = world.stages[stage.name].uid if stage.name in counts else ""
        target = Target(owner, counts.get(stage.name, stage.replicas), revision.hashes[stage.name])
        views[stage.name] = StageView(pipeline, stage, target, replicas[stage.name], sets)
    faults = {name: Problem("Refused", fault) for name, fault in pipeline.template_faults.items()}
    obstacles, backoffs = {**steps.obstacles, **(refusals or {}), **faults}, steps.gangs.backoffs
    stages = [v.status(obstacles.get(name), backoffs.get(name), world) for name, v in views.items()]
    edges = [edge_status(e, views[e.sender], views[e.receiver], world) for e in pipeline.spec.edges]
    states = [edge.state for edge in edges]
    wanted = sum(view.wanted for view in views.values())
    flush = next_flush(pipeline, sets.current, world)
    roles = roles_in(pipeline, world)
    status = PipelineStatus(
        observed_generation=pipeline.generation,
        ready_replicas=f"{sum(stage.ready_replicas for stage in stages)}/{wanted}",
        connected_edges=f"{states.count('Connected')}/{len(states) - states.count('Idle')}",
        url=_url(pipeline, world.namespace),
        revision=revision.number,
        agent_image=revision.image.name,
        canary=canary_status(pipeline, sets, world, compared),
        serving_set=sets.serving.name if sets.has_served else "",
        current_set=sets.current.name,
        retiring_sets=[each.name for each in sets.retiring],
        switched_at=timestamp(sets.switched_at) if sets.switched_at else "",
        flushing_stages=flush.stages,
        flushing_since=timestamp(flush.since) if flush.since else "",
        request_edges=edge_names(roles.requests),
        result_edges=edge_names(roles.results),
        all_replica_edges=edge_names(roles.all_replicas),
        stages=stages,
        edges=edges,
    )
    found = list(problems(status).values())
    removed = sorted({pod.plan.stage for pod in world.pods} - views.keys())
    outage = sets.outage or (
        has_outages(pipeline, bool(roles.all_replicas))
        and any(view.is_down_for_rollout for view in views.values())
    )
    verdicts = {
        "Ready": _ready(list(views.values()), status, found),
        "Progressing": _progressing(list(views.values()), status, removed, outage),
        "Degraded": (True, *_summary(found)) if found else (False, "Healthy", "Nothing is wrong"),
    }
    verdicts |= _held(pipeline, status, verdicts["Progressing"])
    conditions = _conditions(verdicts, pipeline.generation, world.previous, world.now)
    return replace(status, conditions=conditions, stages=within_limit(stages))


def _held(pipeline: Pipeline, status: PipelineStatus, progress: _Verdict) -> dict[str, _Verdict]:
    """The verdicts that differ while the user has stopped the pipeline or its rollout."""
    if pipeline.spec.suspend:
        suspended = False, "Suspended", "spec.suspend is true"
        left = sum(len(stage.pods) for stage in status.stages)
        stopping = True, "Suspending", f"{left} pods are still to stop"
        return {"Ready": suspended, "Progressing": stopping if left else suspended}
    if progress[1] == "Stalled":
        return {}
    if pipeline.rollout.paused:
        return {"Progressing": (False, "Paused", "no pod is replaced until it is resumed")}
    if status.canary and status.canary.share != "0%":
        serves = f"revision {status.revision} serves {status.canary.share} of the requests"
        advice = (
            "see Degraded before you promote it" if problems(status) else "promote it, or abort it"
        )
        return {"Progressing": (False, "Canary", f"{serves}; {advice}")}
    return {}


def blocked(
    problem: Problem, generation: int, previous: PipelineStatus, now: float
) -> PipelineStatus:
    """The status of a pipeline that cannot be planned for. Its pods are left as they are."""
    verdicts = {
        kind: (kind == "Degraded", problem.reason, problem.message[: _LISTED * LONGEST_MESSAGE])
        for kind in ("Ready", "Progressing", "Degraded")
    }
    conditions = _conditions(verdicts, generation, previous, now)
    return PipelineStatus(
        observed_generation=generation,
        conditions=conditions,
        revision=previous.revision,
        agent_image=previous.agent_image,
        canary=previous.canary,
        serving_set=previous.serving_set,
        current_set=previous.current_set,
        retiring_sets=previous.retiring_sets,
        switched_at=previous.switched_at,
        flushing_stages=previous.flushing_stages,
        flushing_since=previous.flushing_since,
        request_edges=previous.request_edges,
        result_edges=previous.result_edges,
        all_replica_edges=previous.all_replica_edges,
    )


def problems(status: PipelineStatus) -> dict[tuple[str, str], Problem]:
    """Each problem in a status, by where it is and its reason, the gravest first."""

    def walk() -> Iterator[tuple[str, str, str]]:
        broken = [edge for edge in status.edges if edge.state == "Disconnected"]
        for edge in broken:
            yield f"edge {edge.edge}", edge.reason, edge.problem
        for stage in status.stages:
            yield f"stage {stage.name}", stage.reason, stage.problem
            for pod in stage.pods:
                yield f"stage {stage.name}, pod {pod.name}", pod.state, pod.problem
        for edge in status.edges:
            if edge not in broken:
                yield f"edge {edge.edge}", edge.reason, edge.problem

    return {
        (where, reason): Problem(reason, f"{where}: {what}")
        for where, reason, what in walk()
        if what
    }


def _url(pipeline: Pipeline, namespace: str) -> str:
    integration = integration_of(pipeline.spec)
    if not (api := integration.api):
        return ""
    ports = (port for stage in pipeline.spec.stages if stage.name == api for port in stage.ports)
    port = next((port.port for port in ports if port.name == API_PORT), None)
    return f"{integration.api_scheme}://{child_name(pipeline.name, api)}.{namespace}.svc:{port}/v1"


def _ready(views: list[StageView], status: PipelineStatus, found: list[Problem]) -> _Verdict:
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
        causes = [problem for problem in found if problem.reason not in TRAFFIC_REASONS]
        return False, *_summary(causes or missing)
    if any(view.target.replicas for view in views) and not any(view.wanted for view in views):
        return True, "Connected", "Every replica has completed"
    message = (
        f"{status.ready_replicas} replicas are ready and {status.connected_edges} edges connected"
    )
    return True, "Connected", message


def _progressing(
    views: list[StageView], status: PipelineStatus, removed: list[str], outage: bool
) -> _Verdict:
    active = {view.stage.name: activity for view in views if (activity := view.activity)}
    active |= {name: Problem("Draining", f"stage {name} is being removed") for name in removed}
    if not active:
        return False, "Settled", "Every stage has the pods that it should"
    busy = PipelineStatus(stages=[stage for stage in status.stages if stage.name in active])
    if obstacles := [
        each for each in problems(busy).values() if each.reason not in TRAFFIC_REASONS
    ]:
        return False, "Stalled", _summary(obstacles)[1]
    reason, message = _summary(list(active.values()))
    return True, reason, f"{_OUTAGE}; {message}" if outage else message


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
