"""Which edges lead to a worker, and which to a caller.

A manifest does not say. In front <-> a <-> tool, `tool` may be a loop of a's, or a second calling
stage. Each Stage and Caller names the edges that it reads, and its agent reports them. The status
remembers that, so that the answer stays the same while a stage is down or scaled to zero.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from stagewire.protocol.control import Report
from stagewire.protocol.local import EdgeRoles
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.api.status import PipelineStatus
from stagewire_operator.plan.world import Pod, World

Pair = tuple[str, str]


def observed_roles(
    pipeline: Pipeline, pods: Iterable[Pod], reports: Mapping[str, Report], earlier: EdgeRoles
) -> EdgeRoles:
    """What a stage's programs say now replaces what they said `earlier`."""
    serves, calls = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    joins, quorums, asked = set[Pair](), set[Pair](), set(earlier.all_replicas)
    for pod in pods:
        if report := reports.get(pod.uid):
            joins.update((sender, pod.plan.stage) for sender in report.joins_from)
            quorums.update((sender, pod.plan.stage) for sender in report.quorums_from)
            asked.update((pod.plan.stage, receiver) for receiver in report.asks_all)
            serves[pod.plan.stage].update(report.requests_from)
            calls[pod.plan.stage].update(report.results_from)
    requests, results = [], []
    for edge in (edges := sorted((each.sender, each.receiver) for each in pipeline.spec.edges)):
        sender, stage = edge
        is_remembered = edge in earlier.requests and not (serves[stage] or sender in calls[stage])
        if sender in serves[stage] or is_remembered:  # a Caller beside it may name every edge
            requests.append(edge)
        elif sender in calls[stage] or (edge in earlier.results and not calls[stage]):
            results.append(edge)
    others = (tuple(edge for edge in edges if edge in each) for each in (joins, quorums, asked))
    return EdgeRoles(tuple(requests), tuple(results), *others)


def asked_on_all(roles: EdgeRoles) -> set[str]:
    """The stages that get requests for all their replicas."""
    return {stage for _, stage in roles.all_replicas}


def with_declared(pipeline: Pipeline, roles: EdgeRoles) -> EdgeRoles:
    """Until a stage's program has spoken, its fields may show that it waits for work."""
    workers = {
        stage.name
        for stage in pipeline.spec.stages
        if stage.ready_when == "AskingForWork" or (stage.autoscale and not stage.ports)
    } - {stage for _, stage in (*roles.requests, *roles.results)}
    declared = [(e.sender, e.receiver) for e in pipeline.spec.edges if e.receiver in workers]
    return replace(roles, requests=tuple(sorted([*roles.requests, *declared])))


def roles_in(pipeline: Pipeline, world: World) -> EdgeRoles:
    return observed_roles(pipeline, world.pods, world.reports, _remembered(world.previous))


def edge_names(edges: Iterable[tuple[str, str]]) -> list[str]:
    """As the status has them."""
    return [" -> ".join(edge) for edge in edges]


def _remembered(status: PipelineStatus) -> EdgeRoles:
    def edges(names: list[str]) -> tuple[tuple[str, str], ...]:
        return tuple(name.partition(" -> ")[::2] for name in names)

    requests, results = edges(status.request_edges), edges(status.result_edges)
    return EdgeRoles(requests, results, all_replicas=edges(status.all_replica_edges))
