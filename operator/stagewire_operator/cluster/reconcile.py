"""Every pipeline that this leader looks after, from its first sighting until its pods are gone."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.status import PipelineStatus
from stagewire_operator.cluster import reporting
from stagewire_operator.cluster.hostports import HostPorts
from stagewire_operator.cluster.keyring import Keyring
from stagewire_operator.cluster.kube import PIPELINE, Kind, Namespace, NamespaceEnding, Object
from stagewire_operator.cluster.metrics import PASSES
from stagewire_operator.cluster.queue import WorkQueue
from stagewire_operator.cluster.reads import Reader
from stagewire_operator.cluster.settings import Settings
from stagewire_operator.cluster.steward import UNSETTLED_SECONDS, Refused, Steward
from stagewire_operator.cluster.throttle import Throttle
from stagewire_operator.control.hub import Hub, Term, control_context
from stagewire_operator.plan.world import Problem, World

_REQUESTS_AT_ONCE = 32


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Reconciler:
    def __init__(self, api_client: Any, settings: Settings, term: Term) -> None:
        self._api_client = api_client
        self._settings = settings
        self._term = term
        self._throttle = Throttle(_REQUESTS_AT_ONCE)
        self._context = control_context()
        self._queue: WorkQueue[Key] = WorkQueue(self._reconcile)
        self._host_ports = HostPorts([Namespace(api_client, n) for n in settings.watched or [""]])
        self._readers: dict[Key, Reader] = {}
        self._stewards: dict[Key, dict[str, Steward]] = {}  # by pipeline UID: a name can be reused
        self._ending: dict[Key, str] = {}  # the UIDs of pipelines whose namespace is being deleted

    def changed(self, kind: Kind, namespace: str, name: str) -> None:
        if reader := self._readers.get(key := Key(namespace, name)):
            reader.forget(kind)
        self._queue.add(key)

    def pipelines(self) -> Iterator[tuple[Key, PipelineStatus, World]]:
        for key, stewards in self._stewards.items():
            for steward in stewards.values():
                if world := steward.world:
                    yield key, world.previous, world

    async def close(self) -> None:
        await self._queue.close()
        for stewards in self._stewards.values():
            for steward in stewards.values():
                steward.close()
        self._context.destroy(linger=0)

    async def _reconcile(self, key: Key) -> float | None:
        """Returns how soon to look again if nothing happens."""
        api = Namespace(self._api_client, key.namespace, self._throttle)
        reader = self._readers.setdefault(key, Reader(api, key.name))
        with PASSES.time():
            resource, found = await asyncio.gather(api.get(PIPELINE, key.name), reader.pods())
            metadata = resource["metadata"] if resource else {}
            ending = "deletionTimestamp" in metadata or metadata.get("uid") == self._ending.get(key)
            if resource and not ending:
                self._release_others(key, metadata["uid"], found)
                try:
                    delay = await self._serve(reader, key, resource, found)
                    return self._settings.resync_seconds if delay is None else delay
                except NamespaceEnding:  # its pods are deleted first, and it only after them
                    self._ending[key] = metadata["uid"]
            elif resource is None:
                self._ending.pop(key, None)
            self._release_others(key, None, found)
        if key in self._stewards or key in self._ending:
            return UNSETTLED_SECONDS
        del self._readers[key]
        return None

    async def _serve(
        self, reader: Reader, key: Key, resource: Object, found: list[Object]
    ) -> float | None:
        try:
            pipeline = parse_pipeline(resource)
            return await self._steward(reader, key, resource).converge(resource, pipeline, found)
        except InvalidSpec as error:
            await reporting.report_blocked(reader.api, resource, Problem("InvalidSpec", str(error)))
            return None
        except Refused as error:
            await reporting.report_blocked(reader.api, resource, Problem("Refused", str(error)))
            return UNSETTLED_SECONDS

    def _steward(self, reader: Reader, key: Key, resource: Object) -> Steward:
        stewards, uid = self._stewards.setdefault(key, {}), resource["metadata"]["uid"]
        if uid not in stewards:
            wake, keyring = partial(self._queue.add, key), Keyring(reader.api)
            hub = Hub(self._context, keyring.values, wake, self._term)
            stewards[uid] = Steward(reader, keyring, hub, self._host_ports, self._settings, wake)
        return stewards[uid]

    def _release_others(self, key: Key, live_uid: str | None, found: list[Object]) -> None:
        """See to it that the pods of a deleted pipeline wait for no receiver."""
        stewards = self._stewards.get(key, {})
        for uid in stewards.keys() - {live_uid}:
            if not stewards[uid].release(uid, found):
                stewards.pop(uid).close()
        if not stewards:
            self._stewards.pop(key, None)
