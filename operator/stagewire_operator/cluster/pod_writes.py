"""Creating, marking and deleting a pipeline's pods."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from stagewire_operator.api import GANG_LABEL, UNPLACED_LABEL, InvalidSpec
from stagewire_operator.api.quantities import timestamp
from stagewire_operator.cluster import added
from stagewire_operator.cluster.fitting import Admitted
from stagewire_operator.cluster.kinds import ACCOUNT, LIMIT_RANGE, POD, Object
from stagewire_operator.cluster.kube import ApiError, Namespace, gather
from stagewire_operator.cluster.pod_groups import PodGroups
from stagewire_operator.cluster.pods import READY_GATE, PodBuilder
from stagewire_operator.cluster.providers import OPENED_ANNOTATION, PROVIDERS
from stagewire_operator.cluster.reads import Reader
from stagewire_operator.cluster.refusals import Refusals
from stagewire_operator.plan.planner import Plan
from stagewire_operator.plan.world import Gang, Pod, PodPlan, Problem

_LARGEST_BATCH = 16


class PodWriter:
    def __init__(
        self, reader: Reader, resource: Object, builder: PodBuilder, refusals: Refusals
    ) -> None:
        self.created: list[PodPlan] = []
        self.deleted: list[tuple[Pod, str]] = []
        self.opened_all = False  # whether each scheduling gate that was to go has gone
        self._reader, self._api = reader, reader.api
        self._resource, self._builder, self._refusals = resource, builder, refusals
        self._groups = PodGroups(reader, resource, refusals)
        self._admitted: dict[tuple[str, int], Admitted | None] = {}  # by stage and revision

    async def apply(self, plan: Plan, pods: Sequence[Pod], found: Mapping[str, Object]) -> None:
        """`found` has the pods as they were read, by UID."""
        await self._delete([each for each in plan.delete if each[0].running])
        groups = defaultdict[Gang | str, list[PodPlan]](list)
        for new in plan.create:
            groups[new.gang or new.stage].append(new)
        alike = {(new.stage, new.revision_number): new for new in plan.create}
        await gather(map(self._dry_run, alike.values()))
        await gather(map(self._create, groups.values()))
        await self._delete([each for each in plan.delete if not each[0].running])
        opened = await gather(self._open(pod, found[pod.uid]) for pod in plan.gangs.open)
        self.opened_all = all(opened)
        placed = {"metadata": {"labels": {UNPLACED_LABEL: None}}}
        await gather(self._patch(pod, found[pod.uid], placed) for pod in plan.gangs.release)
        for pod, ready in plan.gates:
            with self._refusals.recording(pod.plan.stage, f"marking the pod {pod.plan.name}"):
                condition = {"type": READY_GATE, "status": str(ready)}
                await self._api.set_condition(pod.plan.name, pod.uid, condition)
        stopped = {pod.uid for pod, _ in self.deleted}
        staying = [pod for pod in pods if not pod.terminating and pod.uid not in stopped]
        for pod in staying:
            if changes := added.changes(found[pod.uid]["metadata"], added.common(self._resource)):
                await self._patch(pod, found[pod.uid], {"metadata": changes})
        specs = {pod.uid: found[pod.uid]["spec"] for pod in staying}
        await self._groups.sync(self._builder.revisions, pods, specs, self.created)

    async def _delete(self, pods: list[tuple[Pod, str]]) -> None:
        for pod, reason in pods:
            with self._refusals.recording(pod.plan.stage, f"deleting the pod {pod.plan.name}"):
                if answer := await self._api.delete(POD, pod.plan.name, pod.uid):
                    self._reader.wrote(answer)
                    self.deleted.append((pod, reason))

    async def _dry_run(self, pod: PodPlan) -> None:
        """See what the namespace makes of the stage's pods, before our containers are added."""
        key, reader = (pod.stage, pod.revision_number), self._reader
        self._admitted[key] = None
        with self._refusals.recording(pod.stage, "its pod"):
            ranges = await reader.namespace(LIMIT_RANGE)
            account = await reader.namespace(ACCOUNT, fieldSelector="metadata.name=default")
            body = self._builder.without_sidecars(pod, ranges)
            spec = (await self._api.create(POD, body, dry_run=True))["spec"]
            admitted = Admitted(spec, body["spec"]["containers"][0]["name"], ranges, *account)
            try:
                self._builder.whole(pod, admitted)
                self._admitted[key] = admitted
            except InvalidSpec as fault:
                self._refusals.setdefault(pod.stage, Problem("Refused", str(fault)))

    async def _create(self, pods: list[PodPlan]) -> None:
        """A stage's, or a gang's. In doubling batches, so that a refusal costs one request."""
        admitted = [(pod, self._admitted[pod.stage, pod.revision_number]) for pod in pods]
        bodies = [
            (pod, self._builder.whole(pod, each, index))
            for index, (pod, each) in enumerate(admitted)
            if each
        ]
        if (gang := pods[0].gang) and not (
            len(bodies) == gang.size and await self._groups.create(gang, [b for _, b in bodies])
        ):
            return
        size = 1
        while bodies:
            batch, bodies = bodies[:size], bodies[size:]
            if not all(await gather(self._create_pod(*each) for each in batch)):
                return
            size = min(2 * size, _LARGEST_BATCH)

    async def _create_pod(self, pod: PodPlan, body: Object) -> bool:
        with self._refusals.recording(pod.stage, "its pod"):
            self._reader.wrote(await self._api.create(POD, body))
            self.created.append(pod)
            return True
        return False

    async def _open(self, pod: Pod, found: Object) -> bool:
        metadata = {"annotations": {OPENED_ANNOTATION: timestamp(time.time())}}
        patch = {"metadata": metadata, "spec": {"schedulingGates": None}}
        return await self._patch(pod, found, patch)

    async def _patch(self, pod: Pod, found: Object, patch: Object) -> bool:
        with self._refusals.recording(pod.plan.stage, f"marking the pod {pod.plan.name}"):
            self._reader.wrote(await self._api.merge(POD, found, patch))
            return True
        return False


async def withdraw_gangs(api: Namespace, pods: Iterable[Object]) -> None:
    """Delete the unplaced gangs of a pipeline that gets no plan, so that none waits for them."""
    for metadata in (pod["metadata"] for pod in pods):
        if UNPLACED_LABEL in metadata["labels"] and "deletionTimestamp" not in metadata:
            await api.delete(POD, metadata["name"], metadata["uid"])


async def let_go(api: Namespace, pods: Iterable[Object]) -> None:
    """Take a provider's finalizer off the gangs' deleted pods, each of which still drains."""
    theirs = {provider.finalizer for provider in PROVIDERS.values()}
    for pod in pods:
        metadata, finalizers = pod["metadata"], pod["metadata"].get("finalizers", ())
        is_ours = "deletionTimestamp" in metadata and GANG_LABEL in metadata["labels"]
        if is_ours and not theirs.isdisjoint(finalizers):
            kept = [each for each in finalizers if each not in theirs]
            patch = {"finalizers": kept, "resourceVersion": metadata["resourceVersion"]}
            with contextlib.suppress(ApiError):  # it has changed, which starts another pass
                await api.merge(POD, pod, {"metadata": patch})
