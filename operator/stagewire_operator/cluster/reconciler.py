"""Reconciling one pipeline.

A pass reads the pipeline's objects (`reads`), asks the planner for the next step (`plan.planner`),
sends each agent its routes (`control.hub`), creates and deletes objects (`writes`), and writes the
status (`reporting`).
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from stagewire.protocol.control import HEARTBEAT_SECONDS, Routes
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.cluster import reporting
from stagewire_operator.cluster.history import History
from stagewire_operator.cluster.hostports import HostPorts
from stagewire_operator.cluster.keyring import Keyring
from stagewire_operator.cluster.kinds import STAGE, Key, Object
from stagewire_operator.cluster.kube import ApiError
from stagewire_operator.cluster.nodes import Nodes
from stagewire_operator.cluster.reads import Reader, observe_all
from stagewire_operator.cluster.settings import OperatorSettings
from stagewire_operator.cluster.turns import Turns
from stagewire_operator.cluster.writes import Writer
from stagewire_operator.control.hub import FIRST_REPORT_SECONDS, Hub
from stagewire_operator.plan.autoscale import Autoscaler
from stagewire_operator.plan.canary import Comparison
from stagewire_operator.plan.events import pod_events, scale_event
from stagewire_operator.plan.planner import Plan, plan
from stagewire_operator.plan.readiness import has_protocol_1_agents
from stagewire_operator.plan.revisions import in_effect
from stagewire_operator.plan.status import describe
from stagewire_operator.plan.views import cross_zone
from stagewire_operator.plan.world import Image, Phase, SharedHost, World

UNSETTLED_SECONDS = 5.0  # some problems show only with time, and refusals can end unannounced
_BACKLOG_SECONDS = 0.5  # how often the autoscaler reads the heartbeats; it calls no API
_LOOKS_PER_CROSSING = 30  # so seldom does the status follow the bytes that cross zones
_AWAIT_REPORTS_SECONDS = 0.5
_SETTLED = {"Connected", "Settled", "Suspended", "Healthy"}


class Refused(Exception):
    """The API server refused something without which no pod can be made."""


class Shared(NamedTuple):
    """What the reconcilers of all pipelines have in common."""

    host_ports: HostPorts
    turns: Turns
    nodes: Nodes


class Reconciler:
    def __init__(
        self,
        reader: Reader,
        keyring: Keyring,
        hub: Hub,
        shared: Shared,
        settings: OperatorSettings,
        wake: Callable[[], None],
    ) -> None:
        self._hub = hub
        self._keyring = keyring
        self._wait_until: float | None = None  # for the agents' first heartbeats
        self._reader = reader
        self._shared = shared
        self._settings = settings
        self._wake = wake
        self._autoscaler = Autoscaler()
        self._comparison = Comparison()
        self._last: tuple[Pipeline, World] | None = None
        self._watcher = asyncio.create_task(self._watch_heartbeats())

    @property
    def world(self) -> World | None:
        """The state that the last pass saw, with the agents' latest reports and heartbeats."""
        return self._refreshed(self._last[1]) if self._last else None

    async def reconcile(
        self, resource: Object, pipeline: Pipeline, found: list[Object]
    ) -> float | None:
        """Run one pass. `found` has the pods. Returns the seconds until the next, if one is due."""
        reader, hub, uid = self._reader, self._hub, resource["metadata"]["uid"]
        history = History(reader, resource)
        pipeline = in_effect(pipeline, revisions := await history.read())
        writer = Writer(reader, resource, pipeline, self._settings)
        await writer.sync_stages(await reader.children(STAGE))
        pods = observe_all(found, uid)
        if warnings := await reader.warnings(pods):
            pods = observe_all(found, uid, warnings)
        pods = await self._shared.nodes.locate(pods, pipeline.topology)
        with _refusal_of("Secret"):
            secret = await self._keyring.current(resource, pipeline.renewal, revisions, pods)
        world = World(
            now=time.time(),
            stages=writer.scales,
            namespace=resource["metadata"]["namespace"],
            image=Image(self._settings.image.name, self._settings.image.pull_policy),
            secret=secret,
            old_secrets=set(self._keyring.values),
            revisions=revisions,
            pods=pods,
            shared_host=SharedHost(ports=self._settings.host_ports, by_all=False),
            previous=reporting.status_of(resource),
        )
        if self._last is None and self._awaits_reports(world):
            return _AWAIT_REPORTS_SECONDS
        rescales = self._autoscaler.decide(pipeline, self._refreshed(world))
        for change in rescales:
            await writer.scale(change.stage, change.after)
        world = self._refreshed(replace(world, stages=writer.scales))

        async with self._planned(pipeline, world) as steps:
            with _refusal_of("ControllerRevision"):
                await history.write(steps)
            hub.assign(pods, steps.routes)
            done = await writer.apply(steps, world, found)
        key = Key(world.namespace, pipeline.name)
        if {pod.uid for pod, _ in steps.gangs.delete} - {pod.uid for pod, _ in done.deleted}:
            self._shared.turns.withdraw(key)
        elif done.opened_all:
            self._shared.turns.progressed(key)
        events = *map(scale_event, rescales), *pod_events(done.created, done.deleted)
        await reporting.emit(reader.api, resource, [*events, *hub.take_events()])
        self._last = pipeline, world
        if any(pod.phase is Phase.READY and hub.is_awaited(pod.uid) for pod in pods):
            return FIRST_REPORT_SECONDS  # or each start of the operator would unsettle the status

        if done.created or done.deleted:
            world = replace(world, pods=observe_all(await reader.pods(), uid, warnings))
        world = self._refreshed(world)
        compared = self._comparison.update(steps.sets, world)
        status = describe(pipeline, world, steps, writer.refusals, compared)
        await reporting.report(reader.api, resource, status)
        await writer.report_stages(world, status)
        self._last = pipeline, replace(world, previous=status)
        delays = [max(0.0, due - time.time()) for due in steps.retry_at]
        if not _SETTLED.issuperset(condition.reason for condition in status.conditions):
            delays.append(UNSETTLED_SECONDS)
        return min(delays, default=None)

    def release(self, uid: str, found: list[Object]) -> bool:
        """Give a deleted pipeline's stopping pods empty routes. Returns whether any still runs."""
        self._last = None
        pods = [pod for pod in observe_all(found, uid) if pod.running]
        self._hub.assign(pods, {pod.uid: Routes() for pod in pods if pod.terminating})
        return bool(pods)

    def close(self) -> None:
        self._watcher.cancel()
        self._hub.close()

    def _awaits_reports(self, world: World) -> bool:
        """Whether the first plan must wait, as it depends on what running agents report."""
        self._hub.connect(pod for pod in world.pods if pod.running)
        self._wait_until = self._wait_until or time.monotonic() + HEARTBEAT_SECONDS + 1
        world = self._refreshed(world)
        if any(pod.phase is Phase.READY and self._hub.is_awaited(pod.uid) for pod in world.pods):
            return True
        unheard = has_protocol_1_agents(world) and world.reports.keys() - world.heartbeats.keys()
        return bool(unheard) and time.monotonic() < self._wait_until

    @contextlib.asynccontextmanager
    async def _planned(self, pipeline: Pipeline, world: World) -> AsyncIterator[Plan]:
        """A plan whose turn, quota and host ports no other pipeline takes until the block ends."""
        shared, key = self._shared, Key(world.namespace, pipeline.name)
        steps = plan(pipeline, replace(world, turns=shared.turns.of_others(key)))
        async with contextlib.AsyncExitStack() as stack:
            if any(pod.gang and pod.gang.provider == "Default" for pod in steps.create):
                await stack.enter_async_context(shared.turns.creating(key.namespace))
            if any(pod.host_network for pod in steps.create):
                host = replace(world.shared_host, busy=await shared.host_ports.busy())
                world = replace(world, shared_host=host, turns=shared.turns.of_others(key))
                steps = plan(pipeline, world)
            if steps.gangs.open:
                stack.enter_context(shared.turns.opening(key))
            with shared.host_ports.reserve(steps.create):
                yield steps

    def _refreshed(self, world: World) -> World:
        return replace(
            world, now=time.time(), reports=self._hub.reports, heartbeats=self._hub.heartbeats
        )

    async def _watch_heartbeats(self) -> None:
        for look in itertools.count(1):
            await asyncio.sleep(_BACKLOG_SECONDS)
            if self._last and any(stage.autoscale for stage in self._last[0].spec.stages):
                pipeline, world = self._last
                if self._autoscaler.decide(pipeline, self._refreshed(world)):
                    self._wake()
            if self._last and not look % _LOOKS_PER_CROSSING:
                pipeline, world = self._last[0], self._refreshed(self._last[1])
                crossed = [cross_zone(edge, world.pods, world) for edge in pipeline.spec.edges]
                if crossed != [edge.cross_zone for edge in world.previous.edges]:
                    self._wake()


@contextlib.contextmanager
def _refusal_of(kind: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if not error.is_refusal or error.status == 409:  # 409: this pass read stale data
            raise
        raise Refused(f"the API server refused the pipeline's {kind}: {error}") from None
