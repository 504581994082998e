"""One pass over one pipeline: read, plan, act, report.

Every pass reads from the API server and not from a cache. Watches only say when to look, so a
missed or stale event can delay a decision, but never make a wrong one.
"""

import asyncio
import base64
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stagewire.protocol.control import Routes
from stagewire_operator.api import PIPELINE_LABEL, InvalidSpec
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.cluster import children, reporting
from stagewire_operator.cluster.kube import (
    EVENT,
    PIPELINE,
    POD,
    SECRET,
    SERVICE,
    STAGE,
    ApiError,
    Namespace,
    NamespaceEnding,
    Object,
)
from stagewire_operator.cluster.observe import STEADY_SECONDS, observe
from stagewire_operator.cluster.pods import AgentImage
from stagewire_operator.cluster.writes import Writer
from stagewire_operator.control.hub import FIRST_REPORT_SECONDS, Hub, control_context
from stagewire_operator.control.identity import SECRET_FILE
from stagewire_operator.plan.events import pod_events
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.status import describe
from stagewire_operator.plan.world import Phase, Pod, Problem, Scale, World

RESYNC_SECONDS = 60.0
UNSETTLED_SECONDS = 5.0  # some problems show only with time, and refusals can end unannounced


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Reconciler:
    def __init__(self, api_client: Any, image: AgentImage, wake: Callable[[Key], None]) -> None:
        self._api_client = api_client
        self._image = image
        self._wake = wake
        self._context = control_context()
        self._hubs: dict[Key, dict[str, Hub]] = {}  # by pipeline UID: a name can be reused
        self._ending: dict[Key, str] = {}  # the UIDs of pipelines whose namespace is being deleted

    async def reconcile(self, key: Key) -> float | None:
        """Returns how soon to look again if nothing happens."""
        api = Namespace(self._api_client, key.namespace)
        resource, found = await asyncio.gather(api.get(PIPELINE, key.name), _find(api, key))
        metadata = resource["metadata"] if resource else {}
        alive = "deletionTimestamp" not in metadata and metadata.get("uid") != self._ending.get(key)
        if resource and alive:
            self._release_others(key, metadata["uid"], found)
            try:
                return await self._serve(api, key, resource, found)
            except NamespaceEnding:  # its pods are deleted first, and it only after them
                self._ending[key] = metadata["uid"]
        elif resource is None:
            self._ending.pop(key, None)
        self._release_others(key, None, found)
        return RESYNC_SECONDS if key in self._hubs or key in self._ending else None

    def close(self) -> None:
        for hubs in self._hubs.values():
            for hub in hubs.values():
                hub.close()
        self._context.destroy(linger=0)

    async def _serve(
        self, api: Namespace, key: Key, resource: Object, found: list[Object]
    ) -> float:
        try:
            pipeline = parse_pipeline(resource)
            hub = await self._hub(api, key, resource)
        except InvalidSpec as error:
            await reporting.report_blocked(api, resource, Problem("InvalidSpec", str(error)))
            return RESYNC_SECONDS
        except ApiError as error:
            refusal = Problem("Refused", f"the API server refused the pipeline's Secret: {error}")
            await reporting.report_blocked(api, resource, refusal)
            raise
        return await self._converge(api, key, resource, pipeline, hub, found)

    async def _converge(
        self,
        api: Namespace,
        key: Key,
        resource: Object,
        pipeline: Pipeline,
        hub: Hub,
        found: list[Object],
    ) -> float:
        writer = Writer(api, resource, pipeline)
        selector = f"{PIPELINE_LABEL}={key.name}"
        stages, services = await asyncio.gather(
            api.find(STAGE, labelSelector=selector), api.find(SERVICE, labelSelector=selector)
        )
        await writer.sync_stages(stages)
        uid = resource["metadata"]["uid"]
        scales = {
            name: Scale(stage["metadata"]["uid"], stage["spec"]["replicas"])
            for name, stage in writer.stages.items()
        }
        pods = _pods(found, uid)
        if warnings := await _warnings(api, pods):
            pods = _pods(found, uid, warnings)
        world = World(time.time(), scales, children.fingerprint(hub.secret), pods)

        steps = plan(pipeline, world)
        hub.assign(world.pods, steps.routes)
        await writer.apply(steps, self._image)
        await writer.sync_services(services)
        await reporting.emit(api, resource, pod_events(writer.created, writer.deleted))
        await reporting.emit(api, resource, hub.take_events())

        if any(pod.phase is Phase.READY and hub.is_awaited(pod.uid) for pod in world.pods):
            return FIRST_REPORT_SECONDS  # or each start of the operator would unsettle the status
        if writer.created or writer.deleted:
            pods = _pods(await _find(api, key), uid, warnings)
        world = dataclasses.replace(world, pods=pods, reports=hub.reports)
        status = describe(pipeline, world, writer.refusals, reporting.status_of(resource))
        await reporting.report(api, resource, status)
        await reporting.report_stages(api, resource, writer.stages, status)

        settled = {c.reason for c in status.conditions} == {"Connected", "Settled", "Healthy"}
        delays = [max(0.0, due - time.time()) for due in steps.retry_at]
        return min([RESYNC_SECONDS if settled else UNSETTLED_SECONDS, *delays])

    async def _hub(self, api: Namespace, key: Key, resource: Object) -> Hub:
        hubs = self._hubs.setdefault(key, {})
        uid = resource["metadata"]["uid"]
        hub = hubs.get(uid)
        if stored := await api.get(SECRET, children.secret_name(resource)):
            secret = base64.b64decode(stored["data"][SECRET_FILE])
        else:  # if it was deleted, put the same one back: running agents still hold it
            secret = hub.secret if hub else secrets.token_bytes(32)
            await api.create(SECRET, children.build_secret(resource, secret))
        if hub is None or hub.secret != secret:
            if hub:
                hub.close()
            hub = hubs[uid] = Hub(self._context, secret, lambda: self._wake(key))
        return hub

    def _release_others(self, key: Key, live_uid: str | None, found: list[Object]) -> None:
        """Tell a deleted pipeline's stopping pods that their edges are gone, so none waits."""
        hubs = self._hubs.get(key, {})
        for uid in hubs.keys() - {live_uid}:
            pods = [pod for pod in _pods(found, uid) if pod.running]
            hubs[uid].assign(pods, {pod.uid: Routes() for pod in pods if pod.terminating})
            if not pods:
                del hubs[uid]
        if not hubs:
            self._hubs.pop(key, None)


async def _find(api: Namespace, key: Key) -> list[Object]:
    return await api.find(POD, labelSelector=f"{PIPELINE_LABEL}={key.name}")


def _pods(found: list[Object], pipeline_uid: str, warnings: Iterable[Object] = ()) -> list[Pod]:
    by_pod: dict[str, list[Object]] = {}
    for event in warnings:
        by_pod.setdefault(event["involvedObject"].get("uid"), []).append(event)
    now = time.time()
    return [
        observed
        for pod in found
        if pod["metadata"]["labels"].get(children.PIPELINE_UID_LABEL) == pipeline_uid
        if (observed := observe(pod, now, by_pod.get(pod["metadata"]["uid"], ())))
    ]


async def _warnings(api: Namespace, pods: Iterable[Pod]) -> list[Object]:
    """Pods' warning events, if a pod has failed or crashed, or is slow to start for no reason."""
    cutoff = time.time() - STEADY_SECONDS
    if any(
        pod.phase is Phase.FAILED
        or (pod.problem and pod.problem.reason in ("Crashed", "CrashLoop"))
        or (pod.phase is Phase.STARTING and not pod.problem and pod.created < cutoff)
        for pod in pods
        if not pod.terminating
    ):
        return await api.find(EVENT, fieldSelector="type=Warning,involvedObject.kind=Pod")
    return []
