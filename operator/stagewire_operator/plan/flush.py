"""Following the last requests of a replaced stage through the stages after it.

When a stage's last old pod has gone, requests that it served may still be queued further on, or
for another branch. If a stage there were replaced just then, they would meet a mix of versions that
no manifest had. So the status names the stages that may hold them, and an edit beyond those waits.
"""

from collections.abc import Iterable
from typing import NamedTuple

from stagewire_operator.api.quantities import parse_duration, parse_timestamp
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.plan.graph import Graph, graph_of
from stagewire_operator.plan.sets import PodSet
from stagewire_operator.plan.world import Phase, Pod, World

FLUSH_SECONDS = 1.0  # how often a flush is looked at
_LAG_SECONDS = 3.0  # a heartbeat's delay, and the rounding of ages and of the status's times


class Flush(NamedTuple):
    stages: list[str]
    since: float  # when the last old request had reached them; 0 while more may come


def next_flush(pipeline: Pipeline, current: PodSet, world: World) -> Flush:
    """Move the flush on by one hop, if its stages have passed on their old requests."""
    graph, hashes = graph_of(pipeline, world), current.revisions[-1].hashes
    stages = [stage for stage in world.previous.flushing_stages if stage in hashes]
    since = parse_timestamp(world.previous.flushing_since)
    if outdated := _outdated(current):
        return Flush(sorted({*stages, *_after(outdated, graph), *_forks(outdated, graph)}), 0.0)
    if since:
        pods = [pod for pod in current.pods if pod.running and pod.plan.stage in stages]
        overdue = world.now >= since + parse_duration(pipeline.spec.drain_timeout)
        if not (overdue or all(_has_passed_on(pod, since, graph, world) for pod in pods)):
            return Flush(stages, since if stages else 0.0)
        stages = sorted(_after(stages, graph))
    return Flush(stages, world.now if stages else 0.0)


def must_wait(stage: str, pod_set: PodSet, graph: Graph, world: World) -> bool:
    """Whether an edit to `stage` must wait for the flush.

    Another edit to the stage that was edited last need not, as it mixes in no second stage.
    """
    hashes = [revision.hashes for revision in reversed(pod_set.revisions)]
    before = next((each for each in hashes if each != hashes[0]), None)
    if not hashes or stage in _outdated(pod_set):
        return False
    if before and before.get(stage) != hashes[0].get(stage):
        return False
    return any(stage in graph.onward(holder) for holder in world.previous.flushing_stages)


def _outdated(pod_set: PodSet) -> set[str]:
    """The stages that still run a pod of an earlier revision."""
    hashes = pod_set.revisions[-1].hashes
    running = (pod.plan for pod in pod_set.pods if pod.running and pod.plan.stage in hashes)
    return {pod.stage for pod in running if pod.stage_hash != hashes[pod.stage]}


def _after(stages: Iterable[str], graph: Graph) -> set[str]:
    """The next stages after these, leaving out those at which requests end."""
    found = {b for a in stages for b in graph.receivers(a) if graph.is_upstream(a, of=b)}
    return set(filter(graph.onward, _with_loops(found, graph)))


def _forks(stages: set[str], graph: Graph) -> set[str]:
    """The stages upstream of these at which a request can also take another branch."""
    before = (a for a in graph.stages if not stages.isdisjoint(graph.onward(a)))
    return _with_loops({a for a in before if len(graph.receivers(a) & graph.onward(a)) > 1}, graph)


def _with_loops(stages: set[str], graph: Graph) -> set[str]:
    return stages | {b for a in stages for b in graph.onward(a) if a in graph.onward(b)}


def _has_passed_on(pod: Pod, since: float, graph: Graph, world: World) -> bool:
    if (heartbeat := world.heartbeats.get(pod.uid)) is None:
        return pod.phase is not Phase.READY
    if graph.is_on_loop(pod.plan.stage):  # what goes round looks new each time
        return heartbeat.idle
    onward = graph.onward(pod.plan.stage)
    ages = (
        edge.oldest_age for stage, edge in heartbeat.figures.outbound.items() if stage in onward
    )
    return max(ages, default=0) + _LAG_SECONDS < world.now - since
