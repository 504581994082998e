"""The objects that stand for gangs, with the providers that have such."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from stagewire_operator.cluster import added, children
from stagewire_operator.cluster.kinds import PIPELINE, Kind, Object
from stagewire_operator.cluster.kube import ApiError
from stagewire_operator.cluster.providers import PROVIDERS
from stagewire_operator.cluster.reads import Reader
from stagewire_operator.cluster.refusals import Refusals
from stagewire_operator.plan.world import Gang, Pod, PodPlan, Revision


class PodGroups:
    def __init__(self, reader: Reader, resource: Object, refusals: Refusals) -> None:
        self._reader, self._api = reader, reader.api
        self._resource, self._refusals = resource, refusals

    async def create(self, gang: Gang, pods: Sequence[Object]) -> bool:
        """Before its pods. False if it is refused."""
        provider = PROVIDERS[gang.provider]
        if (kind := provider.kind) is None:
            return True
        metadata = {
            "name": gang.name,
            "labels": children.labels(self._resource),
            "ownerReferences": children.owned_by(PIPELINE, self._resource),
        }
        body = {"metadata": metadata, "spec": provider.group(gang, [pod["spec"] for pod in pods])}
        with self._refusals.recording(gang.stages[0], f"its {gang.provider} PodGroup"):
            if left := (await self._existing(kind)).get(gang.name):  # by an attempt with no pod
                await self._delete(kind, left)
            self._reader.invalidate(kind)
            try:
                await self._api.create(kind, added.with_added(body, added.common(self._resource)))
            except ApiError as error:
                if error.status == 404:
                    raise ApiError(400, f"it has no {kind.api_version}; install that") from None
                raise
            return True
        return False

    async def sync(
        self,
        revisions: Iterable[Revision],
        pods: Iterable[Pod],
        staying: Mapping[str, Object],
        created: Iterable[PodPlan],
    ) -> None:
        """Shrink each with its gang, and delete it after its pods. `staying` has specs by UID."""
        members = defaultdict[Gang, list[Pod]](list)
        for pod in pods:
            if pod.plan.gang:
                members[pod.plan.gang].append(pod)
        gangs = {each.name: each for each in (*members, *(pod.gang for pod in created)) if each}
        settings = filter(None, (each.pipeline.spec.scheduling for each in revisions))
        names = {each.provider for each in settings} | {each.provider for each in members}
        for kind in filter(None, (PROVIDERS[name].kind for name in names)):
            for name, group in (await self._existing(kind)).items():
                if name not in gangs:
                    await self._delete(kind, group)
                    continue
                own = members[gangs[name]]
                specs = [] if any(p.unplaced for p in own) else [staying.get(p.uid) for p in own]
                await self._update(kind, group, gangs[name], list(filter(None, specs)))

    async def _update(self, kind: Kind, group: Object, gang: Gang, specs: list[Object]) -> None:
        patch = {"metadata": added.changes(group["metadata"], added.common(self._resource))}
        if 0 < len(specs) < group["spec"]["minMember"]:
            wanted = PROVIDERS[gang.provider].group(gang, specs)
            patch["spec"] = {"minMember": wanted["minMember"]}
            if before := group["spec"].get("minResources"):
                patch["spec"]["minResources"] = dict.fromkeys(before) | wanted.get(
                    "minResources", {}
                )
        if any(patch.values()):
            self._reader.invalidate(kind)
            with self._refusals.recording(gang.stages[0], f"its {gang.provider} PodGroup"):
                await self._api.merge(kind, group, patch)

    async def _delete(self, kind: Kind, group: Object) -> None:
        self._reader.invalidate(kind)
        await self._api.delete(kind, group["metadata"]["name"], group["metadata"]["uid"])

    async def _existing(self, kind: Kind) -> dict[str, Object]:
        try:
            found = await self._reader.children(kind)
        except ApiError as error:
            if error.status != 404:
                raise
            return {}
        uid = self._resource["metadata"]["uid"]
        return {e["metadata"]["name"]: e for e in found if children.pipeline_uid(e) == uid}
