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
from stagewire_operator.api.template import Template
from stagewire_operator.control.hub import Hub, Term, control_context
from stagewire_operator.control.identity import SECRET_FILE, secret_files
from stagewire_operator.integrations import integration_of
from stagewire_operator.integrations.base import API_PORT
from stagewire_operator.local.command import fixed_count
from stagewire_operator.local.manifest import Manifest
from stagewire_operator.local.orphans import adopt_orphans, kill_orphans
from stagewire_operator.local.pod import HOST, LocalPod
from stagewire_operator.local.process import say
from stagewire_operator.local.programs import Programs, wait_for_api
from stagewire_operator.local.reloading import edits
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


def run(
    manifest: Manifest, until: str | None, listen: str = HOST, watched: Path | None = None
) -> int:
    """Run until stopped, or until the programs (of stage `until`, or all) have exited.

    `listen` is the address of an integration's API. If the manifest's file is `watched`, only a
    signal ends the run, and edits restart it.
    """
    if not os.access(_MEMORY_FOLDER, os.W_OK):
        raise RunFailed(f"pools live in {_MEMORY_FOLDER}; mount a writable tmpfs there")
    try:
        socket.create_server((listen, 0), family=family_of(listen)).close()
    except OSError as error:
        raise RunFailed(f"cannot listen on {listen!r}: {error}") from None
    adopt_orphans()
    if watched:  # Python would take its cache for current after two edits within a second
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    outcome: Manifest | int = manifest
    while isinstance(outcome, Manifest):
        spec = outcome.pipeline.spec
        if spec.network_policy and any(edge.engine == "Mooncake" for edge in spec.edges):
            raise RunFailed(_OPEN_TO_ALL)
        for warning in outcome.warnings:
            say("stagewire", f"warning: {warning}")
        with tempfile.TemporaryDirectory(prefix="stagewire-", dir=_MEMORY_FOLDER) as folder:
            try:
                outcome = asyncio.run(_Run(outcome, until, listen, Path(folder), watched).run())
            finally:
                kill_orphans()
    return outcome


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
    def __init__(
        self, manifest: Manifest, until: str | None, listen: str, folder: Path, watched: Path | None
    ) -> None:
        pipeline = manifest.pipeline
        self._manifest, self._watched = manifest, watched
        self._edited: Manifest | None = None  # what an edit has left to run
        self._integration, self._listen = integration_of(pipeline.spec), listen
        self._pipeline = pipeline
        self._until = until
        self._containers = manifest.containers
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

    async def run(self) -> Manifest | int:
        """Returns the exit status, or another manifest to run."""
        watching = asyncio.create_task(self._watch(self._watched)) if self._watched else None
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(signum, self._interrupt, signum)
        with control_context() as context:
            hub = Hub(context, {"": self._secret_file.read_bytes()}, self._changed.set, Term())
            try:
                with contextlib.closing(hub):
                    while (status := self._outcome()) is None:
                        self._changed.clear()
                        if self._edited == self._manifest:
                            self._edited, self._programs_started = None, False
                            await self._stop_programs()
                        self._step(hub)
                        await self._changed.wait()
            finally:
                if watching:
                    watching.cancel()
                await self._stop_programs()
                await asyncio.gather(*(pod.stop_agent() for pod in self._pods))
        return 128 + self._signum if self._signum and isinstance(status, Manifest) else status

    async def _stop_programs(self) -> None:
        await asyncio.gather(*(pod.stop_program(STOP_SECONDS) for pod in self._pods))

    async def _watch(self, path: Path) -> None:
        try:
            async for manifest in edits(path, self._manifest):
                self._edited = manifest
                self._changed.set()
        except OSError as error:
            say("stagewire", f"cannot watch for edits, so --reload does nothing: {error}")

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
            ready = describe(self._pipeline, world, steps).conditions[0]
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

    def _outcome(self) -> Manifest | int | None:
        if self._signum is not None:
            return 128 + self._signum
        if fault := next((pod.fault for pod in self._pods if pod.fault), None):
            raise RunFailed(fault)
        if self._watched:
            return None if self._edited == self._manifest else self._edited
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
