"""The operator's process: it answers probes, and works for as long as it holds the Lease."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import sys
from functools import partial
from typing import Any

import prometheus_client
from aiohttp import web
from kubernetes.aio import client

from stagewire_operator.cluster.controller import Controller
from stagewire_operator.cluster.election import Election
from stagewire_operator.cluster.kube import Namespace, load_configuration
from stagewire_operator.cluster.metrics import Pipelines
from stagewire_operator.cluster.settings import OperatorSettings
from stagewire_operator.cluster.watches import watching
from stagewire_operator.control.hub import Term

HTTP_PORT = 8080


def main() -> None:
    level = os.environ.get("STAGEWIRE_LOG_LEVEL", "INFO").upper()
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf.objects", "kopf.activities", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)  # see `watches`
    try:
        settings = OperatorSettings.read(os.environ)
    except ValueError as error:
        sys.exit(str(error))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # two for each agent
    asyncio.run(_operate(settings))


async def _operate(settings: OperatorSettings) -> None:
    app = web.Application()
    app.add_routes([web.get("/healthz", _health), web.get("/metrics", _metrics)])
    server = web.AppRunner(app)
    await server.setup()
    await web.TCPSite(server, settings.host, HTTP_PORT).start()
    async with client.ApiClient(await load_configuration()) as api_client:
        election = Election(Namespace(api_client, settings.namespace), settings.lease, settings.pod)
        running = asyncio.create_task(election.run(partial(_lead, api_client, settings)))
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signum, running.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await running


async def _lead(api_client: Any, settings: OperatorSettings, term: Term) -> None:
    controller = Controller(api_client, settings, term)
    prometheus_client.REGISTRY.register(collector := Pipelines(controller.pipelines))
    try:
        with watching(Namespace(api_client, ""), settings.watched, controller.changed):
            await asyncio.Event().wait()
    finally:
        prometheus_client.REGISTRY.unregister(collector)
        await controller.close()


async def _health(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _metrics(_: web.Request) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=prometheus_client.generate_latest(), headers=headers)


if __name__ == "__main__":
    main()
