"""Reading a pipeline's objects for one pass.

Pods always come from the API server and never from a cache, as its peers give up on a pod that is
missing from a list. Watches only trigger passes, so a missed or stale event can delay a decision,
but not cause a wrong one. Other owned objects are cached for a few seconds, or until they change.
"""

import time
from collections.abc import Iterable

from stagewire_operator.api import PIPELINE_LABEL
from stagewire_operator.cluster import children
from stagewire_operator.cluster.kinds import EVENT, POD, Kind, Object
from stagewire_operator.cluster.kube import ApiError, Namespace
from stagewire_operator.cluster.observe import observe
from stagewire_operator.cluster.problems import STEADY_SECONDS
from stagewire_operator.plan.world import Phase, Pod

_CACHE_SECONDS = 4.0
_STALE_SECONDS = 30.0  # a list that stays stale for longer comes from a restored etcd


class Reader:
    def __init__(self, api: Namespace, pipeline: str) -> None:
        self.api = api
        self._selector = f"{PIPELINE_LABEL}={pipeline}"
        self._version = 0  # the highest resourceVersion of the pods read or written
        self._stale_since: float | None = None
        self._cache: dict[Kind, tuple[float, list[Object] | None]] = {}

    async def pods(self) -> list[Object]:
        listing = await self.api.listing(POD, labelSelector=self._selector)
        if (version := _version(listing)) < self._version:  # from a cache in between
            self._stale_since = self._stale_since or time.monotonic()
            if time.monotonic() - self._stale_since < _STALE_SECONDS:
                raise ApiError(0, "the list of pods is older than what was seen before")
        self._version, self._stale_since = version, None
        items: list[Object] = listing["items"]
        return items

    def wrote(self, pod: Object) -> None:
        """Record a write, so that `pods` refuses any list from before it."""
        self._version = max(self._version, _version(pod))

    async def children(self, kind: Kind) -> list[Object]:
        return await self.namespace(kind, labelSelector=self._selector)

    async def namespace(self, kind: Kind, **selectors: str) -> list[Object]:
        until, cached = self._cache.get(kind, (0.0, None))
        if cached is not None and time.monotonic() < until:
            return cached
        self._cache[kind] = time.monotonic() + _CACHE_SECONDS, None
        found = await self.api.find(kind, **selectors)
        if kind in self._cache:  # unless it was invalidated meanwhile
            self._cache[kind] = self._cache[kind][0], found
        return found

    def invalidate(self, kind: Kind) -> None:
        self._cache.pop(kind, None)

    async def warnings(self, pods: Iterable[Pod]) -> list[Object]:
        """Pods' warning events, if a pod has failed or crashed, or is slow to start."""
        cutoff = time.time() - STEADY_SECONDS
        if any(
            pod.phase is Phase.FAILED
            or (pod.problem and pod.problem.reason in ("Crashed", "CrashLoop"))
            or (pod.phase is Phase.STARTING and not pod.problem and pod.created < cutoff)
            for pod in pods
            if not pod.terminating
        ):
            return await self.api.find(EVENT, fieldSelector="type=Warning,involvedObject.kind=Pod")
        return []


def observe_all(
    found: list[Object], pipeline_uid: str, warnings: Iterable[Object] = ()
) -> list[Pod]:
    by_pod: dict[str, list[Object]] = {}
    for event in warnings:
        by_pod.setdefault(event["involvedObject"].get("uid"), []).append(event)
    now = time.time()
    return [
        observed
        for pod in found
        if children.pipeline_uid(pod) == pipeline_uid
        if (observed := observe(pod, now, by_pod.get(pod["metadata"]["uid"], ())))
    ]


def _version(thing: Object) -> int:
    version = thing.get("metadata", {}).get("resourceVersion", "")
    return int(version) if version.isdigit() else 0
