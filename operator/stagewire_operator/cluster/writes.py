"""Creating, updating and deleting a pipeline's objects, and recording what the server refuses."""

import msgspec

from stagewire_operator.api import STAGE_LABEL
from stagewire_operator.api.spec import Pipeline, Stage
from stagewire_operator.api.status import PipelineStageStatus, PipelineStatus
from stagewire_operator.cluster import added, builders, children, owned
from stagewire_operator.cluster.kinds import SERVICE, STAGE, Kind, Object
from stagewire_operator.cluster.kube import gather
from stagewire_operator.cluster.pod_writes import PodWriter
from stagewire_operator.cluster.pods import PodBuilder
from stagewire_operator.cluster.reads import Reader
from stagewire_operator.cluster.refusals import Refusals
from stagewire_operator.cluster.settings import OperatorSettings
from stagewire_operator.plan.planner import Plan
from stagewire_operator.plan.pods import first_pods
from stagewire_operator.plan.replicas import replicas_by_stage
from stagewire_operator.plan.world import Scale, World


class Writer:
    def __init__(
        self, reader: Reader, resource: Object, pipeline: Pipeline, settings: OperatorSettings
    ) -> None:
        self.refusals = Refusals()
        self._reader = reader
        self._api = reader.api
        self._resource = resource
        self._pipeline = pipeline
        self._settings = settings
        self._common = added.common(resource)
        self._declared = {stage.name: stage for stage in pipeline.spec.stages}
        self._stages: dict[str, Object] = {}  # the PipelineStages, by stage
        self._removed: list[Object] = []  # those that the spec no longer has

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
                with self.refusals.recording(name, "its PipelineStage"):
                    current = existing.pop(child, None)
                    self._stages[name] = await self._sync_stage(stage, wanted, current)
        self._removed = list(existing.values())

    async def scale(self, stage: str, replicas: int) -> None:
        values = {"/spec/replicas": replicas}
        self._stages[stage] = await self._update(STAGE, self._stages[stage], values)

    async def apply(self, plan: Plan, world: World, found: list[Object]) -> PodWriter:
        """Carry out a plan. Services and policies go first, to be right before pods change."""
        pods = world.pods
        planned = [pod.plan for pod in pods] + plan.create
        if self._pipeline.spec.network_policy:
            planned += first_pods(self._pipeline).values()
        context = owned.Context(
            self._resource, self._pipeline, plan.sets, pods, planned, self._settings
        )
        await gather(self._sync_owned(kind, context) for kind in owned.BUILDERS)
        revisions = [*world.revisions, plan.revision]
        builder = PodBuilder(self._resource, self._stages, revisions, self._settings)
        writer = PodWriter(self._reader, self._resource, builder, self.refusals)
        await writer.apply(plan, pods, {pod["metadata"]["uid"]: pod for pod in found})
        # Deleting a PipelineStage takes its pods, which may have to serve on in an older set.
        stopped = {pod.uid for pod, _ in writer.deleted}
        needed = {pod.owner for pod in pods if not pod.terminating and pod.uid not in stopped}
        for removed in self._removed:
            if removed["metadata"]["uid"] not in needed:
                await self._delete(STAGE, removed, self._pipeline.spec.stages[0].name)
        return writer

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
            return await self._create(STAGE, added.with_added(wanted, self._common))
        current = await self._sync_added(STAGE, current, self._common)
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
            for wanted, own in owned.BUILDERS[kind](
                context, self._declared[name], self._stages[name]
            ):
                current = existing.pop(child := wanted["metadata"]["name"], None)
                extra = added.combined(self._common, own)
                with self.refusals.recording(name, f"its {kind.name}"):
                    if current is None and child not in busy:
                        await self._create(kind, added.with_added(wanted, extra))
                    elif current:
                        if changes := owned.changes(current, wanted, held):
                            await self._update(kind, current, changes)
                        await self._sync_added(kind, current, extra)
        # Those of a removed stage are garbage-collected with its PipelineStage.
        for unwanted in existing.values():
            if not held and (name := unwanted["metadata"]["labels"][STAGE_LABEL]) in buildable:
                await self._delete(kind, unwanted, name)

    async def _sync_added(self, kind: Kind, current: Object, wanted: Object) -> Object:
        if not (changes := added.changes(current["metadata"], wanted)):
            return current
        self._reader.invalidate(kind)
        return await self._api.merge(kind, current, {"metadata": changes}) or current

    async def _create(self, kind: Kind, body: Object) -> Object:
        self._reader.invalidate(kind)
        return await self._api.create(kind, body)

    async def _update(self, kind: Kind, target: Object, values: Object) -> Object:
        self._reader.invalidate(kind)
        return await self._api.update(kind, target, values)

    async def _delete(self, kind: Kind, found: Object, stage: str) -> None:
        """A refusal shows in the status of `stage`."""
        name, uid = found["metadata"]["name"], found["metadata"]["uid"]
        self._reader.invalidate(kind)
        with self.refusals.recording(stage, f"deleting the {kind.name} {name}"):
            await self._api.delete(kind, name, uid)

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
