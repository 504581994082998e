"""The controller: a work queue of pipelines, and a Reconciler for each until its pods are gone."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.status import PipelineStatus
from stagewire_operator.cluster import reporting
from stagewire_operator.cluster.hostports import HostPorts
from stagewire_operator.cluster.keyring import Keyring
from stagewire_operator.cluster.kinds import PIPELINE, Key, Kind, Object
from stagewire_operator.cluster.kube import ApiError, Namespace, NamespaceEnding
from stagewire_operator.cluster.metrics import PASSES
from stagewire_operator.cluster.nodes import Nodes
from stagewire_operator.cluster.pod_writes import let_go, withdraw_gangs
from stagewire_operator.cluster.queue import WorkQueue
from stagewire_operator.cluster.reads import Reader
from stagewire_operator.cluster.reconciler import UNSETTLED_SECONDS, Reconciler, Refused, Shared
from stagewire_operator.cluster.settings import OperatorSettings
from stagewire_operator.cluster.throttle import Throttle
from stagewire_operator.cluster.turns import Turns
from stagewire_operator.control.hub import Hub, Term, control_context
from stagewire_operator.plan.world import Problem, World

_REQUESTS_AT_ONCE = 32


class Controller:
    def __init__(self, api_client: Any, settings: OperatorSettings, term: Term) -> None:
        self._api_client = api_client
        self._settings = settings
        self._term = term
        self._throttle = Throttle(_REQUESTS_AT_ONCE)
        self._context = control_context()
        self._queue: WorkQueue[Key] = WorkQueue(self._reconcile)
        watched = [Namespace(api_client, name) for name in settings.watched or [""]]
        self._turns = Turns(watched, self._queue.add)
        self._shared = Shared(HostPorts(watched), self._turns, Nodes(Namespace(api_client, "")))
        self._readers: dict[Key, Reader] = {}
        self._reconcilers: dict[Key, dict[str, Reconciler]] = {}  # by UID, as names are reused
        self._ending: dict[Key, str] = {}  # the UIDs of pipelines whose namespace is being deleted

    def changed(self, kind: Kind, namespace: str, name: str) -> None:
        """Queue a pass over a pipeline, as one of its objects has changed."""
        if reader := self._readers.get(key := Key(namespace, name)):
            reader.invalidate(kind)
        self._queue.add(key)

    def pipelines(self) -> Iterator[tuple[Key, PipelineStatus, World]]:
        for key, reconcilers in self._reconcilers.items():
            for reconciler in reconcilers.values():
                if world := reconciler.world:
                    yield key, world.previous, world

    async def close(self) -> None:
        await self._queue.close()
        for reconcilers in self._reconcilers.values():
            for reconciler in reconcilers.values():
                reconciler.close()
        self._context.destroy(linger=0)

    async def _reconcile(self, key: Key) -> float | None:
        """Run one pass. Returns the seconds until the next, or None if none is needed."""
        api = Namespace(self._api_client, key.namespace, self._throttle)
        reader = self._readers.setdefault(key, Reader(api, key.name))
        with PASSES.time():
            resource, found = await self._read(api, reader, key)
            await let_go(api, found)
            metadata = resource["metadata"] if resource else {}
            ending = "deletionTimestamp" in metadata or metadata.get("uid") == self._ending.get(key)
            if resource and not ending:
                self._release_deleted(key, metadata["uid"], found)
                try:
                    delay = await self._reconcile_live(reader, key, resource, found)
                    return self._settings.resync_seconds if delay is None else delay
                except NamespaceEnding:  # the pipeline is deleted only after its pods
                    self._ending[key] = metadata["uid"]
            elif resource is None:
                self._ending.pop(key, None)
            self._release_deleted(key, None, found)
            self._turns.withdraw(key)
            await withdraw_gangs(api, found)
            self._turns.record(key, [])
        if key in self._reconcilers or key in self._ending:
            return UNSETTLED_SECONDS
        del self._readers[key]
        return None

    async def _read(
        self, api: Namespace, reader: Reader, key: Key
    ) -> tuple[Object | None, list[Object]]:
        await self._turns.load()
        try:
            resource, found = await asyncio.gather(api.get(PIPELINE, key.name), reader.pods())
        except ApiError as error:
            if error.is_refusal:  # its gang can take no further step, and must hold up no other
                self._turns.record(key, [])
            raise
        self._turns.record(key, found)
        self._turns.expect_progress(key)  # after the read, so that an outage ends no turn
        return resource, found

    async def _reconcile_live(
        self, reader: Reader, key: Key, resource: Object, found: list[Object]
    ) -> float | None:
        try:
            pipeline = parse_pipeline(resource)
            return await self._reconciler(reader, key, resource).reconcile(
                resource, pipeline, found
            )
        except InvalidSpec as error:
            problem, delay = Problem("InvalidSpec", str(error)), None
        except Refused as error:
            problem, delay = Problem("Refused", str(error)), UNSETTLED_SECONDS
        self._turns.withdraw(key)
        await reporting.report_blocked(reader.api, resource, problem)
        await withdraw_gangs(reader.api, found)
        return delay

    def _reconciler(self, reader: Reader, key: Key, resource: Object) -> Reconciler:
        reconcilers, uid = self._reconcilers.setdefault(key, {}), resource["metadata"]["uid"]
        if uid not in reconcilers:
            wake, keyring = partial(self._queue.add, key), Keyring(reader.api)
            hub = Hub(self._context, keyring.values, wake, self._term)
            reconcilers[uid] = Reconciler(reader, keyring, hub, self._shared, self._settings, wake)
        return reconcilers[uid]

    def _release_deleted(self, key: Key, live_uid: str | None, found: list[Object]) -> None:
        """Release every pipeline of this name but the live one, so that its pods can stop."""
        reconcilers = self._reconcilers.get(key, {})
        for uid in reconcilers.keys() - {live_uid}:
            if not reconcilers[uid].release(uid, found):
                reconcilers.pop(uid).close()
        if not reconcilers:
            self._reconcilers.pop(key, None)
