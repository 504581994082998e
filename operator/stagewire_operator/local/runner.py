"""`stagewire run`: the planner's loop, with processes for pods."""

import asyncio
import contextlib
import dataclasses
import os
import random
import secrets
import signal
import socket
import tempfile
import time
from pathlib import Path

from stagewire.addresses import family_of
from stagewire.pool.layout import pool_size
from stagewire.units import format_size
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.api.template import Template
from stagewire_operator.control.hub import Hub, Term, control_context
from stagewire_operator.control.identity import SECRET_FILE, secret_files
from stagewire_operator.integrations import integration_of
from stagewire_operator.integrations.base import API_PORT
from stagewire_operator.local.command import first_containers, fixed_count
from stagewire_operator.local.orphans import adopt_orphans, kill_orphans
from stagewire_operator.local.pod import HOST, LocalPod
from stagewire_operator.local.process import say
from stagewire_operator.local.programs import Programs, wait_for_api
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.readiness import NO_CONNECTOR
from stagewire_operator.plan.status import describe
from stagewire_operator.plan.views import describe_ports
from stagewire_operator.plan.world import PORT_RANGE, Scale, SharedHost, World

STOP_SECONDS = 5.0  # for programs to exit after SIGTERM
_OPEN_TO_ALL = (
    "Mooncake listens on every interface, with no authentication, and no network policy applies"
    " here; run it with engine: Stream, or accept that with networkPolicy: false"
)
_MEMORY_FOLDER = Path("/dev/shm")


class RunFailed(Exception):
    """Something that the run needs could not be started."""


def run(pipeline: Pipeline, until: str | None, listen: str = HOST) -> int:
    """Run until stopped, or until the programs (of stage `until`, or all) have exited.

    `listen` is the address of an integration's API.
    """
    if pipeline.spec.network_policy and any(e.engine == "Mooncake" for e in pipeline.spec.edges):
        raise RunFailed(_OPEN_TO_ALL)
    if not os.access(_MEMORY_FOLDER, os.W_OK):
        raise RunFailed(f"pools live in {_MEMORY_FOLDER}; mount a writable tmpfs there")
    try:
        socket.create_server((listen, 0), family=family_of(listen)).close()
    except OSError as error:
        raise RunFailed(f"cannot listen on {listen!r}: {error}") from None
    adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="stagewire-", dir=_MEMORY_FOLDER) as folder:
        try:
            return asyncio.run(_Run(pipeline, until, listen, Path(folder)).run())
        finally:
            kill_orphans()


def write_secret(folder: Path, secret: bytes) -> Path:
    for name, data in secret_files(secret).items():
        (folder / name).write_bytes(data)
    return folder / SECRET_FILE


class PortsInUse:
    """Contains the ports that cannot be bound on loopback just now."""

    def __contains__(self, port: object) -> bool:
        try:
            socket.create_server((HOST, port)).close()
        except OSError:
            return True
        return False


class _Run:
    def __init__(self, pipeline: Pipeline, until: str | None, listen: str, folder: Path) -> None:
        self._integration, self._listen = integration_of(pipeline.spec), listen
        self._pipeline = pipeline
        self._until = until
        self._containers = first_containers(pipeline)
        self._secret_file = write_secret(folder, secrets.token_bytes(32))
        self._changed = asyncio.Event()
        self._pods: list[LocalPod] = []
        self._programs_started = False
        self._signum: int | None = None
        self._world = World(
            now=0.0,
            stages={s.name: Scale(s.name, fixed_count(s)) for s in pipeline.spec.stages},
            # A random start, so that two runs that begin together do not pick the same ports.
            shared_host=SharedHost(PortsInUse(), random.choice(PORT_RANGE)),
        )

    async def run(self) -> int:
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(signum, self._interrupt, signum)
        with control_context() as context:
            hub = Hub(context, {"": self._secret_file.read_bytes()}, self._changed.set, Term())
            try:
                with contextlib.closing(hub):
                    while (status := self._outcome()) is None:
                        self._changed.clear()
                        self._step(hub)
                        await self._changed.wait()
            finally:
                await asyncio.gather(*(pod.stop_program(STOP_SECONDS) for pod in self._pods))
                await asyncio.gather(*(pod.stop_agent() for pod in self._pods))
        return status

    def _step(self, hub: Hub) -> None:
        reports = hub.reports
        pods = [pod.observe(pod.uid in reports) for pod in self._pods]
        world = dataclasses.replace(self._world, now=time.time(), pods=pods, reports=reports)
        steps = plan(self._pipeline, world)
        for stage, obstacle in steps.obstacles.items():
            raise RunFailed(f"stage {stage}: {obstacle.message.partition(';')[0]}")
        hub.assign(pods, steps.routes)
        for event in hub.take_events():
            say("stagewire", event.message)
        for planned in steps.create:
            pod = LocalPod(planned, planned.stage, self._secret_file, self._changed.set)
            pool = format_size(pool_size(planned.agent.edges))
            say("stagewire", f"{pod.label}: pool {pool}, {HOST} ports {describe_ports(planned)}")
            pod.start_agent()
            self._pods.append(pod)
            self._changed.set()
        if not self._programs_started:
            ready = describe(self._pipeline, world, steps.sets, {}).conditions[0]
            if ready.status == "True":
                is_loading = self._integration.api is not None
                message = (
                    "the agents are connected; loading the model" if is_loading else ready.message
                )
                say("stagewire", f"{self._pipeline.name}: {message}")
                self._start_programs(hub)

    def _start_programs(self, hub: Hub) -> None:
        self._programs_started = True
        programs = Programs(self._integration, self._listen)
        for stage in self._pipeline.spec.stages:
            policy = Template.read(stage.template).spec.restart_policy
            restart = policy != "Never" and stage.name != self._until
            for pod in self._pods:
                if pod.plan.stage == stage.name:
                    siblings = [p for p in self._pods if p.plan.replica_id == pod.plan.replica_id]
                    container = self._containers[stage.name]
                    if self._integration.runs(stage.name):
                        container = programs.prepare(stage, container, pod)
                    pod.start_program(container, restart, siblings)
        if api := next((p for p in self._pods if p.plan.stage == self._integration.api), None):
            self._announcer = asyncio.create_task(self._announce(hub, api.plan.ports[API_PORT]))
        self._changed.set()

    async def _announce(self, hub: Hub, port: int) -> None:
        url = await wait_for_api(self._listen, port)
        for pod in self._pods:
            report = hub.reports.get(pod.uid)
            if pod.plan.is_server and report and not report.has_reported_load:
                pod.fault = f"stage {pod.plan.stage}: {NO_CONNECTOR.message}"
                self._changed.set()
                return
        say("stagewire", f"{self._pipeline.name}: ready at {url}")

    def _outcome(self) -> int | None:
        if self._signum is not None:
            return 128 + self._signum
        if fault := next((pod.fault for pod in self._pods if pod.fault), None):
            raise RunFailed(fault)
        statuses = [pod.status for pod in self._pods if self._until in (None, pod.plan.stage)]
        if not self._programs_started or None in statuses:
            return None
        return next(filter(None, statuses), 0)

    def _interrupt(self, signum: int) -> None:
        if self._signum is None:
            say("stagewire", "stopping")
            self._signum = signum
            self._changed.set()
        else:
            for pod in self._pods:
                pod.kill()
