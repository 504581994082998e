"""Watching pipelines and their objects with kopf. Each event names a pipeline to reconcile.

kopf takes over the signals and the tasks of whichever loop it runs on, and gives up on an API
server that keeps failing. So it has a thread and a loop of its own, and is restarted.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from stagewire_operator.api import PIPELINE_LABEL
from stagewire_operator.cluster import kinds, kube

log = logging.getLogger(__name__)

Changed = Callable[[kinds.Kind, str, str], None]  # what changed; its pipeline's namespace and name

_CHILDREN = kinds.POD, kinds.STAGE, kinds.SERVICE, kinds.BUDGET, kinds.POLICY
_IDENTITY: Any = "stagewire"  # or kopf looks up a user name, which our user id does not have
_RESTART_SECONDS, _LOOKS_PER_WARNING = 1.0, 60


@contextlib.contextmanager
def watching(
    cluster: kube.Namespace, namespaces: Sequence[str], changed: Changed
) -> Iterator[None]:
    """`changed` runs on the caller's loop, and first for everything that exists."""
    loop, stop = asyncio.get_running_loop(), threading.Event()

    def tell(kind: kinds.Kind, namespace: str, name: str) -> None:
        loop.call_soon_threadsafe(lambda: None if stop.is_set() else changed(kind, namespace, name))

    def keep_watching() -> None:
        while not stop.is_set():
            try:
                asyncio.run_coroutine_threadsafe(_wait_for_crds(cluster, stop), loop).result()
                asyncio.run(_watch(namespaces, tell, stop))
            except Exception as error:  # noqa: BLE001  (whatever it was, the cure is the same)
                log.warning("the watches failed, and will start again: %r", error)
            stop.wait(_RESTART_SECONDS)

    threading.Thread(target=keep_watching, name="watches", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


async def _wait_for_crds(cluster: kube.Namespace, stop: threading.Event) -> None:
    """kopf looks for them only once."""
    for look in itertools.count():
        if stop.is_set() or await cluster.serves(kinds.PIPELINE, kinds.STAGE):
            return
        if not look % _LOOKS_PER_WARNING:
            log.warning("waiting for the CRDs to be installed")
        await asyncio.sleep(_RESTART_SECONDS)


async def _watch(namespaces: Sequence[str], changed: Changed, stop: threading.Event) -> None:
    flag = asyncio.Event()

    async def relay() -> None:  # given a threading.Event, kopf would leak a thread that waits on it
        while not stop.is_set():
            await asyncio.sleep(_RESTART_SECONDS)
        flag.set()

    task = asyncio.create_task(relay())
    await kopf.operator(
        registry=_registry(changed),
        settings=_settings(),
        clusterwide=not namespaces,
        namespaces=namespaces,
        standalone=True,
        identity=_IDENTITY,
        stop_flag=flag,
    )
    task.cancel()


def _registry(changed: Changed) -> kopf.OperatorRegistry:
    """Register event handlers only, as kopf's other handlers add finalizers or annotations."""
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(_login)

    seen: dict[str | None, object] = {}  # by UID, to ignore changes to the status, which we write

    async def handle(type: str, meta: kopf.Meta, param: Any = None, **_: Any) -> None:
        if param in (kinds.PIPELINE, kinds.STAGE):
            earlier = seen.pop(meta.uid, None)
            if type != "DELETED":
                seen[meta.uid] = meta.get("generation"), dict(meta.annotations)
            if type == "MODIFIED" and seen[meta.uid] == earlier:
                return
        name = meta.name if param is kinds.PIPELINE else meta.labels.get(PIPELINE_LABEL)
        if name and meta.namespace:
            changed(param, meta.namespace, name)

    for kind in (kinds.PIPELINE, *_CHILDREN):
        resource = kind.api_version, kind.plural
        kopf.on.event(*resource, id=kind.plural, param=kind, registry=registry)(handle)
    return registry


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Or kopf copies every object at every event, for handlers of changes that we do not have."""

    def build(self, **_: Any) -> Any:
        return {}


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.scanning.disabled = True  # so that it needs no right to list CRDs or namespaces
    settings.networking.error_backoffs = (1, 1, 2)
    settings.queueing.idle_timeout = 0.5  # each object's worker holds its last event until then
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    for kind in _CHILDREN:
        settings.watching.label_selectors[kind.api_version, kind.plural] = PIPELINE_LABEL
    return settings


async def _login(**kwargs: Any) -> kopf.ConnectionInfo | None:
    """Credentials that expire, so that kopf reads a rotated token, and outlives a passing 401."""
    in_cluster = kube.uses_service_account()
    login = kopf.login_with_service_account if in_cluster else kopf.login_with_kubeconfig
    credentials = login(**kwargs)
    expiration = datetime.now(UTC) + timedelta(minutes=10)
    return credentials and dataclasses.replace(credentials, expiration=expiration)
