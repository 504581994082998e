"""Creating, updating and deleting a pipeline's objects, and recording what the server refuses."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import msgspec

from stagewire_operator.api import STAGE_LABEL
from stagewire_operator.api.spec import Pipeline, Stage
from stagewire_operator.api.status import PipelineStageStatus, PipelineStatus
from stagewire_operator.cluster import builders, children, owned
from stagewire_operator.cluster.kube import POD, SERVICE, STAGE, ApiError, Kind, Object
from stagewire_operator.cluster.pods import READY_GATE, build_pod
from stagewire_operator.cluster.reads import Reader
from stagewire_operator.cluster.settings import OperatorSettings
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.planner import Plan
from stagewire_operator.plan.pods import first_pods
from stagewire_operator.plan.replicas import replicas_by_stage
from stagewire_operator.plan.world import Pod, PodPlan, Problem, Revision, Scale, World

T = TypeVar("T")

_LARGEST_BATCH = 16
_LONGEST_REFUSAL = 1000


class Writer:
    def __init__(
        self, reader: Reader, resource: Object, pipeline: Pipeline, settings: OperatorSettings
    ) -> None:
        self.refusals: dict[str, Problem] = {}
        self.created: list[PodPlan] = []
        self.deleted: list[tuple[Pod, str]] = []
        self._reader = reader
        self._api = reader.api
        self._resource = resource
        self._pipeline = pipeline
        self._settings = settings
        self._declared = {stage.name: stage for stage in pipeline.spec.stages}
        self._stages: dict[str, Object] = {}  # the PipelineStages, by stage
        self._removed: list[Object] = []  # those that the spec no longer has
        self._revisions: dict[int, Revision] = {}  # by number

    @property
    def scales(self) -> dict[str, Scale]:
        return {
            name: Scale(stage["metadata"]["uid"], stage["spec"]["replicas"])
            for name, stage in self._stages.items()
        }

    async def sync_stages(self, found: list[Object]) -> None:
        """Give each declared stage its PipelineStage. `found` has those that exist."""
        existing, busy = self._split_by_owner(found)
        for name, stage in self._declared.items():
            wanted = builders.build_stage(self._resource, stage)
            if (child := wanted["metadata"]["name"]) not in busy:
                with self._recording_refusal(name, "its PipelineStage"):
                    current = existing.pop(child, None)
                    self._stages[name] = await self._sync_stage(stage, wanted, current)
        self._removed = list(existing.values())

    async def scale(self, stage: str, replicas: int) -> None:
        values = {"/spec/replicas": replicas}
        self._stages[stage] = await self._update(STAGE, self._stages[stage], values)

    async def apply(self, plan: Plan, pods: Sequence[Pod]) -> None:
        """Carry out a plan. Services and policies go first, to be right before pods change."""
        self._revisions = {each.number: each for s in plan.sets.all for each in s.revisions}
        planned = [pod.plan for pod in pods] + plan.create
        if self._pipeline.spec.network_policy:
            planned += first_pods(self._pipeline).values()
        context = owned.Context(
            self._resource, self._pipeline, plan.sets, pods, planned, self._settings
        )
        await _gather(self._sync_owned(kind, context) for kind in owned.BUILDERS)
        await self._delete_pods([each for each in plan.delete if each[0].running])
        by_stage = [[pod for pod in plan.create if pod.stage == name] for name in self._stages]
        await _gather(map(self._create_pods, by_stage))
        await self._delete_pods([each for each in plan.delete if not each[0].running])
        # Deleting a PipelineStage takes its pods, which may have to serve on in an older set.
        stopped = {pod.uid for pod, _ in self.deleted}
        needed = {pod.owner for pod in pods if not pod.terminating and pod.uid not in stopped}
        await self._delete(STAGE, [s for s in self._removed if s["metadata"]["uid"] not in needed])
        for pod, ready in plan.gates:
            with self._recording_refusal(pod.plan.stage, f"marking the pod {pod.plan.name}"):
                condition = {"type": READY_GATE, "status": str(ready)}
                await self._api.set_condition(pod.plan.name, pod.uid, condition)

    async def report_stages(self, world: World, status: PipelineStatus) -> None:
        replicas = replicas_by_stage(world)
        for stage in status.stages:
            labels = children.leaders(self._resource, stage.name)
            wanted = msgspec.to_builtins(
                PipelineStageStatus(
                    replicas=sum(not replica.stopping for replica in replicas[stage.name]),
                    ready_replicas=stage.ready_replicas,
                    selector=",".join(f"{name}={value}" for name, value in labels.items()),
                )
            )
            if stage.name in self._stages and self._stages[stage.name].get("status") != wanted:
                await self._update(STAGE, self._stages[stage.name], {"/status": wanted})

    async def _sync_stage(self, stage: Stage, wanted: Object, current: Object | None) -> Object:
        if current is None:
            return await self._create(STAGE, wanted)
        annotations = current["metadata"].get("annotations", {})
        if annotations.get(builders.DECLARED_REPLICAS) == str(stage.replicas):
            return current
        annotations = annotations | wanted["metadata"]["annotations"]
        values = {"/spec/replicas": stage.replicas, "/metadata/annotations": annotations}
        return await self._update(STAGE, current, values)

    async def _sync_owned(self, kind: Kind, context: owned.Context) -> None:
        existing, busy = self._split_by_owner(await self._reader.children(kind))
        # Until they are switched, Services keep the ports that the old set has.
        held = kind is SERVICE and context.sets.serving is not context.sets.current
        buildable = self._stages.keys() - self._pipeline.template_faults.keys()
        for name in sorted(buildable):
            for wanted in owned.BUILDERS[kind](context, self._declared[name], self._stages[name]):
                current = existing.pop(child := wanted["metadata"]["name"], None)
                with self._recording_refusal(name, f"its {kind.name}"):
                    if current is None and child not in busy:
                        await self._create(kind, wanted)
                    elif current and (changes := owned.changes(current, wanted, held)):
                        await self._update(kind, current, changes)
        # Those of a removed stage are garbage-collected with its PipelineStage.
        unwanted = [
            e for e in existing.values() if e["metadata"]["labels"][STAGE_LABEL] in buildable
        ]
        await self._delete(kind, [] if held else unwanted)

    async def _delete_pods(self, pods: list[tuple[Pod, str]]) -> None:
        for pod, reason in pods:
            with self._recording_refusal(pod.plan.stage, f"deleting the pod {pod.plan.name}"):
                if answer := await self._api.delete(POD, pod.plan.name, pod.uid):
                    self._reader.wrote(answer)
                    self.deleted.append((pod, reason))

    async def _create_pods(self, pods: list[PodPlan]) -> None:
        """Create in doubling batches, so that a refused template costs one request."""
        size = 1
        while pods:
            batch, pods = pods[:size], pods[size:]
            if not all(await _gather(map(self._create_pod, batch))):
                return
            size = min(2 * size, _LARGEST_BATCH)

    async def _create_pod(self, pod: PodPlan) -> bool:
        revision, owner = self._revisions[pod.revision_number], self._stages[pod.stage]
        spec, pinned = revision.pipeline.spec, revision.image
        stage = next(stage for stage in spec.stages if stage.name == pod.stage)
        image = replace(self._settings.image, name=pinned.name, pull_policy=pinned.pull_policy)
        secret = revision.secret.name
        body = build_pod(self._resource, owner, stage, pod, image, secret, integration_of(spec))
        with self._recording_refusal(pod.stage, "its pod"):
            self._reader.wrote(await self._api.create(POD, body))
            self.created.append(pod)
            return True
        return False

    async def _create(self, kind: Kind, body: Object) -> Object:
        self._reader.invalidate(kind)
        return await self._api.create(kind, body)

    async def _update(self, kind: Kind, target: Object, values: Object) -> Object:
        self._reader.invalidate(kind)
        return await self._api.update(kind, target, values)

    async def _delete(self, kind: Kind, objects: list[Object]) -> None:
        for metadata in (found["metadata"] for found in objects):
            self._reader.invalidate(kind)
            await self._api.delete(kind, metadata["name"], metadata["uid"])

    def _split_by_owner(self, found: list[Object]) -> tuple[dict[str, Object], set[str]]:
        """This pipeline's objects by name, and the names that objects being deleted still hold."""
        ours, busy = {}, set()
        for child in found:
            metadata = child["metadata"]
            if not children.owner_uid(child) or STAGE_LABEL not in metadata["labels"]:
                continue
            made_for_this = children.pipeline_uid(child) == self._resource["metadata"]["uid"]
            if made_for_this and "deletionTimestamp" not in metadata:
                ours[metadata["name"]] = child
            else:
                busy.add(metadata["name"])
        return ours, busy

    @contextlib.contextmanager
    def _recording_refusal(self, stage: str, what: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if not error.is_refusal:
                raise
            refusal = f"the API server refused {what}: {error}"
            self.refusals.setdefault(stage, Problem("Refused", refusal[:_LONGEST_REFUSAL]))


async def _gather(work: Iterable[Awaitable[T]]) -> list[T]:
    """Run concurrently. Raises only when all have ended, so that none outlasts its pass."""
    results: list[T] = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
