"""Following the last requests of a replaced stage through the stages after it.

When a stage's last old pod has gone, requests that it served may still be queued further on. If a
later stage were replaced just then, they would meet a pair of versions that no manifest had. So the
status names the stages that may hold them, and an edit to a stage beyond those waits.
"""

from collections.abc import Iterable
from typing import NamedTuple

from stagewire_operator.api.quantities import parse_duration, parse_timestamp
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.plan.graph import Graph, graph_of
from stagewire_operator.plan.sets import PodSet
from stagewire_operator.plan.world import Phase, Pod, World

FLUSH_SECONDS = 1.0  # how often a flush is looked at
_LAG_SECONDS = 3.0  # a pulse's delay, and the rounding of ages and of the status's times


class Flush(NamedTuple):
    stages: list[str]
    since: float  # they had all those requests by then; 0 while more may come


def next_flush(pipeline: Pipeline, current: PodSet, world: World) -> Flush:
    graph, hashes = graph_of(pipeline, world), current.revisions[-1].hashes
    stages = [stage for stage in world.previous.flushing_stages if stage in hashes]
    since = parse_timestamp(world.previous.flushing_since)
    running = (pod.plan for pod in current.pods if pod.running and pod.plan.stage in hashes)
    if outdated := {pod.stage for pod in running if pod.revision != hashes[pod.stage]}:
        return Flush(sorted({*stages, *_after(outdated, graph)}), 0.0)
    if since:
        pods = [pod for pod in current.pods if pod.running and pod.plan.stage in stages]
        overdue = world.now >= since + parse_duration(pipeline.spec.drain_timeout)
        if not (overdue or all(_has_passed_on(pod, since, graph, world) for pod in pods)):
            return Flush(stages, since if stages else 0.0)
        stages = sorted(_after(stages, graph))
    return Flush(stages, world.now if stages else 0.0)


def _after(stages: Iterable[str], graph: Graph) -> set[str]:
    """Those that they send to, with the rest of any loop there, if requests go on from them."""
    found = {b for a in stages for b in graph.receivers(a) if graph.is_upstream(a, of=b)}
    found |= {b for a in found for b in graph.onward(a) if a in graph.onward(b)}
    return set(filter(graph.onward, found))


def _has_passed_on(pod: Pod, since: float, graph: Graph, world: World) -> bool:
    if (pulse := world.pulses.get(pod.uid)) is None:
        return pod.phase is not Phase.READY
    if graph.is_on_loop(pod.plan.stage):  # what goes round looks new each time
        return pulse.idle
    onward = graph.onward(pod.plan.stage)
    ages = (edge.oldest_age for stage, edge in pulse.figures.outbound.items() if stage in onward)
    return max(ages, default=0) + _LAG_SECONDS < world.now - since
