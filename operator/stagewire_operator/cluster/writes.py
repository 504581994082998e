"""Bringing one pipeline's objects into line, and noting what the API server refuses."""

import asyncio
import contextlib
from collections.abc import Iterator

from stagewire_operator.api import STAGE_LABEL
from stagewire_operator.api.spec import Pipeline, Stage
from stagewire_operator.cluster import children
from stagewire_operator.cluster.kube import POD, SERVICE, STAGE, ApiError, Kind, Namespace, Object
from stagewire_operator.cluster.pods import AgentImage, build_pod
from stagewire_operator.plan.planner import Plan
from stagewire_operator.plan.world import Pod, PodPlan

_REFUSALS = {400, 403, 409, 413, 422}  # other errors say nothing of the request, and are retried
_LARGEST_BATCH = 32
_LONGEST_REFUSAL = 1000


class Writer:
    def __init__(self, api: Namespace, resource: Object, pipeline: Pipeline) -> None:
        self.refusals: dict[str, str] = {}
        self.stages: dict[str, Object] = {}  # the PipelineStages, by stage
        self.created: list[PodPlan] = []
        self.deleted: list[tuple[Pod, str]] = []
        self._api = api
        self._resource = resource
        self._declared = {stage.name: stage for stage in pipeline.spec.stages}

    async def sync_stages(self, found: list[Object]) -> None:
        existing, busy = self._sort_out(found)
        for name, stage in self._declared.items():
            if name not in busy:
                with self._noting_refusal(name, "its PipelineStage"):
                    self.stages[name] = await self._sync_stage(stage, existing.pop(name, None))
        await self._delete(STAGE, [existing[name] for name in existing.keys() - self._declared])

    async def sync_services(self, found: list[Object]) -> None:
        existing, busy = self._sort_out(found)
        for name, stage in self._declared.items():
            if stage.ports:
                current = existing.pop(name, None)
                if name in self.stages and name not in busy:
                    with self._noting_refusal(name, "its Service"):
                        await self._sync_service(stage, current)
        await self._delete(SERVICE, list(existing.values()))

    async def apply(self, plan: Plan, image: AgentImage) -> None:
        by_stage = [[pod for pod in plan.create if pod.stage == name] for name in self.stages]
        await asyncio.gather(*(self._create_pods(pods, image) for pods in by_stage))
        for pod, reason in plan.delete:
            with self._noting_refusal(pod.plan.stage, f"deleting the pod {pod.plan.name}"):
                await self._api.delete(POD, pod.plan.name, pod.uid)
                self.deleted.append((pod, reason))

    async def _sync_stage(self, stage: Stage, current: Object | None) -> Object:
        wanted = children.build_stage(self._resource, stage)
        if current is None:
            return await self._api.create(STAGE, wanted)
        annotations = current["metadata"].get("annotations", {})
        if annotations.get(children.DECLARED_REPLICAS) == str(stage.replicas):
            return current
        annotations |= wanted["metadata"]["annotations"]
        values = {"/spec/replicas": stage.replicas, "/metadata/annotations": annotations}
        return await self._api.update(STAGE, current, values)

    async def _sync_service(self, stage: Stage, current: Object | None) -> None:
        wanted = children.build_service(self._resource, self.stages[stage.name], stage)
        if current is None:
            await self._api.create(SERVICE, wanted)
        elif _routing(current) != _routing(wanted):
            values = {f"/spec/{name}": value for name, value in wanted["spec"].items()}
            await self._api.update(SERVICE, current, values)

    async def _create_pods(self, pods: list[PodPlan], image: AgentImage) -> None:
        """In doubling batches, so that a template that is refused costs one request."""
        size = 1
        while pods:
            batch, pods = pods[:size], pods[size:]
            if not all(await asyncio.gather(*(self._create_pod(pod, image) for pod in batch))):
                return
            size = min(2 * size, _LARGEST_BATCH)

    async def _create_pod(self, pod: PodPlan, image: AgentImage) -> bool:
        template = self._declared[pod.stage].template
        body = build_pod(self._resource, self.stages[pod.stage], template, pod, image)
        with self._noting_refusal(pod.stage, "its pod"):
            await self._api.create(POD, body)
            self.created.append(pod)
            return True
        return False

    async def _delete(self, kind: Kind, objects: list[Object]) -> None:
        for metadata in (found["metadata"] for found in objects):
            await self._api.delete(kind, metadata["name"], metadata["uid"])

    def _sort_out(self, found: list[Object]) -> tuple[dict[str, Object], set[str]]:
        """Ours by stage, and the stages whose name is held by something on its way out."""
        ours, busy = {}, set()
        for child in found:
            metadata = child["metadata"]
            stage = metadata["labels"].get(STAGE_LABEL, "")
            made_for = metadata["labels"].get(children.PIPELINE_UID_LABEL)
            if not children.owner_uid(child):
                continue
            if (
                made_for == self._resource["metadata"]["uid"]
                and "deletionTimestamp" not in metadata
            ):
                ours[stage] = child
            else:
                busy.add(stage)
        return ours, busy

    @contextlib.contextmanager
    def _noting_refusal(self, stage: str, what: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            refusal = f"the API server refused {what}: {error}"
            self.refusals.setdefault(stage, refusal[:_LONGEST_REFUSAL])


def _routing(service: Object) -> tuple[object, ...]:
    """The part of a Service that is ours. Its type, say, is the user's to change."""
    ports = service["spec"].get("ports", ())
    return service["spec"].get("selector"), [
        (p.get("name"), p["port"], p["targetPort"]) for p in ports
    ]
