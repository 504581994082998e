"""Stopping a set that retires or is suspended, without losing the requests that are in it.

A stopping pod claims no more offers. So the stages stop in the order in which requests pass them,
each when those before it have handed everything on.
"""

import math
from collections.abc import Collection

from stagewire_operator.api.quantities import parse_duration
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.plan.graph import Graph
from stagewire_operator.plan.readiness import takers
from stagewire_operator.plan.rollout import Sets
from stagewire_operator.plan.sets import PodSet
from stagewire_operator.plan.world import Phase, Pod, World

SWITCH_SECONDS = 5.0  # for every node to follow a Service's new selector


class Retirement:
    def __init__(self, pipeline: Pipeline, pod_set: PodSet, sets: Sets, world: World) -> None:
        before = sets.all[: sets.all.index(pod_set)]
        self._set, self._world = pod_set, world
        self._pods = [
            pod
            for pod in pod_set.pods
            if not any(pod_set.shares(pod.plan.stage, other) for other in before)
        ]
        calls = {(pod.plan.stage, server) for pod in pod_set.pods for server in pod.plan.calls}
        # These finish their open requests as they stop. A lasting connection would keep them busy.
        self._self_draining = {
            p.plan.stage for p in pod_set.pods if p.plan.calls or p.plan.is_server
        }
        self._graph = Graph(
            stages=pod_set.stages.union(*pod_set.edges, *calls),
            edges=pod_set.edges | calls,
            with_ports=_with_ports(pod_set),
            takers=takers(world),
        )
        self._switched_at = sets.switched_at
        self._overdue_at = sets.switched_at + parse_duration(pipeline.spec.drain_timeout)
        if pipeline.spec.suspend:  # no Service turns away from it, so it may never be idle
            self._switched_at = self._overdue_at = -math.inf

    def pods_to_stop(self) -> list[Pod]:
        now, graph = self._world.now, self._graph
        if now < self._switched_at + SWITCH_SECONDS:
            return []
        due = now >= self._overdue_at or all(map(self._is_idle, self._pods))
        active = {pod.plan.stage for pod in self._pods if self._may_send(pod)}

        def may_stop(stage: str) -> bool:
            # An entry with no port makes its own work, so its set would never be idle.
            if stage in graph.entries and stage not in graph.with_ports:
                return True
            is_first = not any(graph.is_upstream(other, of=stage) for other in active)
            return is_first and (due or stage in self._self_draining)

        stages = set(filter(may_stop, {pod.plan.stage for pod in self._pods}))
        return [pod for pod in self._pods if pod.plan.stage in stages and not pod.terminating]

    def stages_to_restore(self) -> set[str]:
        return self.awaited_stages() if self._world.now < self._overdue_at else set()

    def awaited_stages(self) -> set[str]:
        """The stages that have payloads waiting and no replica, as after scaling to zero."""
        heartbeats = filter(None, (self._world.heartbeats.get(pod.uid) for pod in self._pods))
        edges = (edge for heartbeat in heartbeats for edge in heartbeat.figures.outbound.items())
        awaited = {stage for stage, edge in edges if edge.backlog} - self._graph.entries
        staying = {pod.plan.stage for pod in self._set.pods if pod.running and not pod.terminating}
        return awaited - staying

    def _is_idle(self, pod: Pod) -> bool:
        if not pod.running or not self._world.has_secret(pod.plan.secret):
            return True
        if heartbeat := self._world.heartbeats.get(pod.uid):
            return heartbeat.idle
        return pod.phase is not Phase.READY and not pod.terminating

    def _may_send(self, pod: Pod) -> bool:
        """Whether the pod may still send. A stopping one may not, once idle and past its grace."""
        if not (pod.running and pod.host):
            return False
        in_grace = self._world.now < pod.stop_began + pod.plan.agent.stage_grace
        known_idle = pod.uid in self._world.heartbeats and self._is_idle(pod)
        return not pod.terminating or in_grace or not known_idle


def _with_ports(pod_set: PodSet) -> Collection[str]:
    declared = pod_set.revisions[-1].pipeline.spec.stages if pod_set.revisions else []
    running = {pod.plan.stage for pod in pod_set.pods if pod.plan.ports}
    return running | {stage.name for stage in declared if stage.ports}
