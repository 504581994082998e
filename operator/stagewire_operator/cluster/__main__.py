"""The operator's process: kopf watches, and each event puts its pipeline on the work queue."""

import asyncio
import dataclasses
import logging
import os
import sys
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf
from kubernetes.aio import client

from stagewire_operator.api import PIPELINE_LABEL
from stagewire_operator.cluster.kube import PIPELINE, POD, SERVICE, STAGE, load_configuration
from stagewire_operator.cluster.pods import AgentImage
from stagewire_operator.cluster.queue import WorkQueue
from stagewire_operator.cluster.reconcile import Key, Reconciler

HEALTH_PORT = 8080
_IDENTITY: Any = "stagewire"  # or kopf looks up a user name, which our user id does not have


def main() -> None:
    level = os.environ.get("STAGEWIRE_LOG_LEVEL", "INFO").upper()
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf.objects", "kopf.activities", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    if "STAGEWIRE_AGENT_IMAGE" not in os.environ:
        sys.exit("STAGEWIRE_AGENT_IMAGE is not set; it names the image for agents' sidecars")
    image = AgentImage(
        os.environ["STAGEWIRE_AGENT_IMAGE"],
        os.environ.get("STAGEWIRE_AGENT_PULL_POLICY", "IfNotPresent"),
        tuple(os.environ.get("STAGEWIRE_AGENT_PULL_SECRETS", "").split()),
    )
    asyncio.run(_operate(image))


async def _operate(image: AgentImage) -> None:
    async with client.ApiClient(await load_configuration()) as api_client:
        reconciler = Reconciler(api_client, image, wake=lambda key: queue.add(key))
        queue: WorkQueue[Key] = WorkQueue(reconciler.reconcile)
        try:
            await kopf.operator(
                registry=_registry(queue),
                settings=_settings(),
                clusterwide=True,
                standalone=True,
                identity=_IDENTITY,
                liveness_endpoint=_health_endpoint(),
            )
        finally:
            await queue.close()
            reconciler.close()


def _health_endpoint() -> str:
    host = os.environ.get("STAGEWIRE_HOST", "127.0.0.1")
    return f"http://{f'[{host}]' if ':' in host else host}:{HEALTH_PORT}/healthz"


def _registry(queue: WorkQueue[Key]) -> kopf.OperatorRegistry:
    """Event handlers only: kopf's other kinds add finalizers or annotations to what they watch."""
    registry = kopf.OperatorRegistry()

    async def pipeline_changed(namespace: str | None, name: str, **_: Any) -> None:
        queue.add(Key(namespace or "", name))

    async def child_changed(namespace: str | None, labels: kopf.Labels, **_: Any) -> None:
        if name := labels.get(PIPELINE_LABEL):
            queue.add(Key(namespace or "", name))

    kopf.on.login(registry=registry)(_login)
    kopf.on.event(PIPELINE.api_version, PIPELINE.plural, registry=registry)(pipeline_changed)
    for kind in (STAGE, POD, SERVICE):
        kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)(
            child_changed
        )
    return registry


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # so that it needs no right to list CRDs or namespaces
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 30
    for kind in (POD, SERVICE):
        settings.watching.label_selectors[kind.api_version, kind.plural] = PIPELINE_LABEL
    return settings


async def _login(**kwargs: Any) -> kopf.ConnectionInfo | None:
    """Credentials that expire, so that kopf reads a rotated token, and outlives a passing 401."""
    credentials = kopf.login_with_service_account(**kwargs) or kopf.login_with_kubeconfig(**kwargs)
    expiration = datetime.now(UTC) + timedelta(minutes=10)
    return credentials and dataclasses.replace(credentials, expiration=expiration)


if __name__ == "__main__":
    main()
